"""Serving an ASGI app as one part of a larger process."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
import uvicorn
from anyio.abc import TaskStatus
from starlette.types import ASGIApp

from toolbus_actors.runtime.listening import listen, url_of
from toolbus_actors.runtime.tasks import running


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's business."""
        yield


@asynccontextmanager
async def serve_app(app: ASGIApp, host: str = "127.0.0.1", port: int = 0, *, grace: int = 10) -> AsyncIterator[str]:
    """Listen for the length of the block, and give the address. Requests then get `grace` seconds to finish.

    The app's lifespan is not run.
    """
    listener = listen(host, port, "HTTP (see --port)")
    async with serve_on(app, listener, grace=grace):
        yield url_of(listener)


@asynccontextmanager
async def serve_on(app: ASGIApp, listener: socket.socket, *, grace: int) -> AsyncIterator[None]:
    """The same on a socket that already listens. It is closed afterwards."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=grace,
    )
    server, stopped = _Server(config), anyio.Event()

    async def run(*, task_status: TaskStatus[None]) -> None:
        # The socket already listens, so a connection waits in its backlog until the server takes it.
        task_status.started()
        try:
            await server.serve([listener])
        finally:
            stopped.set()

    with listener:
        async with running(run):
            try:
                yield
            finally:
                server.should_exit = True
                with anyio.CancelScope(shield=True):
                    await stopped.wait()
