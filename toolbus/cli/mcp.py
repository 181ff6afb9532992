"""`toolbus mcp`: serve tools to an MCP client."""

import io
import logging
import os
import sys
from typing import Annotated

import anyio
import typer

from toolbus.cli.invoke import run_async
from toolbus.cli.json_argument import json_object
from toolbus.cli.logs import configure_logging
from toolbus.cli.options import Creds, MonitorAt, Url
from toolbus.cli.service import Service, run_service
from toolbus.monitoring.trace_export import exporting_traces
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.client.session import Session
from toolbus_actors.runtime.http import serve_app
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import KIB

log = logging.getLogger("toolbus.mcp")
app = typer.Typer()


@app.command()
def mcp(
    tools: Annotated[list[str], typer.Option(metavar="A,B", help="The tools to serve. No other can be called.")],
    http: Annotated[
        bool,
        typer.Option("--http", help="Serve streamable HTTP. Clients send TOOLBUS_MCP_TOKEN, or a token of their own."),
    ] = False,
    host: Annotated[str, typer.Option(help="With --http.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --http. 0 takes a free one.")] = 0,
    session: Annotated[str | None, typer.Option(help="Part of each call's identity. Default: mcp.")] = None,
    principal: Annotated[str | None, typer.Option(help="The one end user to act for. Default: mcp.")] = None,
    claims: Annotated[str | None, typer.Option(metavar="JSON", help="Facts about the principal, for policy.")] = None,
    bridge_tokens: Annotated[
        bool, typer.Option("--bridge-tokens", help="Serve many users, by tokens signed with TOOLBUS_BRIDGE_SECRET.")
    ] = False,
    issuer: Annotated[
        str | None, typer.Option(metavar="URL", help="Serve many users, by the access tokens of this OAuth issuer.")
    ] = None,
    audience: Annotated[
        str | None, typer.Option(help="With --issuer: what tokens must be for, usually this server's public URL.")
    ] = None,
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="With --issuer: this server's URL, if the audience is not that.")
    ] = None,
    keys_url: Annotated[
        str | None, typer.Option(metavar="URL", help="With --issuer: its keys (JWKS), if it publishes no metadata.")
    ] = None,
    principal_claim: Annotated[str, typer.Option(help="With --issuer: the claim that names the user.")] = "sub",
    session_claim: Annotated[str, typer.Option(help="With --issuer: the claim that names the session.")] = "chat",
    require_scope: Annotated[
        list[str] | None, typer.Option(metavar="SCOPE", help="With --issuer: an OAuth scope that tokens must have.")
    ] = None,
    max_output_bytes: Annotated[int, typer.Option(min=1, metavar="N", help="The output budget.")] = 32 * KIB,
    monitor: MonitorAt = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Serve tools to an MCP client, over standard input and output unless --http is given."""
    from toolbus.adapters.mcp import BridgeUsers, IssuerUsers, Users, mcp_app, mcp_app_for_users, mcp_server

    names = [name for group in tools for name in group.replace(",", " ").split()]
    known, token = json_object(claims or "{}", "--claims"), os.environ.get("TOOLBUS_MCP_TOKEN", "").strip()
    many = bridge_tokens or issuer is not None
    if not http:
        _refuse("needs --http", port=port, monitor=monitor, bridge_tokens=bridge_tokens, issuer=issuer)
    if issuer is None:
        _refuse("needs --issuer", audience=audience, public_url=public_url, keys_url=keys_url)
        _refuse("needs --issuer", principal_claim=principal_claim != "sub", session_claim=session_claim != "chat")
        _refuse("needs --issuer", require_scope=require_scope)
    else:
        _refuse("does not go with --issuer", bridge_tokens=bridge_tokens)
        if not audience:
            raise ConfigError("--issuer needs --audience, or a token for any other service would pass.")
    if many:
        _refuse("comes from each user's token here. Leave it out", session=session, principal=principal, claims=claims)
    elif http and not token:
        raise ConfigError(
            "Set TOOLBUS_MCP_TOKEN to the token that clients must send. Make one: openssl rand -hex 32. "
            "For many users, give --issuer or --bridge-tokens."
        )

    async def checked_session(bus: Bus) -> Session:
        try:
            scope = bus.session(
                "mcp" if session is None else session,
                principal="mcp" if principal is None else principal,
                tools=names,
                claims=known,
            )
        except ValueError as error:
            raise ConfigError(str(error)) from error
        if missing := set(names) - {spec.name for spec in await scope.definitions()}:
            log.warning("No worker has registered %s yet.", ", ".join(sorted(missing)))
        return scope

    async def token_checker() -> Users:
        if issuer is None:
            return BridgeUsers()
        users = IssuerUsers(
            issuer,
            audience or "",
            keys_url=keys_url,
            principal_claim=principal_claim,
            session_claim=session_claim,
            scopes=require_scope or (),
        )
        await users.fetch_keys()
        return users

    async def over_http(service: Service) -> str:
        users = await token_checker() if many else None
        bus = await service.enter(connect(url, creds))
        scope = await checked_session(bus)
        guarded = await service.enter(
            mcp_app_for_users(bus, names, users, public_url=public_url, max_output_bytes=max_output_bytes)
            if users
            else mcp_app(mcp_server(scope, max_output_bytes=max_output_bytes), token)
        )
        return f"MCP on {await service.enter(serve_app(guarded, host, port, grace=3))}/mcp"

    async def over_stdio() -> None:
        from mcp.server.stdio import stdio_server

        from toolbus.adapters.mcp.mending import ENCODING

        async with connect(url, creds) as bus:
            server = mcp_server(await checked_session(bus), max_output_bytes=max_output_bytes)
            lines = io.TextIOWrapper(sys.stdin.buffer, ENCODING, errors="replace")
            async with stdio_server(anyio.wrap_file(lines)) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())

    if http:
        run_service(over_http, monitor)
    else:
        configure_logging(logging.WARNING)
        with exporting_traces():
            run_async(over_stdio)


def _refuse(why: str, **options: object) -> None:
    """Raises ConfigError if one of the options was given."""
    if name := next((name for name, value in options.items() if value), None):
        raise ConfigError(f"--{name.replace('_', '-')} {why}.")
