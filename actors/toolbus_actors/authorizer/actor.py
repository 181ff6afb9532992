"""The authorizer's place on NATS: it adds the policy's verdict to each call."""

from collections import deque
from collections.abc import Callable

import anyio
from anyio.abc import TaskStatus
from msgspec.structs import replace

from toolbus_actors.authorizer.policy import Policy
from toolbus_actors.runtime.actor import answering_pings, from_core
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_contracts import subjects
from toolbus_contracts.core import Routed
from toolbus_contracts.policy import Question, Recheck, Verdict
from toolbus_contracts.wire import BadMessage, Decoder

_decode_routed: Decoder[Routed] = Decoder(Routed)
_decode_recheck: Decoder[Recheck] = Decoder(Recheck)

_MAX_OPEN_QUESTIONS = 4096


class Authorizer:
    def __init__(self, link: Link, policy: Policy) -> None:
        self._link = link
        self._policy = policy
        self._asked: deque[tuple[str, Question, Callable[[Verdict], None]]] = deque()
        # By reply address, so that a slow policy is not asked again each time that a caller sends again.
        self._open: set[str] = set()
        self._arrived = Signal()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        link = self._link
        async with (
            task_group() as tasks,
            link.listen(subjects.AUTHORIZE, from_core(self._on_call), queue="authorizer"),
            link.listen(subjects.RECHECK, from_core(self._on_recheck), queue="authorizer"),
            answering_pings(link, "authorizer"),
        ):
            tasks.start_soon(self._policy.watch)
            await link.settle()
            task_status.started()
            while True:
                await self._arrived.wait()
                while self._asked:
                    if self._policy.immediate:
                        await self._answer(*self._asked.popleft())
                    else:
                        tasks.start_soon(self._answer, *self._asked.popleft())

    def _on_call(self, _reply: str, data: bytes) -> None:
        routed = _decode_routed(data)
        if routed.route is None:
            raise BadMessage("A call with no route cannot be judged.")
        question = routed.question(routed.route.effect, routed.request.input)
        self._ask(
            routed.reply, question, lambda verdict: self._link.send(subjects.ACCEPT, replace(routed, verdict=verdict))
        )

    def _on_recheck(self, reply: str, data: bytes) -> None:
        if reply:
            self._ask(reply, _decode_recheck(data).question, lambda verdict: self._link.send(reply, verdict))

    def _ask(self, reply: str, question: Question, deliver: Callable[[Verdict], None]) -> None:
        if reply not in self._open and len(self._open) < _MAX_OPEN_QUESTIONS:
            self._open.add(reply)
            self._asked.append((reply, question, deliver))
            self._arrived.set()

    async def _answer(self, reply: str, question: Question, deliver: Callable[[Verdict], None]) -> None:
        try:
            deliver(await self._policy.decide(question))
        finally:
            self._open.discard(reply)
