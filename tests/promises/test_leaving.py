"""A caller that only goes away, as when its server shuts down, loses no work when it comes back with the same key."""

from contextlib import asynccontextmanager

import anyio
import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import reaches, record_types, restart_core


async def by_session(session, tool, name):
    return await session.call(tool, {"name": name}, key="k")


async def by_scope(session, tool, name):
    call = toolbus.ToolCall(tool, {"name": name}, key="k")
    return await toolbus.ToolScope(session, turn="t").call(call, step=0, position=0)


@asynccontextmanager
async def leaving(bus, send, *arguments):
    """Yields the call that a task is waiting for, and then cancels that task."""

    async def made():
        return [call for call in await bus.calls() if call.key == "k" and call.state in ("queued", "running")]

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send, *arguments)
        yield (await until(made))[0]
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("send", [by_session, by_scope])
async def test_the_work_is_done_once_when_the_key_comes_again(testbed, shop, send):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.submit("write", {"name": "hold the lane"})
    async with leaving(bus, send, session, "refund", "unstarted") as unstarted:
        pass
    await reaches(bus, unstarted, "cancelled")
    shop.release("hold the lane")
    await restart_core(testbed, cold=True)
    again = await send(session, "refund", "unstarted")
    assert (again.output, again.replayed) == ("unstarted", False)
    assert (await send(session, "refund", "unstarted")).call_id == again.call_id

    for tool in ("read", "upsert", "write"):
        name = f"hold {tool}"
        async with leaving(bus, send, session, tool, name) as first:
            await shop.running(name)
        if tool == "read":
            await until(lambda: shop.interrupted)
        # The executor takes a caller's requests in order, so it has heard by now that the caller left.
        assert (await bus.wait(first.call_id, 0)).state == ("cancelled" if tool == "read" else "running")
        shop.release(name)
        again = await send(session, tool, name)
        assert (again.output, again.replayed) == (name, tool != "read")
        assert "CancelRequested" not in await record_types(bus, first)
    assert shop.ended == ["hold the lane", "unstarted", "hold read", "hold upsert", "hold write"]


@pytest.mark.parametrize(("tool", "name"), [("write", "unstarted"), ("upsert", "hold")])
async def test_the_work_is_done_once_if_the_connection_closes_with_the_task(testbed, shop, tool, name):
    async def serve():
        async with toolbus.connect() as own:
            await by_session(shop.session(own), tool, name)

    bus = await testbed.start(shop.worker())
    if name == "unstarted":
        await shop.session(bus).submit("write", {"name": "hold"})
    async with leaving(bus, serve):
        await shop.running("hold")
    shop.release("hold")
    assert (await by_session(shop.session(bus), tool, name)).output == name
    assert shop.started.count(name) == 1


async def test_a_call_goes_on_if_its_key_came_again_before_the_first_caller_left(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.submit("write", {"name": "hold"})
    async with leaving(bus, by_session, session, "write", "wanted") as first:
        assert (await session.submit("write", {"name": "wanted"}, key="k")).replayed
        await restart_core(testbed)
        await bus.wait(first.call_id, 0)
    shop.release("hold")
    assert (await bus.wait(first.call_id)).ok


async def test_an_explicit_cancel_is_final_even_after_the_caller_has_left(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.submit("write", {"name": "hold"})
    async with leaving(bus, by_session, session, "write", "unwanted") as first:
        pass
    await reaches(bus, first, "cancelled")
    await session.cancel(first.call_id)
    shop.release("hold")
    again = await by_session(session, "write", "unwanted")
    assert (again.call_id, again.state) == (first.call_id, "cancelled")


async def test_looking_up_a_call_that_was_never_made_asks_nobody_and_starts_nothing(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    for tool in ("write", "erase"):
        missing = await session.look_up(tool, {"name": "a"}, key="k")
        assert (missing.state, missing.error.ran, missing.replayed) == ("cancelled", "no", False)
        assert (await by_session(session, tool, "a")).call_id == missing.call_id
    made = await session.call("write", {"name": "made"}, key="made")
    assert (await session.look_up("write", {"name": "made"}, key="made")).output == "made"
    async for event in bus.events():
        assert event.type != "call.awaiting-approval"
        if event.call_id == made.call_id:
            break
    assert shop.started == ["made"]
