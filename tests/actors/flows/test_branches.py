"""Flows with several tasks: what a cancel, a bug or a replay does to each of them."""

import asyncio
from functools import partial
from typing import Annotated

import anyio
import pytest

import toolbus
from tests.kit import until
from toolbus_actors.worker.flows.post import Post


async def cancel_and_replay(orders, order):
    """For a flow that swallows its cancel, and then waits for "go"."""
    bus = await orders.start(order)
    call = await orders.order()
    await bus.cancel(call.call_id)
    await until(lambda: waits_for(bus, call, "go"))
    await orders.deploy(order)
    await bus.signal(call.call_id, "go")
    assert (await bus.wait(call.call_id)).ok


async def test_a_cancel_stops_the_branches_that_wait_for_their_turn(orders):
    async def order(flow: toolbus.Flow) -> None:
        turn = asyncio.Semaphore(1)

        async def send(number):
            async with turn:
                await flow.call("do", {"name": f"send {number}"})
                await flow.wait("sent")

        async def batch():
            await asyncio.gather(*map(send, range(4)), return_exceptions=True)
            await flow.call("do", {"name": "undo batch"})

        async def group():
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(flow.wait("never"))
            except* toolbus.FlowCancelled:
                await flow.call("do", {"name": "undo group"})
                await asyncio.gather(flow.call("do", {"name": "undo in a new task"}))

        await asyncio.gather(batch(), group())
        await flow.wait("go")

    await cancel_and_replay(orders, order)
    assert sorted(orders.done) == ["send 0", "undo batch", "undo group", "undo in a new task"]


async def waits_for(bus, call, *names):
    return [each.name for each in (await bus.wait(call.call_id, 0)).waiting_for] == list(names)


@pytest.mark.parametrize("group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_a_bug_in_one_task_does_not_cancel_the_calls_of_the_others(orders, group):
    def version(fixed):
        async def order(flow: toolbus.Flow) -> str:
            async def buggy():
                await flow.wait("go")
                assert fixed

            async def erase():
                (await flow.call("erase", {"name": "a"})).unwrap()

            async with group() as tasks:
                for branch in (buggy, erase):
                    tasks.create_task(branch()) if group is asyncio.TaskGroup else tasks.start_soon(branch)
            return "done"

        return order

    bus = await orders.start(version(False))
    call = await orders.order()
    await bus.signal(call.call_id, "go")
    await orders.reaches(call, "paused")
    (child,) = await bus.calls(parent=call.call_id)
    assert child.state == "awaiting-approval"
    await orders.deploy(version(True))
    await bus.approve(child.call_id, by="olga")
    assert (await orders.reaches(call, "succeeded")).output == "done"


async def test_a_wait_that_lost_a_race_takes_no_signal_after_a_replay(orders):
    async def order(flow: toolbus.Flow) -> str:
        async def work():
            for name in "abc":
                await asyncio.gather(asyncio.gather(flow.call("look", {"name": name})))

        stop = asyncio.create_task(flow.wait("note"))
        await asyncio.wait([stop, asyncio.create_task(work())], return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        await flow.wait("go")
        return await flow.wait("note")

    bus = await orders.start(order)
    call = await orders.order()
    await orders.deploy(order)
    await bus.signal(call.call_id, "go")
    await until(lambda: waits_for(bus, call, "note"))
    await bus.signal(call.call_id, "note", "hello")
    assert (await bus.wait(call.call_id)).output == "hello"
    assert [each.step for each in await orders.records(call, "StepBegun")].count("wait:1:note") == 1


async def test_an_undo_that_pauses_under_a_cancelled_flow_waits_for_its_fix(orders):
    async def order(flow: toolbus.Flow) -> None:
        await flow.call("inner")

    def inner(fixed):
        async def inner(flow: toolbus.Flow) -> None:
            await flow.call("do", {"name": "charge"})
            try:
                await flow.wait("go")
            except toolbus.FlowCancelled:
                assert fixed
                await flow.call("do", {"name": "refund"})
                raise

        return inner

    bus = await orders.start(order, inner=inner(False))
    call = await orders.order()
    await bus.cancel(call.call_id)
    await orders.reaches(call.waiting_for[0], "paused")
    await orders.deploy(order, inner=inner(True))
    assert ((await bus.wait(call.call_id)).state, orders.done) == ("cancelled", ["charge", "refund"])


async def test_a_step_whose_error_was_caught_raises_it_again_in_a_replay(orders):
    prices = iter([toolbus.ToolError("Busy.", code="busy"), KeyError("price"), 1, OSError("Down."), 2])

    def price():
        if isinstance(value := next(prices), Exception):
            raise value
        return value

    async def order(flow: toolbus.Flow) -> int:
        log = []
        while not log or isinstance(log[-1], str):
            try:
                log.append(await flow.step("price", price))
            except (toolbus.ToolError, KeyError) as error:
                log.append(f"{error!r} {getattr(error, 'code', '')}")
        await flow.call("do", {"name": str(log)})
        await flow.wait("go")
        try:
            return await flow.step("not caught", price)
        finally:
            await flow.call("look", {"name": "on the way out"})

    bus = await orders.start(order)
    call = await orders.order()
    await orders.deploy(order)
    await bus.signal(call.call_id, "go")
    assert (await bus.wait(call.call_id)).error.code == "flow-error"
    await bus.resume(call.call_id, by="olga")
    assert (await bus.wait(call.call_id)).output == 2
    assert len(orders.done) == 1


async def test_two_waits_of_one_name_each_take_a_signal_of_a_type_that_has_no_hash(orders):
    async def order(flow: toolbus.Flow) -> list[int]:
        return await asyncio.gather(*(flow.wait("vote", Annotated[int, {"unit": "stars"}]) for _ in "ab"))

    bus = await orders.start(order)
    call = await orders.order()
    for stars in (3, 5):
        await bus.signal(call.call_id, "vote", stars)
    assert (await bus.wait(call.call_id)).output == [3, 5]


async def test_the_steps_of_one_flow_neither_outlive_it_nor_all_come_before_another_flows(orders):
    running, log, gate = set(), [], asyncio.Semaphore(0)

    async def slow(number):
        log.append(number)
        running.add(number)
        try:
            await gate.acquire()
        finally:
            running.remove(number)

    async def order(numbers: list[int], flow: toolbus.Flow) -> None:
        steps = [asyncio.create_task(flow.step("slow", slow, number)) for number in numbers]
        await flow.wait("go")
        assert steps

    bus = await orders.start(order)
    calls = [await orders.session.submit("order", {"numbers": numbers}) for numbers in ([*range(200)], [-1])]
    for call in calls:
        await until(partial(orders.records, call, "StepBegun"))
    gate.release()
    await until(lambda: -1 in running)
    for call in calls:
        await bus.signal(call.call_id, "go")
    await until(lambda: not running)


async def test_a_cancel_during_an_undo_does_not_stop_it(orders):
    async def order(flow: toolbus.Flow) -> None:
        await flow.undo("erase", {"name": "refund"})
        await flow.undo("do", {"name": "release"})
        await flow.call("do", {"name": "try another carrier"})

    bus = await orders.start(order)
    call = await orders.order()
    await bus.cancel(call.call_id)
    (again,) = await until(lambda: bus.calls(state="awaiting-approval"))
    await orders.deploy(order)
    await bus.approve(again.call_id, by="olga")
    assert ((await bus.wait(call.call_id)).state, orders.done) == ("cancelled", ["refund", "release"])


async def test_a_flow_ends_if_a_cancel_overtakes_the_drop_of_a_races_loser(orders, monkeypatch):
    drops, ask = [], Post.ask
    monkeypatch.setattr(
        Post, "ask", lambda post, item: drops.append(item) if getattr(item, "drop", 0) else ask(post, item)
    )

    async def order(flow: toolbus.Flow) -> None:
        loser = asyncio.create_task(flow.sleep(1000))
        await flow.call("look", {"name": "a"})
        loser.cancel()
        await flow.wait("go")

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: drops)
    await bus.cancel(call.call_id)
    await orders.reaches(call, "cancelled")


async def test_a_cancel_reaches_the_tasks_that_a_branch_starts_once_it_has_its_turn(orders):
    async def order(flow: toolbus.Flow) -> None:
        turn = asyncio.Semaphore(1)

        async def pack(number):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(flow.call("do", {"name": f"pack {number}"}))

        async def send(number):
            async with turn:
                sent = flow.wait("sent", timeout=0 if number else None)
                await asyncio.gather(sent, pack(number), return_exceptions=True)
                await asyncio.gather(flow.call("do", {"name": f"undo {number}"}))

        await asyncio.gather(*map(send, range(3)))
        await flow.wait("go")

    await cancel_and_replay(orders, order)
    assert orders.done == ["pack 0", "undo 0", "undo 1", "undo 2"]
