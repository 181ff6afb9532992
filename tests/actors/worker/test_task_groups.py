"""Users' code that fails inside a task group of its own fails alone, and takes no worker with it."""

import asyncio
import gc

import anyio

import toolbus
from tests.actors.shop import outcome
from tests.kit import until

ERRORS = {"bug": RuntimeError, "unsure": toolbus.OutcomeUnknown}


async def fail_in_a_group(kind="bug"):
    async def child():
        await asyncio.sleep(0)
        raise ERRORS[kind]("In a child task.")

    async with asyncio.TaskGroup() as group:
        group.create_task(child())


async def test_a_failed_task_group_ends_only_its_own_call_or_event(testbed):
    worker, handled = toolbus.Worker("shop"), []

    @worker.tool(effect="write")
    async def fan_out(kind: str) -> None:
        """Fail."""
        await fail_in_a_group(kind)

    @worker.tool(effect="read", timeout=0.3)
    async def go_on() -> None:
        """Survive the failure, and then overrun."""
        try:
            await fail_in_a_group()
        except* RuntimeError:
            await anyio.sleep_forever()

    @worker.on("call.unknown")
    async def handler(event):
        handled.append(event.id)
        if len(handled) == 1:
            await fail_in_a_group()

    async def policy(request):
        if request.principal == "stranger":
            try:
                await fail_in_a_group()
            except* RuntimeError:
                pass
            raise asyncio.CancelledError
        return "allow"

    bus = await testbed.start(worker, policy=policy, handler_backoff=0.01)
    session, stranger = (bus.session("chat", principal=name, tools=worker.tools) for name in ("ann", "stranger"))
    with anyio.fail_after(60):
        assert (await stranger.call("go_on")).error.code == "policy-error"
        assert outcome(await session.call("fan_out", {"kind": "bug"})) == ("failed", "tool-failed", "yes", False)
        assert (await session.call("go_on")).error.code == "timeout"
        assert (await session.call("fan_out", {"kind": "unsure"})).state == "unknown"
        await until(lambda: len(handled) == 2)
        assert (await session.call("fan_out", {"kind": "bug"})).error.code == "tool-failed"


async def test_an_abandoned_generator_that_holds_a_task_group_ends_no_worker(testbed):
    worker, broke = toolbus.Worker("shop"), []

    async def fail_later():
        await asyncio.sleep(0.01)
        broke.append(True)
        raise RuntimeError

    async def pages():
        async with anyio.create_task_group() as group:
            group.start_soon(fail_later)
            yield 1
            yield 2

    @worker.tool(effect="write")
    async def first_page() -> int:
        """Read one page, and leave the rest."""
        async for page in pages():
            return page

    @worker.on("call.succeeded")
    async def handler(event):
        await first_page()
        broke.append(event.id)

    # Python closes such a generator in another task, and reports to the loop what anyio says about that.
    loop, complaints = asyncio.get_running_loop(), []
    usual = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, report: complaints.append(report["message"]))
    session = (await testbed.start(worker)).session("chat", principal="ann", tools=worker.tools)
    with anyio.fail_after(30):
        for _ in range(3):
            broke.clear()
            assert (await session.call("first_page")).output == 1
            await until(lambda: any(isinstance(each, str) for each in broke))
        await until(lambda: gc.collect() >= 0 and len(complaints) == 6)
    loop.set_exception_handler(usual)
