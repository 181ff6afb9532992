"""What a flow does when its code is run again, the same or changed."""

import asyncio
import uuid

import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import restart_core
from toolbus_actors.worker.flows.replay import Replay


def doing(*steps):
    """A flow of these steps: a write, "?name" for a read, or "!" to wait for a signal."""

    async def order(flow: toolbus.Flow) -> list[str]:
        outputs = []
        for step in steps:
            if step == "!":
                await flow.wait("go")
            else:
                result = await flow.call("look" if step[0] == "?" else "do", {"name": step.lstrip("?")})
                outputs.append(result.output or result.error.code)
        return outputs

    return order


async def go_on(orders, call, fn, **options):
    await orders.deploy(fn, **options)
    await orders.bus.signal(call.call_id, "go")
    return await orders.bus.wait(call.call_id)


@pytest.mark.parametrize(
    "after",
    [("a", "b", "!", "c"), ("b", "a", "!", "c"), ("?new", "a", "?more", "b", "!", "c"), ("a", "!", "b", "c")],
    ids=["same", "reordered", "reads added", "moved behind a wait"],
)
async def test_no_write_is_repeated_after_a_deploy(orders, after):
    await orders.start(doing("a", "?gone", "b", "!"))
    result = await go_on(orders, await orders.order(), doing(*after))
    assert result.output == [step.lstrip("?") for step in after if step != "!"]
    assert (orders.done, orders.looked.count("gone")) == (["a", "b", "c"], 1)


async def test_a_refusal_is_replayed_even_if_policy_would_now_allow_the_call(orders):
    closed = True
    order = doing("a", "!")
    await orders.start(order, policy=lambda request: "deny" if request.parent and closed else "allow")
    call = await orders.order()
    closed = False
    assert ((await go_on(orders, call, order)).output, orders.done) == (["policy-denied"], [])


async def test_a_race_is_won_by_the_same_step_in_a_replay(orders):
    async def order(flow: toolbus.Flow) -> str:
        racers = [asyncio.create_task(flow.call("look", {"name": f"hold {name}"})) for name in "abc"]
        (winner,), _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        await flow.call("do", {"name": f"won: {winner.result().output}"})
        arrivals = [(await each).output for each in asyncio.as_completed([racers[0], racers[2]])]
        await flow.call("do", {"name": f"then: {arrivals}"})
        await flow.wait("go")
        return "done"

    await orders.start(order)
    call = await orders.session.submit("order")
    orders.release("hold b")
    await until(lambda: orders.done)
    orders.release("hold c")
    await until(lambda: count(orders, call, "StepEnded", 3))
    orders.release("hold a")
    await orders.bus.wait(call.call_id, until="parked")
    assert (await go_on(orders, call, order)).ok
    assert orders.done == ["won: hold b", "then: ['hold c', 'hold a']"]


async def count(orders, call, kind, wanted):
    return len(await orders.records(call, kind)) >= wanted


async def random_charge(flow: toolbus.Flow) -> None:
    await flow.call("do", {"name": uuid.uuid4().hex})
    await flow.wait("go")


async def test_a_random_input_pauses_the_flow_until_an_operator_skips_the_recorded_write(orders):
    bus = await orders.start(random_charge)
    call = await orders.order()
    paused = await go_on(orders, call, random_charge)
    assert (paused.state, paused.error.code, len(orders.done)) == ("paused", "flow-diverged", 1)
    (pause,) = await orders.records(call, "Paused")
    assert (len(pause.missing), [each.tool for each in pause.wanted]) == (1, ["do"])
    assert "paused" in paused.for_model()["message"]
    await bus.resume(call.call_id, by="olga")
    assert ((await bus.wait(call.call_id)).state, len(orders.done)) == ("paused", 1)
    await bus.resume(call.call_id, by="olga", skip=True)
    assert ((await bus.wait(call.call_id)).state, len(orders.done)) == ("succeeded", 2)
    with pytest.raises(toolbus.WrongState):
        await bus.resume(call.call_id, by="olga")


async def test_without_the_guard_a_random_input_charges_twice(orders, monkeypatch):
    monkeypatch.setattr(Replay, "missing_writes", property(lambda _: {}, lambda *_: None), raising=False)
    await orders.start(random_charge)
    assert (await go_on(orders, await orders.order(), random_charge)).ok
    assert len(orders.done) == 2


async def renamed(flow: toolbus.Flow) -> None:
    await flow.call("gone", {"name": "a"})


@pytest.mark.parametrize("changed", [doing("!"), renamed], ids=["write removed", "tool renamed"])
async def test_a_paused_flow_goes_on_when_its_old_code_is_deployed_again(orders, changed):
    order = doing("a", "!", "b")
    await orders.start(order)
    call = await orders.order()
    assert (await go_on(orders, call, changed)).error.code == "flow-diverged"
    await orders.deploy(order)
    assert (await orders.reaches(call, "succeeded")).output == orders.done == ["a", "b"]


async def test_a_flow_outlives_a_new_executor_with_no_index_and_a_long_log_is_read_in_pages(orders):
    async def order(flow: toolbus.Flow) -> int:
        await asyncio.gather(*(flow.call("parallel", {"name": str(number)}) for number in range(300)))
        await flow.wait("go")
        return len((await flow.call("do", {"name": "last"})).output)

    await orders.start(order)
    call = await orders.order()
    await restart_core(orders.testbed, cold=True)
    assert (await go_on(orders, call, order)).output == 4
    assert len(orders.done) == len(set(orders.done)) == 301


async def test_nothing_is_carried_out_that_a_flow_asks_for_as_it_is_dropped(orders):
    dropped = []

    async def order(flow: toolbus.Flow) -> None:
        try:
            await flow.wait("go")
        except BaseException:
            dropped.append(True)
            await flow.call("do", {"name": "except"})
            raise
        finally:
            await flow.call("do", {"name": "finally"})

    await orders.start(order, settings={"flow_linger": 0})
    call = await orders.order()
    await until(lambda: dropped)
    assert (await go_on(orders, call, order)).ok
    assert orders.done == ["finally"]
