import threading
import time

import anyio
import pytest

import toolbus
from tests.kit import together, until
from tests.promises.deployed import deploy
from tests.promises.harness import Shop, ending, reaches, record_types, restart_core


async def test_a_parked_call_that_is_cancelled_can_no_longer_be_approved(testbed, shop):
    bus = await testbed.start(shop.worker())
    parked = await shop.session(bus).call("erase", {"name": "a"})
    assert ending(await bus.cancel(parked.call_id)) == ("cancelled", "cancelled", "no", False)
    with pytest.raises(toolbus.AlreadyDecided):
        await bus.approve(parked.call_id, by="ops")
    await shop.session(bus).call("write", {"name": "later"})
    assert shop.started == ["later"]


@pytest.mark.parametrize(("tool", "ran"), [("write", "no"), ("upsert", "no"), ("parallel", "no"), ("read", "maybe")])
async def test_a_queued_call_that_is_cancelled_or_times_out_never_starts(testbed, shop, tool, ran):
    bus = await testbed.start(shop.worker(concurrency=1))
    session = shop.session(bus)
    await session.submit("write", {"name": "hold"})
    await shop.running("hold")
    cancelled = await session.submit(tool, {"name": "cancelled"}, key="k")
    assert ending(await bus.cancel(cancelled.call_id)) == ("cancelled", "cancelled", ran, False)
    assert ending(await session.call(tool, {"name": "late"}, start_within=0.1)) == ("failed", "timeout", ran, True)
    assert ending(await session.call(tool, {"name": "late"}, timeout=0.1)) == ("failed", "timeout", ran, True)
    shop.release("hold")
    again = await session.call(tool, {"name": "cancelled"}, key="k")
    assert (again.state, again.replayed) == ("cancelled", True)
    await session.call(tool, {"name": "next"})
    assert shop.started == ["hold", "next"]


async def test_a_call_cancelled_while_policy_is_asked_again_never_starts(testbed, shop):
    asked, answer = [], anyio.Event()

    async def policy(request):
        asked.append(request.input["name"])
        if asked == ["a", "a"]:
            await answer.wait()
        return "ask" if request.tool == "erase" else "allow"

    bus = await testbed.start(shop.worker(), policy=policy)
    parked = await shop.session(bus).call("erase", {"name": "a"})

    async def cancel():
        await until(lambda: len(asked) == 2)
        result = await bus.cancel(parked.call_id)
        answer.set()
        return result

    _, cancelled = await together(bus.approve(parked.call_id, by="ops"), cancel())
    assert ending(cancelled) == ("cancelled", "cancelled", "no", False)
    await shop.session(bus).call("write", {"name": "later"})
    assert shop.started == ["later"]


@pytest.mark.parametrize("tool", ["read", "upsert"])
async def test_a_running_repeatable_call_is_interrupted_by_a_cancel_or_its_deadline(testbed, shop, tool):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    call = await session.submit(tool, {"name": "hold-cancel"})
    await shop.running("hold-cancel")
    assert ending(await bus.cancel(call.call_id)) == ("cancelled", "cancelled", "maybe", False)
    late = await session.call(tool, {"name": "hold-late"}, timeout=1, start_within=60)
    assert ending(late) == ("failed", "timeout", "maybe", tool == "read")
    await until(lambda: shop.interrupted == ["hold-cancel", "hold-late"])
    assert (await session.call("write", {"name": "next"})).ok
    assert shop.started == ["hold-cancel", "hold-late", "next"]


async def test_a_blocking_write_that_ignores_a_cancel_succeeds_and_nobody_is_told_otherwise(testbed):
    worker, signalled, finish = toolbus.Worker("shop"), threading.Event(), threading.Event()

    @worker.tool(effect="write")
    def pay(ctx: toolbus.Context) -> str:
        """Pay."""
        while not finish.wait(0.01):
            if ctx.cancelled:
                signalled.set()
        return "paid"

    bus = await testbed.start(worker)
    call = await bus.session("chat", principal="ann", tools=["pay"]).submit("pay")
    await reaches(bus, call, "running")
    assert (await bus.cancel(call.call_id)).state == "running"
    await until(signalled.is_set)
    assert (await bus.cancel(call.call_id)).state == "running"
    finish.set()
    assert (await bus.wait(call.call_id)).unwrap() == "paid"
    async for event in bus.events(call_id=call.call_id):
        assert event.type != "call.cancelled"
        if event.type == "call.succeeded":
            break


async def test_a_write_past_its_deadline_is_unknown_until_its_real_outcome_comes(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    call = await session.call("write", {"name": "hold"}, timeout=1, start_within=60)
    assert ending(call) == ("unknown", "outcome-unknown", "maybe", False)
    await until(lambda: shop.contexts["hold"].cancelled)
    assert (await bus.cancel(call.call_id)).state == "unknown"
    successor = await session.submit("write", {"name": "next"})
    assert (await bus.wait(successor.call_id, 0.2)).state == "queued"
    shop.release("hold")
    assert (await bus.wait(successor.call_id)).ok
    assert (await bus.wait(call.call_id)).unwrap() == "hold"
    assert shop.ended == ["hold", "next"]


async def test_a_write_that_overruns_is_interrupted_stays_unknown_and_frees_its_lane(testbed, shop):
    bus = await testbed.start(shop.worker(), overrun=0.3)
    session = shop.session(bus)
    call = await session.call("write", {"name": "hold"}, timeout=1, start_within=60)
    assert (await session.call("write", {"name": "next"})).ok
    await until(lambda: shop.interrupted)
    assert (await bus.wait(call.call_id)).state == "unknown"
    assert shop.started == ["hold", "next"]


async def test_a_cancel_changes_no_outcome(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    for name in ("fine", "declined", "unsure"):
        call = await session.call("write", {"name": name})
        assert await bus.cancel(call.call_id) == call
        assert "CancelRequested" not in await record_types(bus, call)
    refusal = await session.call("write", {})
    assert await bus.cancel(refusal.call_id) == refusal


async def test_waiting_counts_toward_no_timeout_and_approval_toward_no_start(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.submit("write", {"name": "hold"})
    queued = await session.submit("write", {"name": "queued"}, timeout=1.5, start_within=60)
    parked = await session.call("erase", {"name": "parked"}, timeout=1.5)
    assert (await session.call("write", {"name": "clock"}, start_within=1.6)).error.code == "timeout"
    shop.release("hold")
    await bus.approve(parked.call_id, by="ops")
    assert (await bus.wait(queued.call_id)).ok
    assert (await bus.wait(parked.call_id)).ok


async def test_cancelling_a_task_cancels_only_a_call_that_it_made(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.submit("write", {"name": "hold"})
    others = await session.submit("write", {"name": "others"}, key="others")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: session.call("write", {"name": "others"}, key="others"))
        tasks.start_soon(bus.wait, others.call_id)
        tasks.start_soon(lambda: session.call("write", {"name": "own"}, key="own"))
        own, *_ = await until(lambda: _calls_with_key(bus, "own"))
        tasks.cancel_scope.cancel()
    assert (await bus.wait(own.call_id)).state == "cancelled"
    shop.release("hold")
    assert (await bus.wait(others.call_id)).ok
    assert shop.started == ["hold", "others"]


async def _calls_with_key(bus, key):
    return [call for call in await bus.calls() if call.key == key]


async def test_deadlines_fire_when_the_caller_and_the_accepting_executor_are_gone(testbed, shop):
    bus = await testbed.start(shop.worker(), approval_wait=2)
    async with toolbus.connect(testbed.server.url, testbed.server.credentials("app")) as caller:
        session = shop.session(caller)
        write = await session.submit("write", {"name": "hold-write"}, timeout=2, start_within=60)
        read = await session.submit("read", {"name": "hold-read"}, timeout=2, start_within=60)
        queued = await session.submit("write", {"name": "queued"}, start_within=2)
        parked = await session.submit("erase", {"name": "parked"})
        await until(lambda: len(shop.started) == 2)
    await restart_core(testbed, cold=True, lease=2)
    assert [ending(await bus.wait(call.call_id)) for call in (write, read, queued, parked)] == [
        ("unknown", "outcome-unknown", "maybe", False),
        ("failed", "timeout", "maybe", True),
        ("failed", "timeout", "no", True),
        ("denied", "approval-expired", "no", False),
    ]
    shop.release("hold-write")
    await reaches(bus, write, "succeeded")
    assert sorted(shop.started) == ["hold-read", "hold-write"]


async def test_a_call_whose_time_ran_out_while_no_executor_was_up_does_not_start(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.submit("write", {"name": "hold"})
    await shop.running("hold")
    queued = await session.submit("write", {"name": "queued"}, start_within=0.5)
    too_late = time.time() + 0.5
    await testbed.core.stop()
    shop.release("hold")
    await until(lambda: time.time() > too_late)
    await restart_core(testbed)
    assert ending(await bus.wait(queued.call_id)) == ("failed", "timeout", "no", True)
    assert shop.started == ["hold"]


async def test_of_a_cancel_and_a_start_that_race_only_one_happens(testbed, shop):
    bus = await testbed.start(shop.worker(concurrency=2))
    session = shop.session(bus)

    async def race(number):
        call = await session.submit("parallel", {"name": str(number)})
        await (anyio.sleep(number % 5 * 0.002) if number % 10 else bus.wait(call.call_id))
        await bus.cancel(call.call_id)
        return await bus.wait(call.call_id)

    results = await together(*map(race, range(300)))
    assert {result.state for result in results} == {"succeeded", "cancelled"}
    assert sorted(map(int, shop.started)) == [number for number, result in enumerate(results) if result.ok]


async def test_on_three_nodes_a_cancelled_call_that_is_sent_again_does_not_run(tmp_path):
    shop = Shop()
    async with deploy(tmp_path, "--worker", f"shop={','.join(Shop.TOOLS)}", nodes=3) as deployed:
        await deployed.add_core()
        await deployed.add_core()
        await deployed.add_worker(shop.worker())
        bus = await deployed.connect("app")
        session = shop.session(bus)
        await session.submit("write", {"name": "hold"})
        for key in map(str, range(10)):
            call = await session.submit("write", {"name": key}, key=key)
            await together(bus.cancel(call.call_id), session.submit("write", {"name": key}, key=key))
            assert (await session.call("write", {"name": key}, key=key)).state == "cancelled"
        shop.release("hold")
        await session.call("write", {"name": "next"})
    assert shop.started == ["hold", "next"]
