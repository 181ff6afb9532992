"""`toolbus limits`: how much of each limit is in use, and who is nearest to it."""

from typing import Annotated

import msgspec
import typer

from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.tables import cell, print_table
from toolbus.cli.terminal import as_json, note
from toolbus_contracts.limits import ZERO, LimitInfo, LimitUse, format_amount
from toolbus_contracts.queries import MOST_COUNTS

app = typer.Typer()

_UNUSED = LimitUse(id="", used=ZERO, running=0, waiting=0)


@app.command()
def limits(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Show only this limit.")] = None,
    per: Annotated[str | None, typer.Option(metavar="TEXT", help="Only the count for this value of `per`.")] = None,
    app: Annotated[str | None, typer.Option(metavar="TEXT", help="Only this app's counts.")] = None,
    top: Annotated[int, typer.Option(min=1, max=MOST_COUNTS, help="How many counts of each limit to show.")] = 5,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Show the limits that are in force, each with its fullest counts."""
    found = with_bus(url, creds, lambda bus: bus.limits(name, per=per, app=app, top=top))
    if json:
        print(as_json(msgspec.to_builtins(found)))
    elif found:
        rows = [_row(limit, use) for limit in found for use in limit.counts or [_UNUSED]]
        print_table(["LIMIT", "APP", "PER", "USED", "RUNNING", "QUEUED", "OVER"], rows)
    else:
        note("No limits. Add a [[limit]] to the policy file.")


def _row(limit: LimitInfo, use: LimitUse) -> list[object]:
    used: object = ""
    if limit.max is not None:
        text = f"{format_amount(use.used)} of {limit.allowance}"
        used = cell(text, "red") if use.used >= limit.max else text
    running = use.running if limit.concurrent is None else f"{use.running} of {limit.concurrent}"
    per = f"(hash {use.id})" if use.per is None and use.app else use.per
    return [limit.name, use.app or "", per or "", used, running, use.waiting, limit.over]
