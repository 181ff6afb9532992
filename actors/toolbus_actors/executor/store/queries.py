"""Queries over the index. Each runs in a thread on a snapshot, off the path of a call.

Lists of calls are in listing.py, events in event_queries.py, and counts in activity.py.
"""

import itertools
import math
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import anyio.to_thread
import msgspec

from toolbus_actors.executor.store.ledger import MARK_EVERY, Ledger
from toolbus_actors.executor.store.listing import summary_of
from toolbus_actors.executor.store.tables import read_records
from toolbus_contracts import keys
from toolbus_contracts.core import Named, WhichNamed
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.lifecycle.bus_records import Memo
from toolbus_contracts.queries import HistoryPage, ReadHistory
from toolbus_contracts.wire import in_batches

T = TypeVar("T")


class Queries:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._turns, self._threads = anyio.Semaphore(4), anyio.CapacityLimiter(4)

    async def run(self, query: Callable[..., T], *args: Any) -> T:
        """Call `query(db, *args)` on all that is stored by now."""
        wanted = self._ledger.stored_position

        def on_snapshot() -> T:
            with self._ledger.index.snapshot() as db:
                return query(db, *args)

        # Taken in turn from the start, so that a crowd of readers does not keep the index from being written.
        async with self._turns:
            if self._ledger.index.position < wanted or self._ledger.index.is_deleted:
                await self._ledger.flush()
            return await anyio.to_thread.run_sync(on_snapshot, limiter=self._threads)


def count_unknown(db: sqlite3.Connection, tool: str | None = None) -> int:
    (count,) = db.execute(
        "SELECT count(*) FROM calls INDEXED BY calls_by_state"
        " WHERE state = 'unknown' AND state != 'succeeded' AND tool = coalesce(?, tool)",
        (tool,),
    ).fetchone()
    return int(count)


def read_history(db: sqlite3.Connection, request: ReadHistory) -> HistoryPage:
    position = keys.position_of(request.call_id) or 0
    call = summary_of(db, position)
    if call is None or call.call_id != request.call_id:
        raise CallNotFound(f"No call has the id {request.call_id!r}.")
    pages = in_batches(record for _, _, record in itertools.islice(read_records(db, position), request.skip, None))
    return HistoryPage(call=call, records=next(pages, []), more=next(pages, None) is not None)


def set_aside(db: sqlite3.Connection, handlers: Sequence[tuple[str, str]]) -> list[tuple[int, list[str]]]:
    """For each worker and handler, the number of events set aside and the calls of the latest."""
    found = []
    for handler in handlers:
        where = (
            "FROM deliveries INDEXED BY deliveries_by_status WHERE worker = ? AND handler = ? AND status = 'SetAside'"
        )
        (count,) = db.execute(f"SELECT count(*) {where}", handler).fetchone()
        latest = db.execute(f"SELECT call_id {where} ORDER BY event_id DESC LIMIT 10", handler)
        found.append((count, [call_id for (call_id,) in latest]))
    return found


def named_artifacts(db: sqlite3.Connection, question: WhichNamed) -> Named:
    query = "SELECT 1 FROM named CROSS JOIN calls ON position = call WHERE artifact = ? AND app = ? AND principal = ?"
    named = {each[0] for each in question.artifacts if db.execute(query, each).fetchone()}
    for artifact, call_id in question.stored_by.items():
        if db.execute("SELECT 1 FROM calls WHERE position = ?", (keys.position_of(call_id),)).fetchone():
            named.add(artifact)
    return Named(ids=sorted(named))


def memos(db: sqlite3.Connection, prefix: bytes, after: bytes, limit: int) -> list[Memo]:
    """Those whose keys start with the prefix and come after a key, in order. Some may be past their time."""
    rows = db.execute(
        "SELECT key, until, value FROM memos WHERE key >= ? AND key < ? ORDER BY key LIMIT ?",
        (max(prefix, after + b"\0"), prefix + b"\xff" * 64, limit),
    )
    return [Memo(key=key, until=until, value=msgspec.Raw(value)) for key, until, value in rows]


def age_at(db: sqlite3.Connection, position: int) -> float:
    """An age of the bus by which the record at this position had been written."""
    # A commit that is not marked follows a mark closely. If that mark is pruned, the next one comes after it.
    before = db.execute("SELECT age FROM marks WHERE position <= ? ORDER BY position DESC LIMIT 1", (position,))
    row = before.fetchone() or db.execute("SELECT age FROM marks ORDER BY position LIMIT 1").fetchone()
    return float(row[0]) + MARK_EVERY if row else math.inf
