"""A flow that waits for long is packed in the executor's memory, and behaves as before."""

import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import is_gone, restart_core
from toolbus_actors.executor.store.sleepers import Sleepers


@pytest.fixture
def packed(monkeypatch):
    """Waits until the newest executor holds a call packed."""
    calls, pack_as = {}, Sleepers.pack_as

    def watched(sleepers, call, data):
        calls[call.id] = call
        pack_as(sleepers, call, data)

    monkeypatch.setattr(Sleepers, "pack_as", watched)
    return lambda result: until(lambda: result.call_id in calls and calls[result.call_id].packed)


async def order(name: str, flow: toolbus.Flow) -> list[object]:
    await flow.call("do", {"name": "charge"})
    try:
        answer = await flow.wait("go", prompt="Ship it?")
    except toolbus.FlowCancelled:
        await flow.undo("do", {"name": "refund"})
        raise
    return [name, answer, await flow.wait("early")]


@pytest.mark.parametrize("cold", [None, False, True])
async def test_it_keeps_its_input_its_question_its_signals_its_key_and_its_lane(orders, packed, cold):
    bus = await orders.start(order, lane="order:{name}")
    call = await orders.order(input={"name": "tea"}, key="k")
    behind = await orders.session.submit("order", {"name": "tea"})
    await bus.signal(call.call_id, "early", {"a": [1.5]}, key="once")
    await packed(call)
    if cold is not None:
        await restart_core(orders.testbed, cold=cold)
    again = await orders.order(input={"name": "tea"}, key="k")
    assert (again.replayed, again.waiting_for) == (True, call.waiting_for)
    await packed(call)
    await bus.signal(call.call_id, "early", "twice", key="once")
    await orders.deploy(order, lane="order:{name}")
    await packed(call)
    assert (await bus.wait(behind.call_id, 0)).state == "queued"
    await bus.signal(call.call_id, "go", "yes")
    assert (await bus.wait(call.call_id)).output == ["tea", "yes", {"a": [1.5]}]
    await orders.reaches(behind, "waiting")


async def test_its_timer_runs_out_under_a_new_leader(orders, packed):
    async def remind(flow: toolbus.Flow) -> str:
        await flow.sleep(86_400)
        return "now"

    bus = await orders.start(remind)
    call = await orders.order()
    await packed(call)
    await restart_core(orders.testbed)
    await orders.testbed.advance(86_401)
    assert (await bus.wait(call.call_id)).output == "now"


async def test_an_erasure_finds_it_and_lets_it_undo(orders, packed):
    bus = await orders.start(order)
    call = await orders.order(input={"name": "tea"})
    # With a worker, the flow could undo and end before the erasure answers.
    await orders.stop_worker()
    await packed(call)
    assert (await bus.erase(principal="ann", by="olga")).unfinished == [call.call_id]
    await orders.deploy(order)
    await until(lambda: is_gone(bus, call))
    assert orders.done == ["charge", "refund"]
