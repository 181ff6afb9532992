"""Running counts of outcomes and latencies, kept in the index so that no plot or metric has to scan the calls."""

import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from toolbus_contracts.errors import CODES
from toolbus_contracts.lifecycle.records import Pruned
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

_BAND = " ".join(f"WHEN seconds <= {limit} THEN {band}" for band, limit in enumerate(LATENCY_BANDS))
# Tools and codes must stay few, but a model can make up a tool's name, and a tool its codes.
# An `unknown` call that is settled later has been timed already.
_COUNT_NEW = f"""
WITH ended AS MATERIALIZED (
    SELECT
        CAST(at / 10 AS INTEGER) * 10 AS start,
        CASE WHEN NOT refused OR tool IN {tuple(CAPABILITIES)}
            OR EXISTS (SELECT 1 FROM facts WHERE name > 'tool ' || tool || ' ' AND name < 'tool ' || tool || '!')
            THEN tool ELSE '{NO_TOOL}' END AS tool,
        substr(events, 6) AS outcome,
        CASE WHEN events = 'call.succeeded' THEN '' WHEN events = 'call.unknown' THEN 'outcome-unknown'
            WHEN code IN {tuple(CODES)} THEN code ELSE 'tool-error' END AS code,
        CASE WHEN attempts THEN max(0, at - (
            SELECT CASE WHEN NOT max(events = 'call.unknown') THEN min(at) FILTER (WHERE events GLOB '*.queued') END
            FROM records AS earlier WHERE earlier.call = records.call AND earlier.position < records.position
        )) END AS seconds
    FROM records CROSS JOIN calls ON calls.position = call
    WHERE records.position > ?
        AND events IN ('call.succeeded', 'call.failed', 'call.denied', 'call.cancelled', 'call.unknown', 'call.refused')
)
INSERT INTO latest
SELECT start, tool, outcome, code, CASE WHEN seconds IS NULL THEN -1 {_BAND} ELSE {len(LATENCY_BANDS)} END,
    1, coalesce(seconds, 0)
FROM ended WHERE true {_ADD_UP}
"""


def count_new(db: sqlite3.Connection, after: int) -> None:
    """Add the outcomes among the records after that position, in the transaction that wrote them."""
    db.execute(_COUNT_NEW, (after,))
    oldest, newest = db.execute("SELECT (SELECT min(start) FROM latest), (SELECT max(start) FROM latest)").fetchone()
    if oldest != newest:
        _roll_up(db, newest)


def _roll_up(db: sqlite3.Connection, before: int) -> None:
    # For the totals, the remainder of a division by 0 is NULL.
    db.executemany(
        f"INSERT INTO activity SELECT :step, coalesce(start - start % :step, 0), {_COLUMNS}"
        f" FROM latest WHERE start < :before {_ADD_UP}",
        [{"step": step, "before": before} for step in (0, *(step for step, _ in _STEPS.values()))],
    )
    db.execute("DELETE FROM latest WHERE start < ?", (before,))
    now = time.time()
    db.executemany(
        "DELETE FROM activity WHERE step = ? AND start < ?",
        [(step, now - step * steps) for step, steps in _STEPS.values()],
    )


def read_activity(db: sqlite3.Connection, _pruned: Pruned, request: ReadActivity) -> Activity:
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


def read_totals(db: sqlite3.Connection, _pruned: Pruned, request: ReadTotals) -> TotalsPage:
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
