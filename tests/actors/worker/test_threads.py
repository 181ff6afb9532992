"""Plain functions, which run in threads that nothing can interrupt."""

import asyncio
import threading
import time

import anyio.to_thread

import toolbus
from tests.kit import until


async def test_a_function_that_its_stopped_worker_leaves_behind_is_told_and_may_still_report(testbed):
    worker, contexts, release = toolbus.Worker("shop"), [], threading.Event()

    @worker.tool(effect="write")
    def pay(ctx: toolbus.Context) -> None:
        """Outlast the worker."""
        contexts.append(ctx)
        release.wait(60)

    bus = await testbed.start()

    async def serve():
        async with worker.serve(drain=0):
            await until(lambda: contexts)

    # On a loop of its own, which has ended when the function goes on.
    serving = asyncio.create_task(asyncio.to_thread(asyncio.run, serve()))
    try:
        await until(bus.tools)
        await bus.session("chat", principal="ann", tools=["pay"]).submit("pay")
        await serving
        assert contexts[0].cancelled
        contexts[0].progress("half")
    finally:
        release.set()


async def test_a_function_does_not_start_after_its_deadline_has_passed_on_the_way_to_its_thread(testbed, monkeypatch):
    worker, late, run_sync, delays = toolbus.Worker("shop"), [], anyio.to_thread.run_sync, [0.55]

    @worker.tool(effect="write", timeout=0.5)
    def pay(ctx: toolbus.Context) -> None:
        """Note whether it starts too late."""
        late.append(ctx.cancelled)

    async def after_a_blocked_loop(*args, **options):
        if delays and options.get("limiter"):
            time.sleep(delays.pop())
        return await run_sync(*args, **options)

    bus = await testbed.start(worker)
    monkeypatch.setattr(anyio.to_thread, "run_sync", after_a_blocked_loop)
    call = await bus.session("chat", principal="ann", tools=["pay"]).call("pay")
    await until(lambda: bus.calls(state="failed" if not late and not call.ok else "succeeded"))
    result = await bus.wait(call.call_id)
    assert not delays
    # It is tried again if the executor hears the worker before its own timer.
    assert late == [False] if result.ok else (late, result.error.ran) == ([], "no")
