"""The artifacts that a call stores while its principal is being erased."""

import anyio
import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import is_gone, reaches
from toolbus_actors.executor.erasure.eraser import Eraser


async def test_erasing_again_leaves_an_undo_its_files_and_takes_all_others(testbed, monkeypatch):
    monkeypatch.setattr("toolbus_actors.artifacts.erasure._CALLS_AT_ONCE", 1)
    worker, uploading, go, refunded = toolbus.Worker("shop"), anyio.Event(), anyio.Event(), []

    async def slow_note():
        yield bytes(600_000)
        uploading.set()
        await go.wait()

    @worker.tool(effect="write")
    async def report(ctx: toolbus.Context) -> str:
        """Store a file."""
        return (await ctx.artifacts.put(b"a report")).id

    @worker.flow(effect="write", tools=["report"])
    async def order(flow: toolbus.Flow) -> None:
        """Wait, and undo with a file of its own and one of a child."""
        try:
            await flow.wait("address")
        except toolbus.FlowCancelled:
            stored = (await flow.call("report")).output
            await flow.artifacts.put(slow_note())
            refunded.append(await flow.artifacts.get(stored))
            raise

    bus = await testbed.start(worker)
    session = bus.session("chat", principal="ann", tools=["order", "report"])
    flow = await session.call("order")
    await bus.erase(principal="ann", by="ops")
    await until(uploading.is_set)
    await session.artifacts.put(b"from after the erasure")
    for name in ("one", "two"):
        assert (await bus.session(name, principal="ann", tools=["report"]).call("report")).ok
    erasure = await bus.erase(principal="ann", by="ops")
    go.set()
    assert (erasure.artifacts, erasure.unfinished) == (3, [flow.call_id])
    await until(lambda: is_gone(bus, flow))
    assert (refunded, await bus.artifacts.list()) == ([b"a report"], [])


async def test_a_running_write_finishes_its_upload_which_then_goes_with_it(testbed):
    worker, uploading, go, sent = toolbus.Worker("shop"), anyio.Event(), anyio.Event(), []

    async def receipt():
        yield b"first half, "
        uploading.set()
        await go.wait()
        yield b"second half"

    @worker.tool(effect="write")
    async def pay(ctx: toolbus.Context) -> None:
        """Store a draft and a receipt, and send that."""
        await ctx.artifacts.put(b"a draft")
        sent.append(await ctx.artifacts.get(await ctx.artifacts.put(receipt())))

    bus = await testbed.start(worker)
    call = await bus.session("chat", principal="ann", tools=["pay"]).submit("pay")
    await until(uploading.is_set)
    erasure = await bus.erase(principal="ann", by="ops")
    assert (erasure.artifacts, await bus.artifacts.list()) == (1, [])
    go.set()
    await until(lambda: is_gone(bus, call))
    assert (sent, await bus.artifacts.list()) == ([b"first half, second half"], [])


@pytest.mark.parametrize("stores", ["during the erasure", "after it"])
async def test_a_file_goes_with_its_call_though_the_worker_never_reports_it(testbed, monkeypatch, stores):
    worker, go, stored = toolbus.Worker("shop"), anyio.Event(), anyio.Event()
    erase_principal = Eraser._erase_principal

    @worker.tool(effect="write")
    async def report(ctx: toolbus.Context) -> None:
        """Store a file, and never report."""
        await go.wait()
        await ctx.artifacts.put(b"a report")
        stored.set()
        await anyio.sleep_forever()

    async def store():
        go.set()
        await until(stored.is_set)

    async def slowly(*arguments):
        if stores == "during the erasure":
            await store()
        return await erase_principal(*arguments)

    monkeypatch.setattr(Eraser, "_erase_principal", slowly)
    bus = await testbed.start()
    part = await testbed.add_worker(worker, drain=0)
    call = await bus.session("chat", principal="ann", tools=["report"]).submit("report")
    await reaches(bus, call, "running")
    await bus.erase(principal="ann", by="ops")
    await store()
    await part.stop()
    await reaches(bus, call, "unknown")
    await bus.resolve(call.call_id, state="failed", by="ops")
    await until(lambda: is_gone(bus, call))
    assert await bus.artifacts.list() == []
