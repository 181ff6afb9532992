"""`connect_sync`: the usual client on an event loop in a thread of its own, one for each process."""

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self

import uvloop

from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.client.twins import BusMethods
from toolbus_actors.runtime.blocking import Bound, submit_to
from toolbus_actors.runtime.credentials import Credentials
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings

Connect = Callable[[], AbstractAsyncContextManager[Bus]]

_CLOSED = "This bus is closed. Call toolbus.connect_sync() again."
# What `connect` goes by. A testbed changes them, and a bus that a module made at import must follow.
_VARIABLES = ("TOOLBUS_DIR", "TOOLBUS_URL", "TOOLBUS_CREDS")
_CLOSE_WITHIN = 5.0


async def _let_finish(tasks: set[asyncio.Task[Any]]) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=1)


class _LoopThread:
    """One connection, and the thread that runs it."""

    def __init__(self, connect: Connect, variables: list[str | None]) -> None:
        self.variables = variables
        self.connected: Future[Bound] = Future()
        self._stop: Future[None] = Future()
        # Held so that no job is handed to a loop that will never run it.
        self._submitting = threading.RLock()
        # A daemon, so that a program ends without closing its bus. It must not keep one request's context alive.
        run = partial(contextvars.Context().run, self._run, connect, threading.get_native_id())
        self._thread = threading.Thread(target=run, name="toolbus", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self.connected.done() and self.connected.exception() is not None

    def stop(self) -> None:
        with self._submitting:
            if not self._stop.done():
                self._stop.set_result(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_WITHIN)

    def _run(self, connect: Connect, started_from: int) -> None:
        try:
            if threading.get_native_id() == started_from:
                raise ConfigError("connect_sync() needs real threads, and gevent or eventlet has replaced them.")
            uvloop.run(self._serve(connect))
        except Exception as error:
            if self.connected.done():
                raise
            self.connected.set_exception(error)

    async def _serve(self, connect: Connect) -> None:
        async with connect() as bus:
            self.connected.set_result(Bound(bus, partial(self._submit, asyncio.get_running_loop())))
            await asyncio.wrap_future(self._stop)
            # A call that Ctrl-C has just cancelled still has to tell the bus.
            await _let_finish({task for task in asyncio.all_tasks() if task.cancelling()})
        # Ending the loop would cancel them, and their errors would then name no key.
        await _let_finish(asyncio.all_tasks() - {asyncio.current_task()})

    def _submit(self, loop: asyncio.AbstractEventLoop, job: Callable[[], Awaitable[Any]]) -> Future[Any]:
        with self._submitting:
            if self._stop.done():
                raise ConfigError(_CLOSED)
            return submit_to(loop, job)


class _Process:
    """What a bus has in one process. A fork copies no thread, and may copy a lock while it is held."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: _LoopThread | None = None


class _Connector:
    """Connects on first use in each process, and again if that failed."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._closed = False
        # A child leaves its parent's entry untouched, since they share that connection's socket.
        self._by_pid: dict[int, _Process] = {}

    def find(self) -> Bound:
        process = self._by_pid.get(pid := os.getpid()) or self._by_pid.setdefault(pid, _Process())
        variables = [os.environ.get(name) for name in _VARIABLES]
        with process.lock:
            if self._closed:
                raise ConfigError(_CLOSED)
            thread = old = process.thread
            if thread is None or thread.failed or thread.variables != variables:
                thread = process.thread = _LoopThread(self._connect, variables)
        if old is not None and old is not thread:
            old.stop()
        return thread.connected.result()

    def close(self) -> None:
        self._closed = True
        if process := self._by_pid.get(os.getpid()):
            with process.lock:
                thread = process.thread
            if thread is not None:
                thread.stop()


class SyncBus(BusMethods):
    """A `Bus` whose methods block. Made by `connect_sync`. Any number of threads may share it and its sessions."""

    __slots__ = ("_close",)

    def __init__(self, connect: Connect) -> None:
        connector = _Connector(connect)
        super().__init__(connector.find)
        # It also runs when the program ends, or when nothing uses this bus or its sessions any more.
        self._close = weakref.finalize(self, connector.close)

    def close(self) -> None:
        """Disconnect this process. Calls that other threads wait for raise BusUnavailable, and go on running."""
        self._close()

    def __enter__(self) -> Self:
        self._find()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Debuggers, notebooks and test runners look at every global, and that must not connect.

    def __repr__(self) -> str:
        return "<toolbus.SyncBus>"

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *(name for name in dir(Bus) if name[0] != "_")})

    def _attribute(self, name: str) -> Any:
        if not hasattr(Bus, name):
            raise AttributeError(f"A bus has no attribute {name!r}.")
        return super()._attribute(name)


def connect_sync(
    url: str | None = None,
    creds: Credentials | str | Path | None = None,
    *,
    settings: Settings | None = None,
    connect_within: float = 10,
) -> SyncBus:
    """As `connect`, for code that is not async: the same bus and sessions, with methods that block.

    Make one for the whole program, at import if you like. It connects on first use or on entering a `with` block, and
    again in each process that a server forks.
    """
    return SyncBus(partial(connect, url, creds, settings=settings, connect_within=connect_within))
