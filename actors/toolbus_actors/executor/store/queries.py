"""Queries over the index. Each runs in a thread on a snapshot, off the path of a call."""

import itertools
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import anyio.to_thread
import msgspec

from toolbus_actors.executor.store.index import Row
from toolbus_actors.executor.store.ledger import Ledger, decode_call_record
from toolbus_contracts import keys
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.events import EVENTS_PER_RECORD, CallEvent, EventNote, EventPage, ReadEvents, events_of
from toolbus_contracts.lifecycle.records import Pruned
from toolbus_contracts.queries import CallPage, CallSummary, HistoryPage, ListCalls, ReadHistory
from toolbus_contracts.wire import in_batches

T = TypeVar("T")

_SUMMARY = (
    "position, call_id, app, principal, session, tool, key, state, created_at, finished_at, code, approver, attempts,"
    " refused, parent"
)
_KEPT = "(done_at IS NULL OR done_at >= ? OR calls.position >= ?)"
# Each column with an index, and what a query must say for SQLite to use it.
_INDEXED = {"parent": "", "session": "", "principal": "", "state": " AND state != 'succeeded'", "tool": "", "app": ""}
_RARE_BELOW = 10_000
_SCAN_RECORDS = 50_000
_PAGE_RECORDS = 500


class Queries:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._threads = anyio.CapacityLimiter(4)

    async def run(self, query: Callable[..., T], *args: Any) -> T:
        """Call `query(db, pruned, *args)` on all that is stored by now."""
        self._ledger.flush()
        pruned = self._ledger.facts.pruned

        def on_snapshot() -> T:
            with self._ledger.index.snapshot() as db:
                return query(db, pruned, *args)

        return await anyio.to_thread.run_sync(on_snapshot, limiter=self._threads)


def _summary(row: Row) -> CallSummary:
    values: Row = (str(row[0]), *row[1:-2], bool(row[-2]), row[-1])
    return CallSummary(**dict(zip(CallSummary.__struct_fields__, values, strict=True)))


def _equal_to(request: Any, *columns: str) -> tuple[str, list[str]]:
    given = {column: value for column in columns if (value := getattr(request, column)) is not None}
    return "".join(f" AND calls.{column} = ?" for column in given), list(given.values())


def _positions(column: str) -> str:
    """A query for the calls with a value in that column, before a position. It reads only the index."""
    using = f"INDEXED BY calls_by_{column}"
    return f"SELECT position FROM calls {using} WHERE {column} = ? AND position < ?{_INDEXED[column]}"


def _candidates(db: sqlite3.Connection, request: ListCalls) -> sqlite3.Cursor:
    """Positions of calls that may match, newest first. SQLite has no statistics here to choose an index by."""
    before = int(request.before or 2**62)
    given = {column: value for column in _INDEXED if (value := getattr(request, column)) is not None}
    if request.state == "succeeded":
        del given["state"]
    if not given:
        return db.execute("SELECT position FROM calls WHERE position < ? ORDER BY 1 DESC", (before,))
    # One rare value is enough to go by. Common ones may never meet, which only their indexes can tell quickly.
    for column, value in given.items() if len(given) > 1 else ():
        if not db.execute(f"{_positions(column)} LIMIT 1 OFFSET ?", (value, before, _RARE_BELOW)).fetchone():
            given = {column: value}
            break
    values = [each for value in given.values() for each in (value, before)]
    return db.execute(" INTERSECT ".join(map(_positions, given)) + " ORDER BY 1 DESC", values)


def _matches(db: sqlite3.Connection, pruned: Pruned, request: ListCalls) -> Iterator[Row]:
    filters, values = _equal_to(request, *_INDEXED)
    candidates, batch_size = _candidates(db, request), request.limit
    while batch := [position for (position,) in candidates.fetchmany(batch_size)]:
        yield from db.execute(
            f"SELECT {_SUMMARY} FROM calls NOT INDEXED WHERE position IN (SELECT value FROM json_each(?))"
            f" AND {_KEPT}{filters} ORDER BY position DESC",
            (msgspec.json.encode(batch).decode(), pruned.before, pruned.position, *values),
        )
        batch_size = 1000


def list_calls(db: sqlite3.Connection, pruned: Pruned, request: ListCalls) -> CallPage:
    rows = itertools.islice(_matches(db, pruned, request), request.limit)
    pages = in_batches(map(_summary, rows))
    calls = next(pages, [])
    return CallPage(calls=calls, more=len(calls) == request.limit or next(pages, None) is not None)


def count_unknown(db: sqlite3.Connection, _pruned: Pruned) -> int:
    (count,) = db.execute("SELECT count(*) FROM calls WHERE state = 'unknown' AND state != 'succeeded'").fetchone()
    return int(count)


def read_history(db: sqlite3.Connection, pruned: Pruned, request: ReadHistory) -> HistoryPage:
    position = keys.position_of(request.call_id)
    row = db.execute(
        f"SELECT {_SUMMARY} FROM calls WHERE position = ? AND call_id = ? AND {_KEPT}",
        (position, request.call_id, pruned.before, pruned.position),
    ).fetchone()
    if row is None:
        raise CallNotFound(f"No call has the id {request.call_id!r}.")
    bodies = db.execute(
        "SELECT body FROM records WHERE call = ? ORDER BY position LIMIT -1 OFFSET ?", (position, request.skip)
    )
    pages = in_batches(decode_call_record(body) for (body,) in bodies)
    return HistoryPage(call=_summary(row), records=next(pages, []), more=next(pages, None) is not None)


def set_aside(db: sqlite3.Connection, _pruned: Pruned, owners: Sequence[str]) -> list[tuple[int, list[str]]]:
    """For each 'worker handler', the number of events set aside and the calls of the latest."""
    found = []
    for owner in owners:
        where = "FROM records INDEXED BY records_set_aside WHERE events = 'set-aside' AND note = ?"
        (count,) = db.execute(f"SELECT count(*) {where}", (owner,)).fetchone()
        latest = db.execute(f"SELECT body {where} ORDER BY position DESC LIMIT 10", (owner,))
        found.append((count, [decode_call_record(body).call_id for (body,) in latest]))
    return found


def read_events(
    db: sqlite3.Connection, _pruned: Pruned, request: ReadEvents, tools: Sequence[str] | None = None
) -> tuple[EventPage, bool]:
    """A page, and whether it reaches the end of what is stored. `tools` is one more filter."""
    (newest,) = db.execute("SELECT position FROM bookmark").fetchone()
    end = (newest + 1) * EVENTS_PER_RECORD - 1
    after = end if request.after is None else int(request.after)
    first, last = (after + 1) // EVENTS_PER_RECORD, newest
    filters, values = _equal_to(request, "app", "principal", "session", "tool", "call_id")
    if tools is not None:
        filters += " AND calls.tool IN (SELECT value FROM json_each(?))"
        values.append(msgspec.json.encode(tools).decode())
    if request.types:
        filters += f" AND ({' OR '.join(['instr(events, ?)'] * len(request.types))})"
        values += request.types
    if request.call_id:
        source = "calls CROSS JOIN records INDEXED BY records_by_call ON call = calls.position"
        filters += f" AND calls.position = {keys.position_of(request.call_id) or 0}"
    elif request.session:
        source = (
            "calls INDEXED BY calls_by_session CROSS JOIN records INDEXED BY records_by_call ON call = calls.position"
        )
        filters += f" AND calls.last >= {first}"
    else:
        source = "records CROSS JOIN calls ON calls.position = call"
        bound = "SELECT position FROM records WHERE position >= ? ORDER BY position LIMIT 1 OFFSET ?"
        (last,) = db.execute(bound, (first, _SCAN_RECORDS)).fetchone() or (newest,)
    rows = db.execute(
        "SELECT records.position, at, events, note, call_id, app, principal, session, tool, key, parent"
        f" FROM {source} WHERE records.position BETWEEN ? AND ? AND events NOT IN ('', 'set-aside'){filters}"
        " ORDER BY records.position LIMIT ?",
        (first, last, *values, _PAGE_RECORDS),
    ).fetchall()
    if len(rows) == _PAGE_RECORDS:
        last = rows[-1][0]
    pages = in_batches(_events(rows, after, request.types))
    events = next(pages, [])
    cursor = int(events[-1].id) if next(pages, None) else max(after, (last + 1) * EVENTS_PER_RECORD - 1)
    return EventPage(events=events, cursor=str(cursor)), cursor >= end


def _events(rows: list[Row], after: int, types: list[str]) -> Iterator[CallEvent]:
    for position, at, names, note, *identity in rows:
        for event in events_of(
            position, at, names.split(), note and msgspec.json.decode(note, type=EventNote), identity
        ):
            if int(event.id) > after and (not types or event.event in types):
                yield event
