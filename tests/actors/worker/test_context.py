import re
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import anyio
import pytest

import toolbus

MANUAL = (Path(__file__).parents[3] / "docs/how-to/tools.md").read_text()


def names_in_table(heading):
    section = MANUAL.partition(f"## {heading}\n")[2].partition("\n#")[0]
    return {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"`(\w+)", cell)}


def test_the_manual_lists_every_option():
    assert names_in_table("Options") == set(toolbus.ToolOptions.__annotations__)


async def test_a_lifespan_is_open_from_before_the_first_call_until_after_the_drain():
    steps, running = [], anyio.Event()

    @asynccontextmanager
    async def lifespan(served):
        steps.append(f"open {served.name}")
        yield steps
        steps.append("close")

    worker = toolbus.Worker("shop", lifespan=lifespan)

    @worker.tool(effect="write")
    async def pay(ctx: toolbus.Context) -> list[str]:
        """End during the drain, and list what the context shows."""
        running.set()
        await anyio.sleep(0.2)
        ctx.state.append("pay")
        return [name for name in dir(ctx) if not name.startswith("_")]

    async with toolbus.local(worker) as bus:
        assert steps == ["open shop"]
        session = bus.session("chat", principal="ann", tools=["pay"])
        assert set((await session.call("pay")).output) == names_in_table("The context")
        running = anyio.Event()
        await session.submit("pay")
        await running.wait()
    assert steps == ["open shop", "pay", "pay", "close"]


async def test_a_lifespan_may_be_a_context_manager_or_make_one(testbed):
    async def undecorated():
        yield

    def state(ctx: toolbus.Context) -> str:
        """Tell the state."""
        return ctx.state

    workers = {
        name: toolbus.Worker(name, lifespan=lifespan)
        for name, lifespan in [("given", nullcontext("a")), ("made", lambda: nullcontext("b")), ("bad", undecorated)]
    }
    for name, worker in workers.items():
        worker.tool(effect="read", name=name)(state)
    bus = await testbed.start(workers["given"], workers["made"])
    session = bus.session("chat", principal="ann", tools=["given", "made"])
    assert [(await session.call(name)).output for name in ("given", "made")] == ["a", "b"]
    with pytest.raises(toolbus.ConfigError, match="asynccontextmanager"):
        await testbed.start(workers["bad"])
