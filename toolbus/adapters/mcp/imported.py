"""Existing MCP servers as a worker, so that their tools gain policy, keys and an audit trail."""

import base64
import hashlib
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.shared.exceptions import SessionNotFoundError

from toolbus.adapters.mcp.config import Rules, ServerConfig, read_config
from toolbus.adapters.mcp.secrets import Secrets
from toolbus.adapters.mcp.shapes import KEY
from toolbus.adapters.mcp.upstream import Upstream
from toolbus_actors.runtime.settings import load_settings
from toolbus_actors.runtime.tasks import running
from toolbus_actors.worker.context import Context
from toolbus_actors.worker.worker import Worker
from toolbus_contracts.errors import ConfigError, RunLost, RunNotStarted, ToolError
from toolbus_contracts.tools import Effect

log = logging.getLogger("toolbus.mcp")

_MAX_NAME_CHARS = 63
# A call then goes back to the queue, where it holds no slot and its timeout does not run.
_WAIT_FOR_RESTART = 1.0
_MAY_HAVE_ACTED = " Part of its effect may have happened."


class McpToolFailed(Exception):
    """An MCP server reported an error. Only operators see the text."""


@asynccontextmanager
async def mcp_worker(config: str | Path, *, name: str = "mcp") -> AsyncIterator[Worker]:
    """Start the servers of an `mcpServers` file, and give a worker with their tools. They run for the block."""
    worker, servers = Worker(name), read_config(Path(config))
    secrets = Secrets(servers)
    async with AsyncExitStack() as stack:
        stack.enter_context(secrets.masking_logs())
        for server in servers:
            upstream = Upstream(server, secrets)
            await stack.enter_async_context(running(upstream.run))
            for tool in _chosen(server, upstream.tools):
                _add(worker, _Forwarder(upstream, tool, secrets), server, tool, secrets)
        yield worker


def _chosen(server: ServerConfig, tools: list[types.Tool]) -> list[types.Tool]:
    only, names = server.rules.only, [tool.name for tool in tools]
    if missing := {*server.rules.effects, *(only or ())} - set(names):
        raise ConfigError(f"The MCP server {server.name!r} has no tool {min(missing)!r}. It has: {', '.join(names)}.")
    served = set(names).intersection(*server.allow_lists).difference(server.disabled_tools)
    return [tool for tool in tools if tool.name in served]


def _add(worker: Worker, forwarder: "_Forwarder", server: ServerConfig, tool: types.Tool, secrets: Secrets) -> None:
    name = bus_name(server, tool.name)
    if name in worker.tools:
        raise ConfigError(f'Two MCP tools would both be named {name!r}. Give {server.name!r} another "prefix".')
    effect, idempotent = _effect_of(tool, server.rules)
    description = secrets.mask_output((tool.description or "").strip() or tool.title or tool.name)
    try:
        worker.add_tool(
            forwarder.call,
            name=name,
            description=description[: load_settings().max_description_chars],
            input_schema=secrets.mask_output(tool.input_schema),
            effect=effect,
            idempotent=idempotent,
            timeout=server.rules.timeout,
        )
    except ConfigError as error:
        log.warning("Left out a tool of the MCP server %r. %s", server.name, error)


def bus_name(server: ServerConfig, tool: str) -> str:
    wanted = (f"{server.name}_" if server.rules.prefix is None else server.rules.prefix) + tool
    name = re.sub(r"^(?=[\d-])|[^\w-]", "_", wanted, flags=re.ASCII)
    if len(name) <= _MAX_NAME_CHARS:
        return name
    return f"{name[: _MAX_NAME_CHARS - 9]}_{hashlib.sha256(wanted.encode()).hexdigest()[:8]}"


def _effect_of(tool: types.Tool, rules: Rules) -> tuple[Effect, bool]:
    hints = (tool.annotations if rules.trust else None) or types.ToolAnnotations()
    # In MCP a missing destructive hint means true.
    hinted: Effect = "read" if hints.read_only_hint else "write" if hints.destructive_hint is False else "destructive"
    return rules.effects.get(tool.name, hinted), bool(hints.idempotent_hint)


class _Forwarder:
    def __init__(self, upstream: Upstream, tool: types.Tool, secrets: Secrets) -> None:
        self._upstream = upstream
        self._tool = tool
        self._secrets = secrets

    async def call(self, input: dict[str, Any], ctx: Context) -> Any:
        result = await self._send(input, ctx)
        if result.is_error:
            raise self._failure("\n".join(block.text for block in result.content if block.type == "text"))
        texts = [block.text for block in result.content if block.type == "text"]
        if len(texts) < len(result.content):
            return [await self._stored(block, ctx) for block in result.content]
        structured = result.structured_content
        return self._secrets.mask_output("\n".join(texts) if structured is None else structured)

    async def _send(self, input: dict[str, Any], ctx: Context) -> types.CallToolResult:
        client = None
        with anyio.move_on_after(min(_WAIT_FOR_RESTART, (ctx.deadline - time.time()) / 2)):
            client = await self._upstream.client()
        if client is None or ctx.cancelled:
            raise RunNotStarted("The MCP server is down.")

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress({"progress": progress, "total": total, "message": self._secrets.mask(message or "")[:2000]})

        meta: Any = {KEY: ctx.call_id}
        try:
            return await client.call_tool(self._tool.name, input, progress_callback=on_progress, meta=meta)
        except SessionNotFoundError:
            self._upstream.drop(client)
            failure: Exception = RunNotStarted("The MCP server no longer knows this session.")
        except MCPError as error:
            refused = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            # Any other error may come from a proxy or a broken connection, while the tool runs on.
            failure = self._failure(str(error)) if refused else RunLost(self._secrets.describe(error))
        except Exception as error:
            failure = McpToolFailed(self._secrets.describe(error))
        # Raised out here, so that it does not carry the original, whose text is not masked.
        raise failure

    def _failure(self, text: str) -> Exception:
        rules, text = self._upstream.config.rules, self._secrets.mask(text) or "The MCP server reported an error."
        if not rules.show_errors:
            return McpToolFailed(text)
        only_reads = _effect_of(self._tool, rules)[0] == "read"
        return ToolError(text[:1500] + ("" if only_reads else _MAY_HAVE_ACTED), code="mcp-error")

    async def _stored(self, block: types.ContentBlock, ctx: Context) -> Any:
        """Messages carry no bytes, so images, sound and files become artifacts."""
        if isinstance(block, types.ImageContent | types.AudioContent):
            return await ctx.artifacts.put(base64.b64decode(block.data), media_type=block.mime_type)
        if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.BlobResourceContents):
            media_type = block.resource.mime_type or "application/octet-stream"
            return await ctx.artifacts.put(base64.b64decode(block.resource.blob), media_type=media_type)
        shown = block.text if block.type == "text" else block.model_dump(mode="json", by_alias=True, exclude_none=True)
        return self._secrets.mask_output(shown)
