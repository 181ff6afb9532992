"""However deep a flow's tasks are nested, a replay of the same code takes the same way."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

import toolbus
from tests.actors.flows.test_undo import anyio_group, gather, task_group

DEPTHS = [0, 1, 5, 9, 10, 11, 12, 100]


async def in_wait(branch):
    task = asyncio.create_task(branch)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
    await task


async def in_task(branch):
    await asyncio.create_task(branch)


def nest(way, depth, work):
    """A gather of a gather needs no task between them, which "bare" stands for."""
    if not depth:
        return work()
    if way == "bare":
        return asyncio.gather(nest(way, depth - 1, work))

    async def level():
        await NESTINGS[way](nest(way, depth - 1, work))

    return level()


NESTINGS = {each.__name__: each for each in (gather, task_group, anyio_group, in_wait, in_task)}


async def out_of_stock():
    raise toolbus.ToolError("Out of stock.")


async def replays_alike(orders, branches, depths=DEPTHS):
    """Runs the branches at each depth, undoes what they have noted if one fails, and replays all of that."""
    noted = {depth: [] for depth in depths}

    async def order(depth: int, flow: toolbus.Flow) -> None:
        undo = []

        async def charge(name="charge"):
            if (await flow.call("parallel", {"name": f"{name} {depth}"})).ok:
                undo.append(f"undo {name} {depth}")

        try:
            await branches(flow, depth, charge)
        except* (toolbus.ToolError, TimeoutError):
            for name in [f"release {depth}", *undo]:
                await flow.undo("parallel", {"name": name})
        noted[depth].append(undo)
        await flow.wait("go")

    bus = await orders.start(order)
    calls = {depth: await orders.order(input={"depth": depth}) for depth in depths}
    done = list(orders.done)
    await orders.deploy(order)
    for call in calls.values():
        await bus.signal(call.call_id, "go")
    states = {depth: (await bus.wait(call.call_id)).state for depth, call in calls.items()}
    assert states == dict.fromkeys(depths, "succeeded")
    assert orders.done == done
    assert all(runs[0] == runs[-1] for runs in noted.values())
    return done


@pytest.mark.parametrize("way", NESTINGS)
async def test_a_steps_error_comes_only_when_a_deep_branch_has_asked_for_its_write(orders, way):
    async def branches(flow, depth, charge):
        await gather(flow.step("check", out_of_stock), nest(way, depth, charge))

    done = await replays_alike(orders, branches)
    assert all(f"undo charge {depth}" in done for depth in DEPTHS)


@pytest.mark.parametrize("way", [*NESTINGS, "bare"])
async def test_a_deep_steps_error_stops_a_branch_that_writes_at_the_same_place(orders, way):
    async def branches(flow, depth, charge):
        async def fail():
            await flow.call("look", {"name": "stock"})
            await nest(way, depth, partial(flow.step, "check", out_of_stock))

        async def write():
            for number in range(4):
                await charge(f"charge {number}")

        await gather(fail(), write())

    await replays_alike(orders, branches)


@pytest.mark.parametrize("way", [*NESTINGS, "bare"])
async def test_an_outcome_comes_only_when_the_one_before_it_has_left_its_deep_branch(orders, way):
    async def branches(flow, depth, charge):
        is_down = asyncio.Event()

        async def first():
            is_down.set()
            await flow.step("first", asyncio.sleep, 0)

        async def go_on():
            await nest(way, depth, first)
            await charge()

        async def fail():
            await is_down.wait()
            await flow.step("second", asyncio.sleep, 0)
            await out_of_stock()

        await gather(go_on(), fail())

    done = await replays_alike(orders, branches)
    assert all(f"undo charge {depth}" in done for depth in DEPTHS)


async def test_steps_that_fail_together_raise_one_after_the_other(orders):
    async def branches(flow, depth, charge):
        async def go_on():
            with suppress(toolbus.ToolError):
                await flow.step("second", out_of_stock)
            await charge()

        await gather(flow.step("first", out_of_stock), go_on())

    await replays_alike(orders, branches, [0])


async def test_a_read_that_is_cancelled_before_it_is_on_record_ends_at_the_same_place_in_a_replay(orders):
    async def branches(flow, depth, charge):
        async def go_on():
            with suppress(toolbus.ToolError):
                await nest("gather", 2, partial(flow.step, "second", out_of_stock))
            await charge()

        await task_group(task_group(flow.call("look", {"name": "hold"}), flow.step("first", out_of_stock)), go_on())

    assert "undo charge 0" in await replays_alike(orders, branches, [0])


async def test_a_failed_gather_waits_for_the_read_of_a_branch_that_ignores_its_cancel_in_a_replay_too(orders):
    async def branches(flow, depth, charge):
        async def go_on():
            with suppress(asyncio.CancelledError):
                await flow.wait("address")
            await flow.call("look", {"name": "stock"})
            await charge()

        await gather(flow.step("check", out_of_stock), go_on())

    assert "undo charge 0" in await replays_alike(orders, branches, [0])


async def test_a_branch_that_has_caught_its_task_groups_error_stops_at_the_same_place_in_a_replay(orders):
    async def branches(flow, depth, charge):
        async def go_on():
            # Before Python 3.13, this leaves the task marked as being cancelled.
            with suppress(ExceptionGroup):
                await task_group(out_of_stock())
            await flow.call("look", {"name": "stock"})
            await charge()

        await gather(flow.step("check", out_of_stock), go_on())

    await replays_alike(orders, branches, [0])


@pytest.mark.parametrize("way", NESTINGS)
async def test_a_failed_gather_waits_for_the_undo_at_the_bottom_of_a_deep_branch(orders, way):
    async def branches(flow, depth, charge):
        async def reserve():
            try:
                await flow.wait("address")
            finally:
                await flow.undo("parallel", {"name": f"clean up {depth}"})
                cleaned.append(depth)

        cleaned = []
        try:
            await gather(flow.wait("never", timeout=0.05), nest(way, depth, reserve))
        finally:
            await charge(f"after {cleaned}")

    done = await replays_alike(orders, branches)
    assert all(f"after [{depth}] {depth}" in done for depth in DEPTHS)


@pytest.mark.parametrize("tool", ["look", "erase"])
async def test_a_task_whose_call_is_cancelled_hears_of_that_only_once(orders, tool):
    async def order(flow: toolbus.Flow) -> None:
        async def ask():
            try:
                await flow.call(tool, {"name": "hold"})
            finally:
                await flow.call("parallel", {"name": "clean up"})

        with suppress(ExceptionGroup):
            await task_group(ask(), flow.wait("never", timeout=0.05))

    bus = await orders.start(order)
    assert (await bus.wait((await orders.order()).call_id)).ok
    assert orders.done == ["clean up"]


async def test_a_task_that_never_rests_keeps_no_result_from_the_others(orders):
    async def branches(flow, depth, charge):
        async def write():
            for number in range(10):
                await charge(f"charge {number}")

        writing = asyncio.create_task(write())
        while not writing.done():
            await asyncio.sleep(0)

    assert len(await replays_alike(orders, branches, [0])) == 10
    await orders.stop_worker()
    assert "call_soon" not in vars(asyncio.get_running_loop())
