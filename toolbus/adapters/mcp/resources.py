"""Artifacts and unfinished calls as MCP resources."""

import base64
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS, is_version_at_least

from toolbus.adapters.mcp.following import Context
from toolbus.adapters.mcp.shapes import standing_of
from toolbus_actors.client.result import Result
from toolbus_actors.client.session import Session
from toolbus_contracts.artifacts import ARTIFACT_ID, ArtifactNotFound
from toolbus_contracts.errors import BusUnavailable, ToolbusError
from toolbus_contracts.inputs import to_json

_PREFIX = "toolbus://artifacts/"
_CALLS = "toolbus://calls/"
_FIRST_WITH_LINKS = "2025-06-18"
_MAX_LINKS = 32
# Those that the common models can look at.
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
# A resource is one message, which both sides hold in memory.
_MAX_BYTES = 16 * 1024 * 1024
# The older protocols answer HTTP with events, and the official client takes none over 1 MiB.
_MAX_BYTES_IN_AN_EVENT = 700 * 1024


class Resources:
    """A request can read only what belongs to its session's principal."""

    def __init__(self, session_of: Callable[[Context], Session]) -> None:
        self._session_of = session_of

    async def attachments(self, ctx: Context, result: Result, text: str) -> list[types.ContentBlock]:
        """What follows a result's text: its small images, and links to its artifacts, or to the unfinished call."""
        images: list[types.ContentBlock] = []
        links: list[types.ContentBlock] = []
        if not result.finished:
            uri, about = _CALLS + result.call_id, "Read it later for the outcome."
            links.append(types.ResourceLink(name=result.tool, uri=uri, description=about, mime_type="application/json"))
        # The text goes along twice, once as structured content.
        artifacts, room = self._session_of(ctx).artifacts, _MAX_BYTES_IN_AN_EVENT - 2 * len(text.encode())
        kept = result.error.artifact if result.error else None
        for id in list(dict.fromkeys(ARTIFACT_ID.findall(text if result.ok else kept or "")))[:_MAX_LINKS]:
            with suppress(ToolbusError):
                # An output can only claim an artifact, so size and type come from the store.
                found = await artifacts.info(id)
                links.append(types.ResourceLink(name=id, uri=_PREFIX + id, mime_type=found.media_type, size=found.size))
                if found.media_type in _IMAGE_TYPES and found.size <= room:
                    room -= found.size
                    data = base64.b64encode(await artifacts.get(id)).decode()
                    images.append(types.ImageContent(data=data, mime_type=found.media_type))
        return images + links if is_version_at_least(ctx.protocol_version, _FIRST_WITH_LINKS) else images

    async def listed(self, _ctx: Any, _params: Any) -> types.ListResourcesResult:
        """None: a list would also show the artifacts of tools that are out of scope."""
        return types.ListResourcesResult(resources=[])

    async def templates(self, _ctx: Any, _params: Any) -> types.ListResourceTemplatesResult:
        """The two kinds of address that results link to."""
        templates = [
            types.ResourceTemplate(name=name, uri_template=prefix + "{id}", description=description)
            for name, prefix, description in (
                ("artifact", _PREFIX, "A file that a tool returned."),
                ("call", _CALLS, "Where a call stands that had no outcome yet."),
            )
        ]
        return types.ListResourceTemplatesResult(resource_templates=templates)

    async def read(self, ctx: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        """An artifact's bytes, or where a call stands."""
        if params.uri.startswith(_CALLS):
            return await _read_call(self._session_of(ctx), params.uri)
        artifacts = self._session_of(ctx).artifacts
        in_an_event = ctx.request is not None and ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS
        limit = _MAX_BYTES_IN_AN_EVENT if in_an_event else _MAX_BYTES
        id = params.uri.removeprefix(_PREFIX)
        try:
            if id == params.uri or not ARTIFACT_ID.fullmatch(id):
                raise ArtifactNotFound(params.uri)
            found = await artifacts.info(id)
            if found.size > limit:
                message = f"The artifact has {found.size:,} bytes; the limit for a resource here is {limit:,}."
                raise MCPError(code=types.INVALID_PARAMS, message=message)
            data = await artifacts.get(id)
        except ArtifactNotFound:
            raise MCPError(code=types.INVALID_PARAMS, message="No artifact has this address.") from None
        about: dict[str, Any] = {"uri": params.uri, "mime_type": found.media_type}
        if found.media_type.startswith(("text/", "application/json")):
            with suppress(UnicodeDecodeError):
                return types.ReadResourceResult(contents=[types.TextResourceContents(text=data.decode(), **about)])
        blob = types.BlobResourceContents(blob=base64.b64encode(data).decode(), **about)
        return types.ReadResourceResult(contents=[blob])


async def _read_call(session: Session, uri: str) -> types.ReadResourceResult:
    try:
        result = await session.wait(uri.removeprefix(_CALLS), 0)
    except BusUnavailable:
        raise
    except (ToolbusError, ValueError):
        result = None
    if result is None or result.tool not in session.tools:
        raise MCPError(code=types.INVALID_PARAMS, message="No call has this address.")
    told = {"status": result.state, "output": result.for_model()} if result.ok else result.for_model()
    text = to_json(told).decode() if result.finished else standing_of(result)
    return types.ReadResourceResult(
        contents=[types.TextResourceContents(uri=uri, mime_type="application/json", text=text)]
    )
