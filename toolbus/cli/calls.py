"""`toolbus calls`: the list of calls, one call's history, and the audit trail."""

import re
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, get_args

import typer

from toolbus.cli.history import history_json, print_history
from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.tables import cell, local_time, print_table, state_cell
from toolbus.cli.terminal import note
from toolbus_actors.client.bus import Bus, History
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.errors import CallNotFound, ConfigError, Forbidden, State
from toolbus_contracts.queries import CallSummary

app = typer.Typer()

_TABLE_ROWS = 50
_PAGE_CALLS = 1000
# A history can hold megabytes, so only this many are in memory at once.
_HISTORIES_AT_ONCE = 32


def _filter(text: str) -> Any:
    return typer.Option(help=text, metavar="TEXT", rich_help_panel="Filters")


@app.command()
def calls(
    call_id: Annotated[
        str | None, typer.Argument(metavar="CALL_ID", help="Show this call's history, with input and raw errors.")
    ] = None,
    app: Annotated[str | None, _filter("Only this app's.")] = None,
    principal: Annotated[str | None, _filter("Only this end user's.")] = None,
    session: Annotated[str | None, _filter("Only this session's.")] = None,
    tool: Annotated[str | None, _filter("Only this tool's.")] = None,
    parent: Annotated[str | None, _filter("Only the calls that this flow has made.")] = None,
    once: Annotated[str | None, _filter("Only those with this business id.")] = None,
    lane: Annotated[str | None, _filter("Only those in this lane.")] = None,
    state: Annotated[State | None, _filter(f"Only those now in this state: {', '.join(get_args(State))}.")] = None,
    before: Annotated[str | None, _filter("Only those older than this cursor, which a full list ends with.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"Default: {_TABLE_ROWS}, or with --json all.")
    ] = None,
    json: Json = False,
    records: Annotated[
        bool, typer.Option(help="Whether --json gives each call's records, which needs an operator's credentials.")
    ] = True,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """List calls and refusals, newest first, or show one call's history. A flow's steps are shown as a tree.

    --json exports the audit trail: a line for each call with its records, which hold inputs, outputs and raw errors.
    """
    filters: dict[str, Any] = {"app": app, "principal": principal, "session": session, "tool": tool, "state": state}
    filters |= {"parent": parent, "once": once, "lane": lane}
    if before is not None and not re.fullmatch("[0-9]{1,18}", before):
        raise ConfigError("--before takes the cursor that a full list ends with, which is a number.")
    if call_id is not None:
        if any([*filters.values(), before, limit]):
            raise ConfigError("Give a call's id or filters, not both.")
        with_bus(url, creds, partial(_show, call_id=call_id, json=json, records=records))
    elif json:
        with_bus(url, creds, partial(_export, filters=filters, before=before, limit=limit, records=records))
    else:
        rows = limit or _TABLE_ROWS
        found = with_bus(url, creds, lambda bus: bus.calls(**filters, before=before, limit=rows + 1))
        if found:
            headings = ["CALL", "TIME", "TOOL", "STATE", "CODE", "APP", "PRINCIPAL", "SESSION"]
            print_table(headings, map(_row, found[:rows]))
        else:
            note("No calls match." if any([*filters.values(), before]) else "No calls yet.")
        if len(found) > rows:
            note(f"There are older calls. For those, add: --before {found[rows - 1].cursor}")


async def _show(bus: Bus, call_id: str, json: bool, records: bool) -> None:
    history = await bus.history(call_id)
    if json:
        print(history_json(history.call, history.records if records else None))
    else:
        await print_history(bus, history)


def _row(call: CallSummary) -> list[object]:
    names = [cell(name, longest=24) for name in (call.app, call.principal, call.session)]
    tool = cell(call.tool, longest=63)
    return [call.call_id, local_time(call.created_at), tool, state_cell(call.state), call.code, *names]


async def _export(bus: Bus, filters: dict[str, Any], before: str | None, limit: int | None, records: bool) -> None:
    left = limit or sys.maxsize
    while left and (page := await bus.calls(**filters, before=before, limit=min(left, _PAGE_CALLS))):
        for start in range(0, len(page), _HISTORIES_AT_ONCE):
            batch = page[start : start + _HISTORIES_AT_ONCE]
            for call, kept in await _histories(bus, batch) if records else [(call, None) for call in batch]:
                print(history_json(call, kept))
        left, before = left - len(page), page[-1].cursor


async def _histories(bus: Bus, batch: list[CallSummary]) -> list[History]:
    found: dict[str, History] = {}

    async def fetch(call_id: str) -> None:
        # It may have been pruned since it was listed.
        with suppress(CallNotFound):
            found[call_id] = await bus.history(call_id)

    try:
        async with task_group() as tasks:
            for call in batch:
                tasks.start_soon(fetch, call.call_id)
    except Forbidden:
        raise Forbidden("Only operators may read a call's records. Add --no-records to export the rest.") from None
    return [found[call.call_id] for call in batch if call.call_id in found]
