"""Running counts of outcomes and latencies, kept in the index so that no plot or metric has to scan the calls."""

import bisect
import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from toolbus_actors.executor.store.entries import Entry
from toolbus_actors.executor.store.facts import Facts
from toolbus_actors.executor.store.sql import execute_rows
from toolbus_contracts.errors import CODES, Failure
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import (
    LATENCY_BANDS,
    Activity,
    OutcomeCount,
    Period,
    ReadActivity,
    ReadTotals,
    Tally,
    TotalsPage,
)
from toolbus_contracts.subjects import NO_TOOL
from toolbus_contracts.wire import in_batches

# Rows with a step of 0 are the totals. A band of -1 holds the calls that have no latency.
# The newest ten seconds wait in `latest`, so that a call changes one row and not one for each step.
TABLES = """
CREATE TABLE activity (
    step INTEGER, start INTEGER, tool TEXT, outcome TEXT, code TEXT, band INTEGER, count INTEGER, seconds REAL,
    PRIMARY KEY (step, start, tool, outcome, code, band)
) WITHOUT ROWID;
CREATE TABLE latest (
    start INTEGER, tool TEXT, outcome TEXT, code TEXT, band INTEGER, count INTEGER, seconds REAL,
    PRIMARY KEY (start, tool, outcome, code, band)
) WITHOUT ROWID;
"""
_COLUMNS = "tool, outcome, code, band, count, seconds"
_ADD_UP = "ON CONFLICT DO UPDATE SET count = count + excluded.count, seconds = seconds + excluded.seconds"

# The seconds in a step, and the number of steps.
_STEPS: dict[Period, tuple[int, int]] = {"15m": (10, 90), "1h": (60, 60), "24h": (900, 96), "7d": (7200, 84)}
_SPARE_STEPS = 10

# The types of events that end a call.
OUTCOMES = frozenset(f"call.{name}" for name in ("succeeded", "failed", "denied", "cancelled", "unknown", "refused"))

# The start of its ten seconds, the tool, the outcome, the code and the band; and the latency.
CountedOutcome = tuple[tuple[int, str, str, str, int], float]


def ending_of(entry: Entry, at: float, event: str, facts: Facts) -> CountedOutcome:
    """Tools and codes must stay few, but a model can make up a tool's name, and a tool its codes."""
    call, tool = entry.call, entry.first.tool
    if entry.refusal:
        error: Failure | None = entry.refusal.error
        tool = tool if tool in facts.tools or tool in CAPABILITIES else NO_TOOL
    else:
        error = call.outcome.error if call and call.outcome else None
    code = "" if not error else error.code if error.code in CODES else "tool-error"
    band, seconds = -1, 0.0
    # A flow that slept for a day would hide how fast the bus is. Its children are measured.
    if call and call.attempts and entry.queued_at and not call.flow:
        seconds = max(0, at - entry.queued_at)
        band = bisect.bisect_left(LATENCY_BANDS, seconds)
    return (int(at) // 10 * 10, tool, event.removeprefix("call."), code, band), seconds


def as_coarse_as_shown(endings: Sequence[CountedOutcome]) -> list[CountedOutcome]:
    """For a rebuild. Old endings are shown only in long steps, and so can share few rows."""
    age = time.time() - max((key[0] for key, _ in endings), default=0)
    step = next((step for step, steps in _STEPS.values() if age < step * (steps + _SPARE_STEPS)), _STEPS["7d"][0])
    return [((key[0] // step * step, *key[1:]), seconds) for key, seconds in endings]


def count(db: sqlite3.Connection, endings: Sequence[CountedOutcome]) -> None:
    if not endings:
        return
    sums: dict[tuple[object, ...], list[float]] = {}
    for key, seconds in endings:
        sums.setdefault(key, []).append(seconds)
    rows = [(*key, len(each), sum(each)) for key, each in sums.items()]
    execute_rows(db, f"INSERT INTO latest VALUES {{}} {_ADD_UP}", rows)
    newest = endings[-1][0][0]
    if db.execute("SELECT 1 FROM latest WHERE start < ?1 OR start > ?1 LIMIT 1", (newest,)).fetchone():
        _roll_up(db, newest)


def _roll_up(db: sqlite3.Connection, newest: int) -> None:
    for step in (0, *(step for step, _ in _STEPS.values())):
        # For the totals, the remainder of a division by 0 is NULL.
        db.execute(
            f"INSERT INTO activity SELECT ?1, coalesce(start - start % ?1, 0), {_COLUMNS}"
            f" FROM latest WHERE start != ?2 {_ADD_UP}",
            (step, newest),
        )
    db.execute("DELETE FROM latest WHERE start != ?", (newest,))
    for step, steps in _STEPS.values():
        # By their number and not by their date, so that a clock that is ahead for a while deletes no history.
        db.execute(
            "WITH RECURSIVE back(start) AS (SELECT max(start) FROM activity WHERE step = ?1"
            " UNION ALL SELECT (SELECT max(start) FROM activity WHERE step = ?1 AND start < back.start) FROM back"
            " WHERE start IS NOT NULL LIMIT ?2)"
            " DELETE FROM activity WHERE step = ?1 AND start < (SELECT min(start) FROM back)",
            (step, steps + _SPARE_STEPS),
        )


def read_activity(db: sqlite3.Connection, request: ReadActivity) -> Activity:
    now, (step, steps) = time.time(), _STEPS[request.period]
    first = (int(now) // step - steps + 1) * step
    rows = db.execute(
        "SELECT start, outcome, code, band, sum(count), sum(seconds) FROM ("
        f" SELECT start, {_COLUMNS} FROM activity WHERE step = :step"
        f" UNION ALL SELECT start - start % :step, {_COLUMNS} FROM latest"
        ") WHERE start >= :first AND tool = coalesce(:tool, tool) GROUP BY 1, 2, 3, 4 ORDER BY 1",
        {"step": step, "first": first, "tool": request.tool},
    )
    found = dict(_tallies(rows))
    tallies = [found.get(first + number * step) or _tally(()) for number in range(steps)]
    return Activity(start=first, step=step, at=now, tallies=tallies)


def read_totals(db: sqlite3.Connection, request: ReadTotals) -> TotalsPage:
    rows = db.execute(
        f"SELECT {_COLUMNS} FROM activity WHERE step = 0 AND start = 0 AND tool > :after"
        f" UNION ALL SELECT {_COLUMNS} FROM latest WHERE tool > :after ORDER BY tool",
        {"after": request.after or ""},
    )
    pages = in_batches(_tallies(rows))
    return TotalsPage(tools=next(pages, []), more=next(pages, None) is not None)


def _tallies(rows: Iterable[Sequence[Any]]) -> Iterable[tuple[Any, Tally]]:
    """One tally for each value of the first column."""
    return ((key, _tally(group)) for key, group in itertools.groupby(rows, lambda row: row[0]))


def _tally(rows: Iterable[Sequence[Any]]) -> Tally:
    outcomes: Counter[tuple[str, str]] = Counter()
    latencies, total = [0] * (len(LATENCY_BANDS) + 1), 0.0
    for _, outcome, code, band, count, seconds in rows:
        outcomes[outcome, code] += count
        if band >= 0:
            latencies[band] += count
            total += seconds
    counts = [OutcomeCount(outcome=outcome, code=code, count=count) for (outcome, code), count in outcomes.items()]
    return Tally(outcomes=counts, latencies=latencies, seconds=total)
