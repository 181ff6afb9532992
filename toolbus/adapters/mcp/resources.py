"""Artifacts as MCP resources."""

import base64
from contextlib import suppress
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from toolbus_actors.client.session import Session
from toolbus_contracts.artifacts import ARTIFACT_ID, ArtifactNotFound
from toolbus_contracts.errors import ToolbusError

_PREFIX = "toolbus://artifacts/"
_MAX_LINKS = 32
# A resource is one message, which both sides hold in memory.
_MAX_BYTES = 16 * 1024 * 1024
# The older protocols answer HTTP with events, and the official client takes none over 1 MiB.
_MAX_BYTES_IN_AN_EVENT = 700 * 1024


class Resources:
    def __init__(self, session: Session) -> None:
        self._artifacts = session.artifacts

    async def links_in(self, text: str) -> list[types.ResourceLink]:
        """An output can only claim an artifact, so size and type come from the store."""
        links = []
        for id in list(dict.fromkeys(ARTIFACT_ID.findall(text)))[:_MAX_LINKS]:
            with suppress(ToolbusError):
                found = await self._artifacts.info(id)
                links.append(types.ResourceLink(name=id, uri=_PREFIX + id, mime_type=found.media_type, size=found.size))
        return links

    async def listed(self, _ctx: Any, _params: Any) -> types.ListResourcesResult:
        """None: a list would also show the artifacts of tools that are out of scope."""
        return types.ListResourcesResult(resources=[])

    async def templates(self, _ctx: Any, _params: Any) -> types.ListResourceTemplatesResult:
        template = types.ResourceTemplate(
            name="artifact", uri_template=_PREFIX + "{id}", description="A file that a tool returned."
        )
        return types.ListResourceTemplatesResult(resource_templates=[template])

    async def read(self, ctx: Any, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        in_an_event = ctx.request is not None and ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS
        limit = _MAX_BYTES_IN_AN_EVENT if in_an_event else _MAX_BYTES
        id = params.uri.removeprefix(_PREFIX)
        try:
            if id == params.uri or not ARTIFACT_ID.fullmatch(id):
                raise ArtifactNotFound(params.uri)
            found = await self._artifacts.info(id)
            if found.size > limit:
                message = f"The artifact has {found.size:,} bytes; the limit for a resource here is {limit:,}."
                raise MCPError(code=types.INVALID_PARAMS, message=message)
            data = await self._artifacts.get(id)
        except ArtifactNotFound:
            raise MCPError(code=types.INVALID_PARAMS, message="No artifact has this address.") from None
        about: dict[str, Any] = {"uri": params.uri, "mime_type": found.media_type}
        if found.media_type.startswith(("text/", "application/json")):
            with suppress(UnicodeDecodeError):
                return types.ReadResourceResult(contents=[types.TextResourceContents(text=data.decode(), **about)])
        blob = types.BlobResourceContents(blob=base64.b64encode(data).decode(), **about)
        return types.ReadResourceResult(contents=[blob])
