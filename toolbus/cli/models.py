"""`toolbus models`: the models that calls to a capability can reach."""

import math

import msgspec
import typer

from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.tables import cell, print_table
from toolbus.cli.terminal import as_json, note
from toolbus_contracts.models.specs import ModelInfo

app = typer.Typer()


@app.command()
def models(json: Json = False, url: Url = None, creds: Creds = None) -> None:
    """List the live models, best rank first."""
    found = with_bus(url, creds, lambda bus: bus.models())
    if json:
        print(as_json(msgspec.to_builtins(found)))
    elif found:
        headings = ["MODEL", "CAPABILITIES", "RANK", "TIER", "TAGS", "WORKER", "COPIES", "RUNNING", "HEALTH"]
        print_table(headings, map(_row, found))
    else:
        note("No live models. A worker offers one with add_model.")


def _row(info: ModelInfo) -> list[object]:
    spec = info.envelope
    trouble = f"cooling for {math.ceil(info.cooling_for)} s" if info.cooling_for else "not answering"
    health = cell("healthy", "green") if info.healthy else cell(trouble, "red")
    labels = [",".join(spec.capabilities), spec.rank, spec.tier, ",".join(spec.tags)]
    return [spec.name, *labels, info.worker, info.copies, info.running, health]
