"""`toolbus dev`: a whole bus on this machine."""

from typing import Annotated

import anyio
import anyio.to_thread
import typer

from toolbus.cli.options import MonitorAt, Policy
from toolbus.cli.service import Service, run_service, tune_memory
from toolbus.console import serve_console
from toolbus.core import Core
from toolbus.deploy.local import LocalServer
from toolbus.deploy.process import NatsProcess
from toolbus_actors.runtime.credentials import data_dir
from toolbus_actors.runtime.settings import load_settings
from toolbus_contracts.errors import ToolbusError

app = typer.Typer()


@app.command()
def dev(
    policy: Policy = None,
    console_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="Default: a free one.", show_default=False)
    ] = 0,
    monitor: MonitorAt = None,
) -> None:
    """Run nats-server, every core actor and the console, on loopback and free ports.

    Data, port and credentials are kept in TOOLBUS_DIR (default ./.toolbus), where other commands find them.
    """

    async def start(service: Service) -> str:
        settings, folder = load_settings(), data_dir()
        server = await anyio.to_thread.run_sync(lambda: service.stack.enter_context(LocalServer(folder)))
        tasks = await service.tasks()
        tasks.start_soon(_watch, server.process)
        tune_memory()
        await tasks.start(Core(server.credentials("core"), settings, folder, policy=policy).run)
        await service.report_on_bus(server.credentials("core"))
        link = await service.enter(serve_console(server.credentials("app"), settings, port=console_port))
        return f"{server.url} with data in {folder} and the console at {link}"

    run_service(start, monitor)


async def _watch(server: NatsProcess) -> None:
    while server.running:
        await anyio.sleep(0.25)
    raise ToolbusError(f"nats-server has stopped. Its log is {server.log}.")
