import shutil
import sqlite3
from contextlib import closing

import pytest

import toolbus
from tests.kit import together, until
from tests.promises.hand_worker import hand_worker, spec
from tests.promises.harness import (
    STORE,
    accepting,
    all_so_far_is_purged,
    ending,
    fill,
    is_gone,
    journal_state,
    reaches,
    record_types,
    restart_core,
)
from toolbus_actors.executor.store import pruning
from toolbus_actors.executor.store.ledger import MARK_EVERY, Ledger

SHORT = 0.1
LONG = 3600


def rows(testbed):
    with closing(sqlite3.connect(testbed.folder / "index" / "0.sqlite")) as db:
        return sum(db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in ("calls", "parts", "aliases"))


async def test_a_finished_call_goes_after_the_retention_and_frees_its_key_and_its_room(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    first = await session.call("refund", {"name": "a"}, key="k")
    refusal = await session.call("refund", {})
    await fill(session, "read", size=400_000)
    await restart_core(testbed, retention=SHORT, business_id_retention=SHORT)
    await all_so_far_is_purged(testbed)
    await until(lambda: rows(testbed) == 0)
    assert (await journal_state(testbed))["bytes"] < 50_000
    assert await accepting(bus)
    assert await is_gone(bus, first) and await is_gone(bus, refusal)
    assert await bus.calls() == []
    await all_so_far_is_purged(testbed)
    second = await session.call("refund", {"name": "b"}, key="k")
    assert (second.output, second.replayed) == ("b", False)


async def test_unfinished_and_unknown_calls_outlast_pruning_and_a_rebuilt_index(testbed, shop):
    bus = await testbed.start(shop.worker(), retention=SHORT)
    session = shop.session(bus)
    unknown = await session.call("refund", {"name": "unsure"}, key="k")
    parked = await session.call("erase", {"name": "parked", "note": "x" * 5000})
    running, second, third = [await session.submit("write", {"name": name}) for name in ("hold", "second", "third")]
    await shop.running("hold")
    kept = (unknown, parked, running, second, third)
    before = [await bus.history(call.call_id) for call in kept]
    done = await session.call("read", {"name": "done"})
    for _ in range(2):
        await all_so_far_is_purged(testbed)
        await restart_core(testbed, cold=True)
    await restart_core(testbed, retention=LONG)
    assert await is_gone(bus, done)
    assert [await bus.history(call.call_id) for call in kept] == before
    assert (await session.call("refund", {"name": "unsure"}, key="k")).call_id == unknown.call_id
    assert (await session.call("refund", {"name": "unsure"})).call_id == unknown.call_id
    await bus.approve(parked.call_id, by="ops")
    shop.release("hold")
    assert (await bus.wait(parked.call_id)).ok
    assert shop.ended == ["unsure", "done", "hold", "second", "third", "parked"]


async def test_retention_counts_from_the_outcome(testbed, shop, monkeypatch):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    old = await session.call("write", {"name": "unsure"}, key="k")
    younger = await session.call("read", {"name": "younger"})
    leading, real = [], Ledger.age.fget
    monkeypatch.setattr(Ledger, "age", property(lambda ledger: leading.append(ledger) or real(ledger)))
    await session.call("read", {"name": "any"})
    limit = leading[-1].age + 3 * MARK_EVERY
    await until(lambda: leading[-1].age > limit + 0.02)
    await bus.resolve(old.call_id, state="succeeded", output="paid", by="ops")
    plan = pruning.plan
    with monkeypatch.context() as patch:
        # The clock of pruning stands still, so that exactly what ended before the limit is too old.
        patch.setattr(pruning, "plan", lambda db, cut, _before, *rest: plan(db, cut, limit, *rest))
        await restart_core(testbed, retention=SHORT)
        await until(lambda: is_gone(bus, younger))
        await restart_core(testbed, cold=True)
        assert (await session.call("write", {"name": "unsure"}, key="k")).unwrap() == "paid"
    await until(lambda: is_gone(bus, old))


async def test_tools_and_handlers_outlast_pruning_while_their_worker_is_away(testbed, shop):
    heard, listener = [], toolbus.Worker("listener")
    listener.on("call.cancelled", name="note")(lambda event: heard.append(event.call_id))
    bus = await testbed.start(retention=SHORT)
    for worker in (shop.worker(), listener):
        await (await testbed.add_worker(worker)).stop()
    await all_so_far_is_purged(testbed)
    await restart_core(testbed, cold=True, retention=LONG)
    call = await shop.session(bus).submit("write", {"name": "a"})
    assert call.state == "queued"
    await bus.cancel(call.call_id)
    await testbed.add_worker(listener)
    await until(lambda: heard == [call.call_id])


async def test_a_stale_result_lands_neither_on_a_pruned_call_nor_on_a_new_one_with_its_key(testbed):
    bus = await testbed.start(retention=SHORT)
    session = bus.session("chat", principal="ann", tools=["pay"])
    async with hand_worker(testbed.server.credentials("worker"), "bank") as worker:
        await worker.offer(spec("pay"))
        old = await session.submit("pay", key="k")
        stale = (await worker.take()).run
        await worker.answer(stale, "old")
        await all_so_far_is_purged(testbed)
        await restart_core(testbed, retention=LONG)
        await worker.offer(spec("pay"))
        new = await session.submit("pay", key="k")
        job = await worker.take()
        await worker.answer(stale, "stale")
        assert await is_gone(bus, old)
        assert await record_types(bus, new) == ["Accepted", "Started"]
        with pytest.raises(toolbus.CallNotFound):
            await bus.cancel(old.call_id)
        await worker.answer(job.run, "new")
    await restart_core(testbed, cold=True)
    assert (await session.call("pay", key="k")).unwrap() == "new"


async def test_a_carried_call_does_not_take_back_a_business_id_that_it_had_freed(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    # Resolved while it still runs, so it is kept for as long as the test holds it.
    old = await session.call("refund", {"name": "hold"}, timeout=1, start_within=60)
    await bus.resolve(old.call_id, state="failed", ran="no", by="ops", force=True)
    new = await session.call("refund", {"name": "new"}, needs_approval=True)
    await restart_core(testbed, retention=SHORT)
    await all_so_far_is_purged(testbed)
    await restart_core(testbed, cold=True)
    assert (await session.call("refund", {"name": "new"})).call_id == new.call_id
    shop.release("hold")
    await until(lambda: is_gone(bus, old))
    await all_so_far_is_purged(testbed)
    assert (await session.call("refund", {"name": "new"})).call_id == new.call_id


async def test_a_store_full_of_unfinished_calls_is_still_pruned(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    parked = await fill(session, "erase", size=100_000)
    await together(*(bus.cancel(call.call_id) for call in parked[-10:]))
    await fill(session, "read", size=20_000)
    await restart_core(testbed, retention=SHORT)
    await all_so_far_is_purged(testbed)
    await restart_core(testbed, cold=True, retention=LONG)
    assert len(await bus.calls(state="awaiting-approval", limit=1000)) == len(parked) - 10
    assert await fill(session, "read", size=100_000)


async def test_a_rebuilt_index_never_has_the_whole_journal_purged(testbed, shop):
    """A call that began before the journal's first commit expires, while every commit is still too young to go."""
    bus = await testbed.start(shop.worker(), retention=SHORT)
    session = shop.session(bus)
    old = await session.call("write", {"name": "unsure"})
    await all_so_far_is_purged(testbed)
    await restart_core(testbed, retention=LONG)
    await bus.resolve(old.call_id, state="failed", by="ops")
    parked = await session.call("erase", {"name": "parked"})
    await testbed.core.stop()
    with closing(sqlite3.connect(testbed.folder / "index" / "0.sqlite")) as db, db:
        # What a rebuild leaves: it cannot know where the commit before its first one ended.
        db.execute("DELETE FROM marks WHERE position > (SELECT min(position) FROM marks)")
        db.execute("UPDATE marks SET sequence = 1, age = age + ?", (LONG,))
    await restart_core(testbed, retention=SHORT)
    await until(lambda: is_gone(bus, old))
    await session.call("read", {"name": "after"})
    await restart_core(testbed, cold=True)
    assert (await bus.wait(parked.call_id, 0)).state == "awaiting-approval"


async def test_a_standby_and_an_executor_that_was_away_take_over_a_pruned_journal(testbed, shop):
    bus = await testbed.start(shop.worker(), retention=SHORT)
    session = shop.session(bus)
    standby = await testbed.add_core()
    away = await testbed.add_core()
    done = await session.call("write", {"name": "done"}, key="k")
    await away.stop()
    unknown = await session.call("write", {"name": "unsure"}, key="unsure")
    await all_so_far_is_purged(testbed)
    # Each executor takes the first index that is free, so this one gets that of the one that went away.
    await testbed.add_core()
    for leader in (testbed.core, standby):
        await leader.stop()
        assert await is_gone(bus, done)
        again = await session.call("write", {"name": "unsure"}, key="unsure")
        assert (again.call_id, ending(again)) == (unknown.call_id, ending(unknown))
    assert shop.started == ["done", "unsure"]


@pytest.mark.logs_error("A query of the index failed")
async def test_an_index_that_is_deleted_under_a_running_executor_is_written_again(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.call("write", {"name": "a"}, key="k")
    folder = testbed.folder / "index"
    for delete in (lambda: shutil.rmtree(folder), (folder / "0.sqlite").unlink, (folder / "0.sqlite-wal").unlink):
        delete()
        assert len(await bus.calls()) == 1
        await until(lambda: (folder / "0.sqlite").exists() and (folder / "0.sqlite-wal").exists())
        assert (await session.call("write", {"name": "a"}, key="k")).replayed
    await restart_core(testbed)
    assert (await session.call("write", {"name": "a"}, key="k")).replayed


@pytest.mark.parametrize("kept_bytes", [0, 8192])
async def test_a_damaged_index_is_rebuilt(testbed, shop, kept_bytes):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.call("write", {"name": "a"}, key="k")
    parked = await session.call("erase", {"name": "parked"})
    await testbed.core.stop()
    index = testbed.folder / "index" / "0.sqlite"
    data = index.read_bytes()
    index.write_bytes(data[:kept_bytes].ljust(len(data), b"\xff"))
    await restart_core(testbed)
    assert (await session.call("write", {"name": "a"}, key="k")).replayed
    await reaches(bus, parked, "awaiting-approval")
