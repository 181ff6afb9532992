"""Failing, cancelling, running out of time, and what a flow may not do."""

import asyncio
from datetime import datetime

import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import ending


async def with_undo(flow: toolbus.Flow, tool: str = "do") -> str:
    charged = None
    try:
        charged = await flow.call(tool, {"name": "hold charge"})
        await flow.call("erase", {"name": "ship"})
    except toolbus.FlowCancelled:
        assert flow.cancelled
        if charged:
            await flow.call("do", {"name": "refund"})
            await flow.wait("go")
        raise
    return "shipped"


@pytest.mark.parametrize("tool", ["do", "put"], ids=["plain", "idempotent"])
async def test_a_cancel_waits_for_a_running_write_whose_result_comes_first(orders, tool):
    bus = await orders.start(with_undo, policy=lambda request: "allow")
    call = await orders.session.submit("order", {"tool": tool})
    await until(lambda: orders.started)
    await bus.cancel(call.call_id)
    await until(lambda: orders.context.cancelled)
    orders.release("hold charge")
    await bus.wait(call.call_id, until="parked")
    # The undo is replayed too.
    await orders.deploy(with_undo)
    await bus.signal(call.call_id, "go")
    result = await bus.wait(call.call_id)
    assert ending(result) == ("cancelled", "cancelled", "maybe", False)
    assert orders.done == ["hold charge", "refund"]


async def test_a_timeout_cancels_a_parked_child_and_lets_the_flow_undo(orders):
    bus = await orders.start(with_undo, timeout=2)
    orders.release("hold charge")
    call = await orders.order()
    await bus.signal(call.call_id, "go")
    assert ending(await bus.wait(call.call_id)) == ("failed", "timeout", "maybe", False)
    assert (await bus.wait(call.waiting_for[0].call_id)).state == "cancelled"
    assert orders.done == ["hold charge", "refund"]


async def test_a_cancel_reaches_the_flow_below_and_a_step_that_hangs(orders):
    async def order(flow: toolbus.Flow) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(flow.call("inner"))
            tasks.create_task(flow.step("hang", asyncio.Event().wait))

    async def inner(flow: toolbus.Flow) -> None:
        await flow.call("look", {"name": "hold"})

    bus = await orders.start(order, inner=inner, once="order:{ctx.principal}")
    call = await orders.session.submit("order")
    await until(lambda: orders.looked)
    await bus.cancel(call.call_id)
    assert ending(await bus.wait(call.call_id)) == ("cancelled", "cancelled", "no", False)
    assert {each.state for each in await bus.calls()} == {"cancelled"}
    assert not (await orders.session.submit("order")).replayed


async def test_a_failed_flow_keeps_its_business_id_only_if_a_write_took_effect(orders):
    async def order(first: str, flow: toolbus.Flow) -> None:
        await flow.call("do", {"name": first})
        (await flow.call("do", {"name": "declined"})).unwrap()

    await orders.start(order, once="order:{first}")
    for first, ran, replayed in (("also declined", "yes", False), ("charge", "maybe", True)):
        result = await orders.order(input={"first": first})
        assert ending(result) == ("failed", "declined", ran, False)
        assert ("must not be repeated" in result.for_model()["error"]["message"]) == replayed
        assert (await orders.order(input={"first": first})).replayed == replayed
    assert orders.done == ["charge"]


def buggy(fixed=False):
    async def order(tool: str, flow: toolbus.Flow) -> str:
        await flow.call(tool, {"name": "a"})
        if not fixed:
            raise KeyError("a secret")
        return "fixed"

    return order


async def test_a_bug_fails_a_flow_before_a_write_and_pauses_it_after_one(orders):
    bus = await orders.start(buggy())
    assert ending(await orders.order(input={"tool": "look"})) == ("failed", "flow-error", "yes", False)
    given_up, waiting = [await orders.order(input={"tool": "do"}) for _ in range(2)]
    assert (waiting.state, waiting.error.code) == ("paused", "flow-error")
    assert "a secret" not in repr(waiting) and "a secret" in (await orders.records(waiting, "Paused"))[0].detail
    await bus.cancel(given_up.call_id)
    assert ending(await bus.wait(given_up.call_id)) == ("cancelled", "cancelled", "maybe", False)
    await orders.deploy(buggy(fixed=True))
    assert (await orders.reaches(waiting, "succeeded")).output == "fixed"
    assert orders.done == ["a", "a"]


async def test_an_order_waits_out_an_outage_of_its_tools_worker(orders):
    worker = toolbus.Worker("warehouse")
    worker.add_tool(
        lambda input, ctx: "sent", name="ship", description="Ship.", effect="write", input_schema={"type": "object"}
    )

    async def order(flow: toolbus.Flow) -> list[str]:
        patient = asyncio.create_task(flow.call("ship", {"n": 1}))
        hurried = await flow.call("ship", {"n": 2}, start_within=1)
        await flow.call("do", {"name": hurried.error.code})
        return (await patient).output.split()

    bus = await orders.start(order, tools=["ship", "look"], settings={"start_within": 0.5})
    await (await orders.testbed.add_worker(worker)).stop()
    call = await orders.session.submit("order", start_within=60)
    await until(lambda: bus.calls(parent=call.call_id, state="failed"))
    await orders.testbed.add_worker(worker)
    assert (await bus.wait(call.call_id)).output == ["sent"]


async def test_a_flow_calls_only_its_tools_and_a_read_only_reads(orders):
    async def order(flow: toolbus.Flow) -> list[str]:
        calls = [("parallel", {"name": "a"}), ("do", {"name": "a"}), ("look", {"name": 7}), ("look", "{oops")]
        return [(await flow.call(*call)).error.code for call in calls]

    await orders.start(order, effect="read", tools=["look", "do"])
    assert (await orders.order()).output == ["out-of-scope", "out-of-scope", "invalid-input", "invalid-input"]
    assert orders.started == []


@pytest.mark.parametrize("once", [None, "order:{ctx.principal}"])
async def test_a_flow_that_calls_itself_is_stopped(orders, once):
    async def order(flow: toolbus.Flow) -> None:
        (await flow.call("order")).unwrap()

    bus = await orders.start(order, once=once)
    assert (await orders.order()).error.code == "flow-too-deep"
    assert len([call for call in await bus.calls() if not call.refused]) == (1 if once else 8)


async def test_a_bad_step_is_explained_and_loses_nothing(orders):
    async def order(flow: toolbus.Flow) -> list[str]:
        async def nested():
            await flow.sleep(1)

        problems = []
        for step in (
            flow.step("odd", object),
            flow.step("big", lambda: "x" * 600_000),
            flow.step("nested", nested),
            flow.sleep(datetime(2030, 1, 1)),
            flow.call("do", {}, key="mine"),
            *(flow.step("one too many", int) for _ in range(4)),
        ):
            try:
                await step
            except (ValueError, TypeError, toolbus.ToolbusError) as error:
                problems.append(str(error))
        return problems

    # The error of "nested" is recorded, and so is a step.
    await orders.start(order, settings={"max_flow_steps": 4})
    wanted = [
        "'odd' cannot be recorded",
        "the limit is",
        "cannot use the flow",
        "no time zone",
        "no key",
        "at most 4 steps",
    ]
    for words, problem in zip(wanted, (await orders.order()).output, strict=True):
        assert words in problem


def test_a_flow_that_cannot_work_is_refused_when_it_is_defined():
    def plain(flow: toolbus.Flow) -> None:
        """Plain."""

    async def without() -> None:
        """No flow."""

    async def fine(flow: toolbus.Flow) -> None:
        """Fine."""

    worker = toolbus.Worker("shop")
    for fn, options, words in [
        (plain, {}, "async def"),
        (without, {}, "toolbus.Flow"),
        (fine, {"tools": "ship"}, "list of names"),
        (fine, {"tools": ["*"]}, "by name"),
        (fine, {"idempotent": True}, "no idempotent="),
    ]:
        with pytest.raises(toolbus.ConfigError, match=words):
            worker.flow(effect="write", **options)(fn)
    with pytest.raises(toolbus.ConfigError, match=r"worker\.flow"):
        worker.tool(effect="write")(fine)
