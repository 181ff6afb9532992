"""When one task of a flow fails, the others get the results of their writes before the flow can undo anything.

A task group cancels its other tasks and waits for them. A plain `gather` does neither, so here the failure is kept in
its task until both are done. asyncio has no public way to ask which `gather` has a task, so this reads its callbacks.

A bug must leave the other tasks' calls as they are, for the fixed code. But whether an error is a bug shows only once
it has been raised. If the code then goes on, that is recorded, and the flow is replayed with such errors as failures.
"""

import asyncio
import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from toolbus_actors.client.result import CallFailed
from toolbus_actors.worker.flows.branches import GROUP_EXITS, innermost
from toolbus_actors.worker.flows.replay import Replay, Step
from toolbus_actors.worker.flows.rest import Rest
from toolbus_actors.worker.flows.values import inside_step
from toolbus_contracts.errors import FlowCancelled, ToolError
from toolbus_contracts.steps import MAX_NAME_CHARS

_Task = asyncio.Task[Any]

_ENDINGS = (FlowCancelled, ToolError, CallFailed)


def cause(error: BaseException) -> BaseException:
    """A task group wraps what its tasks raise. A bug among them counts before anything else."""
    if not isinstance(error, BaseExceptionGroup) or error.split(_ENDINGS)[1]:
        return error
    causes = [cause(each) for each in error.exceptions]
    return next((each for each in causes if not isinstance(each, FlowCancelled)), causes[0])


class Failures:
    def __init__(self, replay: Replay, rest: Rest) -> None:
        self.closed = False
        self.latest_steps: WeakKeyDictionary[_Task, Step] = WeakKeyDictionary()
        self._replay, self._rest = replay, rest
        self._parents: WeakKeyDictionary[_Task, _Task] = WeakKeyDictionary()
        self._children: WeakKeyDictionary[_Task, WeakSet[_Task]] = WeakKeyDictionary()
        # Tasks that have yet to end before their gather raises, and its future.
        self._stopped: dict[_Task, asyncio.Future[Any]] = {}
        # The bugs that tasks have ended with, by the result that the code had last been given.
        self._latest_bugs: dict[int, set[str]] = {}
        # Bugs that have left other tasks running, or kept the result of a write from one.
        self.unsettled: set[str] = set()

    def note_new(self, task: _Task) -> None:
        if parent := asyncio.current_task():
            self._parents[task] = parent
            if parent not in self._children:
                self._children[parent] = WeakSet()
            self._children[parent].add(task)

    def is_stopped_by_bug(self) -> bool:
        """Whether a bug in another task, or in the body of a task group, is why this task was cancelled."""
        coroutines = map(innermost, self._lineage(asyncio.current_task()))
        exits = (each.cr_frame for each in coroutines if getattr(each, "__name__", "") in GROUP_EXITS)
        bugs = {bug for frame in exits for value in frame.f_locals.values() for bug in self._bugs_in(value)}
        bugs |= self._latest_bugs.get(self._replay.seen, set())
        self.unsettled |= bugs
        return bool(bugs)

    def _bugs_in(self, error: object) -> set[str]:
        """For each, the name of the step that would say that the flow catches it. `flow.wait` raises `TimeoutError`."""
        if isinstance(error, BaseExceptionGroup):
            return {bug for each in error.exceptions for bug in self._bugs_in(each)}
        if not isinstance(error, Exception) or isinstance(error, (*_ENDINGS, TimeoutError)):
            return set()
        name = f"the flow catches {type(error).__name__}"[:MAX_NAME_CHARS]
        return set() if name in self._replay.catches else {name}

    async def before_raising(self, error: BaseException) -> None:
        """Runs in a task of the flow that is ending with this error."""
        task, replay = asyncio.current_task(), self._replay
        assert task is not None
        if self.closed or inside_step.get() is not None:
            return
        if bugs := self._bugs_in(error):
            self._latest_bugs = {replay.seen: bugs | self._latest_bugs.get(replay.seen, set())}
            if not replay.undoing and any(each is not task and not each.done() for each in _tasks_of(_gather_of(task))):
                self.unsettled |= bugs
        elif replay.undoing and (isinstance(error, Exception) or task not in self._stopped):
            # The cancel has waited for every write, and the other branches are at their undo.
            # But a task that was stopped here must not hand its `CancelledError` to the flow.
            return
        elif gather := self._stopped.pop(task, None):
            # It is to raise the first error.
            await _outlast([gather])
        elif gather := _gather_of(task):
            others = dict.fromkeys((each for each in _tasks_of(gather) if each is not task), gather)
            self._stopped |= others
            try:
                await self._stop(others.keys(), failed=isinstance(error, Exception))
            finally:
                for each in others:
                    self._stopped.pop(each, None)
            if replay.undoing:
                raise replay.cancellation() from error

    async def _stop(self, tasks: Collection[_Task], *, failed: bool) -> None:
        """If the gather was cancelled instead, so were its tasks."""
        # Those that have not started yet ask for their first step.
        await _outlast([])
        if not failed:
            tasks = {each for each in tasks if each.cancelling()}
        # Reads that a cancel leaves behind are not waited for. A task that counts as cancelled already gets none here.
        fresh = [each for each in tasks if not (failed and each.cancelling())]
        reads = {step for step in self._steps_under(fresh).values() if not step.may_write and not step.cleans_up}
        for each in tasks if failed else ():
            writes = {task: step for task, step in self._steps_under([each]).items() if step not in reads}
            for step in writes.values():
                step.goes_on = step.may_write or step.cleans_up
            # A cancel would end its wait for the tasks that undo its work, and with that the rest of its undo.
            if not each.cancelling() and not any(step.cleans_up and task is not each for task, step in writes.items()):
                each.cancel()

        def have_ended() -> bool:
            return not any(each in self._stopped and not each.done() for each in tasks)

        def unfinished() -> list[asyncio.Future[Any]]:
            """A later call counts even if it is a read, as only a replay would know that at once."""
            steps = self._steps_under(tasks).values()
            return [step.future for step in steps if step.future and (step.abandoned or step not in reads)]

        # Waiting for the tasks themselves could hang, as one may be waiting for this one.
        while not self.closed:
            if futures := unfinished():
                await _outlast(futures)
            elif have_ended():
                return
            else:
                # Until the cancel has reached all nested tasks, one may yet ask for a write.
                await _outlast([self._rest.wait(lambda: have_ended() or bool(unfinished()))])
                if not unfinished():
                    return

    def _steps_under(self, tasks: Collection[_Task]) -> dict[_Task, Step]:
        """The calls and undo steps that are awaited by these tasks, by those that they started, and so on."""
        family = list(tasks)
        for task in family:
            family += self._children.get(task, ())
        steps = ((task, step) for task in family if (step := self.latest_steps.get(task)) in self._replay.awaited)
        return {task: step for task, step in steps if step and (step.is_call or step.cleans_up)}

    def _lineage(self, task: _Task | None) -> Iterator[_Task]:
        """The task, the one that started it, and so on."""
        while task:
            yield task
            task = self._parents.get(task)


async def _outlast(futures: list[asyncio.Future[Any]]) -> None:
    """Wait for the futures and one turn more, in a task that is ending anyway and so ignores a cancel."""
    while waiting := [each for each in futures if not each.done()]:
        with suppress(asyncio.CancelledError):
            await asyncio.wait(waiting)
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(0)


def _gather_of(future: Any) -> asyncio.Future[Any] | None:
    """The future of the outermost gather that would raise what this one raises."""
    for callback, _ in future._callbacks or ():
        if getattr(callback, "__qualname__", "") == "gather.<locals>._done_callback":
            names = inspect.getclosurevars(callback).nonlocals
            gather: asyncio.Future[Any] = names["outer"]
            if not names["return_exceptions"] and not gather.done():
                return _gather_of(gather) or gather
    return None


def _tasks_of(future: Any) -> Iterator[_Task]:
    if isinstance(future, asyncio.Task):
        yield future
    for child in getattr(future, "_children", ()):
        yield from _tasks_of(child)
