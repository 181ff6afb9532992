"""One branch fails while another is at a write, and the flow then undoes what its branches have noted."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

import toolbus
from tests.actors.flows.test_undo import anyio_group, gather, task_group
from tests.kit import until
from toolbus_actors.worker.reporter import Reporter


async def of_tasks(*branches):
    await asyncio.gather(*map(asyncio.create_task, branches))


async def nested(first, second, *others):
    await asyncio.gather(asyncio.gather(first), asyncio.gather(second, return_exceptions=True), *others)


async def gather_in_group(first, *others):
    await task_group(first, gather(*others))


async def one_awaits_another(first, *others):
    async def follow():
        await failing

    await gather(failing := asyncio.create_task(first), follow(), *others)


async def failing_body(first, *others):
    async with asyncio.TaskGroup() as tasks:
        for branch in others:
            tasks.create_task(branch)
        await first


_WAYS = (gather, of_tasks, nested, one_awaits_another, task_group, anyio_group, gather_in_group, failing_body)
WAYS = {each.__name__: each for each in _WAYS}


async def test_a_write_that_runs_when_another_branch_fails_is_undone_and_none_follows_it(orders):
    async def order(way: str, flow: toolbus.Flow) -> None:
        undo = []

        async def fail():
            await flow.wait("fail")
            (await flow.call("parallel", {"name": f"{way} declined"})).unwrap()

        async def charge():
            (await flow.call("parallel", {"name": f"hold {way}"})).unwrap()
            undo.append(f"refund {way}")
            await flow.call("parallel", {"name": f"ship {way}"})

        try:
            await WAYS[way](fail(), charge(), flow.wait("address"))
        except* toolbus.CallFailed:
            for name in undo:
                await flow.undo("parallel", {"name": name})
            await flow.wait("go")
            raise

    async def has_ended_steps(call, count):
        return len(await orders.records(call, "StepEnded")) >= count

    bus = await orders.start(order)
    calls = {way: await orders.session.submit("order", {"way": way}) for way in WAYS}
    await until(lambda: len(orders.started) == len(WAYS))
    for call in calls.values():
        await bus.signal(call.call_id, "fail")
    for way, call in calls.items():
        await until(partial(has_ended_steps, call, 2))
        orders.release(f"hold {way}")
    for call in calls.values():
        await bus.wait(call.call_id, until="parked")
    await orders.deploy(order)
    for call in calls.values():
        await bus.signal(call.call_id, "go")
    assert {(await bus.wait(call.call_id)).error.code for call in calls.values()} == {"declined"}
    assert sorted(orders.done) == sorted(f"{what} {way}" for what in ("hold", "refund") for way in WAYS)


async def test_a_task_group_cancels_a_parked_write_and_a_gather_waits_for_it_or_for_a_cancel(orders):
    async def order(way: str, flow: toolbus.Flow) -> None:
        async def fail():
            await flow.wait("fail", timeout=0)

        with suppress(TimeoutError, ExceptionGroup):
            await WAYS[way](fail(), flow.call("erase", {"name": way}))
        await flow.call("parallel", {"name": f"after {way}"})

    bus = await orders.start(order)
    assert (await bus.wait((await orders.order(input={"way": "task_group"})).call_id)).ok
    approved, cancelled = [await orders.order(input={"way": way}) for way in ("gather", "of_tasks")]
    await bus.cancel(cancelled.call_id)
    await bus.approve(approved.waiting_for[0].call_id, by="olga")
    assert [(await bus.wait(call.call_id)).state for call in (approved, cancelled)] == ["succeeded", "cancelled"]
    assert orders.done == ["after task_group", "gather", "after gather"]


async def undone_in_every_way(orders, fail, kind):
    """`fail` raises `kind` when the other branch is at its second write. The undo is then replayed."""

    async def order(way: str, flow: toolbus.Flow) -> None:
        undo = []

        async def charge():
            for name in ("reserve", "hold", "ship"):
                (await flow.call("parallel", {"name": f"{name} {way}"})).unwrap()
                undo.append(f"undo {name} {way}")

        try:
            await WAYS[way](fail(flow, way), charge(), flow.wait("address"))
        except* kind:
            for name in undo:
                await flow.undo("parallel", {"name": name})
        await flow.wait("go")

    async def has_failed(call):
        return any("fail" in each.step for each in await orders.records(call, "StepEnded"))

    async def is_undone(call):
        return any(each.step == "wait:1:go" for each in await orders.records(call, "StepBegun"))

    bus = await orders.start(order)
    calls = {way: await orders.session.submit("order", {"way": way}) for way in WAYS}
    for way, call in calls.items():
        await until(partial(orders.started.count, f"hold {way}"))
        await bus.signal(call.call_id, "fail")
    for way, call in calls.items():
        await until(partial(has_failed, call))
        orders.release(f"hold {way}")
    for call in calls.values():
        await until(partial(is_undone, call))
    await orders.deploy(order)
    for call in calls.values():
        await bus.signal(call.call_id, "go")
    assert {(await bus.wait(call.call_id)).state for call in calls.values()} == {"succeeded"}
    done = ("reserve", "hold", "undo reserve", "undo hold")
    assert sorted(orders.done) == sorted(f"{what} {way}" for what in done for way in WAYS)


async def test_a_replay_raises_a_steps_error_only_when_the_other_branches_are_as_far_as_they_were(orders):
    async def check(way):
        await until(lambda: f"hold {way}" in orders.started)
        raise toolbus.ToolError("Out of stock.")

    await undone_in_every_way(orders, lambda flow, way: flow.step("fail", check, way), toolbus.ToolError)


class OutOfStock(Exception):
    pass


async def fail_in_own_way(flow, way):
    await flow.wait("fail")
    raise OutOfStock


async def test_a_write_is_undone_too_if_the_flow_catches_an_error_of_its_own(orders):
    await undone_in_every_way(orders, fail_in_own_way, OutOfStock)


@pytest.mark.parametrize("way", ["gather", "task_group"])
async def test_a_flow_that_catches_its_own_error_after_a_cancel_undoes_the_write_that_ended_later(orders, way):
    async def order(flow: toolbus.Flow) -> None:
        undo = []

        async def do(name):
            await flow.call("parallel", {"name": f"hold {name}"})
            if name == "check":
                raise OutOfStock
            undo.append("refund")

        try:
            await WAYS[way](do("check"), do("charge"))
        except* (OutOfStock, toolbus.FlowCancelled):
            for name in undo:
                await flow.undo("parallel", {"name": name})

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: len(orders.started) == 2)
    await bus.cancel(call.call_id)
    orders.release("hold check")
    await until(lambda: orders.records(call, "StepEnded"))
    orders.release("hold charge")
    assert (await bus.wait(call.call_id)).finished
    assert orders.done == ["hold check", "hold charge", "refund"]


async def test_a_caught_error_cancels_a_groups_parked_write_and_a_later_bug_does_not(orders):
    async def order(flow: toolbus.Flow) -> None:
        async def buggy():
            await flow.wait("bug")
            raise KeyError

        with suppress(ExceptionGroup):
            await task_group(fail_in_own_way(flow, ""), flow.call("erase", {"name": "first"}))
        await task_group(buggy(), flow.call("erase", {"name": "second"}))

    bus = await orders.start(order)
    call = await orders.order()
    await bus.signal(call.call_id, "fail")
    await until(lambda: bus.calls(parent=call.call_id, state="cancelled"))
    await until(lambda: bus.calls(parent=call.call_id, state="awaiting-approval"))
    await bus.signal(call.call_id, "bug")
    await orders.reaches(call, "paused")
    assert sorted(each.state for each in await bus.calls(parent=call.call_id)) == ["awaiting-approval", "cancelled"]


@pytest.mark.logs_error("raised")
@pytest.mark.parametrize("ends_first", [True, False])
async def test_a_cancel_undoes_the_late_write_of_a_flow_that_has_paused_on_raising_its_error_again(orders, ends_first):
    async def order(way: str, flow: toolbus.Flow) -> None:
        undo = []

        async def charge():
            for name in ("hold", "ship"):
                (await flow.call("parallel", {"name": f"{name} {way}"})).unwrap()
                undo.append(f"undo {name} {way}")

        try:
            await WAYS[way](fail_in_own_way(flow, way), charge())
        except Exception:
            for name in undo:
                await flow.undo("parallel", {"name": name})
            raise

    bus = await orders.start(order)
    calls = {way: await orders.session.submit("order", {"way": way}) for way in WAYS}
    for way, call in calls.items():
        await until(partial(orders.started.count, f"hold {way}"))
        await bus.signal(call.call_id, "fail")
        await orders.reaches(call, "paused")
        if ends_first:
            orders.release(f"hold {way}")
            await until(partial(bus.calls, parent=call.call_id, state="succeeded"))
        await bus.cancel(call.call_id)
        orders.release(f"hold {way}")
    assert {(await bus.wait(call.call_id)).state for call in calls.values()} == {"cancelled"}
    assert sorted(orders.done) == sorted(f"{what} {way}" for what in ("hold", "undo hold") for way in WAYS)


@pytest.mark.logs_error("raised")
@pytest.mark.parametrize("how", ["cancelled first", "paused first", "a read is under way", "its report is late"])
async def test_an_error_that_is_raised_again_before_the_flow_hears_of_a_cancel_costs_no_refund(
    orders, monkeypatch, how
):
    async def order(flow: toolbus.Flow) -> None:
        undo = []

        async def check():
            await flow.call("parallel", {"name": "hold check"})
            if how == "a read is under way":
                reads.append(asyncio.create_task(flow.call("look", {"name": "stock"})))
                reads[-1].add_done_callback(lambda read: read.cancelled() or read.exception())
                await asyncio.sleep(0)
            raise OutOfStock

        async def charge(name):
            await flow.call("parallel", {"name": f"hold {name}"})
            undo.append(f"refund {name}")

        try:
            await gather(check(), charge("card"), charge("voucher"))
        except Exception:
            for name in undo:
                await flow.undo("parallel", {"name": name})
            raise

    reads, late, add_result = [], [], Reporter.add_result

    def report(reporter, result):
        if how == "its report is late" and result.ended == "raised" and not late:
            late.append(partial(add_result, reporter, result))
        else:
            add_result(reporter, result)

    async def has_gone_on(steps):
        if len(await orders.records(call, "StepEnded")) < steps:
            return False
        return reads or late or (await bus.wait(call.call_id, 0)).state not in ("queued", "running")

    monkeypatch.setattr(Reporter, "add_result", report)
    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: len(orders.started) == 3)
    if how == "paused first":
        orders.release("hold check")
        await orders.reaches(call, "paused")
    await bus.cancel(call.call_id)
    for steps, name in enumerate(["check", "card", "voucher"], 1):
        orders.release(f"hold {name}")
        await until(partial(has_gone_on, steps))
    for send in late:
        send()
    state = (await bus.wait(call.call_id)).state
    assert sorted(orders.done[3:]) == ["refund card", "refund voucher"]
    assert state == ("cancelled" if how == "paused first" else "paused")


@pytest.mark.parametrize("way", ["gather", "task_group"])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_step_that_fails_at_once_stops_nested_branches_at_the_same_place_in_a_replay(orders, way, in_thread):
    def check():
        raise toolbus.ToolError("Out of stock.")

    async def check_here():
        check()

    async def order(depth: int, flow: toolbus.Flow) -> None:
        undo = [f"release {depth}"]

        async def charge(levels):
            if levels:
                return await gather(charge(levels - 1))
            (await flow.call("parallel", {"name": f"charge {depth}"})).unwrap()
            undo.append(f"refund {depth}")

        try:
            await WAYS[way](flow.step("check", check if in_thread else check_here), charge(depth))
        except* toolbus.ToolError:
            for name in undo:
                await flow.undo("parallel", {"name": name})
        await flow.wait("go")

    bus = await orders.start(order)
    calls = [await orders.order(input={"depth": depth}) for depth in range(7)]
    done = list(orders.done)
    await orders.deploy(order)
    for call in calls:
        await bus.signal(call.call_id, "go")
    assert [(await bus.wait(call.call_id)).state for call in calls] == ["succeeded"] * len(calls)
    assert orders.done == done
    assert all((f"charge {depth}" in done) == (f"refund {depth}" in done) for depth in range(7))


@pytest.mark.parametrize("tool", ["look", "erase"])
async def test_a_branch_that_a_failed_gather_has_stopped_does_not_hide_the_flows_cancel(orders, tool):
    async def order(flow: toolbus.Flow) -> None:
        async def fail():
            (await flow.call("parallel", {"name": "hold declined"})).unwrap()

        async def other():
            first, _ = await asyncio.gather(flow.wait("go"), flow.call(tool, {"name": "hold"}), return_exceptions=True)
            raise first

        await gather(fail(), other())

    async def has_asked_for_all():
        return orders.started and len(await orders.records(call, "StepBegun")) == 3

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(has_asked_for_all)
    await bus.cancel(call.call_id)
    orders.release("hold declined")
    assert (await bus.wait(call.call_id)).state == "cancelled"
