"""A whole bus in one process, for scripts and tests."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio.to_thread

from toolbus.core import Core
from toolbus.deploy.local import LocalServer
from toolbus_actors.authorizer.policy import PolicySource
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.runtime.settings import load_settings
from toolbus_actors.worker.worker import Worker


@asynccontextmanager
async def local(
    *workers: Worker, policy: PolicySource = None, dir: str | Path | None = None, **settings: Any
) -> AsyncIterator[Bus]:
    """Start nats-server, the core actors and the workers, and connect as an app with an operator's rights.

    The data lasts only for the block, unless `dir` names a folder for it. Other arguments are settings: `lease=2`.
    """
    chosen = load_settings(**settings)
    async with AsyncExitStack() as stack:
        folder = Path(dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="toolbus-")))
        server = await anyio.to_thread.run_sync(lambda: stack.enter_context(LocalServer(folder)))
        await stack.enter_async_context(Core(server.credentials("core"), chosen, folder, policy=policy).serve())
        # The address is given so that a TOOLBUS_URL meant for another bus is not used.
        for worker in workers:
            await stack.enter_async_context(worker.serve(server.url, server.credentials("worker"), settings=chosen))
        yield await stack.enter_async_context(connect(server.url, server.credentials("app"), settings=chosen))
