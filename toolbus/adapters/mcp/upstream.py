"""The connection to one MCP server, made again whenever it is lost."""

import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, TextIO

import anyio
import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from toolbus.adapters.mcp.config import ServerConfig
from toolbus.adapters.mcp.http_client import HttpClient
from toolbus.adapters.mcp.mending import ENCODING, MAX_MESSAGE_BYTES, mend_result
from toolbus.adapters.mcp.secrets import Secrets
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_contracts.errors import ConfigError

log = logging.getLogger("toolbus.mcp")

# `npx` and `uvx` may have to download the server first.
_START_PATIENCE = 120
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30
_MAX_TOOLS = 1000
_MAX_LINE_CHARS = 64 * 1024


class Upstream:
    """`on_tools` gets the server's tools whenever they were read. `on_down` hears why an attempt to connect ended."""

    def __init__(
        self,
        config: ServerConfig,
        secrets: Secrets,
        on_tools: Callable[[list[types.Tool]], None],
        on_down: Callable[[str], None],
    ) -> None:
        self.config = config
        self._secrets = secrets
        self._on_tools, self._on_down = on_tools, on_down
        self._client: Client | None = None
        self._connected = anyio.Event()
        self._changed = Signal()
        self._lost: str | None = None
        self._tools_changed = False
        self._renewing = False
        self._calls = 0

    async def client(self) -> Client:
        """Waits while the server is down."""
        while self._client is None:
            await self._connected.wait()
        return self._client

    @contextmanager
    def calling(self) -> Iterator[None]:
        """A connection that is dropped stays open for the calls that are under way, so that their results arrive."""
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._changed.set()

    def renew(self, client: Client, why: str) -> None:
        """Connect again at once, because the server has refused a call."""
        self._renewing |= client is self._client
        self.drop(client, why)

    def drop(self, client: Client | None, why: str) -> None:
        """Start over, unless this connection was already replaced."""
        if client is self._client:
            self._lost = self._lost or why
            self._changed.set()
            if client is not None:
                self._client, self._connected = None, anyio.Event()

    async def run(self) -> None:
        """Keep the server connected, until cancelled."""
        pause = _FIRST_PAUSE
        while True:
            began, self._lost = time.monotonic(), None
            try:
                why = await self._stay_connected()
            except Exception as error:
                why = self._secrets.describe(error)
            # A refused call has its own pauses, and the server's other tools should not wait for them.
            fresh_start = time.monotonic() - began > _LONGEST_PAUSE or self._renewing
            self._renewing = False
            self.drop(self._client, why)
            self._on_down(why)
            pause = _FIRST_PAUSE if fresh_start else min(2 * pause, _LONGEST_PAUSE)
            log.warning("The MCP server %r is down (%s). Trying again in %.1f s.", self.config.name, why, pause)
            await anyio.sleep(pause)

    async def _stay_connected(self) -> str:
        """Returns why the connection ended."""
        # A result that breaks the tool's own output schema is still the only record of what a write did.
        client = Client(
            self._watched_transport(), cache=None, validate_tool_results=False, message_handler=self._on_message
        )
        with anyio.fail_after(_START_PATIENCE) as starting:
            async with client, task_group() as tasks:
                self._on_tools(await _all_tools(client))
                starting.deadline = float("inf")
                if not self._lost:
                    self._client = client
                    self._connected.set()
                while not self._lost or self._calls:
                    if self._tools_changed and not self._lost:
                        self._tools_changed = False
                        tasks.start_soon(self._read_tools_again, client)
                    await self._changed.wait()
                tasks.cancel_scope.cancel()
        return self._lost or ""

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_changed = True
            self._changed.set()

    async def _read_tools_again(self, client: Client) -> None:
        try:
            self._on_tools(await _all_tools(client))
        except Exception as error:
            self.drop(client, self._secrets.describe(error))

    @asynccontextmanager
    async def _watched_transport(self) -> AsyncIterator[Any]:
        """The client notices the end of a connection only in a call, and a write sent then would count as lost."""
        relayed, for_client = anyio.create_memory_object_stream[Any]()
        async with self._transport() as (incoming, outgoing), task_group() as group:

            async def relay() -> None:
                with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for item in incoming:
                        if isinstance(item, SessionMessage) and isinstance(item.message, types.JSONRPCResponse):
                            mend_result(self.config.name, item.message.result)
                        await relayed.send(item)
                self.drop(self._client, "it closed the connection")

            group.start_soon(relay)
            with for_client:
                yield for_client, outgoing
            group.cancel_scope.cancel()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self.config
        async with AsyncExitStack() as stack:
            if config.transport == "stdio":
                process = StdioServerParameters(
                    command=config.target, args=config.args, env=config.env, cwd=config.cwd, encoding=ENCODING
                )
                yield await stack.enter_async_context(stdio_client(process, stack.enter_context(self._error_log())))
                return
            url = httpx2.URL(config.target)
            auth = httpx2.BasicAuth(url.username, url.password) if url.userinfo else None
            address = str(url.copy_with(userinfo=b""))
            http = HttpClient(config.headers, auth, legacy_sse=config.transport == "sse")
            if config.transport == "sse":
                transport = sse_client(
                    address, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_MESSAGE_BYTES
                )
                yield await stack.enter_async_context(transport)
                return
            await stack.enter_async_context(http)
            yield await stack.enter_async_context(
                streamable_http_client(
                    address, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
                )
            )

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
