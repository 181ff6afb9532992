"""`toolbus retire`: remove tools and handlers that are gone from the code."""

from typing import Annotated

import typer

from toolbus.cli.options import Creds, Url
from toolbus.cli.results import with_bus
from toolbus.cli.terminal import note
from toolbus_actors.client.bus import Bus
from toolbus_contracts.errors import ConfigError, RequestRejected

app = typer.Typer()


@app.command()
def retire(
    tools: Annotated[list[str] | None, typer.Argument(metavar="TOOL...", help="As `toolbus tools` lists them.")] = None,
    handlers: Annotated[
        list[str] | None,
        typer.Option(
            "--handler", metavar="WORKER:NAME", help="A durable handler, as `toolbus doctor` names it; repeat it."
        ),
    ] = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Take tools or handlers that are gone from the code out of the catalog. Past calls and their keys stay.

    It is refused while a live worker has one, or while a tool has calls that are unfinished or `unknown`.
    """
    if not tools and not handlers:
        raise ConfigError("Name a tool, or a handler with --handler WORKER:NAME. See toolbus retire --help.")

    async def work(bus: Bus) -> None:
        # A misspelt name stops the command before anything has changed.
        known_handlers = {f"{each.worker}:{each.handler}": each for each in (await bus.status()).handlers}
        known_tools = {each.spec.name for each in await bus.tools()}
        if missing := set(tools or ()) - known_tools:
            raise RequestRejected(f"The catalog has no tool named {min(missing)!r}. See toolbus tools.")
        if missing := set(handlers or ()) - known_handlers.keys():
            there = ", ".join(sorted(known_handlers)[:20]) or "none"
            raise RequestRejected(f"There is no handler {min(missing)!r}. Handlers: {there}.")
        for tool in dict.fromkeys(tools or ()):
            await bus.retire_tool(tool)
            note(f"Retired the tool {tool}.")
        for name in dict.fromkeys(handlers or ()):
            await bus.retire_handler(known_handlers[name].worker, known_handlers[name].handler)
            note(f"Retired the handler {name}.")

    with_bus(url, creds, work)
