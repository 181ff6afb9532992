"""The callers of the chaos test. They only make calls and note what they were told; the checker judges."""

import math
import random
import time
from dataclasses import dataclass, field

import anyio

import toolbus
from tests.chaos.cluster import TOOLS

_SESSIONS = 400
_ACCOUNTS = 200
_TOOL_WEIGHTS = {"lookup": 15, "store": 10, "charge": 35, "move": 20, "refund": 10, "erase": 10}
_OLD_REQUESTS = 5000
_ORDER_EVERY = 40


@dataclass
class Request:
    tool: str
    session: str
    key: str
    input: dict
    timeout: float | None = None


@dataclass
class Notes:
    # (ticket, result) for every answer, in the order in which they came.
    told: list = field(default_factory=list)
    # (call id, approve) for each decision that the bus took.
    decisions: list = field(default_factory=list)
    # (ticket, text) for each exception that no caller should meet.
    errors: list = field(default_factory=list)
    accepted: set = field(default_factory=set)
    # Times, by ticket.
    first_sent: dict = field(default_factory=dict)
    last_answered: dict = field(default_factory=dict)


class Workload:
    def __init__(self, bus, clerk, seed, repeat_within=math.inf):
        self.notes = Notes()
        self._repeat_within = repeat_within
        self._bus = bus
        self._clerk = clerk
        self._seed = seed
        self._turns = 0
        self._old = []

    async def take_turn(self):
        """One request with its duplicates, decisions and cancel. What they are depends only on seed and turn."""
        self._turns += 1
        rng = random.Random(f"{self._seed} {self._turns}")
        request = _new_request(rng, f"t{self._turns}")
        self.notes.first_sent[request.key] = time.time()
        try:
            await (
                self._clerk.see_through(request.key, rng)
                if self._turns % _ORDER_EVERY == 0
                else self._send(request, rng)
            )
        except* toolbus.ToolbusError as errors:
            self.notes.errors += [(request.key, repr(error)) for error in errors.exceptions]
            self.notes.last_answered[request.key] = time.time()

    async def _send(self, request, rng):
        roll, old = rng.random(), self._an_old_request(rng)
        async with anyio.create_task_group() as tasks:
            if roll < 0.10:
                tasks.start_soon(self._call, request)
            elif roll < 0.20 and old:
                tasks.start_soon(self._call, old)
            elif roll < 0.22 and old:
                tasks.start_soon(self._call, _with_other_input(old))
            if request.tool == "refund" and rng.random() < 0.5:
                # A model that was asked again: the same business id under a new key.
                tasks.start_soon(
                    self._call, Request("refund", "other", f"{request.key}b", request.input, request.timeout)
                )
            cancels = rng.random() < 0.08
            result = await self._call(request, submit=cancels)
            if result.state == "awaiting-approval":
                for approve in rng.choices([(True,), (False,), (True, False), (False, True)], [6, 1, 1, 1])[0]:
                    tasks.start_soon(self._decide, request, result.call_id, approve)
            if cancels and not is_refusal(result):
                await anyio.sleep(rng.choice([0, 0, 0.005, 0.02]))
                self._note(request, await patiently(self._bus.cancel, result.call_id))
            if not result.finished:
                self._note(request, await patiently(self._bus.wait, result.call_id))
        if not is_refusal(result):
            self._remember(request, rng)

    def _an_old_request(self, rng):
        """One whose key the bus must still know."""
        while self._old:
            request = self._old[place := rng.randrange(len(self._old))]
            if time.time() - self.notes.first_sent[request.key] < self._repeat_within:
                return request
            del self._old[place]
        return None

    def _remember(self, request, rng):
        if len(self._old) < _OLD_REQUESTS:
            self._old.append(request)
        else:
            self._old[rng.randrange(_OLD_REQUESTS)] = request

    async def _call(self, request, submit=False):
        session = self._bus.session(request.session, principal="user", tools=TOOLS)
        send = session.submit if submit else session.call
        result = await patiently(
            send, request.tool, request.input, key=request.key, timeout=request.timeout, start_within=100
        )
        self._note(request, result)
        return result

    async def _decide(self, request, call_id, approve):
        try:
            result = await patiently(self._bus.approve if approve else self._bus.deny, call_id, by="ops")
        except toolbus.AlreadyDecided:
            return
        self.notes.decisions.append((call_id, approve))
        self._note(request, result)

    def _note(self, request, result):
        self.notes.told.append((request.input["ticket"], result))
        self.notes.last_answered[request.input["ticket"].removeprefix("conflict-")] = time.time()
        if not is_refusal(result):
            self.notes.accepted.add(result.call_id)


def is_refusal(result):
    return result.error is not None and result.error.code in ("key-conflict", "policy-denied", "limit-exceeded")


def _new_request(rng, ticket):
    (tool,) = rng.choices(list(_TOOL_WEIGHTS), _TOOL_WEIGHTS.values())
    # A declined refund frees its business id, and may then rightly run again.
    modes = {"ok": 94, "crash": 3, "decline": 0 if tool == "refund" else 2, "forbidden": int(tool == "charge")}
    (mode,) = rng.choices(list(modes), modes.values())
    (pause,) = rng.choices([0, 0.01, 0.1, 0.5], [70, 22, 6, 2])
    timeout = pause / 2 if pause >= 0.1 and rng.random() < 0.1 else None
    input = {"ticket": ticket, "account": rng.randrange(_ACCOUNTS), "pause": pause, "mode": mode}
    return Request(tool, f"s{rng.randrange(_SESSIONS)}", ticket, input, timeout)


def _with_other_input(request):
    return Request(request.tool, request.session, request.key, request.input | {"ticket": f"conflict-{request.key}"})


async def patiently(function, *args, **options):
    """What a user does about BusUnavailable: the same again."""
    while True:
        try:
            return await function(*args, **options)
        except toolbus.BusUnavailable:
            continue
