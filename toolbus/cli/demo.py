"""`toolbus demo`: the whole product on a small shop."""

import signal

import typer

from toolbus.cli.invoke import run_async
from toolbus.demo.tour import run_tour

app = typer.Typer()


@app.command()
def demo() -> None:
    """See the whole product on a small shop, with nothing to set up.

    It runs in a temporary folder, checks each thing that it claims, and exits with 1 if one is not true.
    """
    # So that SIGTERM too removes the folder.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    run_async(run_tour)
