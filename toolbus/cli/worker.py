"""`toolbus worker`: run the worker that a file or module defines."""

from typing import Annotated

import typer

from toolbus.cli.options import Creds, Url
from toolbus.cli.service import Service, run_service
from toolbus.cli.worker_source import load_worker

app = typer.Typer()


@app.command()
def worker(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="FILE.py, FILE.py:name, module or module:name.")],
    drain: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="The longest wait for running calls when stopping."),
    ] = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Run a worker. It prints `ready` once its tools can be called.

    SIGTERM or Ctrl-C lets running calls finish first. A second signal stops it at once.
    """
    found = load_worker(source)

    async def start(service: Service) -> str:
        await service.enter(found.serve(url, creds, drain=drain))
        served = [*found.tools, *(f"{name} (handler)" for name in found.handlers)]
        return f"worker {found.name} with {', '.join(served)}"

    run_service(start)
