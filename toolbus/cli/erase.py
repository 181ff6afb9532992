"""`toolbus erase`: remove all that the bus holds about one person."""

from typing import Annotated

import typer

from toolbus.cli.decisions import By, name_of
from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.terminal import as_json
from toolbus_actors.client.bus import Bus

app = typer.Typer()


@app.command()
def erase(
    principal: Annotated[str, typer.Argument(metavar="PRINCIPAL", help="The person, exactly as the app names them.")],
    by: By = None,
    app_name: Annotated[
        str | None, typer.Option("--app", metavar="APP", help="Whose principal it is. An operator must name it.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return when the bytes have left every file. That rewrites the journal.")
    ] = False,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Erase a principal's calls and artifacts, and cancel those that are unfinished. This cannot be undone.

    They are out of sight at once, and leave every file within 24 hours. Their keys still prevent a second run.
    """

    async def work(bus: Bus) -> None:
        erasure = await bus.erase(principal=principal, by=name_of(by), app=app_name, wait=wait)
        if json:
            print(as_json({name: getattr(erasure, name) for name in ("calls", "artifacts", "unfinished", "unknown")}))
            return
        print(f"Erased calls: {erasure.calls:,}. Erased artifacts: {erasure.artifacts:,}.")
        for call_id in erasure.unfinished:
            print(f"{call_id} has been cancelled, and goes when it ends.")
        for call_id in erasure.unknown:
            print(f"{call_id} is unknown, and goes when it is resolved: toolbus resolve {call_id}")

    with_bus(url, creds, work)
