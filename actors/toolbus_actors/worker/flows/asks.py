"""What one flow has asked for and its log does not show yet. Each ask is sent until the log does."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from toolbus_actors.runtime.link import RESEND_AFTER
from toolbus_actors.worker.flows.post import Post
from toolbus_actors.worker.flows.replay import Replay, Step
from toolbus_contracts.calls import CallRequest, StepOrigin
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.flows import StepAsk
from toolbus_contracts.steps import MAX_MISSING, SHOWN_INPUT_BYTES, WantedCall
from toolbus_contracts.work import FlowJob, Job, RunResult

_SHOWN_CALLS = 10


@dataclass(slots=True)
class _Call:
    request: CallRequest
    seen: int
    undoing: bool


class Asks:
    def __init__(self, replay: Replay, post: Post, on_change: Callable[[], None]) -> None:
        self._replay, self._post, self._on_change = replay, post, on_change
        # Calls that wait for a place among the flow's children, those that the guard holds, and those under way.
        self._queued: dict[Step, _Call] = {}
        self._guarded: dict[Step, _Call] = {}
        self._sending: dict[Step, asyncio.Task[None]] = {}
        # All other asks, with when each was last sent.
        self._steps: dict[Step, tuple[StepAsk, float]] = {}
        # Asks that an exception has caused. They count only if the code turns out to go on, and not to have a bug.
        self._tentative: dict[Step, StepAsk] = {}

    @property
    def under_way(self) -> bool:
        return bool(self._sending or self._steps or self._tentative)

    @property
    def queued(self) -> bool:
        return bool(self._queued)

    @property
    def guarded(self) -> bool:
        return bool(self._guarded)

    def diverged(self, job: Job, what: str) -> RunResult:
        """With the first calls that the guard holds, for an operator to see."""
        missing = list(self._replay.missing_writes)
        detail = f"Its code {what} before it had asked again for {len(missing):,} of its recorded writes."
        requests = [each.request for each in self._guarded.values()][:_SHOWN_CALLS]
        wanted = [
            WantedCall(tool=each.tool, input=bytes(each.input)[:SHOWN_INPUT_BYTES].decode(errors="ignore"))
            for each in requests
        ]
        return RunResult(run=job.run, ended="diverged", missing=missing[:MAX_MISSING], wanted=wanted, detail=detail)

    def add_call(self, step: Step, request: CallRequest) -> None:
        self.confirm()
        self._queued[step] = _Call(request, self._replay.seen, self._replay.undoing or step.catches_up)

    def add_step(self, step: Step, ask: StepAsk) -> None:
        self.confirm()
        self._steps[step] = (ask, 0)

    def add_tentative(self, step: Step, ask: StepAsk) -> None:
        self._tentative[step] = ask

    def confirm(self) -> None:
        if self._tentative:
            self._steps |= {step: (ask, 0) for step, ask in self._tentative.items()}
            self._tentative = {}

    def forget_tentative(self) -> None:
        self._tentative = {}

    def has(self, step: Step) -> bool:
        return step in self._steps or step in self._tentative

    def withdraw(self, step: Step) -> bool:
        """Forget an ask that the executor cannot have. Returns whether there was one."""
        if step in self._steps and not self._steps[step][1]:
            del self._steps[step]
            return True
        return bool(self._queued.pop(step, None) or self._guarded.pop(step, None))

    def settle(self, step: Step) -> None:
        """The log has a record about the step."""
        self._steps.pop(step, None)
        self._tentative.pop(step, None)
        if task := self._sending.pop(step, None):
            task.cancel()

    def clear(self, *, keep_drops: bool = False) -> None:
        for task in self._sending.values():
            task.cancel()
        self.confirm()
        self._queued, self._guarded, self._sending = {}, {}, {}
        # A step that a cancel has cut short is over, and the executor would never answer its drop.
        kept = self._steps.items() if keep_drops else ()
        self._steps = {step: each for step, each in kept if each[0].drop and not step.cut_short}

    def close(self) -> None:
        """Without the way back to its flow, that is freed at once and not by the garbage collector."""
        self.clear()
        self._on_change = lambda: None

    def can_send(self, limits: FlowJob) -> bool:
        return bool(self._steps or self._tentative or (self._queued and self._has_place(limits)))

    def send(self, job: Job, limits: FlowJob, *, at_rest: bool) -> None:
        """Send what is new, and again what has had no answer. `at_rest` says that the code has had time to go on."""
        if at_rest:
            self.confirm()
        replay, now = self._replay, time.monotonic()
        for step, (ask, sent_at) in self._steps.items():
            # A wait that lost a race is about to lose it again, so it is not opened anew in mid-replay.
            if now - sent_at > RESEND_AFTER and (ask.drop or not step.dropped or at_rest):
                self._steps[step] = (ask, now)
                self._post.ask(replace(ask, run=job.run))
        if self._guarded and not replay.missing_writes:
            self._queued, self._guarded = self._guarded | self._queued, {}
        while self._queued and self._has_place(limits):
            step = next(iter(self._queued))
            self._sending[step] = asyncio.create_task(self._send_call(job, step, self._queued.pop(step)))

    def _has_place(self, limits: FlowJob) -> bool:
        return len(self._replay.open_children) + len(self._sending) < limits.max_children

    async def _send_call(self, job: Job, step: Step, call: _Call) -> None:
        guarded = bool(self._replay.missing_writes) or step.catches_up
        origin = StepOrigin(run=job.run, step=step.id, seen=call.seen, undoing=call.undoing, guarded=guarded)
        try:
            await self._post.call(job.app, replace(call.request, origin=origin))
        except ConfigError as error:
            self._replay.awaited.discard(step)
            if step.future and not step.future.done():
                step.future.set_exception(error)
        else:
            if step.catches_up:
                # It is a write, and a cancelled flow starts none before its undo.
                step.catches_up, step.cut_short = False, True
            elif step.abandoned and step.future:
                step.future.cancel()
            elif step in self._replay.awaited:
                # When the guard opens it is another request, of which the core must remember nothing.
                self._guarded[step] = _Call(
                    replace(call.request, request_id=os.urandom(12).hex()), call.seen, call.undoing
                )
        self._sending.pop(step, None)
        self._on_change()
