"""`toolbus demo`: the whole product on a small shop."""

from functools import partial
from typing import Annotated

import typer

from toolbus.cli.invoke import clean_up_on_sigterm, run_async
from toolbus.cli.service import run_service
from toolbus.demo.tour import run_tour
from toolbus_contracts.errors import ConfigError

app = typer.Typer()


@app.command()
def demo(
    web: Annotated[bool, typer.Option("--web", help="Serve a shop assistant for a browser, on loopback.")] = False,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="With --web. Default: a free one.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="With --web: a real model, such as openai:gpt-6-luna, in place of the scripted one."
        ),
    ] = None,
) -> None:
    """See the whole product on a small shop, with nothing to set up.

    It runs in a temporary folder, checks each thing that it claims, and exits with 1 if one is not true.
    """
    if web:
        from toolbus.demo.web.serve import start_shop

        run_service(partial(start_shop, port=port or 0, model=model))
        return
    if port is not None or model is not None:
        raise ConfigError("--port and --model go only with --web.")
    clean_up_on_sigterm()
    run_async(run_tour)
