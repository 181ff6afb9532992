import random

import pytest

from tests.actors.executor.store.histories import History
from toolbus_actors.executor.store import event_queries, tables
from toolbus_contracts.events import EVENTS_PER_RECORD, ReadEvents
from toolbus_contracts.lifecycle.records import Accepted, Finished, Progressed, Started

TYPES = {
    Accepted: ["call.accepted", "call.queued"],
    Started: ["call.running"],
    Progressed: ["call.progress"],
    Finished: ["call.succeeded"],
}


@pytest.mark.parametrize("seed", range(3))
async def test_events_come_once_and_in_order_however_their_calls_were_split(ledger, monkeypatch, seed):
    for module in (tables, event_queries):
        monkeypatch.setattr(module, "MAX_SPAN", 30)
    monkeypatch.setattr(event_queries, "_PAGE_PARTS", 9)
    monkeypatch.setattr(event_queries, "_SCAN_PARTS", 14)
    chance, history, running, names, expected = random.Random(seed), History(), [], {}, []
    for _ in range(12):
        for _ in range(50):
            if (move := chance.random()) < 0.3 or not running:
                own = {"session": chance.choice("ab"), "principal": chance.choice("pq")}
                running.append(history.begin(history.accept(**own)))
                names[running[-1]] = own | {"call_id": running[-1]}
            elif move < 0.75:
                history.progress(chance.choice(running), move)
            else:
                history.finish(running.pop(chance.randrange(len(running))))
        for position, record in enumerate(history.records, history.start):
            numbered = enumerate(TYPES[type(record)], position * EVENTS_PER_RECORD)
            expected += [(str(number), event, record.call_id) for number, event in numbered]
        history.commit_to(ledger)
        if chance.random() < 0.6:
            await ledger.flush()
    await ledger.flush()
    with ledger.index.snapshot() as db:
        for filters in ({}, {"session": "a"}, {"principal": "q"}, {"call_id": running[0]}):
            for skip in (0, 101, 400):
                found, cursor, at_end = [], expected[skip - 1][0] if skip else "0", False
                while not at_end:
                    page, at_end = event_queries.read_events(db, ReadEvents(after=cursor, **filters))
                    found, cursor = found + [(each.id, each.event, each.call_id) for each in page.events], page.cursor
                assert found == [each for each in expected[skip:] if filters.items() <= names[each[2]].items()]
