"""Writing many rows from a thread."""

import itertools
import sqlite3
from collections.abc import Sequence

# Times the widest table's columns, this is below SQLite's limit of 32,766 values in a statement.
_MOST_ROWS = 1024


def execute_rows(db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]) -> None:
    """Run a statement whose `{}` stands for rows of values.

    `executemany` takes Python's lock again after each row, and a busy event loop makes it wait each time. The counts
    here are powers of two, so that few statements need to be prepared.
    """
    start = 0
    while left := len(rows) - start:
        count = min(1 << (left.bit_length() - 1), _MOST_ROWS)
        slots = ",".join([f"({','.join('?' * len(rows[0]))})"] * count)
        db.execute(statement.format(slots), list(itertools.chain.from_iterable(rows[start : start + count])))
        start += count
