"""Serving a bridge, or an app that mounts one, over HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp

from toolbus_actors.runtime.http import serve_app
from toolbus_bridge.actor import Bridge


@asynccontextmanager
async def serve_http(
    bridge: Bridge, host: str = "127.0.0.1", port: int = 0, *, app: ASGIApp | None = None, grace: int = 10
) -> AsyncIterator[str]:
    """Listen for the length of the block, and give the address. Requests then get `grace` seconds to finish."""
    async with serve_app(app or bridge, host, port, grace=grace) as address:
        try:
            yield address
        finally:
            bridge.end_streams()
