"""Starting and ending background work."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar
from typing import Any

import anyio
from anyio.abc import TaskGroup

log = logging.getLogger("toolbus")

_ALARM_TICK, _LONGEST_ALARM = 0.005, 1e9

# Set by a process that should stop when one of its background services fails.
on_service_failure: ContextVar[Callable[[], None]] = ContextVar("on_service_failure", default=lambda: None)


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises a failure as itself, not wrapped in a group, so that callers can catch it by type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as failures:
        first, *others = failures.exceptions
        for other in others:
            if type(other) is not type(first):
                log.error("Another task failed at the same time.", exc_info=other)
        raise first from first.__cause__


@asynccontextmanager
async def running(service: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> AsyncIterator[None]:
    """Run `service(*args, task_status=...)` for the length of the block, which starts once it is ready.

    The service has a task of its own. A task group around the block would tie entry and exit to one task, which
    pytest fixtures and web frameworks do not promise, and would be cancelled along with the block's own clean-up.
    """
    scope = anyio.CancelScope()
    ready = asyncio.get_running_loop().create_future()

    async def host() -> None:
        with scope:
            async with task_group() as group:
                await group.start(service, *args)
                ready.set_result(None)

    task = asyncio.create_task(host())
    try:
        await asyncio.wait([ready, task], return_when=asyncio.FIRST_COMPLETED)
        if ready.done():
            task.add_done_callback(_log_failure)
        else:
            task.result()
        yield
    finally:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            await task


def _log_failure(task: asyncio.Task[None]) -> None:
    # The block hears of it only at its end, which may be far off.
    if not task.cancelled() and (error := task.exception()):
        log.error("A background service stopped: %r", error)
        on_service_failure.get()()


class Signal:
    """Wakes one task that loops. Setting it many times before that task runs wakes it once."""

    def __init__(self) -> None:
        self._raised = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        if not self._raised:
            self._raised = True
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)

    def clear(self) -> None:
        self._raised = False

    async def wait(self) -> None:
        if not self._raised:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        self._raised = False


class Alarms:
    """Timers that may go off 5 ms late. Most are cancelled, which costs far less than with the event loop's own."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._by_tick: dict[float, dict[Callable[[], None], None]] = {}

    def add(self, seconds: float, callback: Callable[[], None]) -> dict[Callable[[], None], None]:
        """To cancel it, pop the callback from what this returns. Alarms of one tick go off in the order of adding."""
        tick = (self._loop.time() + min(seconds, _LONGEST_ALARM)) // _ALARM_TICK + 1
        if (due := self._by_tick.get(tick)) is None:
            due = self._by_tick[tick] = {}
            self._loop.call_at(tick * _ALARM_TICK, self._ring, tick, context=Context())
        due[callback] = None
        return due

    def _ring(self, tick: float) -> None:
        for callback in list(self._by_tick.pop(tick)):
            callback()
