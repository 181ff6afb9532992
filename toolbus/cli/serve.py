"""`toolbus serve`: core actors against an existing NATS."""

from typing import Annotated

import typer

from toolbus.cli.options import Creds, MonitorAt, Policy, Url
from toolbus.cli.service import Service, run_service, tune_memory
from toolbus.core import ACTORS, Core
from toolbus_actors.runtime.credentials import data_dir, load_credentials
from toolbus_actors.runtime.settings import load_settings

app = typer.Typer()


@app.command()
def serve(
    actors: Annotated[
        list[str] | None, typer.Argument(metavar="ACTOR", help=f"Any of {', '.join(ACTORS)}. Default: all.")
    ] = None,
    policy: Policy = None,
    monitor: MonitorAt = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Run core actors against an existing NATS, which must flush each write to disk.

    It refuses a version of nats-server that can lose an accepted call.
    Run any number of copies, in any order. An executor keeps its index, a cache, in TOOLBUS_DIR (default ./.toolbus).
    """
    names = list(dict.fromkeys(actors or ACTORS))

    async def start(service: Service) -> str:
        credentials = load_credentials("core", url, creds)
        core = Core(credentials, load_settings(), data_dir(), names, policy, must_flush=True, remember_policy=True)
        tune_memory()
        await (await service.tasks()).start(core.run)
        if "executor" in names:
            await service.report_on_bus(credentials)
        return ", ".join(names)

    run_service(start, monitor)
