"""Existing MCP servers as a worker, so that their tools gain policy, keys and an audit trail.

Each server is served by a copy of the worker of its own. So it has its own slots, and can join, or change its tools,
while the others run on.
"""

import copy
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import mcp_types as types
from anyio.abc import TaskStatus

from toolbus.adapters.mcp.config import ServerConfig, read_config
from toolbus.adapters.mcp.forwarding import Forwarder, effect_of
from toolbus.adapters.mcp.secrets import Secrets
from toolbus.adapters.mcp.upstream import Upstream
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.settings import load_settings
from toolbus_actors.runtime.tasks import Signal, running, task_group
from toolbus_actors.worker.tools.definition import Tool
from toolbus_actors.worker.worker import Worker
from toolbus_contracts.errors import ConfigError, ToolbusError
from toolbus_contracts.settings import Settings

log = logging.getLogger("toolbus.mcp")

_MAX_NAME_CHARS = 63
# Once one server is up, the worker starts without those that take longer than this. They join later.
_WAIT_FOR_OTHERS = 10
_RETRY_AFTER = 5

_Serve = Callable[[Worker], AbstractAsyncContextManager[None]]


@asynccontextmanager
async def mcp_worker(config: str | Path, *, name: str = "mcp") -> AsyncIterator[Worker]:
    """Start the servers of an MCP config file, and give a worker with their tools. They run for the block.

    A server that is down joins when it is up. Raises ConfigError if none can be served.
    """
    worker = _McpWorker(name, read_config(Path(config)))
    with worker.secrets.masking_logs():
        async with running(worker.connect):
            yield worker


class _McpWorker(Worker):
    def __init__(self, name: str, servers: list[ServerConfig]) -> None:
        super().__init__(name)
        self.secrets = Secrets(servers)
        self._news = Signal()
        self._servers = [_Server(self, config, self._news) for config in servers]

    async def connect(self, *, task_status: TaskStatus[None]) -> None:
        async with task_group() as tasks:
            for server in self._servers:
                tasks.start_soon(server.upstream.run)
            with anyio.CancelScope() as patience:
                while not all(server.listed is not None or server.problem for server in self._servers):
                    if any(server.listed for server in self._servers):
                        patience.deadline = min(patience.deadline, anyio.current_time() + _WAIT_FOR_OTHERS)
                    await self._news.wait()
            # In the order of the file, which decides who gets a name that two want.
            for server in self._servers:
                server.begin()
            self._check_any_served()
            task_status.started()

    def _check_any_served(self) -> None:
        if not self.tools and not self.handlers:
            raise ConfigError(" ".join(server.problem or server.empty for server in self._servers))

    @asynccontextmanager
    async def serve(
        self,
        url: str | None = None,
        creds: Credentials | str | Path | None = None,
        *,
        settings: Settings | None = None,
        drain: float | None = None,
    ) -> AsyncIterator[None]:
        """As `Worker.serve`."""
        serve: _Serve = partial(Worker.serve, url=url, creds=creds, settings=settings, drain=drain)
        stop, stopped = anyio.Event(), anyio.Event()
        # What a program has added to this worker itself.
        own = copy.copy(self)
        own.tools = {name: tool for name, tool in self.tools.items() if not tool.on_refused}

        async def serve_all(*, task_status: TaskStatus[None]) -> None:
            try:
                async with task_group() as copies:
                    if own.tools or own.handlers:
                        await copies.start(_serve_until, serve(own), stop)
                    async with task_group() as starting:
                        for server in self._servers:
                            starting.start_soon(copies.start, server.serve, serve, stop)
                    self._check_any_served()
                    task_status.started()
            finally:
                stopped.set()

        async with running(serve_all):
            try:
                yield
            finally:
                # If the block was cancelled, so is this wait.
                stop.set()
                await stopped.wait()


class _Server:
    """One MCP server's tools, as the bus knows them."""

    def __init__(self, worker: _McpWorker, config: ServerConfig, news: Signal) -> None:
        self._worker, self._config, self._news = worker, config, news
        self.upstream = Upstream(config, worker.secrets, self._on_tools, self._on_down)
        self.listed: list[types.Tool] | None = None
        # Why it, or one of its tools, is not served.
        self.problem = ""
        self.empty = f"The MCP server {config.name!r} has no tool to serve."
        self._tools: dict[str, Tool] = {}
        self._begun = False
        self._changed = anyio.Event()

    def begin(self) -> None:
        """From now on, its tools are the worker's."""
        self._begun = True
        self._take_tools()

    async def serve(self, serve: _Serve, stop: anyio.Event, *, task_status: TaskStatus[None]) -> None:
        """Keep a copy of the worker running with the server's present tools. An older copy finishes its calls."""
        async with task_group() as copies:

            async def start_copy() -> anyio.Event:
                part, outdated = Worker(self._worker.name, concurrency=self._worker.concurrency), anyio.Event()
                part.tools = dict(self._tools)
                if part.tools:
                    await copies.start(_serve_until, serve(part), outdated)
                return outdated

            changed, outdated = self._changed, await start_copy()

            async def follow_changes() -> None:
                nonlocal changed, outdated
                while True:
                    await changed.wait()
                    try:
                        latest, newer = self._changed, await start_copy()
                    except ToolbusError as error:
                        log.error("The new tools of the MCP server %r are not served yet. %s", self._config.name, error)
                        await anyio.sleep(_RETRY_AFTER)
                    else:
                        outdated.set()
                        changed, outdated = latest, newer

            task_status.started()
            async with task_group() as following:
                following.start_soon(follow_changes)
                await stop.wait()
                following.cancel_scope.cancel()
            outdated.set()

    def _on_down(self, why: str) -> None:
        if self.listed is None:
            self.problem = f"The MCP server {self._config.name!r} did not start: {why.rstrip('.')}."
            self._news.set()

    def _on_tools(self, tools: list[types.Tool]) -> None:
        if tools != self.listed:
            self.listed, self.problem = tools, ""
            self._news.set()
            if self._begun:
                self._take_tools()
                log.info("The MCP server %r now serves: %s.", self._config.name, ", ".join(self._tools) or "nothing")

    def _take_tools(self) -> None:
        for name in self._tools:
            del self._worker.tools[name]
        self._tools = {}
        for tool in self._chosen():
            name = bus_name(self._config, tool.name)
            try:
                self._add(name, tool)
            except ConfigError as error:
                self._leave_out(name, error)
        self._changed.set()
        self._changed = anyio.Event()

    def _chosen(self) -> list[types.Tool]:
        if self.listed is None:
            return []
        config, rules, names = self._config, self._config.rules, [tool.name for tool in self.listed]
        if missing := {*rules.effects, *(rules.only or ())} - set(names):
            self.problem = f"The MCP server {config.name!r} has no tool {min(missing)!r}. It has: {', '.join(names)}."
            # A misspelt name may have been meant to overrule a hint, which would now count.
            if rules.trust and not missing.isdisjoint(rules.effects):
                log.error('%s It is left out until its "effects" are corrected.', self.problem)
                return []
            log.warning("%s", self.problem)
        served = set(names).intersection(*config.allow_lists).difference(config.disabled_tools)
        return [tool for tool in self.listed if tool.name in served]

    def _add(self, name: str, tool: types.Tool) -> None:
        worker, rules, secrets = self._worker, self._config.rules, self._worker.secrets
        if name in worker.tools:
            raise ConfigError('Another tool has that name. Give the server another "prefix", or use "only".')
        if tool.execution and tool.execution.task_support == "required":
            raise ConfigError("It runs only as an MCP task, and those are not supported.")
        effect, idempotent = effect_of(tool, rules)
        description = secrets.mask_output((tool.description or "").strip() or (tool.title or "").strip() or tool.name)
        worker.add_tool(
            Forwarder(self.upstream, tool, secrets).call,
            name=name,
            description=description[: load_settings().max_description_chars],
            input_schema=secrets.mask_output(tool.input_schema),
            effect=effect,
            idempotent=idempotent,
            timeout=rules.timeout,
        )
        worker.tools[name] = self._tools[name] = replace(worker.tools[name], on_refused=partial(self._refused, name))

    def _refused(self, name: str, error: ConfigError) -> None:
        if self._tools.pop(name, None):
            del self._worker.tools[name]
            self._leave_out(name, error)

    def _leave_out(self, name: str, error: ConfigError) -> None:
        self.problem = f"Left out the tool {name!r} of the MCP server {self._config.name!r}. {error}"
        log.warning("%s", self.problem)


async def _serve_until(
    serving: AbstractAsyncContextManager[None], stop: anyio.Event, *, task_status: TaskStatus[None]
) -> None:
    async with serving:
        task_status.started()
        await stop.wait()


def bus_name(server: ServerConfig, tool: str) -> str:
    """The name of a server's tool on the bus."""
    wanted = (f"{server.name}_" if server.rules.prefix is None else server.rules.prefix) + tool
    name = re.sub(r"^(?=[\d-])|[^\w-]", "_", wanted, flags=re.ASCII)
    if len(name) <= _MAX_NAME_CHARS:
        return name
    return f"{name[: _MAX_NAME_CHARS - 9]}_{hashlib.sha256(wanted.encode()).hexdigest()[:8]}"
