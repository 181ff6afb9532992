"""What operators see of flows and can do about them, and flows in a store that is nearly full."""

import asyncio
from functools import partial

import pytest
from anyio.to_thread import run_sync

import toolbus
from tests.kit import until
from tests.promises.harness import ending
from tests.toolbus.cli.processes import Shell


async def stubborn(flow: toolbus.Flow) -> None:
    await flow.call("do", {"name": "charge"})
    while True:
        try:
            await flow.wait("go")
        except Exception:
            await flow.call("erase", {"name": "parked"})


@pytest.mark.parametrize("worker_is_gone", [False, True])
async def test_a_forced_cancel_ends_a_flow_without_its_undo(orders, worker_is_gone):
    bus = await orders.start(stubborn)
    call = await orders.order()
    if worker_is_gone:
        await orders.stop_worker()
    assert not (await bus.cancel(call.call_id)).finished
    if not worker_is_gone:
        await until(lambda: bus.calls(state="awaiting-approval"))
    await bus.cancel(call.call_id, force=True)
    assert ending(await bus.wait(call.call_id)) == ("cancelled", "cancelled", "maybe", False)
    assert ({each.state for each in await bus.calls()}, orders.done) == ({"succeeded", "cancelled"}, ["charge"])


async def test_an_operator_finds_a_flow_by_its_business_id_or_lane_and_forces_it_to_end(orders, tmp_path):
    bus = await orders.start(stubborn, once="order:{ctx.principal}", lane="till:{ctx.session}")
    call, shell = await orders.order(), Shell(tmp_path / "shell", **orders.testbed.env)
    for option in (["--once", "order:ann"], ["--lane", "till:chat"]):
        assert (await run_sync(shell.json, "calls", *option))["call_id"] == call.call_id
    await run_sync(shell.run, "cancel", call.call_id, "--force")
    assert (await bus.wait(call.call_id)).state == "cancelled"


async def test_a_paused_flow_is_listed_with_its_code_and_its_waits_are_no_latency(orders):
    async def order(flow: toolbus.Flow) -> None:
        await flow.call("do", {"name": "charge"})
        raise KeyError

    bus = await orders.start(order)
    call = await orders.order()
    assert [each.code for each in await bus.calls(state="paused")] == ["flow-error"]
    await bus.cancel(call.call_id)
    await bus.wait(call.call_id)
    tallies = (await bus.activity()).tallies
    assert sum(count.count for each in tallies for count in each.outcomes) == 2
    assert sum(sum(each.latencies) for each in tallies) == 1


async def test_flows_that_fill_the_store_can_still_make_their_calls(orders):
    async def order(flow: toolbus.Flow) -> None:
        await flow.wait("go")
        (await flow.call("parallel", {"name": flow.call_id})).unwrap()

    bus = await orders.start(order, settings={"store_bytes": 8 * 2**20})
    calls = []
    while (call := await orders.session.submit("order")).error is None:
        calls.append(call)
    assert call.error.code == "overloaded"
    for call in calls:
        await bus.signal(call.call_id, "go")
    await until(lambda: len(orders.done) == len(calls))


@pytest.mark.parametrize("wait", ["approval", "signal", "timer"])
async def test_an_erasure_does_not_wait_for_an_undo_that_may_take_long(orders, wait):
    async def order(flow: toolbus.Flow) -> None:
        try:
            await flow.wait("go")
        except toolbus.FlowCancelled:
            if wait == "approval":
                await flow.call("erase", {"name": "undo"})
            await (flow.wait("undone") if wait == "signal" else flow.sleep(3600))

    bus = await orders.start(order)
    call = await orders.order()
    erasure = await bus.erase(principal="ann", by="olga", app=(await bus.calls())[0].app, wait=True)
    assert erasure.unfinished == [call.call_id]
    assert [each.kind for each in (await bus.wait(call.call_id, 0)).waiting_for] == [wait]


async def test_erasure_takes_flows_in_any_state_and_names_those_that_need_an_operator(orders):
    async def order(mode: str, flow: toolbus.Flow) -> None:
        await flow.call("parallel", {"name": mode})
        if mode == "ending":
            orders.unawaited = asyncio.create_task(flow.call("erase", {"name": mode}))
            return await flow.sleep(0)
        assert mode != "paused"
        try:
            await flow.wait("go")
        finally:
            assert mode != "bad undo"
            await flow.call("parallel", {"name": "undo"})

    bus = await orders.start(order)
    modes = ("waiting", "paused", "ending", "bad undo", "unsure")
    ids = {mode: (await orders.order(input={"mode": mode})).call_id for mode in modes}
    ids["hold unsure"] = (await orders.session.submit("order", {"mode": "hold unsure"})).call_id
    await until(lambda: "hold unsure" in orders.started)
    erase = partial(bus.erase, principal="ann", by="olga", app=(await bus.calls())[0].app)
    await erase()
    orders.release("hold unsure")
    erasure = await erase(wait=True)
    assert len(erasure.unknown) == 2
    assert set(erasure.unfinished) <= {ids[mode] for mode in ("bad undo", "unsure", "hold unsure")}

    for call_id in erasure.unknown:
        await bus.resolve(call_id, state="succeeded", by="olga")
    await until(lambda: orders.done.count("undo") == 3)
    await orders.reaches(await bus.wait(ids["bad undo"]), "paused")
    await bus.cancel(ids["bad undo"])

    async def all_gone():
        return not await bus.calls()

    await until(all_gone)
