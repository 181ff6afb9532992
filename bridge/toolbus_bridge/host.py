"""Noticing that the server which hosts the bridge is stopping.

ASGI has no such message: uvicorn waits for every open response before it ends the lifespan. An event stream would
then hold up each restart, and each reload in development.
"""

import signal
from collections.abc import Callable

import anyio
import uvicorn
from anyio.abc import TaskStatus

_LOOK_EVERY = 0.1


async def when_uvicorn_stops(then: Callable[[], None], *, task_status: TaskStatus[None]) -> None:
    """Does nothing under another server. A running uvicorn is found as the owner of the signal handler."""
    task_status.started()
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(server, uvicorn.Server):
        while not server.should_exit:
            await anyio.sleep(_LOOK_EVERY)
        then()
