import itertools
import random

import pytest

from toolbus_actors.executor.store import queries
from toolbus_actors.executor.store.index import open_index
from toolbus_contracts.lifecycle.records import Pruned
from toolbus_contracts.queries import ListCalls

VALUES = {
    "app": ["shop", "mail"],
    "principal": ["ada", "grace"],
    "session": ["one", "two"],
    "tool": ["read", "write"],
    "state": ["succeeded", "failed"],
}


@pytest.mark.parametrize("rare_below", [0, 100, 10_000], ids=["all common", "mixed", "all rare"])
def test_every_combination_of_filters_pages_through_exactly_its_calls(tmp_path, monkeypatch, rare_below):
    monkeypatch.setattr(queries, "_RARE_BELOW", rare_below)
    chance = random.Random(1)
    calls = [
        {"position": position} | {column: chance.choices(among, [3, 1])[0] for column, among in VALUES.items()}
        for position in range(300, 0, -1)
    ]
    pruned = Pruned(at=0, before=20, position=30)
    kept = [call for call in calls if call["position"] >= 20]
    with open_index(tmp_path) as index:
        index.db.executemany(
            f"INSERT INTO calls (position, done_at, {', '.join(VALUES)})"
            f" VALUES (:position, :position, :{', :'.join(VALUES)})",
            calls,
        )
        for choice in itertools.product(*([None, *among] for among in VALUES.values())):
            filters = {column: value for column, value in zip(VALUES, choice, strict=True) if value}
            found, more = [], True
            while more:
                request = ListCalls(**filters, before=found[-1] if found else None, limit=17)
                page = queries.list_calls(index.db, pruned, request)
                found, more = found + [call.cursor for call in page.calls], page.more
            assert found == [str(call["position"]) for call in kept if filters.items() <= call.items()], filters
