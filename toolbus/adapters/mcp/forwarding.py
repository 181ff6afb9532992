"""One call to a tool of an MCP server, and what its result or failure means on the bus."""

import base64
import json
import logging
import time
from contextlib import suppress
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.shared.exceptions import SessionNotFoundError

from toolbus.adapters.mcp.config import Rules
from toolbus.adapters.mcp.http_client import Refused
from toolbus.adapters.mcp.secrets import Secrets
from toolbus.adapters.mcp.shapes import KEY
from toolbus.adapters.mcp.upstream import Upstream
from toolbus_actors.worker.context import Context
from toolbus_contracts.errors import RunLost, RunNotStarted, ToolbusError, ToolError
from toolbus_contracts.tools import Effect

log = logging.getLogger("toolbus.mcp")

# A call then goes back to the queue, where it holds no slot and its timeout does not run.
_WAIT_FOR_SERVER = 1.0
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 10
_LONGEST_RETRY_AFTER = 3600
_URL_SAFE = str.maketrans("-_", "+/")


class McpToolFailed(Exception):
    """An MCP server reported an error. Only operators see the text."""


def effect_of(tool: types.Tool, rules: Rules) -> tuple[Effect, bool]:
    """The tool's effect, and whether it is idempotent."""
    hints = (tool.annotations if rules.trust else None) or types.ToolAnnotations()
    # In MCP a missing destructive hint means true.
    hinted: Effect = "read" if hints.read_only_hint else "write" if hints.destructive_hint is False else "destructive"
    return rules.effects.get(tool.name, hinted), bool(hints.idempotent_hint)


class Forwarder:
    """`call` is the function of the tool on the bus."""

    def __init__(self, upstream: Upstream, tool: types.Tool, secrets: Secrets) -> None:
        self._upstream = upstream
        self._tool = tool
        self._secrets = secrets
        # After a refusal, the server is left alone until then.
        self._not_before = 0.0
        self._pause = 0.0

    async def call(self, input: dict[str, Any], ctx: Context) -> Any:
        """The structured content, else the text. A result with media is a list of all its parts."""
        result = await self._send(input, ctx)
        self._pause = 0
        texts = [block.text for block in result.content if block.type == "text"]
        if result.is_error:
            raise self._failure("\n".join(texts))
        structured = result.structured_content
        if len(texts) == len(result.content):
            return self._secrets.mask_output("\n".join(texts) if structured is None else structured)
        blocks = [block for block in result.content if not _repeats(block, structured)]
        parts = [await self._part(block, ctx) for block in blocks]
        if structured is None:
            return parts
        # Servers often put the bytes in the structure too, where they would be over any output budget.
        artifacts = {media[0]: part for block, part in zip(blocks, parts, strict=True) if (media := _media_in(block))}
        return [_replaced(self._secrets.mask_output(structured), artifacts), *parts]

    async def _send(self, input: dict[str, Any], ctx: Context) -> types.CallToolResult:
        client = None
        with anyio.move_on_after(min(_WAIT_FOR_SERVER, (ctx.deadline - time.time()) / 2)):
            await anyio.sleep(max(0, self._not_before - time.monotonic()))
            client = await self._upstream.client()
        if client is None or ctx.cancelled:
            raise RunNotStarted("The MCP server is down, or refuses calls.")

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress({"progress": progress, "total": total, "message": self._secrets.mask(message or "")[:2000]})

        meta: Any = {KEY: ctx.call_id}
        try:
            with self._upstream.calling():
                return await client.call_tool(self._tool.name, input, progress_callback=on_progress, meta=meta)
        except Refused as refusal:
            failure = self._after_refusal(refusal)
            if refusal.needs_new_session:
                self._upstream.renew(client, self._secrets.mask(str(refusal)))
        except SessionNotFoundError:
            failure = RunNotStarted("The MCP server no longer knows this session.")
            self._upstream.renew(client, "it no longer knows the session")
        except MCPError as error:
            refused = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            # Any other error may come from a proxy or a broken connection, while the tool runs on.
            failure = self._failure(str(error)) if refused else RunLost(self._secrets.describe(error))
        except Exception as error:
            failure = RunLost(self._secrets.describe(error))
        # Raised out here, so that it does not carry the original, whose text is not masked.
        raise failure

    def _after_refusal(self, refusal: Refused) -> Exception:
        if refusal.too_large:
            return ToolError("The input is too large for the MCP server. Nothing was done.", code="mcp-error")
        why, now = self._secrets.mask(str(refusal)), time.monotonic()
        if self._not_before <= now:
            self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
            log.warning("The MCP server %r did not take a call (%s). The call waits.", self._upstream.config.name, why)
        self._not_before = max(self._not_before, now + max(self._pause, min(refusal.retry_after, _LONGEST_RETRY_AFTER)))
        return RunNotStarted(f"The MCP server did not take the call: {why}")

    def _failure(self, text: str) -> Exception:
        rules, text = self._upstream.config.rules, self._secrets.mask(text) or "The MCP server reported an error."
        if not rules.show_errors:
            return McpToolFailed(text)
        only_reads = effect_of(self._tool, rules)[0] == "read"
        return ToolError(text[:1500], code="mcp-error", may_have_acted=not only_reads)

    async def _part(self, block: types.ContentBlock, ctx: Context) -> Any:
        """Messages carry no bytes, so images, sound and files become artifacts."""
        if media := _media_in(block):
            try:
                return await ctx.artifacts.put(
                    base64.b64decode(media[0].translate(_URL_SAFE) + "=="), media_type=media[1]
                )
            except (ToolbusError, ValueError) as error:
                # The tool has done its work, and the rest of the result says so.
                return {"type": block.type, "mimeType": media[1], "error": f"It could not be stored: {error}"}
        shown = block.text if block.type == "text" else block.model_dump(mode="json", by_alias=True, exclude_none=True)
        return self._secrets.mask_output(shown)


def _media_in(block: types.ContentBlock) -> tuple[str, str] | None:
    """Its bytes in base64, and their type."""
    if isinstance(block, types.ImageContent | types.AudioContent):
        return block.data, block.mime_type
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.BlobResourceContents):
        return block.resource.blob, block.resource.mime_type or "application/octet-stream"
    return None


def _repeats(block: types.ContentBlock, structured: Any) -> bool:
    """MCP has a server send its structured content once more, as text."""
    if structured is not None and block.type == "text":
        with suppress(ValueError, RecursionError):
            return bool(json.loads(block.text) == structured)
    return False


def _replaced(value: Any, artifacts: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {name: _replaced(item, artifacts) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, artifacts) for item in value]
    return artifacts.get(value, value) if isinstance(value, str) and value else value
