"""Mending what the other side sends. The SDK would throw away a whole result or list of tools over one flaw."""

import codecs
import json
import logging
from typing import Any

import mcp_types as types
from mcp.server.transport_security import DEFAULT_MAX_REQUEST_BODY_SIZE, RequestBodyLimitMiddleware
from mcp_types.methods import validate_server_result
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolbus_contracts.inputs import whole_json_text
from toolbus_contracts.schema.checking import as_input_schema

log = logging.getLogger("toolbus.mcp")

MAX_MESSAGE_BYTES = 128 * 2**20
# UTF-8, read through `WholeLines`. An encoding is the SDK's only hook between a process's output and its parser.
ENCODING = "toolbus_mcp_lines"

# The revision whose rules a tool or a block of content is held to.
_REVISION = "2025-11-25"
_TOOL_FIELDS = ("name", "title", "description", "annotations", "execution")


class WholeLines:
    """Cuts a stream of JSON at line ends, and replaces half an emoji, which JavaScript writes as a lone escape."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes, final: bool = False) -> bytes:
        """The lines that `data` completes. Raises ConnectionError for a line that is over the limit."""
        end = len(data) if final else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(self._unfinished) + (end or len(data)) > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"The other side sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB.")
        if not end and not final:
            self._unfinished += data
            return b""
        lines, self._unfinished = bytes(self._unfinished) + data[:end], bytearray(data[end:])
        return whole_json_text(lines)


class _Decoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._lines = WholeLines()

    def decode(self, input: Any, final: bool = False) -> str:
        return self._lines.feed(bytes(input), final).decode(errors=self.errors)


_UTF8 = codecs.lookup("utf-8")
codecs.register({ENCODING: codecs.CodecInfo(_UTF8.encode, _UTF8.decode, incrementaldecoder=_Decoder)}.get)


def with_whole_characters(app: ASGIApp) -> ASGIApp:
    """The app, with half an emoji mended in each request's body too."""

    async def mending(scope: Scope, receive: Receive, send: Send) -> None:
        async def mended() -> Message:
            message = await receive()
            return {**message, "body": whole_json_text(message["body"])} if "body" in message else message

        await app(scope, mended, send)

    # It gives the body in one piece.
    return RequestBodyLimitMiddleware(mending, DEFAULT_MAX_REQUEST_BODY_SIZE)


def mend_result(server: str, result: dict[str, Any]) -> None:
    """Change a result in place, if it is that of a call or a list of tools."""
    if "content" in result or "structuredContent" in result:
        content = result.get("content") or []
        result["content"] = [_block(each) for each in (content if isinstance(content, list) else [content])]
        for name in ("isError", "structuredContent"):
            if result.get(name) is None:
                result.pop(name, None)
    elif isinstance(result.get("tools"), list):
        result["tools"] = [tool for each in result["tools"] if (tool := _tool(server, each))]


def _block(block: Any) -> Any:
    """What is no content that MCP knows arrives as text."""
    try:
        validate_server_result("tools/call", _REVISION, {"content": [block]})
    except ValueError:
        return {"type": "text", "text": block if isinstance(block, str) else json.dumps(block, ensure_ascii=False)}
    return block


def _tool(server: str, listed: Any) -> dict[str, Any] | None:
    """Only the fields that the bus uses are kept, so that a flaw in another does no harm."""
    given = listed if isinstance(listed, dict) else {}
    tool = {name: given[name] for name in _TOOL_FIELDS if given.get(name) is not None}
    try:
        schema = given.get("inputSchema")
        tool["inputSchema"] = as_input_schema({} if schema is None else schema)
        validate_server_result("tools/list", _REVISION, {"tools": [tool]})
        types.Tool.model_validate(tool)
    except Exception:
        log.warning("Left out the tool %.80r of the MCP server %r. It is no valid MCP tool.", tool.get("name"), server)
        return None
    return tool
