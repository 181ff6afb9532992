"""Running a long-lived service: logging, the `ready` line and signals."""

import asyncio
import gc
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import TYPE_CHECKING, TypeVar

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from toolbus.cli.invoke import run_async
from toolbus.cli.logs import configure_logging
from toolbus.cli.terminal import one_line
from toolbus.monitoring.call_log import logging_calls
from toolbus.monitoring.trace_export import exporting_traces
from toolbus_actors.client.bus import connect
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.tasks import on_service_failure, task_group

if TYPE_CHECKING:
    from toolbus.monitoring.endpoints import Monitor

log = logging.getLogger("toolbus.cli")
T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Wrappers such as `timeout` deliver one request to stop twice: to the process, and to its group.
_ECHO_SECONDS = 0.1


class Service:
    """What a command starts its parts on. They stop in the opposite order."""

    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        # True from the `ready` line until the service is asked to stop.
        self.ready = False
        self._monitor: Monitor | None = None
        self._starting = anyio.CancelScope()
        self._stopping = anyio.Event()

    async def enter(self, part: AbstractAsyncContextManager[T]) -> T:
        return await self.stack.enter_async_context(part)

    async def tasks(self) -> TaskGroup:
        """For tasks that run until they are cancelled. If one fails, so does the service."""
        group = await self.enter(task_group())
        self.stack.callback(group.cancel_scope.cancel)
        return group

    async def report_on_bus(self, core: Credentials) -> None:
        """For a process with an executor: log the calls that go wrong, and add the bus to its metrics."""
        await self.enter(logging_calls(core))
        if self._monitor:
            # The core may use any subject, and so can ask as an operator.
            self._monitor.bus = await self.enter(connect(",".join(core.urls), replace(core, operator="monitor")))

    def stop(self) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        if self.ready:
            self.ready = False
            log.info("Stopping after the work in hand. A second signal stops at once.")
        else:
            self._starting.cancel()

    async def run(self, start: "Start", monitor: str | None = None) -> None:
        with self._starting:
            async with self.stack:
                if monitor:
                    from toolbus.monitoring.endpoints import serve_monitor

                    self._monitor = await self.enter(serve_monitor(monitor, lambda: self.ready))
                summary = await start(self)
                self.ready = True
                print(f"ready: {one_line(summary)}", flush=True)
                await self._stopping.wait()


# Starts the parts, and returns the rest of the `ready` line.
Start = Callable[[Service], Awaitable[str]]


def run_service(start: Start, monitor: str | None = None, loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Returns after SIGTERM or Ctrl-C, once every part has stopped in good order. A second signal exits at once."""

    async def main() -> None:
        service = Service()
        on_stop_signal(service.stop)
        # Leaving the failed part's block then raises its error.
        on_service_failure.set(service.stop)
        await service.run(start, monitor or os.environ.get("TOOLBUS_MONITOR"))

    configure_logging(logging.INFO)
    with exporting_traces():
        run_async(main, loop)


def on_stop_signal(stop: Callable[[], None], at_once: Callable[[], None] = lambda: None) -> None:
    """Not the event loop's own handlers, which a tool that blocks the loop would hold up."""
    loop = asyncio.get_running_loop()
    first_at: float | None = None

    def handle(number: int, _frame: object) -> None:
        nonlocal first_at
        if first_at is None and not loop.is_closed():
            first_at = time.monotonic()
            loop.call_soon_threadsafe(stop)
        elif first_at is None or time.monotonic() - first_at > _ECHO_SECONDS:
            at_once()
            os._exit(128 + number)

    def restore() -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        signal.signal(number, handle)
    # A process that a tool forks must still die when it is told to.
    os.register_at_fork(after_in_child=restore)


def tune_memory() -> None:
    """For the core's processes, before they read the journal."""
    # Calls make many objects and no cycles, so looking for cycles often is waste.
    gc.freeze()
    gc.set_threshold(20_000)
    # Having freed one large block, glibc reuses memory for large messages. Until then it maps new pages for each.
    bytes(8 * 1024 * 1024)
