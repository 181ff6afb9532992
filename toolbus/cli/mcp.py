"""`toolbus mcp`: serve tools to an MCP client."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import typer

from toolbus.cli.invoke import run_async
from toolbus.cli.json_argument import json_object
from toolbus.cli.logs import configure_logging
from toolbus.cli.options import Creds, MonitorAt, Url
from toolbus.cli.service import Service, run_service
from toolbus.monitoring.trace_export import exporting_traces
from toolbus_actors.client.bus import connect
from toolbus_actors.runtime.http import serve_app
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import KIB

log = logging.getLogger("toolbus.mcp")
app = typer.Typer()


@app.command()
def mcp(
    tools: Annotated[list[str], typer.Option(metavar="A,B", help="The tools to serve. No other can be called.")],
    http: Annotated[
        bool, typer.Option("--http", help="Serve streamable HTTP, to clients that have TOOLBUS_MCP_TOKEN.")
    ] = False,
    host: Annotated[str, typer.Option(help="With --http.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --http. 0 takes a free one.")] = 0,
    session: Annotated[str, typer.Option(help="Part of each call's identity.")] = "mcp",
    principal: Annotated[str, typer.Option(help="The end user. Part of each call's identity.")] = "mcp",
    claims: Annotated[str, typer.Option(metavar="JSON", help="Facts about the principal, for policy.")] = "{}",
    max_output_bytes: Annotated[int, typer.Option(min=1, metavar="N", help="The output budget.")] = 32 * KIB,
    monitor: MonitorAt = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Serve tools to an MCP client, over standard input and output unless --http is given."""
    from toolbus.adapters.mcp import mcp_app, mcp_server

    names = [name for group in tools for name in group.replace(",", " ").split()]
    known, token = json_object(claims, "--claims"), os.environ.get("TOOLBUS_MCP_TOKEN", "").strip()
    if http and not token:
        raise ConfigError("Set TOOLBUS_MCP_TOKEN to the token that clients must send. Make one: openssl rand -hex 32")
    if port and not http:
        raise ConfigError("--port needs --http.")
    if monitor and not http:
        raise ConfigError("--monitor needs --http.")

    @asynccontextmanager
    async def open_server() -> AsyncIterator[Any]:
        async with connect(url, creds) as bus:
            try:
                scope = bus.session(session, principal=principal, tools=names, claims=known)
            except ValueError as error:
                raise ConfigError(str(error)) from error
            if missing := set(names) - {spec.name for spec in await scope.definitions()}:
                log.warning("No worker has registered %s yet.", ", ".join(sorted(missing)))
            yield mcp_server(scope, max_output_bytes=max_output_bytes)

    async def over_http(service: Service) -> str:
        guarded = await service.enter(mcp_app(await service.enter(open_server()), token))
        return f"MCP on {await service.enter(serve_app(guarded, host, port, grace=3))}/mcp"

    async def over_stdio() -> None:
        from mcp.server.stdio import stdio_server

        async with open_server() as server, stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    if http:
        run_service(over_http, monitor)
    else:
        configure_logging(logging.WARNING)
        with exporting_traces():
            run_async(over_stdio)
