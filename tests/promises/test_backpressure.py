import itertools
import json
import shutil
import sqlite3

import pytest
from msgspec import Raw

import toolbus
from tests.kit import together, until
from tests.promises.hand_worker import hand_worker, spec
from tests.promises.harness import OVERLOADED, PATIENCE, STORE, accepting, ending, fill, noise, reaches, restart_core
from tests.toolbus.deploy.plain_nats import connect
from toolbus_actors.executor.store.index import Index
from toolbus_contracts import subjects
from toolbus_contracts.calls import Abandon, CallRequest
from toolbus_contracts.wire import encode


async def test_a_full_queue_refuses_new_calls_to_its_tool_and_keeps_the_rest(testbed, shop):
    bus = await testbed.start(shop.worker(), max_waiting=5)
    session = shop.session(bus)
    await reaches(bus, await session.submit("write", {"name": "hold"}), "running")
    parked = await session.call("write", {"name": "parked"}, needs_approval=True)
    calls = await together(*(session.submit("write", {"name": key}, key=key) for key in map(str, range(20))))
    accepted, refused = [each for each in calls if not each.error], [each for each in calls if each.error]
    assert (len(accepted), {ending(each) for each in refused}) == (4, {OVERLOADED})
    await restart_core(testbed, cold=True)
    assert ending(await session.submit("write", {"name": "more"})) == OVERLOADED
    assert (await session.submit("write", {"name": accepted[0].key}, key=accepted[0].key)).replayed
    assert (await session.call("read", {"name": "other tool"})).ok
    shop.release("hold")
    await bus.approve(parked.call_id, by="ops")
    assert all([(await bus.wait(call.call_id)).ok for call in (*accepted, parked)])
    again = await session.call("write", {"name": refused[0].key}, key=refused[0].key)
    assert (again.ok, again.replayed) == (True, False)


async def test_a_full_store_refuses_new_calls_and_accepted_ones_still_finish(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    parked = await session.call("erase", {"name": "parked", "size": 400_000}, key="k")
    await session.submit("write", {"name": "hold"})
    queued = await fill(session, "write") + await fill(session, "write", size=0)
    assert not await accepting(bus)
    await restart_core(testbed, cold=True)
    assert (await session.call("erase", {"name": "parked", "size": 400_000}, key="k")).replayed
    assert (await bus.cancel(queued.pop().call_id)).state == "cancelled"
    await bus.approve(parked.call_id, by="ops")
    shop.release("hold")
    assert all([(await bus.wait(call.call_id)).ok for call in (*queued, parked)])


async def test_new_calls_never_take_the_room_that_running_calls_need(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    running = [await session.submit("parallel", {"name": "hold", "size": 520_000}) for _ in range(7)]
    await until(lambda: len(shop.started) == 7)
    await fill(session, "erase", size=300_000)
    shop.release("hold")
    assert all([(await bus.wait(call.call_id, PATIENCE)).ok for call in running])


async def test_a_call_whose_result_might_not_fit_is_not_started_and_still_gets_an_outcome(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    parked = [await session.call("erase", {"name": "big", "size": 500_000}, start_within=2) for _ in range(20)]
    await together(*(bus.approve(call.call_id, by="ops") for call in parked))
    results = [await bus.wait(call.call_id) for call in parked]
    assert {ending(result) for result in results if not result.ok} == {("failed", "timeout", "no", True)}
    assert len(shop.started) == sum(result.ok for result in results) > 0


async def test_a_flood_of_refusals_and_withdrawals_leaves_room_for_accepted_calls(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    parked = await session.call("erase", {"name": "parked", "size": 400_000})
    for _ in range(3):
        # Finished calls, for which nothing is set aside any more.
        await together(*(bus.cancel(call.call_id) for call in await fill(session, "erase")))
    long = shop.session(bus, "s" * 500, "p" * 500)
    refused = await together(*(long.call("t" * 500, key=str(number)) for number in range(1000)))
    assert {result.error.code for result in refused} == {"out-of-scope"}
    assert len(await bus.calls(session=long.id, limit=1000)) < 200
    app = subjects.Peer("app", "default")
    async with connect(testbed.server.credentials("app"), app.inbox) as nc:
        for batch in range(80):
            ids = [f"{batch}-{number}".ljust(64, "x") for number in range(100)]
            abandons = [Abandon(request_id=id, principal="p", session="s", tool="t", key="k") for id in ids]
            await together(*(nc.request(subjects.request(app), encode(each), PATIENCE) for each in abandons))
    await bus.approve(parked.call_id, by="ops")
    assert (await bus.wait(parked.call_id, PATIENCE)).ok


async def test_resolutions_cannot_overflow_the_store(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    unsure = [await shop.session(bus).call("write", {"name": "unsure"}) for _ in range(20)]
    with pytest.raises(toolbus.RequestRejected, match="too full"):
        for call in unsure:
            await bus.resolve(call.call_id, state="succeeded", output=noise(500_000), by="ops")
    assert (await bus.resolve(unsure[-1].call_id, state="succeeded", by="ops")).ok


async def test_late_results_cannot_overflow_the_store_and_come_in_once_it_has_grown(testbed):
    bus = await testbed.start(store_bytes=STORE, overrun=0)
    session = bus.session("chat", principal="ann", tools=["pay"])
    async with hand_worker(testbed.server.credentials("worker"), "bank") as worker:
        await worker.offer(spec("pay", timeout=0.01))
        jobs = []
        for _ in range(24):
            await session.submit("pay")
            jobs.append(await worker.take())
        *jobs, marker = jobs
        await reaches(bus, marker, "unknown")
        for job in jobs[:14]:
            await worker.answer(job.run, noise(500_000))
        assert not await accepting(bus)
        # Together these are more than the store holds.
        for job in jobs[14:]:
            await worker.report(results=[worker.result(job.run, noise(500_000))])
        # Large outputs are checked in turn. This one fails its check, and a failure is small enough to be stored.
        await worker.answer(marker.run, Raw(b'{"twice":1,"twice":"%b"}' % noise(500_000).encode()))
        left_out = [job for job in jobs if (await bus.wait(job.call_id, 0)).state == "unknown"]
        assert left_out
        await restart_core(testbed, store_bytes=2 * STORE)
        for job in left_out:
            await worker.answer(job.run, noise(500_000))
    assert all([(await bus.wait(job.call_id)).ok for job in jobs])


async def test_a_full_store_takes_calls_again_when_it_is_raised_and_is_never_cut_below_its_data(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    first, *_ = await fill(session, "erase", size=400_000)
    await restart_core(testbed, store_bytes=2 * STORE)
    assert await fill(session, "erase", size=400_000)
    with pytest.raises(toolbus.ConfigError, match="TOOLBUS_STORE_BYTES"):
        await restart_core(testbed, store_bytes=STORE)
    await restart_core(testbed, cold=True, store_bytes=0)
    await bus.approve(first.call_id, by="ops")
    assert (await bus.wait(first.call_id)).ok


async def test_a_low_disk_refuses_new_calls_and_accepted_ones_still_finish(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    calls = [await session.submit("write", {"name": name}, key=name) for name in ("hold", "queued")]
    await restart_core(testbed, min_free_disk_bytes=shutil.disk_usage(testbed.folder).total + 1)
    assert ending(await session.call("read", {"name": "new"}, key="k")) == OVERLOADED
    assert await bus.calls(tool="read") == []
    shop.release("hold")
    assert all([(await bus.wait(call.call_id)).ok for call in calls])
    assert (await session.call("write", {"name": "queued"}, key="queued")).ok
    await restart_core(testbed, min_free_disk_bytes=0)
    assert (await session.call("read", {"name": "new"}, key="k")).ok


@pytest.mark.logs_error("Cannot write the index")
async def test_an_index_that_cannot_grow_refuses_new_calls_and_forgets_no_key(testbed, shop, monkeypatch):
    indexes, open_index = [], Index._open
    monkeypatch.setattr(Index, "_open", lambda index: (open_index(index), indexes.append(index)))
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    # SQLite now answers as it does on a full disk.
    indexes[-1]._writing.execute("PRAGMA max_page_count=1")
    with pytest.raises(sqlite3.OperationalError, match="full"):
        indexes[-1]._writing.execute("CREATE TABLE proof (x)")
    calls, note = [], noise(20_000)
    for key in map(str, itertools.count()):
        if (call := await session.submit("write", {"name": "hold", "note": note}, key=key)).error:
            break
        calls.append(call)
    assert ending(call) == OVERLOADED
    shop.release("hold")
    for call in calls:
        again = await session.call("write", {"name": "hold", "note": note}, key=call.key)
        assert (again.ok, again.replayed) == (True, True)
    indexes[-1]._writing.execute("PRAGMA max_page_count=1000000")
    await until(lambda: accepting(bus))
    assert len(await bus.calls(state="succeeded", limit=1000)) == len(shop.started) == len(calls)


async def test_a_call_that_was_sent_twice_is_refused_for_good_by_a_store_too_full_to_log_it(testbed, shop):
    bus = await testbed.start(shop.worker(), store_bytes=STORE)
    session = shop.session(bus)
    parked = [await session.call("erase", {"name": "big", "size": 490_000}) for _ in range(16)]
    for call in parked:
        await bus.approve(call.call_id, by="ops")
        assert (await bus.wait(call.call_id, PATIENCE)).ok
    app = subjects.Peer("app", "default")

    async def send(number):
        names = dict.fromkeys(["request_id", "principal", "session", "key"], "x")
        request = CallRequest(**names, send=number, scope=["write"], tool="write", input=Raw(b'{"name":"late"}'))
        async with connect(testbed.server.credentials("app"), app.inbox) as nc:
            answer = json.loads((await nc.request(subjects.call(app.name), encode(request), PATIENCE)).data)
        return answer["error"]["code"], answer.get("provisional", False)

    assert await send(2) == ("overloaded", False)
    assert await bus.calls(tool="write") == []
    await restart_core(testbed, cold=True, store_bytes=2 * STORE)
    assert (await session.call("write", {"name": "new"})).ok
    assert await send(1) == ("overloaded", False)
    assert "late" not in shop.started
