"""One chat as its end user may see it and act on it. Everything is read from the bus; nothing is kept here."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from toolbus_actors.client.bus import Bus
from toolbus_actors.client.event import Event
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import default_key
from toolbus_bridge.catalog import Catalog, Entry, model_name
from toolbus_bridge.errors import CODES, BridgeError, Incident, Incidents
from toolbus_bridge.limits import Limits
from toolbus_bridge.messages import UNFINISHED, Address, Call
from toolbus_bridge.stand_ins import OpenQuestion, ParkedChild, StandIn
from toolbus_bridge.tokens import Grant, Tokens
from toolbus_bridge.waits import describe_waits
from toolbus_contracts.errors import (
    AlreadyDecided,
    CallNotFound,
    Failure,
    Forbidden,
    RequestRejected,
    WrongState,
    failure,
)
from toolbus_contracts.inputs import to_json
from toolbus_contracts.queries import CallSummary
from toolbus_contracts.subjects import chat_tools

APPLIED = {"status": "applied"}
CONFLICT = Failure(code="adapter-failed", message=CODES["adapter-failed"].message, retryable=False, ran="no")

_ENDINGS = ("succeeded", "failed", "denied", "cancelled", "unknown", "refused")
EVENTS = [f"call.{state}" for state in (*UNFINISHED, *_ENDINGS)]
# After these events of a child, its flow may wait for something else without an event of its own.
_OF_A_CHILD = [f"call.{state}" for state in ("awaiting-approval", "queued", "waiting", "paused", "unknown")]
# These refuse a second request for a call, and say nothing about how the first one went.
_ABOUT_A_REPLAY = ("key-conflict", "replay-denied")
_RECENT_CALLS = 1000
_MAX_ID_CHARS = 512
_READS_PER_ADDRESS = 32
# For a call that a stopped turn had already sent, in this copy or another.
_STRAGGLER_WAIT = 0.5
_NOT_WAITING = "This call is not waiting for that answer."
_SPOILED = "The tool ran, but its output could not be used. Do not call it again for this."


@dataclass(frozen=True, slots=True)
class Services:
    """What a running bridge gives to each chat."""

    bus: Bus
    catalog: Catalog
    tokens: Tokens
    limits: Limits
    incidents: Incidents
    # Its name as a worker.
    name: str
    # Set when its streams are to end.
    closing: anyio.Event = field(default_factory=anyio.Event)


def failed(call: Call, error: Failure) -> Call:
    told = {"code": error.code, "message": error.message, "retryable": error.retryable, "ran": error.ran}
    return replace(call, state="failed", error=error, output=None, for_model={"status": "failed", "error": told})


def _described(result: Result, entry: Entry | None, *, shown: bool) -> Call:
    return Call(
        id=result.call_id,
        name=model_name(entry.address) if entry else result.tool,
        # Even, so that a stand-in fits between any two.
        order=2 * result.order,
        state=result.state,
        for_model=result.with_edit(APPLIED) if entry and result.ok else result.for_model(),
        address=entry.address if entry and shown else None,
        runs=entry.runs if entry else "worker",
        error=result.error and replace(result.error, artifact=None),
        edited_input=result.edited_input if shown else None,
        replayed=result.replayed,
    )


class Chat:
    """Made by `Bridge.chat`, or for a request from its token. It never has more than the principal's rights."""

    def __init__(self, services: Services, grant: Grant) -> None:
        self.id = grant.chat
        self.principal = grant.principal
        self.claims = grant.claims
        self.grant = grant
        self.services = services
        self._session = services.bus.session(self.id, principal=self.principal, tools=[], claims=grant.claims)

    async def get(self, call_id: str) -> Call:
        """Where a call of this chat stands. Raises BridgeError."""
        if stand_in := StandIn.read(call_id, self.seal):
            return await self._view_through(stand_in, await self._read(stand_in.call_id))
        return await self.view(await self._own(call_id))

    async def settled(self, call: Call, timeout: float | None = None) -> Call:
        """Wait until a call has an outcome or may take long, as `Session.call` does. This cancels nothing."""
        if call.state not in ("queued", "running", "waiting"):
            return call
        stand_in = StandIn.read(call.id, self.seal)
        result = await self._session.wait(stand_in.call_id if stand_in else call.id, timeout, until="parked")
        now = await (self._view_through(stand_in, result) if stand_in else self.view(result))
        return replace(now, replayed=call.replayed)

    async def met(self, call_id: str, name: str) -> Call:
        """The call that a business id led to, when the model asked for the tool `name`."""
        result, catalog = await self._read(call_id), self.services.catalog
        same_address = catalog.entry_of(result.component, result.tool) is catalog.entry_named(name)
        if not result.finished and result.session == self.id and result.provenance and same_address:
            # The page follows it already, and may have to approve it.
            return await self.view(result)
        newest = await self.services.bus.calls(principal=self.principal, session=self.id, limit=1)
        after = await self._read(newest[0].call_id) if newest else result
        return await self._view_through(StandIn(call_id, 2 * after.order + 1, name), result)

    async def input(self, call: Call) -> dict[str, Any] | None:
        """What a call was accepted with. None for a refusal."""
        stand_in = StandIn.read(call.id, self.seal)
        try:
            accepted: dict[str, Any] = await self._session.input(stand_in.call_id if stand_in else call.id)
        except RequestRejected:
            return None
        return accepted

    async def decide(
        self, call_id: str, *, approve: bool, input: dict[str, Any] | None = None, message: str = ""
    ) -> Call:
        """Answer as the end user. The same answer again changes nothing; another one is `adapter-failed`.

        An approval may have a changed `input`, and a denial a `message` for the model. For the id of a flow's parked
        child, from its `waiting_for`, this returns the flow.
        """
        child = ParkedChild.read(call_id, self.seal)
        now = await (self._read(child.call_id) if child else self._own(call_id))
        entry = None if child else self.services.catalog.entry_of(now.component, now.tool)
        if input is not None and entry and entry.input_check:
            # The bus knows only the worker's schema, and the catalog's may be narrower.
            if problem := entry.input_check.problem(input):
                raise BridgeError("invalid-input", problem)
            input = entry.input_check.with_defaults(input)
        try:
            session = self._session
            now = await (
                session.approve(now.call_id, input=input) if approve else session.deny(now.call_id, message=message)
            )
        except Forbidden as error:
            # What the bus tells an end user of an earlier answer names no staff.
            raise BridgeError("forbidden", str(error)) from None
        except CallNotFound:
            raise BridgeError("call-not-found") from None
        except AlreadyDecided as error:
            now = await self._read(now.call_id)
            if input is None or not await self._approved_with(now, input):
                raise BridgeError("adapter-failed", str(error)) from None
        except RequestRejected as error:
            if input is not None and now.state == "awaiting-approval":
                raise BridgeError("invalid-input", str(error)) from None
            raise BridgeError("adapter-failed", _NOT_WAITING) from None
        return await self.get(child.flow) if child else await self.view(now)

    async def _approved_with(self, result: Result, input: dict[str, Any]) -> bool:
        """Whether this approval only repeats the one that stands. The bus may have filled in defaults."""
        if result.state == "awaiting-approval" or (result.error and not result.attempts):
            return False
        runs_with = await self._session.input(result.call_id)
        return bool(runs_with | input == runs_with)

    async def reply(self, question_id: str, value: Any) -> Call:
        """Answer a flow's question, by its id in `waiting_for`, and return the flow. Only the first answer counts."""
        if (question := OpenQuestion.read(question_id, self.seal)) is None:
            raise BridgeError("call-not-found")
        # The bus would take a second answer for a resend of the first, and report no error.
        waits = (await self._read(question.call_id)).waiting_for
        if not any((each.call_id, each.wait_id) == (question.call_id, question.wait_id) for each in waits):
            raise BridgeError("adapter-failed", _NOT_WAITING)
        try:
            await self._session.signal(question.call_id, question.name, value, key=question.wait_id)
        except (AlreadyDecided, CallNotFound, WrongState):
            raise BridgeError("adapter-failed", _NOT_WAITING) from None
        except RequestRejected as error:
            raise BridgeError("invalid-input", str(error)) from None
        return await self.get(question.flow)

    async def cancel(self, call_id: str) -> Call:
        """Cancel one of this chat's calls, as far as that is safe."""
        await self._own(call_id)
        return await self.view(await self._session.cancel(call_id))

    async def stop(self, turn: str) -> list[Call]:
        """Cancel a turn's unfinished calls, as far as that is safe. Stop its model first."""
        stopped = await self.cancel_calls(turn)
        await anyio.sleep(_STRAGGLER_WAIT)
        return list((await self.cancel_calls(turn) | stopped).values())

    async def cancel_calls(self, turn: str) -> dict[str, Call]:
        """As `stop`, for a turn that has no call on its way to the bus."""
        # Newest first: cancelling an older call would let the next in its lane start.
        return {
            call.call_id: await self.cancel(call.call_id)
            for call in await self.of_turn(turn)
            if call.state in UNFINISHED and await self.find(call.call_id)
        }

    async def of_turn(self, turn: str) -> list[CallSummary]:
        """Those of the recent calls that have a turn's default keys."""
        prefix = default_key(turn, "", 0, None).removesuffix("/0/")
        return [call for call in await self.recent() if call.key.startswith(prefix)]

    async def recent(self) -> list[CallSummary]:
        """The chat's latest calls of the catalog's tools, and its unfinished ones, newest first."""
        latest = partial(self.services.bus.calls, principal=self.principal, session=self.id, limit=_RECENT_CALLS)
        found = await latest()
        if len(found) == _RECENT_CALLS:
            older = [call for state in UNFINISHED for call in await latest(state=state, before=found[-1].cursor)]
            found += sorted(older, key=lambda call: -call.created_at)
        tools = self.services.catalog.bus_tools
        return [call for call in found if call.tool in tools and not call.parent and call.code not in _ABOUT_A_REPLAY]

    async def current(self) -> list[Call]:
        """What a page that has just loaded needs: unfinished calls, and each address's latest call and success."""
        unshown: dict[str, set[Address]] = defaultdict(set)
        for entry in self.services.catalog.entries.values():
            unshown[entry.bus_tool].add(entry.address)
        reads = {tool: _READS_PER_ADDRESS * len(addresses) for tool, addresses in unshown.items()}
        seen: set[Address] = set()
        calls = []
        for summary in await self.recent():
            if summary.state not in UNFINISHED:
                if not unshown[summary.tool] or not reads[summary.tool]:
                    continue
                reads[summary.tool] -= 1
            if (call := await self.find(summary.call_id)) is None:
                continue
            first_success = call.state == "succeeded" and call.address in unshown[summary.tool]
            if not call.finished or first_success or (call.address and call.address not in seen):
                calls.append(call)
            if call.address:
                seen.add(call.address)
                if first_success:
                    unshown[summary.tool].remove(call.address)
        return calls[::-1]

    async def changes(
        self, after: str, heard: Callable[[Event], None] = lambda _: None
    ) -> AsyncIterator[tuple[str, Call | None]]:
        """For each event after a cursor, without end: its cursor, and its call as it stands by now if that is news."""
        bus, tools = self.services.bus, self.services.catalog.bus_tools
        own_tools = chat_tools(self.services.name)
        last: Call | None = None
        async for event in bus.events(after=after, principal=self.principal, session=self.id, types=EVENTS):
            heard(event)
            if event.parent and event.type in _OF_A_CHILD and event.tool not in own_tools:
                for flow in await bus.calls(principal=self.principal, session=self.id, state="waiting"):
                    if not flow.parent and flow.tool in tools and (call := await self.find(flow.call_id)):
                        # With the cursor from before, so that a stream that breaks off here tells the others again.
                        yield after, call if call != last else None
                        last = call
            shown = event.tool in tools and not event.parent and event.code not in _ABOUT_A_REPLAY
            # A quick call has ended by the time that its first event is read.
            told = last is not None and (last.id, last.state) == (event.call_id, "succeeded")
            call = await self.find(event.call_id) if shown and not told else None
            # Each start is told once, also if it looks like the last one: it is a new offer to the tabs.
            offered = call and call.state == "running" and call.runs == "browser"
            is_news = event.type == "call.running" if offered else call != last
            yield (after := event.cursor), call if is_news else None
            last = call or last

    async def find(self, call_id: str) -> Call | None:
        """As `get`, but None if this chat has no such call."""
        try:
            return await self.get(call_id)
        except BridgeError:
            return None

    def seal(self, data: bytes) -> str:
        """A signature over `data` that only the bridge can make, and that holds only in this chat."""
        return self.services.tokens.seal(self.grant, data)

    async def report(self, code: str, cause: BaseException, call_id: str | None = None) -> None:
        """Tell the host's `on_error` of a failure whose cause the browser must not see."""
        await self.services.incidents.report(Incident(code, cause, self.principal, self.id, call_id))

    async def view(self, result: Result) -> Call:
        """One of this chat's own calls."""
        entry = self.services.catalog.entry_of(result.component, result.tool)
        call = _described(result, entry, shown=not (result.error and result.error.code in _ABOUT_A_REPLAY))
        if result.error and result.error.code == "key-conflict":
            return failed(call, CONFLICT)
        if result.approver:
            asked = await self.input(call)
            return replace(call, approver=result.approver, input=asked, approval_message=result.approval_message)
        if result.waiting_for:
            return replace(call, waiting_for=await describe_waits(self._session, result, self.seal))
        return await self._with_output(call, entry, result) if entry and result.ok else call

    async def _view_through(self, stand_in: StandIn, result: Result) -> Call:
        catalog = self.services.catalog
        entry = catalog.entry_named(stand_in.name)
        if result.tool != (
            entry.bus_tool if entry else stand_in.name if stand_in.name in catalog.default_tools else ""
        ):
            raise BridgeError("call-not-found")
        # The bus shows a provenance only to the call's own principal. Another's data stays off this page, and so does a
        # parked call, which this page can neither approve nor follow.
        shown = result.provenance is not None and result.state != "awaiting-approval"
        call = replace(_described(result, entry, shown=shown), id=stand_in.id(self.seal), order=stand_in.order)
        return await self._with_output(call, entry, result) if entry and result.ok else call

    async def _with_output(self, call: Call, entry: Entry, result: Result) -> Call:
        output = result.output
        try:
            if entry.output_check and (problem := entry.output_check.problem(output)):
                raise ValueError(f"The output breaks the catalog's schema: {problem}")
            for_model = APPLIED if entry.projection is None else entry.projection(output)
            if (size := len(to_json(for_model))) > self.services.limits.model_output_bytes:
                raise ValueError(f"The projection has {size:,} bytes, which is over Limits.model_output_bytes.")
        except Exception as error:
            await self.report("invalid-output", error, call.id)
            return failed(call, failure("invalid-output", _SPOILED))
        return replace(call, output=output if call.address else None, for_model=result.with_edit(for_model))

    async def _read(self, call_id: str) -> Result:
        if not 1 <= len(call_id) <= _MAX_ID_CHARS or not call_id.isprintable():
            raise BridgeError("call-not-found")
        try:
            return await self._session.wait(call_id, 0)
        except CallNotFound:
            raise BridgeError("call-not-found") from None

    async def _own(self, call_id: str) -> Result:
        """The app's other calls, also those under this chat's id, are not the page's business."""
        result = await self._read(call_id)
        catalog = self.services.catalog
        is_default = result.component is None and result.tool in catalog.default_tools
        if result.session != self.id or not (is_default or catalog.entry_of(result.component, result.tool)):
            raise BridgeError("call-not-found")
        return result
