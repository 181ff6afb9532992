"""The MCP server over streamable HTTP, behind a bearer token."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from mcp.server.lowlevel import Server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from toolbus_contracts.errors import ConfigError

MIN_TOKEN_CHARS = 16


@asynccontextmanager
async def mcp_app(server: Server[Any], token: str) -> AsyncIterator[ASGIApp]:
    """An ASGI app that, for the length of the block, serves `/mcp` to clients that have the token."""
    if len(token) < MIN_TOKEN_CHARS:
        raise ConfigError(f"The token for MCP over HTTP must have at least {MIN_TOKEN_CHARS} characters.")
    # No web page is served. Any host name is, since a proxy may stand in front, and the token is the guard.
    app = server.streamable_http_app(transport_security=TransportSecuritySettings(validate_host=False))
    refusal = JSONResponse({"error": "A bearer token is required."}, 401, {"WWW-Authenticate": "Bearer"})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope.get("headers", ())).get(b"authorization", b"").partition(b" ")
        known = scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode())
        await (app if known else refusal)(scope, receive, send)

    async with server.session_manager.run():
        yield guarded
