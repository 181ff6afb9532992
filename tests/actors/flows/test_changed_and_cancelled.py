"""A cancel that meets code which asks for steps that are not on record."""

import asyncio
import time
import uuid
from unittest.mock import patch

import anyio
import pytest

import toolbus
from tests.kit import until

PATIENCE = "toolbus_actors.worker.flows.replay._PATIENCE_BEFORE_UNDO"


@pytest.fixture(autouse=True)
def short_patience(request, monkeypatch):
    if "real_patience" not in request.fixturenames:
        monkeypatch.setattr(PATIENCE, 0.2)


@pytest.fixture
def real_patience():
    """For code that is slow, and has not changed."""


def version(*, reads=False, writes=False, last="refund"):
    async def order(flow: toolbus.Flow) -> None:
        if reads:
            await flow.call("look", {"name": "stock"})
            await flow.step("id", uuid.uuid4)
        if writes:
            await flow.call("do", {"name": "added"})
        await flow.call("do", {"name": "charge"})
        try:
            await flow.wait("go")
            await flow.wait("go")
        except toolbus.FlowCancelled:
            await flow.undo("do", {"name": last})
            raise

    return order


async def cancelled_with_no_worker(orders):
    bus = await orders.start(version())
    call = await orders.order()
    await orders.stop_worker()
    await bus.cancel(call.call_id)
    return call


@pytest.mark.parametrize("replayed_again", [False, True])
async def test_added_reads_are_made_so_that_the_code_reaches_its_undo(orders, replayed_again):
    call = await cancelled_with_no_worker(orders)
    await orders.deploy(version(reads=True, last="hold refund"))
    await until(lambda: "hold refund" in orders.started)
    if replayed_again:
        await orders.deploy(version(reads=True, last="hold refund"))
    orders.release("hold refund")
    assert (await orders.bus.wait(call.call_id)).state == "cancelled"
    assert (orders.done, orders.looked) == (["charge", "hold refund"], ["stock"])
    assert not await orders.records(call, "Paused")


async def test_an_added_write_is_not_made(orders):
    call = await cancelled_with_no_worker(orders)
    await orders.deploy(version(reads=True, writes=True))
    assert (await orders.bus.wait(call.call_id)).error.code == "flow-diverged"
    assert orders.started == ["charge"]


async def test_a_cancelled_flow_says_that_it_waits_for_an_unknown_child_though_its_code_asks_for_more(orders):
    cancelled = anyio.Event()

    async def order(flow: toolbus.Flow) -> None:
        async def late():
            await flow.step("slow", cancelled.wait)

        await asyncio.gather(flow.call("do", {"name": "unsure"}), late())

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: bus.calls(state="unknown"))
    await bus.cancel(call.call_id)
    cancelled.set()
    [child] = (await orders.reaches(call, "waiting")).waiting_for
    await bus.resolve(child.call_id, state="succeeded", by="olga")
    assert (await bus.wait(call.call_id)).state == "cancelled"


@pytest.mark.parametrize("added", ["read", "step"])
async def test_a_cancel_that_comes_while_an_added_step_is_under_way_still_reaches_the_undo(orders, added):
    begun = []

    async def slow_at_first() -> None:
        begun.append("step")
        await anyio.sleep(60 if len(begun) == 1 else 0)

    async def order(flow: toolbus.Flow) -> None:
        await (flow.call("look", {"name": "hold stock"}) if added == "read" else flow.step("slow", slow_at_first))
        await version(last="hold refund")(flow)

    bus = await orders.start(version())
    call = await orders.order()
    await orders.deploy(order)
    await bus.signal(call.call_id, "go")
    await until(lambda: begun or orders.looked)
    await bus.cancel(call.call_id)
    await until(lambda: orders.records(call, "Interrupted"))
    orders.release("hold stock")
    await until(lambda: "hold refund" in orders.started)
    await orders.deploy(order)
    orders.release("hold refund")
    assert (await bus.wait(call.call_id)).state == "cancelled"
    assert orders.done == ["charge", "hold refund"]
    assert not await orders.records(call, "Paused")


async def test_a_slow_added_step_holds_the_cancel_back_from_the_other_branches(orders):
    def two_branches(*, added):
        async def order(flow: toolbus.Flow) -> None:
            charged = []

            async def charge():
                if added:
                    await flow.call("look", {"name": "stock"})
                    await flow.step("slow", asyncio.sleep, 0.2)
                charged.append(await flow.call("parallel", {"name": "charge"}))

            async def reserve():
                await flow.call("parallel", {"name": "reserve"})
                await flow.wait("go")

            try:
                await asyncio.gather(reserve(), charge())
            except toolbus.FlowCancelled:
                await flow.undo("do", {"name": f"refund {len(charged)}"})
                raise

        return order

    bus = await orders.start(two_branches(added=False))
    call = await orders.order()
    await orders.stop_worker()
    await bus.cancel(call.call_id)
    await orders.deploy(two_branches(added=True))
    assert (await bus.wait(call.call_id)).state == "cancelled"
    assert sorted(orders.done) == ["charge", "refund 1", "reserve"]


async def test_a_read_of_the_first_run_that_the_cancel_cut_short_is_not_made_again(orders, real_patience):
    async def order(flow: toolbus.Flow) -> None:
        async def late():
            await asyncio.sleep(0.5)
            await version()(flow)

        [read, _] = await asyncio.gather(flow.call("look", {"name": "hold"}), late(), return_exceptions=True)
        raise read

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await until(lambda: orders.done)
    await orders.stop_worker()
    await bus.cancel(call.call_id)
    await orders.deploy(order)
    await until(lambda: orders.records(call, "Interrupted"))
    orders.release("hold")
    await bus.wait(call.call_id)
    assert orders.looked == ["hold"]


async def test_code_that_never_asks_for_its_recorded_write_stops_reading(orders, monkeypatch):
    monkeypatch.setattr("toolbus_actors.worker.flows.replay._MAX_CATCH_UPS", 3)

    async def order(flow: toolbus.Flow) -> None:
        while True:
            await flow.call("look", {"name": "stock"})

    call = await cancelled_with_no_worker(orders)
    await orders.deploy(order)
    assert (await orders.bus.wait(call.call_id)).error.code == "flow-diverged"
    assert orders.looked == ["stock"] * 3


def with_check(check, *, first=True):
    async def order(flow: toolbus.Flow) -> None:
        if first:
            try:
                await flow.step("check", check)
            except ValueError:
                # This puts the error on record, so that the pause has to drop it.
                await flow.step("note", int)
                raise
        await flow.call("do", {"name": "charge"})
        try:
            if not first:
                await flow.step("check", check)
            await flow.wait("go")
            await flow.wait("go")
        except toolbus.FlowCancelled:
            await flow.undo("do", {"name": "hold refund"})
            raise

    return order


def broken():
    raise ValueError("A bug.")


@pytest.mark.logs_error("A bug")
async def test_a_step_that_failed_before_the_cancel_and_caught_up_after_it_is_replayed(orders):
    bus = await orders.start(version())
    call = await orders.order()
    await orders.deploy(with_check(broken))
    await bus.signal(call.call_id, "go")
    await orders.reaches(call, "paused")
    await orders.stop_worker()
    await bus.cancel(call.call_id)
    await orders.deploy(with_check(int))
    await until(lambda: "hold refund" in orders.started)
    await orders.deploy(with_check(int))
    orders.release("hold refund")
    assert (await bus.wait(call.call_id, 5)).state == "cancelled"
    assert orders.done == ["charge", "hold refund"]


@pytest.mark.logs_error("A bug")
async def test_a_step_that_failed_to_catch_up_hears_of_the_cancel_once_a_fix_has_moved_it(orders):
    call = await cancelled_with_no_worker(orders)
    await orders.deploy(with_check(broken))
    await orders.reaches(call, "paused")
    orders.release("hold refund")
    await orders.deploy(with_check(int, first=False))
    await orders.reaches(call, "cancelled")
    assert orders.done == ["charge", "hold refund"]


def overtaken(quote, before_charge):
    """The cancel finds one branch in a step, and the other past its write."""

    async def order(flow: toolbus.Flow) -> None:
        async def price():
            try:
                await flow.step("quote", quote)
            except toolbus.FlowCancelled:
                await flow.undo("do", {"name": "hold release"})
                await flow.undo("do", {"name": "refund"})
                raise

        async def charge():
            await before_charge(flow)
            await flow.call("do", {"name": "charge"})

        await asyncio.gather(price(), charge())

    return order


async def two_reads(flow):
    await asyncio.gather(flow.call("look", {"name": "stock"}), flow.call("look", {"name": "price"}))


async def cancelled_in_a_step(orders, before_charge, *, undo_begins):
    bus = await orders.start(overtaken(anyio.sleep_forever, before_charge))
    call = await orders.session.submit("order")
    await until(lambda: orders.done)
    if undo_begins:
        await bus.cancel(call.call_id)
        await until(lambda: "hold release" in orders.started)
    with patch("toolbus_actors.worker.flows.host._DRAIN_PATIENCE", 0):
        await orders.stop_worker()
    await bus.cancel(call.call_id)
    orders.release("hold release")
    return call


async def assert_undone(orders, call):
    assert (await orders.bus.wait(call.call_id, 5)).state == "cancelled"
    assert orders.done == ["charge", "hold release", "refund"]


async def test_a_busy_worker_does_not_take_an_overtaken_step_for_an_added_one(orders, monkeypatch):
    monkeypatch.setattr(PATIENCE, 0.02)
    quoted = []

    def hog(turns):
        time.sleep(0.02)
        if turns:
            asyncio.get_running_loop().call_soon(hog, turns - 1)

    async def busy(flow):
        hog(30)
        await two_reads(flow)

    call = await cancelled_in_a_step(orders, two_reads, undo_begins=False)
    await orders.deploy(overtaken(lambda: quoted.append(1), busy))
    await assert_undone(orders, call)
    assert not quoted


async def test_a_slow_branch_does_not_lead_a_replay_past_an_undo_that_has_begun(orders, real_patience):
    call = await cancelled_in_a_step(orders, two_reads, undo_begins=True)

    async def slow(flow):
        await two_reads(flow)
        await asyncio.sleep(0.7)

    await orders.deploy(overtaken(int, slow))
    await assert_undone(orders, call)


async def test_a_step_that_catches_up_is_stopped_once_the_writes_are_reached_without_it(orders):
    begun = anyio.Event()

    async def quote() -> None:
        begun.set()
        await anyio.sleep_forever()

    async def slow(flow):
        await two_reads(flow)
        await begun.wait()

    call = await cancelled_in_a_step(orders, two_reads, undo_begins=False)
    await orders.deploy(overtaken(quote, slow))
    await assert_undone(orders, call)


async def test_steps_that_a_deploy_adds_in_mid_undo_are_made_so_that_the_undo_goes_on(orders):
    call = await cancelled_with_no_worker(orders)
    await orders.deploy(version(last="hold refund"))
    await until(lambda: "hold refund" in orders.started)
    await orders.deploy(version(reads=True, last="hold refund"))
    orders.release("hold refund")
    assert (await orders.bus.wait(call.call_id)).state == "cancelled"
    assert (orders.done, orders.looked) == (["charge", "hold refund"], ["stock"])


async def test_the_result_of_a_write_comes_before_the_cancel_though_its_branch_is_slow(orders, real_patience):
    def charging_after(seconds):
        async def order(flow: toolbus.Flow) -> None:
            charged = []

            async def charge():
                await asyncio.sleep(seconds)
                charged.append(await flow.call("do", {"name": "charge"}))

            try:
                await asyncio.gather(charge(), flow.wait("go"))
            except toolbus.FlowCancelled:
                await flow.undo("do", {"name": f"refund {len(charged)}"})
                raise

        return order

    bus = await orders.start(charging_after(0))
    call = await orders.session.submit("order")
    await until(lambda: orders.done)
    await orders.stop_worker()
    await bus.cancel(call.call_id)
    await orders.deploy(charging_after(0.8))
    assert (await bus.wait(call.call_id)).state == "cancelled"
    assert orders.done == ["charge", "refund 1"]


@pytest.mark.parametrize("added", ["read", "step"])
async def test_the_undo_goes_on_though_a_deploy_adds_an_early_step_like_one_of_its_own(orders, added):
    def looking(*, early):
        async def order(flow: toolbus.Flow) -> None:
            def look():
                return flow.call("look", {"name": "stock"}) if added == "read" else flow.step("now", time.time)

            if early:
                await look()
            await flow.call("do", {"name": "charge"})
            try:
                await flow.wait("go")
            except toolbus.FlowCancelled:
                await look()
                await flow.undo("do", {"name": "hold refund"})
                await flow.undo("do", {"name": "hold release"})
                raise

        return order

    bus = await orders.start(looking(early=False))
    call = await orders.order()
    await bus.cancel(call.call_id)
    for name in ("hold refund", "hold release"):
        await until(lambda name=name: name in orders.started)
        await orders.deploy(looking(early=True))
        orders.release(name)
    assert (await bus.wait(call.call_id)).state == "cancelled"
    assert orders.done == ["charge", "hold refund", "hold release"]
