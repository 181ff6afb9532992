"""`toolbus tools`: what the bus can run."""

from typing import Annotated

import msgspec
import typer

from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.tables import cell, print_table
from toolbus.cli.terminal import as_json, block, note
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.queries import ToolInfo

app = typer.Typer()


@app.command()
def tools(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Show this tool, with its schemas.")] = None,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """List the tools with their workers and queues, or show one. Only operators see the size of a queue."""
    found = with_bus(url, creds, lambda bus: bus.tools(None if name is None else [name]))
    if name is not None and not found:
        raise RequestRejected(f"No worker has registered a tool named {name!r}. See toolbus tools.")
    if json:
        print(as_json(msgspec.to_builtins(found if name is None else found[0])))
    elif name is not None:
        _show(found[0])
    elif found:
        headings = ["TOOL", "EFFECT", "WORKER", "COPIES", "PARKED", "QUEUED", "RUNNING", "DESCRIPTION"]
        print_table(headings, map(_row, found))
    else:
        note("No tools yet. Start a worker with: toolbus worker FILE.py")


def _row(info: ToolInfo) -> list[object]:
    copies = cell(info.copies, "" if info.copies else "red")
    summary = cell(info.spec.description.partition("\n")[0], longest=60)
    return [info.spec.name, info.spec.effect, info.worker, copies, info.parked, info.queued, info.running, summary]


def _show(info: ToolInfo) -> None:
    spec = info.spec
    facts = {
        "tool": spec.name,
        "description": spec.description,
        "effect": f"{spec.effect}, {'repeatable' if spec.repeatable else 'not repeatable'}",
        "worker": f"{info.worker}, copies up: {info.copies}",
        "timeout": spec.timeout and f"{spec.timeout:g} s",
        "lane": spec.lane,
        "once": spec.once,
        "input": as_json(spec.input_schema, indent=2),
        "output": spec.output_schema and as_json(spec.output_schema, indent=2),
    }
    for label, value in facts.items():
        if value:
            print(f"{label:<13}{block(str(value), ' ' * 13)}")
