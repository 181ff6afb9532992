"""A flow in a worker's memory, from the job that starts its code until it ends or is dropped.

It is *attached* while the executor counts it as running here. When it has nothing to do but wait, it is reported as
suspended, and stays in memory. If its next job comes to this copy, its code goes on from where it was.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from toolbus_actors.client.result import CallFailed
from toolbus_actors.runtime.link import RESEND_AFTER
from toolbus_actors.worker.flows import branches, step_errors
from toolbus_actors.worker.flows.asks import Asks
from toolbus_actors.worker.flows.failures import Failures, cause
from toolbus_actors.worker.flows.post import Post
from toolbus_actors.worker.flows.replay import CAUGHT, Replay, Step
from toolbus_actors.worker.flows.rest import Rest
from toolbus_actors.worker.user_tasks import on_new_task, on_task_error
from toolbus_contracts.calls import Progress
from toolbus_contracts.errors import FlowCancelled, RunNotStarted, ToolbusError, ToolError
from toolbus_contracts.flows import LogPage, ReadLog, StepAsk
from toolbus_contracts.lifecycle.records import Interrupted, StepEnded
from toolbus_contracts.steps import RAISED, StepKind, step_id
from toolbus_contracts.work import FlowJob, Job, RunResult

log = logging.getLogger("toolbus.worker")

# A flow whose children take longer than this is suspended, which costs two records.
_SUSPEND_AFTER = 0.1
# Another branch of the code may still be on its way to the writes that the guard waits for.
_DIVERGED_AFTER = 1.0
# After this many checks without a change, the code has done what it had to. Checks slow down on a busy machine.
_AT_REST_AFTER = 4
# How its code may end on purpose.
_ENDINGS = ("returned", "error", "cancelled")


class Host(Protocol):
    post: Post

    def detach(self, flow: "FlowRun", result: RunResult) -> None: ...

    def watch(self, flow: "FlowRun") -> None: ...


class FlowRun:
    def __init__(self, job: Job, limits: FlowJob, host: Host) -> None:
        self.job = job
        self.attached = True
        # Dropped from memory. From then on, nothing that its code asks for is carried out.
        self.dropped = False
        self.task: asyncio.Task[Any] | None = None
        self.replay = Replay()
        self.asks = Asks(self.replay, host.post, self.check_soon)
        # By step: who is told of a child's progress.
        self.listeners: dict[str, Callable[[Progress], None]] = {}
        self._limits, self._host, self._head = limits, host, limits.head
        self._loop = asyncio.get_running_loop()
        self._log_is_read, self._rest = asyncio.Event(), Rest()
        self._abandoned: set[Step] = set()
        self._computing: dict[asyncio.Timeout, Step] = {}
        self._new_steps: set[Step] = set()
        self._result: RunResult | None = None
        # The task of its function, whether others have made steps, and those that have yet to hear of a cancel.
        self._main: asyncio.Task[Any] | None = None
        self._has_branches = False
        self._unaware, self._failures = branches.Unaware(), Failures(self.replay, self._rest)
        # Tasks from which `flow.undo` has kept a cancel.
        self.spared: set[asyncio.Task[Any] | None] = set()
        self._shield, self._has_undone = branches.Shield(), False
        # What the function of a step raised last.
        self._failure: tuple[Exception, Step] | None = None
        self._quiet_checks = 0
        self._was_cancelled = False
        # A cancel came in mid-replay, or an error was no bug. Only a run that knows from the top undoes every write.
        self._starts_over = False
        self._caught: Step | None = None
        self._check_is_due = False
        self._active_at, self._asked_at = time.monotonic(), 0.0

    def attach(self, job: Job, limits: FlowJob) -> None:
        self.job, self._limits, self._head = job, limits, max(self._head, limits.head)
        self.attached, self._asked_at = True, 0
        self.check_soon()

    def drop(self) -> None:
        self.attached, self.dropped, self._failures.closed = False, True, True
        self.asks.close()
        self._stop_computing()
        for step in self.replay.awaited:
            if step.future:
                step.future.cancel()
        if self.task:
            self.task.cancel()

    async def run_code(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Run the flow's function, and raise what a plain tool would in its place."""
        self._main = asyncio.current_task()
        self._rest.enter()
        on_new_task.set((self._unaware.note_new, self._failures.note_new, self._rest.note_new))
        on_task_error.set(self._failures.before_raising)
        try:
            if self.replay.cursor < self._head:
                self.check_soon()
                await self._log_is_read.wait()
            return await call()
        except BaseException as raised:
            error = cause(raised)
            self._was_cancelled = isinstance(error, FlowCancelled) and self.replay.undoing
            if self.dropped or self._was_cancelled:
                raise RunNotStarted from None
            if isinstance(error, CallFailed) and (failed := error.error):
                raise ToolError(
                    f"{error.result.tool}: {failed.message}", code=failed.code, retryable=failed.retryable
                ) from error
            if not isinstance(error, ToolError):
                self._leave_for_fix(error)
            if error is raised:
                raise
            raise error from error.__cause__

    def _leave_for_fix(self, bug: BaseException) -> None:
        """The next run finds the calls that a task group has cancelled still going, and tries a failed step again."""
        self._abandoned.clear()
        self.asks.forget_tentative()
        if self._failure and self._failure[1].recorded:
            error, step = self._failure
            if error in (bug, bug.__cause__) or (
                isinstance(bug, BaseExceptionGroup) and bug.subgroup(lambda each: each is error)
            ):
                self.ask(step, drop=True)

    def finish(self, result: RunResult) -> None:
        """Its function has ended."""
        self._result = replace(result, ended="cancelled", detail=None) if self._was_cancelled else result
        self.asks.confirm()
        self._note_caught()
        self.check_soon()

    def _note_caught(self) -> bool:
        """The code has gone on after what was taken for a bug. Returns whether it will be replayed for that.

        It may also have caught the error and raised it again. After a cancel no fix will come, so that is assumed.
        """
        bugs = self._failures.unsettled
        awaits_fix = self._result and self._result.ended not in _ENDINGS and not self.replay.interruption
        if not bugs or awaits_fix or not self._has_room:
            return False
        if self._caught is None:
            step = self._caught = self.replay.ask("step", min(bugs))
            self.asks.add_step(step, replace(self._ask_for(step, value_type=CAUGHT), undoing=True))
        return True

    async def begin(self, kind: StepKind, name: str, *, undo: bool = False) -> Step:
        if self.dropped:
            # Even code that swallows every exception must let the event loop turn.
            await asyncio.sleep(0)
            raise asyncio.CancelledError
        if not undo:
            await self._shield.let_cancel_in()
        if self._failures.unsettled:
            # By then, a bug that nothing catches has got to the top of the flow.
            await self._rest.wait()
            if self._note_caught():
                # This waits until the flow is dropped.
                await self.result_of(Step(step_id("step", "", 0)))
        step = self.replay.ask(kind, name)
        step.shielded = undo and not step.dropped
        step.cleans_up = undo or (self.replay.undoing and branches.is_cleaning_up())
        self._has_undone = self._has_undone or undo
        if step.writes and self.replay.interruption and not self.replay.is_behind_cancel:
            self._stop_catching_up()
        if self.replay.has_caught_up(step) or (
            kind in ("call", "step") and self.replay.may_catch_up(step) and await self.replay.is_stuck_behind_cancel()
        ):
            step = self.replay.catch_up(step)
        if (task := asyncio.current_task()) and task is not self._main:
            self._has_branches, self._rest.has_tasks, self._failures.latest_steps[task] = True, True, step
            if self._unaware.tell():
                step.cut_short = step.cut_short or (step.new and not branches.is_cleaning_up())
        if task in self.spared and not undo:
            self.spared.remove(task)
            step.cut_short = step.cut_short or step.new
        if step.new and not step.cut_short:
            if self._result and self._may_be_undoing and not step.cleans_up:
                # Only an undo outlives the function. This is never sent, and waits until the flow is dropped.
                await self.result_of(step)
            if not self._has_room:
                await asyncio.sleep(0)
                raise ToolbusError(
                    f"A flow makes at most {self._limits.max_steps:,} steps. Move some into a child flow, or raise "
                    "TOOLBUS_MAX_FLOW_STEPS."
                )
            self._new_steps.add(step)
        return step

    def _stop_catching_up(self) -> None:
        """The writes were reached without the steps that still compute, so a replay would cut those short too."""
        for alarm, step in self._computing.items():
            if step.catches_up:
                step.catches_up, step.cut_short = False, True
                alarm.reschedule(0)

    def ask(self, step: Step, **fields: Any) -> None:
        self.asks.add_step(step, self._ask_for(step, **fields))

    def _ask_for(self, step: Step, **fields: Any) -> StepAsk:
        undoing = self.replay.undoing or step.catches_up
        return StepAsk(run=self.job.run, step=step.id, seen=self.replay.seen, undoing=undoing, **fields)

    async def turn_to_raise(self) -> None:
        """The error of a step's function is not on record yet, but is handed over as it will be in a replay."""
        self.replay.errors.append(turn := self._loop.create_future())
        self.check_soon()
        await turn

    def note_failure(self, step: Step, error: Exception) -> None:
        """The function of a step has raised this, now or on record."""
        self._failure = (error, step)
        if step.new and not step.cut_short and not self.dropped and (data := step_errors.to_record(error)):
            self.asks.add_tentative(step, self._ask_for(step, value=data, value_type=RAISED))

    async def result_of(self, step: Step) -> StepEnded:
        if self.dropped:
            raise asyncio.CancelledError
        future = self.replay.expect(step)
        self.check_soon()
        try:
            if step.shielded:
                await self._shield.wait(future)
            try:
                ended = await future
            except asyncio.CancelledError:
                if self.dropped or not (late := await self._see_call_through(step)):
                    raise
                ended = late
        except asyncio.CancelledError:
            self._shield.note_heard()
            self._abandon(step)
            raise
        except FlowCancelled:
            self._unaware.tell()
            raise
        finally:
            self._new_steps.discard(step)
            self.check_soon()
        self.replay.forget(step)
        return ended

    async def _see_call_through(self, step: Step) -> StepEnded | None:
        """Its task was cancelled. If the write runs all the same, the task must learn of that, or it is not undone.

        It waits for the end of a read too. A first run may not know yet that it is one, and a replay must do the same.
        """
        if not step.is_call or self._failures.is_stopped_by_bug():
            return None
        if not step.goes_on:
            if self.asks.withdraw(step):
                return None
            self._abandon(step)
            self.asks.confirm()
        future = self.replay.expect(step)
        self.check_soon()
        await self._shield.wait(future, cancelled=True)
        ended = future.result()
        return ended if step.writes and ended.result and (ended.wrote or ended.result.state != "cancelled") else None

    @contextmanager
    def computing(self, step: Step, alarm: asyncio.Timeout) -> Iterator[None]:
        """Around the function of a `flow.step`. The alarm goes off when the flow is cancelled or dropped."""
        self._computing[alarm] = step
        try:
            yield
        except BaseException:
            if not self.asks.has(step):
                self._new_steps.discard(step)
            raise
        finally:
            del self._computing[alarm]
            self.check_soon()

    @property
    def is_computing(self) -> bool:
        return bool(self._computing) or (not self.replay.awaited and self._result is None)

    @property
    def _has_room(self) -> bool:
        return self.replay.steps_on_record + len(self._new_steps) < self._limits.max_steps

    @property
    def _may_be_undoing(self) -> bool:
        return self._has_branches and (self.replay.undoing or self._has_undone)

    @property
    def _is_over(self) -> bool:
        """Its function has ended, and no branch that it left behind is at an undo. After a bug, a replay does that."""
        if self._result is None or self.asks.queued:
            return False
        steps = (*self.replay.awaited, *self._computing.values())
        return self._result.ended not in _ENDINGS or not any(step.cleans_up for step in steps)

    def _abandon(self, step: Step) -> None:
        self.replay.awaited.discard(step)
        step.abandoned = True
        if not self.dropped and not self.asks.withdraw(step):
            self._abandoned.add(step)
            self._ask_to_drop(step)

    def _ask_to_drop(self, step: Step) -> None:
        """A child is cancelled, a timer is stopped, and a signal that the wait has taken is given back."""
        if not step.recorded and (not step.dropped or self.asks.has(step)):
            # The log is about to show it.
            return
        ended = step.result
        if step.dropped or step.cut_short or (ended and ended.signal is None):
            self._abandoned.discard(step)
        else:
            taken = {"signal": ended.signal, "value": ended.value} if ended else {}
            self.asks.add_tentative(step, self._ask_for(step, drop=True, **taken))

    def hear(self, page: LogPage) -> None:
        replay = self.replay
        self._head = max(self._head, page.head)
        # After a gap, `_check` asks for what is missing.
        for position, record in page.records if page.after <= replay.cursor else ():
            if position <= replay.cursor:
                continue
            self._asked_at = 0
            if step := replay.read(position, record):
                self.asks.settle(step)
                self._new_steps.discard(step)
                self._starts_over |= step is self._caught
                if step in self._abandoned:
                    self._ask_to_drop(step)
                    self.asks.confirm()
            elif isinstance(record, Interrupted):
                self.asks.clear(keep_drops=True)
                self._stop_computing()
                is_behind = self._log_is_read.is_set() and replay.is_behind_cancel
                self._starts_over |= is_behind or bool(self._failures.unsettled)
        self.check_soon()

    def _stop_computing(self) -> None:
        for alarm in self._computing:
            if not alarm.expired():
                alarm.reschedule(0)

    def check_soon(self) -> None:
        self._active_at, self._quiet_checks = time.monotonic(), 0
        if not self._check_is_due:
            self._check_is_due = True
            self._loop.call_soon(self._check, context=self._rest.outside)

    def tick(self) -> None:
        """Called every few milliseconds."""
        if not self._check_is_due:
            self._check()

    def _check(self, *, rested: bool = False) -> None:
        self._check_is_due &= rested
        if self.dropped:
            return
        if not self.attached:
            # Its code has gone on without a result, as after `asyncio.sleep`.
            if self.asks.can_send(self._limits) or self._is_over or self.replay.errors:
                self._host.watch(self)
                self._ask_now_and_then(self.job.run)
        elif self._starts_over:
            self._host.detach(self, RunResult(run=self.job.run, ended="interrupted"))
        elif self.replay.cursor < self._head:
            self._ask_now_and_then(ReadLog(run=self.job.run, after=self.replay.cursor))
        elif self._rest.has_tasks and not rested:
            self._rest.then(partial(self._check, rested=True))
        else:
            self._log_is_read.set()
            self._go_on()

    def _go_on(self) -> None:
        replay, asks = self.replay, self.asks
        self._quiet_checks += 1
        asks.send(self.job, self._limits, at_rest=self._quiet_checks > _AT_REST_AFTER and not replay.has_news)
        was_undoing = replay.undoing
        if replay.hand_over(computing=bool(self._computing or replay.hesitating)):
            if replay.undoing and not was_undoing and self._has_branches:
                self._unaware.find(self._main)
            self.check_soon()
        elif asks.under_way or (self._computing and not self._is_over):
            # The news may have been lost that an ask was recorded, or that the flow was cancelled.
            if time.monotonic() - self._active_at > RESEND_AFTER:
                self._ask_now_and_then(ReadLog(run=self.job.run, after=replay.cursor))
        elif self._result and self._is_over:
            if self._may_be_undoing and self._quiet_checks <= _AT_REST_AFTER:
                # A branch may be between two steps of its undo.
                return
            diverged = replay.missing_writes and self._result.ended in _ENDINGS
            if not diverged and self._result.ended == "returned" and (unused := replay.unasked_reads):
                log.warning(
                    "The flow %s did not ask again for %d of its recorded reads or model calls, so it may have made "
                    "them anew. Its code has changed, or is not deterministic.",
                    *(self.job.call_id, unused),
                )
            result = asks.diverged(self.job, "ended") if diverged else self._result
            self._host.detach(self, replace(result, cursor=replay.cursor))
        elif replay.awaited and not self._computing and not replay.has_news:
            self._stand_by()

    def _stand_by(self) -> None:
        idle_for = time.monotonic() - self._active_at
        waits_for_child = not self.replay.awaited.isdisjoint(self.replay.open_children)
        if self.asks.guarded and not waits_for_child:
            if idle_for > _DIVERGED_AFTER:
                self._host.detach(self, self.asks.diverged(self.job, "asked for another call"))
        elif idle_for > (_SUSPEND_AFTER if waits_for_child else _SUSPEND_AFTER / 10):
            self.attached, self._asked_at = False, 0
            self._host.detach(self, RunResult(run=self.job.run, ended="suspended", cursor=self.replay.cursor))

    def _ask_now_and_then(self, item: ReadLog | str) -> None:
        if (now := time.monotonic()) - self._asked_at > RESEND_AFTER:
            self._asked_at = now
            self._host.post.ask(item)
