"""The MCP server over streamable HTTP: behind one shared token, or for many users who each have their own."""

import hmac
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.routes import build_resource_metadata_url, create_protected_resource_routes
from mcp.server.auth.settings import AuthSettings
from mcp.server.lowlevel import Server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolbus.adapters.mcp.following import Context
from toolbus.adapters.mcp.mending import with_whole_characters
from toolbus.adapters.mcp.server import server_for
from toolbus.adapters.mcp.users import IssuerUsers, Users
from toolbus_actors.client.bus import Bus
from toolbus_actors.client.session import Session
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import KIB

log = logging.getLogger("toolbus.mcp")

MIN_TOKEN_CHARS = 16
MAX_CONNECTIONS_PER_USER = 64

_SESSION = "toolbus.session"
_CONNECTION = "mcp-session-id"
# Any host name is served, since a proxy may stand in front, and the token is the guard.
_SECURITY = TransportSecuritySettings(
    validate_host=False, allowed_origins=["http://localhost:*", "http://127.0.0.1:*", "http://[::1]:*"]
)


@asynccontextmanager
async def mcp_app(server: Server[Any], token: str) -> AsyncIterator[ASGIApp]:
    """An ASGI app that, for the length of the block, serves `/mcp` to clients that have the token."""
    if len(token) < MIN_TOKEN_CHARS:
        raise ConfigError(f"The token for MCP over HTTP must have at least {MIN_TOKEN_CHARS} characters.")
    app, refusal = with_whole_characters(server.streamable_http_app(transport_security=_SECURITY)), _refusal("Bearer")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if hmac.compare_digest(_token_in(scope), token.encode()) else refusal)(scope, receive, send)

    async with server.session_manager.run():
        yield guarded


@asynccontextmanager
async def mcp_app_for_users(
    bus: Bus, tools: Iterable[str], users: Users, *, public_url: str | None = None, max_output_bytes: int = 32 * KIB
) -> AsyncIterator[ASGIApp]:
    """An ASGI app that serves `/mcp` for the block. Each request acts for the user that its bearer token names.

    Args:
        bus: The connection of the app on whose behalf the calls are made.
        tools: The tools to serve. No other can be called.
        users: Checks the tokens: `BridgeUsers`, `IssuerUsers`, or your own.
        public_url: The address of `/mcp` as clients see it, under which they are told where to sign in. It is by
            default the issuer's audience, if that is a URL.
        max_output_bytes: The output budget of each call.
    """
    scope_of_all = bus.session("mcp", principal="mcp", tools=tools).tools
    server = server_for(_session_of, max_output_bytes)
    # A limit for all users together would let one of them lock the others out.
    unlimited = server.streamable_http_app(transport_security=_SECURITY, max_sessions=None)
    app = with_whole_characters(_FewConnectionsEach(unlimited))
    open_routes, refusal = _how_to_sign_in(users, public_url)

    async def session_in(scope: Scope) -> Session | None:
        if not (token := _token_in(scope)) or (user := await users.verify(token.decode("latin-1"))) is None:
            return None
        try:
            return bus.session(user.session, principal=user.principal, tools=scope_of_all, claims=user.claims)
        except ValueError as error:
            log.warning("Refused a token. %s", error)
            return None

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if route := next((each for each in open_routes if each.matches(scope)[0] is Match.FULL), None):
            await route(scope, receive, send)
        elif session := await session_in(scope):
            # The SDK lets only this user continue a connection that this user opened.
            owner = AccessToken(token="", client_id="toolbus", scopes=[], subject=session.principal)
            await app({**scope, "user": AuthenticatedUser(owner), _SESSION: session}, receive, send)
        else:
            await refusal(scope, receive, send)

    async with server.session_manager.run():
        yield guarded


def _session_of(ctx: Context) -> Session:
    assert ctx.request is not None
    session: Session = ctx.request.scope[_SESSION]
    return session


def _token_in(scope: Scope) -> bytes:
    headers: dict[bytes, bytes] = dict(scope.get("headers", ()))
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def _refusal(challenge: str) -> JSONResponse:
    return JSONResponse({"error": "A valid bearer token is required."}, 401, {"WWW-Authenticate": challenge})


def _how_to_sign_in(users: Users, public_url: str | None) -> tuple[list[Any], JSONResponse]:
    """The routes that name the issuer (RFC 9728), and a refusal that points to them."""
    if not isinstance(users, IssuerUsers) or not (public_url or users.audience.startswith(("https://", "http://"))):
        return [], _refusal("Bearer")
    try:
        urls = {"issuer_url": users.issuer, "resource_server_url": public_url or users.audience}
        auth = AuthSettings.model_validate(urls | {"validate_token_resource": False})
        assert auth.resource_server_url is not None
        routes = create_protected_resource_routes(auth.resource_server_url, [auth.issuer_url], users.scopes or None)
    except ValueError:
        raise ConfigError(f"{public_url or users.audience!r} is no URL that clients can use.") from None
    return routes, _refusal(f'Bearer resource_metadata="{build_resource_metadata_url(auth.resource_server_url)}"')


class _FewConnectionsEach:
    """Before 2026 a client has a connection that the server remembers. A user's least recently used one gives way."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: dict[str, dict[str, None]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        user = scope[_SESSION].principal

        async def watch(message: Message) -> None:
            starts = message["type"] == "http.response.start" and message["status"] < 300
            if starts and (id := Headers(raw=message["headers"]).get(_CONNECTION)):
                theirs = self._open.setdefault(user, {})
                theirs.pop(id, None)
                if scope["method"] != "DELETE":
                    theirs[id] = None
                if not theirs:
                    del self._open[user]
                elif len(theirs) > MAX_CONNECTIONS_PER_USER:
                    del theirs[oldest := next(iter(theirs))]
                    await self._close(scope, oldest)
            await send(message)

        await self._app(dict(scope), receive, watch)

    async def _close(self, scope: Scope, id: str) -> None:
        async def receive() -> Message:
            return {"type": "http.request"}

        async def ignore(_message: Message) -> None:
            pass

        await self._app(
            {**scope, "method": "DELETE", "headers": [(_CONNECTION.encode(), id.encode())]}, receive, ignore
        )
