"""A flow works wherever a tool does."""

import asyncio
from datetime import UTC, datetime, timedelta

import toolbus
from toolbus.monitoring.metrics import exposition


async def erase_twice(flow: toolbus.Flow) -> list[str]:
    return [(await flow.call("erase", {"name": name})).state for name in ("yes", "no")]


async def test_a_tool_scope_asks_the_user_about_each_parked_call_of_a_flow(orders):
    asked = []

    def approve(spec, input):
        asked.append((spec.name, input))
        return input["name"] == "yes"

    await orders.start(erase_twice)
    scope = toolbus.ToolScope(orders.session.narrowed(["order"]), turn="t", approve=approve)
    (result,) = await scope.run([toolbus.ToolCall("order", {})], step=0)
    assert result.output == ["succeeded", "denied"]
    assert asked == [("erase", {"name": "yes"}), ("erase", {"name": "no"})]


async def test_a_model_is_told_that_a_waiting_flow_goes_on_and_the_metrics_count_it(orders):
    bus = await orders.start(erase_twice)
    scope, call = toolbus.ToolScope(orders.session, turn="t", errors="raise"), toolbus.ToolCall("order", {})
    (result,) = await scope.run([call], step=0)
    assert "goes on by itself. It is waiting for a person's approval" in scope.text_for_model(call, result)
    assert 'toolbus_flows_waiting{tool="order"} 1.0' in await exposition(True, bus)


async def test_a_testbed_moves_time_on_from_one_timer_to_the_next(orders):
    async def order(flow: toolbus.Flow) -> list[int]:
        began, days = await flow.step("now", datetime.now, UTC), []
        for _ in range(3):
            await flow.sleep(timedelta(days=1))
            days.append((await flow.step("now", datetime.now, UTC) - began).days)
            await flow.call("do", {"name": "remind"})
        return days

    bus = await orders.start(order)
    call = await orders.order()
    await orders.testbed.advance(timedelta(hours=23))
    assert orders.done == []
    await orders.testbed.advance(timedelta(hours=26))
    assert orders.done == ["remind"] * 2
    await orders.testbed.advance(86_400)
    assert (await bus.wait(call.call_id, 0)).output == [1, 2, 3]


async def test_a_waiting_flow_takes_no_place_under_a_limit_that_its_children_need(orders, tmp_path):
    async def order(flow: toolbus.Flow) -> bool:
        return (await flow.call("parallel", {"name": "a"})).ok

    policy = tmp_path / "policy.toml"
    policy.write_text(
        '[[rule]]\ntools = ["*"]\ndecision = "allow"\n'
        '[[limit]]\nname = "one"\ntools = ["order", "parallel"]\nconcurrent = 1\n'
        '[[limit]]\nname = "two"\ntools = ["parallel"]\nmax = 2\nwindow = "1h"\n'
    )
    await orders.start(order, policy=policy)
    results = await asyncio.gather(*(orders.order() for _ in range(3)))
    assert sorted(result.output for result in results) == [False, True, True]
