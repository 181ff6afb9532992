"""Users' code that fails inside a task group of its own fails alone, and takes no worker with it."""

import asyncio

import anyio

import toolbus
from tests.actors.shop import outcome, until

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
