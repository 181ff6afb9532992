"""The connection to one MCP server, made again whenever it is lost."""

import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TextIO

import anyio
import httpx2
import mcp_types as types
from anyio.abc import TaskStatus
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from toolbus.adapters.mcp.config import ServerConfig
from toolbus.adapters.mcp.secrets import Secrets
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.errors import ConfigError

log = logging.getLogger("toolbus.mcp")

# `npx` and `uvx` may have to download the server first.
_START_PATIENCE = 120
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30
_MAX_TOOLS = 1000
_MAX_LINE_CHARS = 64 * 1024


class Upstream:
    def __init__(self, config: ServerConfig, secrets: Secrets) -> None:
        self.config = config
        self.tools: list[types.Tool] = []
        self._secrets = secrets
        self._client: Client | None = None
        self._connected = anyio.Event()
        self._lost = anyio.Event()

    async def client(self) -> Client:
        """Waits while the server is down."""
        while self._client is None:
            await self._connected.wait()
        return self._client

    def drop(self, client: Client | None) -> None:
        """Start over, unless this connection was already replaced."""
        if client is self._client:
            self._lost.set()
            if client is not None:
                self._client, self._connected = None, anyio.Event()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        name, started, pause = self.config.name, False, _FIRST_PAUSE
        while True:
            began, why = time.monotonic(), "it closed the connection"
            self._lost = anyio.Event()
            try:
                async with self._connect() as client:
                    self._client = client
                    self._connected.set()
                    if not started:
                        started = True
                        task_status.started()
                    await self._lost.wait()
            except Exception as error:
                why = self._secrets.describe(error)
            self.drop(self._client)
            if not started:
                raise ConfigError(f"The MCP server {name!r} did not start: {why}")
            pause = _FIRST_PAUSE if time.monotonic() - began > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            log.warning("The MCP server %r is down (%s). Trying again in %.1f s.", name, why, pause)
            await anyio.sleep(pause)

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        with anyio.fail_after(_START_PATIENCE) as starting:
            async with Client(self._watched_transport(), cache=None) as client:
                self.tools = await _all_tools(client)
                starting.deadline = float("inf")
                yield client

    @asynccontextmanager
    async def _watched_transport(self) -> AsyncIterator[Any]:
        """The client notices the end of a connection only in a call, and a write sent then would count as lost."""
        relayed, for_client = anyio.create_memory_object_stream[Any]()
        async with self._transport() as (incoming, outgoing), task_group() as group:

            async def relay() -> None:
                with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await relayed.send(message)
                self.drop(self._client)

            group.start_soon(relay)
            with for_client:
                yield for_client, outgoing
            group.cancel_scope.cancel()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self.config
        async with AsyncExitStack() as stack:
            if config.transport == "stdio":
                process = StdioServerParameters(command=config.target, args=config.args, env=config.env, cwd=config.cwd)
                yield await stack.enter_async_context(stdio_client(process, stack.enter_context(self._error_log())))
                return
            url = httpx2.URL(config.target)
            auth = httpx2.BasicAuth(url.username, url.password) if url.userinfo else None
            address = str(url.copy_with(userinfo=b""))
            if config.transport == "sse":
                yield await stack.enter_async_context(
                    sse_client(address, config.headers, auth=auth, httpx_client_factory=self._sse_http)
                )
                return
            # The bus keeps the time of each call.
            http = httpx2.AsyncClient(headers=config.headers, auth=auth, timeout=httpx2.Timeout(30, read=None))
            await stack.enter_async_context(http)
            yield await stack.enter_async_context(streamable_http_client(address, http_client=http))

    def _sse_http(self, headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
        async def check(response: httpx2.Response) -> None:
            # Over SSE the client only logs a refused request, and its call would wait until its deadline.
            if response.is_error:
                self.drop(self._client)

        return httpx2.AsyncClient(headers=headers, timeout=timeout, auth=auth, event_hooks={"response": [check]})

    @contextmanager
    def _error_log(self) -> Iterator[TextIO]:
        """The process's standard error, which goes to the log with its secrets masked."""
        source, sink = os.pipe()

        def copy() -> None:
            with open(source, errors="replace") as lines:
                while line := lines.readline(_MAX_LINE_CHARS):
                    log.info("%s: %s", self.config.name, self._secrets.mask(line.rstrip()))

        copier = threading.Thread(target=copy, daemon=True)
        copier.start()
        try:
            with open(sink, "w") as file:
                yield file
        finally:
            # Its last lines say why it stopped.
            copier.join(0.2)


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    while client.server_capabilities.tools is not None:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > _MAX_TOOLS:
            raise ConfigError(f"It has more than {_MAX_TOOLS:,} tools.")
        if not (cursor := page.next_cursor):
            break
    return tools
