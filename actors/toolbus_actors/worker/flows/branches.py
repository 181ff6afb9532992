"""Telling every task of a cancelled flow, and letting each finish its undo.

A task that awaits a step gets `FlowCancelled` there, and hands it on to the tasks that wait for it. One that waits for
something else, such as a semaphore, hears nothing, and its next call would pass for part of the undo. So it gets
`FlowCancelled` from that step. asyncio has no public way to ask what a task waits for, so this looks at its coroutines.
"""

import asyncio
import sys
from typing import Any

import anyio

from toolbus_actors.worker.user_tasks import watch_new_tasks
from toolbus_contracts.errors import FlowCancelled

# Where a task waits for its task group. Later Pythons have moved that into `_aexit`.
GROUP_EXITS = ("__aexit__", "_aexit")
# Where a task waits for a step, for a task group, in `asyncio.wait` and in `asyncio.as_completed`.
_HEARS_IN = ("result_of", *GROUP_EXITS, "_wait", "_wait_for_one")


class Unaware:
    """The tasks that have yet to hear of a flow's cancel, and those that they start meanwhile."""

    def __init__(self) -> None:
        # Each with the task that started it, if that was after the cancel.
        self._tasks: dict[asyncio.Task[Any] | None, asyncio.Task[Any] | None] = {}

    def find(self, main: asyncio.Task[Any] | None) -> None:
        """Note those that wait neither for a step nor for other tasks. Those of other code are among them."""
        self._tasks = {task: None for task in asyncio.all_tasks() if task is not main and not _will_hear(task)}
        watch_new_tasks(asyncio.get_running_loop())

    def note_new(self, task: asyncio.Task[Any]) -> None:
        if self._tasks and (parent := asyncio.current_task()) in self._tasks and not is_cleaning_up():
            self._tasks[task] = parent

    def tell(self) -> bool:
        """Returns whether the cancel is news to this task. Those that wait for it will hear from it."""
        if (task := asyncio.current_task()) not in self._tasks:
            return False
        parent = self._tasks.pop(task)
        while parent and parent in self._tasks and _will_hear(parent):
            parent = self._tasks.pop(parent)
        return True


def _will_hear(task: asyncio.Task[Any]) -> bool:
    awaited = getattr(task, "_fut_waiter", None)
    # The future of `asyncio.gather` has children.
    if isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children"):
        return True
    return getattr(innermost(task), "__name__", "") in _HEARS_IN


def innermost(task: asyncio.Task[Any]) -> Any:
    """The coroutine in which the task waits."""
    coroutine: Any = task.get_coro()
    while asyncio.iscoroutine(inner := getattr(coroutine, "cr_await", None)):
        coroutine = inner
    return coroutine


def is_cleaning_up() -> bool:
    """Whether the caller is in an `except` or `finally` block that a cancel has led to."""
    error = sys.exception()
    return error is not None and bool(BaseExceptionGroup("", [error]).subgroup((FlowCancelled, asyncio.CancelledError)))


class Shield:
    """The first task to raise has its task group cancel the others, which must not stop an undo or hide a write."""

    def __init__(self) -> None:
        # Tasks that were cancelled behind it, and have yet to hear of that.
        self._cancelled: set[asyncio.Task[Any]] = set()

    async def wait(self, future: asyncio.Future[Any], *, cancelled: bool = False) -> None:
        """Wait for the future, and put a cancel of this task off until its next wait. One may have come already."""
        task = asyncio.current_task()
        assert task is not None
        if cancelled:
            self._cancelled.add(task)
        with anyio.CancelScope(shield=True):
            while not future.done():
                try:
                    await asyncio.wait([future])
                except asyncio.CancelledError:
                    self._cancelled.add(task)
        if task in self._cancelled:
            task.get_loop().call_soon(self._cancel_again, task)

    async def let_cancel_in(self) -> None:
        """Before any other step, which would be sent by the time that its task heard."""
        if self._cancelled and asyncio.current_task() in self._cancelled:
            await asyncio.sleep(0)

    def note_heard(self) -> None:
        """This task gets its cancel now after all. A second one would stop its `finally` block."""
        self._cancelled.discard(asyncio.current_task())

    def _cancel_again(self, task: asyncio.Task[Any]) -> None:
        if task not in self._cancelled:
            return
        self._cancelled.remove(task)
        # An `asyncio.timeout` has taken its cancel back by now.
        if task.cancelling() and task.cancel():
            task.uncancel()
