"""An undo in one branch, while the others end."""

import asyncio

import anyio
import pytest

import toolbus
from tests.kit import until
from toolbus_actors.worker.flows import host
from toolbus_contracts.errors import RunLost


async def gather(*branches):
    await asyncio.gather(*branches)


async def task_group(*branches):
    async with asyncio.TaskGroup() as tasks:
        for branch in branches:
            tasks.create_task(branch)


async def anyio_group(*branches):
    async with anyio.create_task_group() as tasks:
        for branch in branches:
            tasks.start_soon(asyncio.wait_for, branch, None)


async def take_back(flow):
    await flow.undo("do", {"name": "hold refund"})
    await flow.undo("do", {"name": "release"})


async def replayed_in_mid_undo(orders, order, call):
    await until(lambda: "hold refund" in orders.started)
    await orders.deploy(order)
    orders.release("hold refund")
    return await orders.bus.wait(call.call_id)


@pytest.mark.parametrize("together", [gather, task_group, anyio_group])
async def test_a_cancelled_branch_finishes_its_undo_though_another_has_ended(orders, together):
    async def order(flow: toolbus.Flow) -> None:
        async def charge():
            await flow.call("do", {"name": "charge"})
            try:
                await flow.wait("go")
            except toolbus.FlowCancelled:
                await take_back(flow)
                raise

        await together(flow.wait("address"), charge())

    bus = await orders.start(order)
    call = await orders.order()
    await until(lambda: len(orders.done) == 1)
    await bus.cancel(call.call_id)
    assert (await replayed_in_mid_undo(orders, order, call)).state == "cancelled"
    assert orders.done == ["charge", "hold refund", "release"]


@pytest.mark.parametrize("together", [gather, task_group, anyio_group])
async def test_a_branch_finishes_its_undo_and_no_more_when_another_fails(orders, together):
    async def order(flow: toolbus.Flow) -> None:
        async def fail():
            await flow.wait("fail")
            raise toolbus.ToolError("No.", code="declined")

        async def retry():
            await take_back(flow)
            await flow.wait("another card")

        await together(fail(), retry())

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: orders.started)
    await bus.signal(call.call_id, "fail")
    await until(lambda: orders.records(call, "StepEnded"))
    assert (await replayed_in_mid_undo(orders, order, call)).error.code == "declined"
    assert orders.done == ["hold refund", "release"]


async def test_a_gathered_branch_may_undo_with_any_steps_and_in_tasks_of_its_own(orders):
    async def order(flow: toolbus.Flow) -> None:
        async def charge():
            try:
                await gather(gather(flow.wait("go")))
            except toolbus.FlowCancelled:
                await gather(gather(flow.undo("do", {"name": "tell"})))
                await flow.undo("do", {"name": "hold refund"})
                await flow.step("slow", asyncio.sleep, 0.15)
                await flow.call("do", {"name": "release"})
                raise

        await gather(flow.wait("address"), charge())

    bus = await orders.start(order)
    call = await orders.order()
    await bus.cancel(call.call_id)
    assert (await replayed_in_mid_undo(orders, order, call)).state == "cancelled"
    assert orders.done == ["tell", "hold refund", "release"]


@pytest.mark.parametrize("then", ["call", "no step"])
async def test_a_task_that_is_cancelled_in_an_undo_hears_of_it_afterwards(orders, then):
    async def order(flow: toolbus.Flow) -> bool:
        async def retry():
            await flow.undo("do", {"name": "refund"})
            await (flow.call("do", {"name": "charge"}) if then == "call" else anyio.sleep_forever())

        task = asyncio.create_task(retry())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    await orders.start(order)
    assert (await orders.order()).output is True
    assert orders.started == ["refund"]


async def test_a_task_that_ignores_the_cancel_does_not_keep_its_flow_from_ending(orders):
    async def order(flow: toolbus.Flow) -> None:
        async def listen():
            while True:
                await asyncio.gather(flow.wait("note"), return_exceptions=True)

        await gather(listen(), flow.wait("go"))

    bus = await orders.start(order)
    call = await orders.order()
    await bus.cancel(call.call_id)
    await orders.reaches(call, "cancelled")


async def test_a_flow_that_is_called_to_undo_outlasts_a_cancel_with_undo_steps_of_its_own(orders):
    async def order(flow: toolbus.Flow) -> None:
        (await flow.undo("inner")).unwrap()

    async def inner(flow: toolbus.Flow) -> None:
        await take_back(flow)

    bus = await orders.start(order, inner=inner)
    call = await orders.session.submit("order")
    await until(lambda: orders.started)
    await bus.cancel(call.call_id)
    orders.release("hold refund")
    await bus.wait(call.call_id)
    assert orders.done == ["hold refund", "release"]


async def test_a_branch_that_was_left_behind_starts_nothing_while_another_is_at_its_undo(orders):
    async def order(flow: toolbus.Flow) -> None:
        async def fail():
            raise toolbus.ToolError("No.", code="declined")

        async def ship():
            await flow.wait("address")
            await flow.call("do", {"name": "ship"})

        await gather(take_back(flow), ship(), fail())

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: orders.started)
    await bus.signal(call.call_id, "address")
    orders.release("hold refund")
    assert (await bus.wait(call.call_id)).error.code == "declined"
    assert orders.done == ["hold refund", "release"]


async def test_a_busy_worker_replays_a_branchs_undo_to_its_end(orders, monkeypatch):
    # Each turn of a busy event loop takes longer than a tick.
    monkeypatch.setattr(host, "_TICK", 1e-9)

    async def order(flow: toolbus.Flow) -> None:
        async def charge():
            try:
                await asyncio.gather(flow.wait("go"), *(flow.step("id", int) for _ in range(5)))
            finally:
                await asyncio.gather(*(flow.undo("do", {"name": "tell"}) for _ in range(5)))
                await flow.undo("do", {"name": "hold refund"})

        await gather(flow.wait("address"), charge())

    bus = await orders.start(order)
    call = await orders.order()
    await bus.cancel(call.call_id)
    assert (await replayed_in_mid_undo(orders, order, call)).state == "cancelled"
    assert orders.done == ["tell"] * 5 + ["hold refund"]


async def test_a_branch_goes_on_with_its_undo_after_waiting_for_a_step_that_a_deploy_removed(orders):
    def version(looks):
        async def order(flow: toolbus.Flow) -> None:
            async def charge():
                try:
                    await flow.wait("go")
                finally:
                    if looks:
                        await flow.undo("look", {"name": "a"})
                    await flow.undo("do", {"name": "tell"})
                    await take_back(flow)

            await gather(flow.wait("address"), charge())

        return order

    bus = await orders.start(version(True))
    call = await orders.order()
    await bus.cancel(call.call_id)
    assert (await replayed_in_mid_undo(orders, version(False), call)).state == "cancelled"
    assert orders.done == ["tell", "hold refund", "release"]


async def test_a_cancel_reaches_nested_branches_that_a_last_result_starts(orders):
    async def order(flow: toolbus.Flow) -> None:
        async def ship(depth):
            await (task_group(ship(depth - 1)) if depth else flow.call("do", {"name": "ship"}))

        await flow.call("do", {"name": "hold charge"})
        await asyncio.gather(flow.wait("address"), ship(4), return_exceptions=True)

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: orders.started)
    await orders.stop_worker()
    await bus.cancel(call.call_id)
    orders.release("hold charge")
    await until(lambda: orders.records(call, "Interrupted"))
    await orders.deploy(order)
    await bus.wait(call.call_id)
    assert orders.started == ["hold charge"]


@pytest.mark.parametrize("how", ["lost after", "lost before", "backing off", "raises after", "second run declines"])
async def test_an_idempotent_write_that_a_cancel_leaves_in_doubt_is_unknown_and_undone_once_resolved(orders, how):
    bank = toolbus.Worker("bank")

    @bank.tool(effect="write", idempotent=True, retry=toolbus.Retry(backoff=60))
    async def charge(ctx: toolbus.Context) -> None:
        """Take the money, and give no answer."""
        orders.started.append("charge")
        if how == "lost before":
            await anyio.sleep_forever()
        if how.endswith("after") or ctx.attempt == 2:
            await until(lambda: ctx.cancelled)
        if how in ("backing off", "raises after"):
            raise ConnectionError
        raise RunLost("It vanished.") if ctx.attempt == 1 else toolbus.ToolError("Stopped.")

    async def order(flow: toolbus.Flow) -> None:
        (await flow.call("charge")).unwrap()
        try:
            await flow.wait("address")
        except toolbus.FlowCancelled:
            await flow.undo("do", {"name": "refund"})
            raise

    bus = await orders.start(order, tools=["charge", "do"])
    copy = await orders.testbed.add_worker(bank, drain=0)
    call = await orders.session.submit("order")
    await until(lambda: len(orders.started) == 1 + (how == "second run declines"))
    if how == "lost before":
        await copy.stop()
    if how in ("lost before", "backing off"):
        await until(lambda: bus.calls(parent=call.call_id, state="queued"))
    await bus.cancel(call.call_id)
    (doubt,) = (await bus.wait(call.call_id, until="parked")).waiting_for
    assert (doubt.kind, doubt.name) == ("unknown", "charge")
    await bus.resolve(doubt.call_id, state="succeeded", by="olga")
    assert ((await bus.wait(call.call_id)).state, orders.done) == ("cancelled", ["refund"])
