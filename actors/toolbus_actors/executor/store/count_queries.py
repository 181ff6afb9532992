"""Finding the fullest counts of a limit, among however many there are."""

import heapq
import sqlite3
from decimal import Decimal

from toolbus_actors.executor.store.counts import COUNT_ID_BYTES, decode_page
from toolbus_contracts.limits import ZERO

_END = b"\xff" * 64
# A head's fifth field is the count's total when it was written, which can only have fallen since.
_HEADS = (
    "SELECT key, json_extract(CAST(value AS TEXT), '$[4]') AS bound FROM memos"
    " WHERE key >= ? AND key < ? AND length(key) = ? AND until > ? ORDER BY bound DESC"
)


def fullest(db: sqlite3.Connection, prefix: bytes, window: float, now: float, age: float, top: int) -> list[bytes]:
    """The ids of the fullest counts that start with the prefix, the fullest first."""
    best: list[tuple[Decimal, bytes]] = []
    for count, bound in db.execute(_HEADS, (prefix, prefix + _END, COUNT_ID_BYTES, age)):
        if not bound or (len(best) == top and float(best[0][0]) >= bound):
            break
        pages = db.execute("SELECT value FROM memos WHERE key >= ? AND key < ?", (count, count + _END))
        slices = (each for (page,) in pages for each in decode_page(page).slices)
        if total := sum((each.amount for each in slices if not each.has_left(window, now, age)), ZERO):
            (heapq.heappushpop if len(best) == top else heapq.heappush)(best, (total, count))
    return [count for _, count in sorted(best, reverse=True)]
