"""Which calls are kept, and where the journal is cut next.

A call is kept while it is unfinished or `unknown`, for the retention after that, as long as its parent is kept, and as
long as a later call that names it is kept. That rule is here and nowhere else: it decides what pruning copies, and
everything else takes a call for kept if the journal still holds it.
"""

import json
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from toolbus_actors.executor.store.ledger import MARK_EVERY
from toolbus_actors.executor.store.tables import Mark
from toolbus_contracts import keys

_MOST_DROPPED = 10_000
_CANDIDATE = "SELECT position, app, iif(holds_once, once, NULL), done, parent FROM calls"


class PruningStep(NamedTuple):
    """Cut the journal at a mark, once the calls in `carried` have been copied."""

    cut: Mark
    carried: list[int]
    # Compressed, as the index holds them.
    carried_bytes: int
    # Calls whose time is over, although their latest copy lies after the cut.
    dropped: list[int]
    # All calls that go, and the business ids that they hold.
    gone: set[int]
    business_ids: list[bytes]
    # Whether more can be pruned at once.
    more: bool


class _Keeping:
    """Answers whether a call is kept, when those that were done before an age have had their time."""

    def __init__(self, db: sqlite3.Connection, before: float) -> None:
        self._db, self._before = db, before
        self._known: dict[int, bool] = {}
        self._any_named = db.execute("SELECT 1 FROM calls WHERE after != 0 LIMIT 1").fetchone() is not None

    def in_its_time(self, done: float) -> bool:
        return not done or done >= self._before

    def is_kept(self, position: int, done: float, parent: str) -> bool:
        if self.in_its_time(done) or not (parent or self._any_named):
            return self.in_its_time(done)
        # A search for a keeper that is in its time. It remembers its paths, since a conversation can be long.
        came_from: dict[int, int] = {position: 0}
        stack = [(position, done, parent)]
        while stack:
            call, done, parent = stack.pop()
            if self.in_its_time(done) or self._known.get(call):
                while call:
                    self._known[call], call = True, came_from[call]
                return True
            if call not in self._known:
                for keeper in self._keepers(call, parent):
                    if keeper[0] not in came_from:
                        came_from[keeper[0]] = call
                        stack.append(keeper)
        self._known.update(dict.fromkeys(came_from, False))
        return False

    def _keepers(self, call: int, parent: str) -> Iterator[tuple[int, float, str]]:
        return self._db.execute(
            "SELECT position, done, parent FROM calls WHERE position = ?"
            " UNION ALL SELECT position, done, parent FROM calls WHERE after = ? AND after != 0",
            (keys.position_of(parent) or 0, call),
        )


def plan(db: sqlite3.Connection, cut: int, before: float, through: int, step_bytes: float) -> PruningStep | None:
    """The next step from the present cut, or None if nothing is due.

    Calls that were done before the age `before` have had their time. Whatever its age, the journal is also to lose
    everything up to the position `through`.
    """
    marks = (Mark(*row) for row in db.execute("SELECT * FROM marks WHERE position >= ? ORDER BY position", (cut,)))
    if (start := next(marks, None)) is None:
        return None

    def is_due(mark: Mark) -> bool:
        """Whether the commits from this mark to the next can go."""
        return mark.age < before - MARK_EVERY or mark.position <= through

    end, more = start, False
    while is_due(end) and not more and (following := next(marks, None)):
        end = following
        more = is_due(end) and end.bytes_before - start.bytes_before > step_bytes
    keeping = _Keeping(db, before)
    carried, dropped, business_ids, gone = [], [], [], set()
    bounds = {"cut": cut, "end": end.position, "before": before}
    for goes_with_cut, query in (
        (True, f"{_CANDIDATE} WHERE position >= :cut AND position < :end AND carried = 0"),
        (True, f"{_CANDIDATE} INDEXED BY calls_by_carried WHERE carried != 0 AND carried < :end"),
        (
            False,
            f"{_CANDIDATE} INDEXED BY calls_carried_by_done"
            " WHERE carried != 0 AND carried >= :end AND done > 0 AND done < :before",
        ),
    ):
        for position, app, once, done, parent in db.execute(query, bounds):
            if keeping.is_kept(position, done, parent):
                carried += [position] if goes_with_cut else []
                continue
            gone.add(position)
            business_ids += [] if once is None else [keys.business_id(app, once)]
            dropped += [] if goes_with_cut else [position]
            if len(dropped) == _MOST_DROPPED:
                more = True
                break
    if end == start and not gone:
        return None
    (size,) = db.execute(
        "WITH carried AS (SELECT value FROM json_each(?))"
        " SELECT total(length(body)) FROM parts WHERE position IN carried OR (call IN carried AND call != 0)",
        (json.dumps(carried),),
    ).fetchone()
    return PruningStep(end, carried, int(size), dropped, gone, business_ids, more)


def young_withdrawals(db: sqlite3.Connection, position: int, since: float) -> list[bytes]:
    """The records of those before a position that were written since an age."""
    query = "SELECT body FROM facts WHERE name GLOB 'withdrawn *' AND position < ? AND age >= ?"
    return [body for (body,) in db.execute(query, (position, since))]
