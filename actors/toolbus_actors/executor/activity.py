"""Running counts of outcomes and latencies, kept in the index so that no plot or metric has to scan the calls."""

import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from toolbus_contracts.capabilities import CAPABILITIES
from toolbus_contracts.errors import CODES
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
from toolbus_contracts.records import Pruned
from toolbus_contracts.subjects import NO_TOOL
from toolbus_contracts.wire import in_batches

# Rows with a step of 0 are the totals. A band of -1 holds the calls that have no latency.
TABLE = """
CREATE TABLE activity (
    step INTEGER, start INTEGER, tool TEXT, outcome TEXT, code TEXT, band INTEGER, count INTEGER, seconds REAL,
    PRIMARY KEY (step, start, tool, outcome, code, band)
) WITHOUT ROWID;
"""

# The seconds in a step, and the number of steps.
_STEPS: dict[Period, tuple[int, int]] = {"15m": (10, 90), "1h": (60, 60), "24h": (900, 96), "7d": (7200, 84)}

_BAND = " ".join(f"WHEN seconds <= {limit} THEN {band}" for band, limit in enumerate(LATENCY_BANDS))
# Tools and codes must stay few, but a model can make up a tool's name, and a tool its codes.
# An `unknown` call that is settled later has been timed already.
_NEW_OUTCOMES = f"""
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
SELECT start, tool, outcome, code, CASE WHEN seconds IS NULL THEN -1 {_BAND} ELSE {len(LATENCY_BANDS)} END,
    count(*), total(seconds)
FROM ended GROUP BY 1, 2, 3, 4, 5
"""


def count_new(db: sqlite3.Connection, after: int) -> None:
    """Add the outcomes among the records after that position, in the transaction that wrote them."""
    if not (groups := db.execute(_NEW_OUTCOMES, (after,)).fetchall()):
        return
    rows = [(step, start - start % step, *rest) for step, _ in _STEPS.values() for start, *rest in groups]
    db.executemany(
        "INSERT INTO activity VALUES (?,?,?,?,?,?,?,?)"
        " ON CONFLICT DO UPDATE SET count = count + excluded.count, seconds = seconds + excluded.seconds",
        rows + [(0, 0, *rest) for _, *rest in groups],
    )
    now = time.time()
    db.executemany(
        "DELETE FROM activity WHERE step = ? AND start < ?",
        [(step, now - step * steps) for step, steps in _STEPS.values()],
    )


def read_activity(db: sqlite3.Connection, _pruned: Pruned, request: ReadActivity) -> Activity:
    now, (step, steps) = time.time(), _STEPS[request.period]
    first = (int(now) // step - steps + 1) * step
    rows = db.execute(
        "SELECT start, outcome, code, band, sum(count), sum(seconds) FROM activity"
        " WHERE step = ? AND start >= ? AND tool = coalesce(?, tool) GROUP BY 1, 2, 3, 4 ORDER BY 1",
        (step, first, request.tool),
    )
    found = dict(_tallies(rows))
    tallies = [found.get(first + number * step) or _tally(()) for number in range(steps)]
    return Activity(start=first, step=step, at=now, tallies=tallies)


def read_totals(db: sqlite3.Connection, _pruned: Pruned, request: ReadTotals) -> TotalsPage:
    rows = db.execute(
        "SELECT tool, outcome, code, band, count, seconds FROM activity"
        " WHERE step = 0 AND start = 0 AND tool > ? ORDER BY tool",
        (request.after or "",),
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
