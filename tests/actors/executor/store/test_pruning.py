"""What is kept beyond the retention. Each case goes through pruning twice, with a rebuilt index after each time."""

import os
import time

import pytest
from msgspec import Raw

from tests.actors.executor.store.histories import History, writing_to
from tests.kit import until
from tests.promises.harness import STORE, Shop, all_so_far_is_purged, ending, journal_state, noise, restart_core
from toolbus_actors.executor.retention import Retention
from toolbus_actors.executor.store import clock
from toolbus_actors.executor.store.clock import Clock
from toolbus_actors.executor.store.copying import next_piece
from toolbus_actors.executor.store.index import open_index
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_contracts.lifecycle.bus_records import Memo, Pruned, Remembered

SHORT = 0.1
GONE = ("failed", "result-gone", "maybe", False)


async def prune_and_rebuild(testbed):
    for _ in range(2):
        await all_so_far_is_purged(testbed)
        await restart_core(testbed, cold=True)


async def kept(bus):
    return {call.call_id for call in await bus.calls(limit=1000)}


async def test_children_are_kept_with_their_parent_and_earlier_calls_with_a_later_one(testbed):
    async with writing_to(testbed) as history:
        flow = history.park()
        child = history.call(parent=flow)
        first = history.call()
        second = history.call(after=first)
        grandchild = history.call(parent=child, after=second)
        over = history.call()
        history.call(parent=over, after=history.call())
        steps = [os.urandom(100).hex() for _ in range(10_000)]
        large = history.begin(history.accept(parent=flow))
        for step in steps:
            history.progress(large, step)
        history.finish(large)
    bus = await testbed.start(retention=SHORT)
    await prune_and_rebuild(testbed)
    assert await kept(bus) == {flow, child, first, second, grandchild, large}
    assert [bytes(each.data).decode().strip('"') for each in (await bus.history(large)).records[2:-1]] == steps
    await bus.cancel(flow)

    async def all_are_gone():
        return not await kept(bus)

    await until(all_are_gone)
    await restart_core(testbed, cold=True, retention=3600)
    assert await all_are_gone()


async def test_a_call_that_goes_on_while_it_is_copied_is_rebuilt_whole_from_any_cut(ledger, tmp_path):
    history, commits = History(), []
    call = history.begin(history.accept())
    position = history.start
    for _ in range(10):
        history.progress(call, "x" * 100_000)
    history.commit_to(ledger)
    after, began, more = 0, 0, True
    while more:
        piece = next_piece(ledger, ledger.entry(position), after, began)
        after, began, more = piece.records[-1][0], began or history.start, piece.more
        history.records.append(piece)
        history.progress(call, after)
        commits.append((history.start, history.records))
        history.commit_to(ledger)
        await ledger.flush()
    commits.append((history.start, [Pruned(at=0, position=began)]))
    whole = list(ledger.records_of(position))
    assert len(commits) > 3
    for skipped, expected in [(0, whole), (1, [])]:
        with open_index(tmp_path / str(skipped)) as index:
            rebuilt = Ledger(index)
            for history.start, history.records in commits[skipped:]:
                history.commit_to(rebuilt)
                await rebuilt.flush()
            assert list(Ledger(index).records_of(position)) == expected


async def test_memos_are_read_back_at_once_and_until_their_time(ledger):
    history = History()
    for value in (b"1", b"2"):
        history.records.append(Remembered(at=0, memos=[Memo(key=b"k", until=10, value=Raw(value))]))
        history.commit_to(ledger)
        assert bytes(ledger.recall(b"k").value) == value
        await ledger.flush()
        assert bytes(ledger.recall(b"k").value) == value
    history.commit_to(ledger, age=11)
    assert ledger.recall(b"k") is None


async def test_a_business_id_stays_used_after_its_call_is_pruned_unless_it_was_freed(testbed):
    shop = Shop()
    bus = await testbed.start(shop.worker(), retention=SHORT)
    session = shop.session(bus)
    await session.call("refund", {"name": "paid", "order": 1})
    await session.call("refund", {"name": "declined", "order": 2})
    await prune_and_rebuild(testbed)
    assert await kept(bus) == set()
    assert ending(await session.call("refund", {"name": "paid", "order": 1})) == GONE
    assert (await session.call("refund", {"name": "again", "order": 2})).ok
    assert shop.started == ["paid", "declined", "again"]


async def test_a_clock_that_is_wrong_for_a_while_frees_no_key_and_ends_no_parked_call(testbed, monkeypatch):
    shop, real = Shop(), time.time
    bus = await testbed.start(shop.worker(), retention=3600)
    session = shop.session(bus)
    unknown = await session.call("write", {"name": "unsure"}, key="unsure")
    await session.call("write", {"name": "right"}, key="right")
    parked = await session.call("erase", {"name": "parked"})
    prunings, keep_pruning = [], Retention.run

    async def prune_at_once(self):
        await self.prune(mark=True)
        prunings.append(self)
        await keep_pruning(self)

    ticks, now = [], Clock.now
    monkeypatch.setattr(Clock, "now", lambda self: ticks.append(self) or now(self))
    monkeypatch.setattr(Retention, "run", prune_at_once)
    for name, days in [("behind", -30), ("ahead", 30), ("right again", 0)]:
        monkeypatch.setattr(time, "time", lambda days=days: real() + days * 86_400)
        prunings.clear()
        await restart_core(testbed)
        await session.call("write", {"name": name}, key=name)
        ticks.clear()
        await until(lambda: prunings and len(ticks) > 1)
    assert (await bus.cancel(parked.call_id)).state == "cancelled"
    await bus.resolve(unknown.call_id, state="succeeded", output="paid", by="ops")
    await restart_core(testbed, cold=True)
    for name in list(shop.started):
        assert (await session.call("write", {"name": name}, key=name)).replayed
    await restart_core(testbed, retention=SHORT)
    await all_so_far_is_purged(testbed)
    assert await kept(bus) == set()


async def test_an_executor_goes_by_its_own_clock_again_if_that_stays_ahead(testbed, monkeypatch):
    shop, real = Shop(), time.time
    bus = await testbed.start(shop.worker())
    parked = await shop.session(bus).call("erase", {"name": "parked"})
    monkeypatch.setattr(clock, "_DOUBT_FOR", 0.1)
    monkeypatch.setattr(time, "time", lambda: real() + 30 * 86_400)
    assert (await bus.wait(parked.call_id)).error.code == "approval-expired"


@pytest.mark.logs_error("too full to be pruned")
async def test_copies_that_do_not_all_fit_are_not_begun(testbed, caplog):
    testbed.configure(store_bytes=STORE, retention=SHORT)
    async with writing_to(testbed) as history:
        # One call, so that no cut can fall inside it.
        call = history.begin(history.accept())
        for _ in range(62):
            history.progress(call, noise(100_000))
        history.finish(call, "unknown")
    before = (await journal_state(testbed))["bytes"]
    bus = await testbed.start()
    await until(lambda: caplog.text.count("too full to be pruned") > 1)
    assert (await journal_state(testbed))["bytes"] < before + 50_000
    await bus.resolve(call, state="succeeded", by="ops")
    await all_so_far_is_purged(testbed)
