"""Tasks for users' code.

They stand outside anyio's tree of cancel scopes. A tool that breaks that tree, as by abandoning a generator that holds
a task group, would otherwise take the whole worker with it. So would `sys.exit` or KeyboardInterrupt in a task that a
tool starts, since asyncio lets these two end the event loop.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar, copy_context
from typing import Any, Self

import anyio

log = logging.getLogger("toolbus.worker")

_stopping: set[asyncio.Task[Any] | None] = set()
_in_user_code = ContextVar("in_user_code", default=False)
# Told of each task that is started in its context. Only a task factory can see which task starts another.
on_new_task: ContextVar[tuple[Callable[[asyncio.Task[Any]], None], ...]] = ContextVar("on_new_task", default=())
# Awaited in each such task that is about to end with an error or a cancel.
on_task_error: ContextVar[Callable[[BaseException], Awaitable[None]] | None] = ContextVar("on_task_error", default=None)


class TaskExited(Exception):
    """Takes the place of SystemExit or KeyboardInterrupt in a task that a tool or handler started."""


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    _in_user_code.set(True)
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise TaskExited(f"A task raised {error!r}.") from error
    except (Exception, asyncio.CancelledError) as error:
        if before_raising := on_task_error.get():
            await before_raising(error)
        raise


def watch_new_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Wrap each task that users' code starts on this loop, and tell `on_new_task`. Others are made as before."""
    earlier: Any = loop.get_task_factory()
    if getattr(earlier, "contains_exits", False):
        return

    def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        wrapped = _contained(work) if _in_user_code.get() and asyncio.iscoroutine(work) else work
        task = earlier(loop, wrapped, **options) if earlier else asyncio.Task(wrapped, loop=loop, **options)
        if wrapped is not work:
            # If the task is cancelled before it starts, Python would warn that `work` was never awaited.
            task.add_done_callback(lambda _: work.close())
        for tell in on_new_task.get():
            tell(task)
        return task

    vars(make_task)["contains_exits"] = True
    loop.set_task_factory(make_task)


def raise_if_stopping() -> None:
    """Users' code may raise CancelledError for reasons of its own, so only this tells when the worker means it."""
    if asyncio.current_task() in _stopping:
        raise asyncio.CancelledError


class UserTasks:
    """Like a task group: leaving the block waits for the tasks, and a failure or cancellation cancels them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        context = copy_context()
        context.run(_in_user_code.set, True)
        task = asyncio.Task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        _stopping.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A tool's or handler's task failed with %s.", type(error).__name__)

    async def __aenter__(self) -> Self:
        watch_new_tasks(asyncio.get_running_loop())
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            while self._tasks and failure is None:
                await asyncio.wait(self._tasks)
        finally:
            with anyio.CancelScope(shield=True):
                while self._tasks:
                    _stopping.update(self._tasks)
                    for task in self._tasks:
                        task.cancel()
                    await asyncio.wait(self._tasks, timeout=0.05)
