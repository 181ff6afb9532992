"""Stored events. They take no room of their own, but are made from the records as they are read."""

import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from toolbus_actors.executor.store.tables import MAX_SPAN, DeliveryRow, name_hash, read_records, unpack
from toolbus_contracts import keys
from toolbus_contracts.events import EVENTS_PER_RECORD, CallEvent, EventPage, ReadEvents, events_of, note_of
from toolbus_contracts.lifecycle.records import AnyCallRecord
from toolbus_contracts.wire import in_batches

# One page ends after this many parts have been looked at or read, or this many bytes of them.
_SCAN_PARTS = 50_000
_PAGE_PARTS = 300
_PAGE_BYTES = 2 * 1024 * 1024
_NAMES = "app, principal, session, tool, key, nullif(parent, '')"


def read_events(
    db: sqlite3.Connection, request: ReadEvents, tools: Sequence[str] | None = None
) -> tuple[EventPage, bool]:
    """A page, and whether it reaches the end of what is stored. `tools` is one more filter."""
    (newest,) = db.execute("SELECT position FROM bookmark").fetchone()
    end = (newest + 1) * EVENTS_PER_RECORD - 1
    after = end if request.after is None else int(request.after)
    first = (after + 1) // EVENTS_PER_RECORD
    parts, last = _parts(db, request, tools, first, newest)
    found: list[CallEvent] = []
    size = 0
    for number, (position, body, *names) in enumerate(parts):
        if position > first and (number >= _PAGE_PARTS or size > _PAGE_BYTES):
            last = position - 1
            break
        size += len(body)
        found += _events(unpack(position, body), names)
    limit = (last + 1) * EVENTS_PER_RECORD - 1
    wanted = (
        event
        for event in sorted(found, key=lambda each: int(each.id))
        if after < int(event.id) <= limit
        and (not request.types or event.event in request.types)
        and request.call_id in (None, event.call_id)
    )
    pages = in_batches(wanted)
    events = next(pages, [])
    cursor = int(events[-1].id) if next(pages, None) else max(after, limit)
    return EventPage(events=events, cursor=str(cursor)), cursor >= end


def _parts(
    db: sqlite3.Connection, request: ReadEvents, tools: Sequence[str] | None, first: int, last: int
) -> tuple[sqlite3.Cursor, int]:
    """The parts that reach position `first`, in order, and the position up to which they are all that match."""
    values: dict[str, object] = {"first": first, "near": first - MAX_SPAN}
    filters = "parts.position >= :near AND parts.position + parts.span >= :first"
    for column in ("app", "principal", "session", "tool"):
        if (value := getattr(request, column)) is not None:
            filters += f" AND {column} = :{column}"
            values[column] = value
    if tools is not None:
        filters += " AND tool IN (SELECT value FROM json_each(:tools))"
        values["tools"] = msgspec.json.encode(tools).decode()
    if request.call_id or request.session:
        if request.call_id:
            own, values["by"] = "position = :by", keys.position_of(request.call_id) or 0
        else:
            own, values["by"] = "session_hash = :by", name_hash(request.session or "")
        filters += (
            " AND parts.position IN ("
            f"WITH own AS (SELECT position FROM calls WHERE {own} AND position + span >= :first)"
            " SELECT position FROM own UNION ALL SELECT position FROM parts WHERE call IN own AND call != 0)"
        )
    else:
        bound = "SELECT position FROM parts WHERE position >= ? ORDER BY position LIMIT 1 OFFSET ?"
        (last,) = db.execute(bound, (first, _SCAN_PARTS)).fetchone() or (last,)
        filters += " AND parts.position <= :last"
        values["last"] = last
    query = (
        f"SELECT parts.position, body, {_NAMES} FROM parts CROSS JOIN calls"
        f" ON calls.position = iif(call, call, parts.position) WHERE {filters} ORDER BY parts.position"
    )
    return db.execute(query, values), last


def _events(records: Iterable[tuple[int, str, AnyCallRecord]], names: Sequence[str | None]) -> Iterator[CallEvent]:
    for at, types, record in records:
        for event in events_of(at, record.at, types.split(), note_of(record), (record.call_id, *names)):
            # A Raw would keep the whole part alive.
            yield msgspec.structs.replace(event, data=event.data.copy())


class Waiting(NamedTuple):
    """An event that is to be tried again."""

    delivery: DeliveryRow
    event: CallEvent


def deliveries(
    db: sqlite3.Connection, worker: str, handler: str, status: str, after: int, call_id: str | None = None
) -> list[DeliveryRow]:
    """The next page of a handler's events that have the status."""
    rows = db.execute(
        "SELECT * FROM deliveries INDEXED BY deliveries_by_status WHERE worker = ? AND handler = ? AND status = ?"
        " AND event_id > ? AND call_id = coalesce(?, call_id) ORDER BY event_id LIMIT ?",
        (worker, handler, status, after, call_id, _PAGE_PARTS),
    )
    return [DeliveryRow(*row) for row in rows]


def waiting_events(
    db: sqlite3.Connection, worker: str, handler: str, after: int, is_due: Callable[[float], bool]
) -> tuple[list[Waiting], int]:
    """Those of the next page that are due, and the id of its last event, or 0 if there was none."""
    page = deliveries(db, worker, handler, "Retrying", after)
    return [Waiting(row, _event_of(db, row)) for row in page if is_due(row.since)], page[-1].event_id if page else 0


def _event_of(db: sqlite3.Connection, row: DeliveryRow) -> CallEvent:
    """Without the event's own id, as in format 1, it is the last of its type before that id."""
    names = db.execute(f"SELECT {_NAMES} FROM calls WHERE position = ?", (row.call,)).fetchone()
    position = row.event_id // EVENTS_PER_RECORD
    for after in (position - 1, 0):
        records = itertools.takewhile(lambda each: each[0] <= position, read_records(db, row.call, after))
        if found := [event for event in _events(records, names) if event.event == row.event]:
            break
    return found[-1]
