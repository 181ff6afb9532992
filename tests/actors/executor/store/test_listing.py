import itertools
import json
import random

import pytest
from msgspec import Raw

from tests.actors.executor.store.histories import History
from toolbus_actors.executor.store import listing
from toolbus_contracts.lifecycle.records import Decided
from toolbus_contracts.queries import GLIMPSE_CHARS, ListCalls

VALUES = {
    "app": ["shop", "mail"],
    "principal": ["ada", "grace"],
    "session": ["one", "two"],
    "tool": ["read", "write"],
    "state": ["succeeded", "failed"],
}


async def listed(ledger, limit=17, **filters):
    await ledger.flush()
    found, more = [], True
    with ledger.index.snapshot() as db:
        while more:
            page = listing.list_calls(
                db, ListCalls(**{"before": found[-1].cursor if found else None} | filters, limit=limit)
            )
            found, more = found + page.calls, page.more
    return found


async def ids(ledger, **filters):
    return [call.call_id for call in await listed(ledger, **filters)]


@pytest.mark.parametrize("rare_below", [0, 40, 10_000], ids=["all common", "mixed", "all rare"])
async def test_every_combination_of_filters_pages_through_exactly_its_calls(ledger, monkeypatch, rare_below):
    monkeypatch.setattr(listing, "_RARE_BELOW", rare_below)
    chance, history = random.Random(1), History()
    calls = [{column: chance.choices(among, [3, 1])[0] for column, among in VALUES.items()} for _ in range(100)]
    made = [(history.call(**call), call) for call in calls][::-1]
    history.commit_to(ledger)
    for choice in itertools.product(*([None, *among] for among in VALUES.values())):
        filters = {column: value for column, value in zip(VALUES, choice, strict=True) if value}
        assert await ids(ledger, **filters) == [id for id, call in made if filters.items() <= call.items()], filters


async def test_a_call_is_found_by_parts_of_its_names_in_any_case_and_by_its_date(ledger):
    history = History()
    wanted = history.call("failed", principal="Ada Lovelace", tool="refund", once='["refund:","A-2"]', at=1000)
    other_order = history.call("failed", principal="Ada Lovelace", tool="refund", once="refund:A-3", at=2000)
    foreign = history.call(principal="JÜRGEN Straße", lane='["order:","100%"]', key="k")
    child = history.call(parent=wanted, key="a_b")
    history.call(key="axb")
    history.commit_to(ledger)
    assert await ids(ledger, search="ada lovelace") == [other_order, wanted]
    assert await ids(ledger, search=" LOVE  a-2 ", state="failed") == [wanted]
    assert await ids(ledger, search="refund:a-2") == [wanted]
    assert await ids(ledger, search="jürgen STRASSE") == [foreign]
    assert await ids(ledger, search="%") == await ids(ledger, lane="order:100%") == [foreign]
    assert await ids(ledger, search="a_b") == await ids(ledger, parent=wanted) == [child]
    assert await ids(ledger, search="\\") == []
    assert await ids(ledger, since=1000, until=2000) == await ids(ledger, once="refund:A-2") == [wanted]


async def test_each_line_has_a_glimpse_of_the_input(ledger):
    history = History()
    history.call(input=Raw(b'{"order":"A-2"}'))
    history.call(input=Raw(json.dumps({"note": "😀" * 5000}, ensure_ascii=False).encode()))
    history.commit_to(ledger)
    long, short = [call.glimpse for call in await listed(ledger)]
    assert (short, len(long), long[-2:]) == ('{"order":"A-2"}', GLIMPSE_CHARS, "😀…")


async def test_parked_calls_are_listed_by_expiry_also_from_one_that_has_been_answered(ledger):
    history, chance = History(), random.Random(1)
    parked = sorted((at, history.park(expires_at=at)) for at in chance.choices(range(1, 20), k=50))
    history.call()
    history.commit_to(ledger)
    calls = await listed(ledger, order="expiry")
    assert [(call.expires_at, call.call_id) for call in calls] == parked
    history.records.append(
        Decided(call_id=calls[40].call_id, at=1, approved=True, by="a", via="b", authority="operator")
    )
    history.commit_to(ledger)
    assert await listed(ledger, order="expiry", before=calls[40].cursor) == calls[41:]
