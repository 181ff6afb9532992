"""`toolbus console`: the web console, on its own."""

from typing import Annotated

import typer

from toolbus.cli.options import Creds, MonitorAt, Url
from toolbus.cli.service import Service, run_service
from toolbus.console import serve_console
from toolbus.deploy.nodes import LOOPBACK
from toolbus_actors.runtime.credentials import load_credentials
from toolbus_actors.runtime.settings import load_settings

app = typer.Typer()


@app.command()
def console(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes a free one.")] = 8700,
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where browsers reach it, if through a proxy or by a host name.")
    ] = None,
    monitor: MonitorAt = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Serve the web console, with an operator's credentials.

    Operators sign in with their own password or key. On loopback and without --public-url, it also prints a link that
    signs in as the console's own operator.
    """

    async def start(service: Service) -> str:
        credentials, settings = load_credentials("app", url, creds), load_settings()
        serving = serve_console(credentials, settings, host=host, port=port, public_url=public_url, on_demand=False)
        return f"the console at {await service.enter(serving)}"

    run_service(start, monitor)
