"""`toolbus redeliver`: give a handler the events that were set aside."""

from typing import Annotated

import typer

from toolbus.cli.options import Creds, Url
from toolbus.cli.results import with_bus
from toolbus.cli.terminal import one_line
from toolbus_actors.client.bus import Bus
from toolbus_contracts.errors import RequestRejected

app = typer.Typer()


@app.command()
def redeliver(
    handler: Annotated[
        str, typer.Argument(metavar="WORKER:NAME", help="A durable handler, as `toolbus doctor` names it.")
    ],
    call: Annotated[str | None, typer.Option(metavar="CALL_ID", help="Only the events of this call.")] = None,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Have the events that a handler failed on for a day, and that were set aside, delivered to it again."""

    async def work(bus: Bus) -> None:
        known = {f"{each.worker}:{each.handler}": each for each in (await bus.status()).handlers}
        if handler not in known:
            there = ", ".join(sorted(known)[:20]) or "none"
            raise RequestRejected(f"There is no handler {handler!r}. Handlers: {there}.")
        count = await bus.redeliver(known[handler].worker, known[handler].handler, call_id=call)
        print(one_line(f"Events that {handler} gets again: {count:,}."))

    with_bus(url, creds, work)
