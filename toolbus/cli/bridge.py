"""`toolbus bridge`: serve the bridge that a file or module defines."""

import gc
from typing import Annotated

import typer

from toolbus.cli.options import Creds, MonitorAt, Url
from toolbus.cli.service import Service, run_service
from toolbus.cli.worker_source import load_instance, load_on_loop
from toolbus_bridge.actor import Bridge
from toolbus_bridge.server import serve_http

app = typer.Typer()


@app.command()
def bridge(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="FILE.py, FILE.py:name, module or module:name.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8780,
    url: Url = None,
    creds: Creds = None,
    monitor: MonitorAt = None,
) -> None:
    """Serve a bridge to browsers. It prints `ready` and its address.

    The secret that its tokens are signed with is TOOLBUS_BRIDGE_SECRET, unless the file gives one.
    """
    found, loop = load_on_loop(lambda: load_instance(source, Bridge, "bridge = toolbus.bridge.Bridge(catalog)"))

    async def start(service: Service) -> str:
        # Python 3.13's default. At 700, collections take a third of a busy bridge's time. Far more keeps files longer.
        gc.set_threshold(2000)
        await service.enter(found.serve(url, creds))
        return f"bridge at {await service.enter(serve_http(found, host, port))}"

    run_service(start, monitor, loop)
