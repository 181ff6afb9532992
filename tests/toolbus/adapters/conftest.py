import os
import shutil
import uuid
from pathlib import Path

import anyio
import pytest

import toolbus
from tests.kit import until
from toolbus.testing import open_testbed

# Neither framework may send traces anywhere, also from the processes that the tests start.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}


class SharedShop:
    """One bus and one worker for a whole module. What the tools did is kept by session."""

    def __init__(self):
        self.done = {}
        self.gates = {}
        self.lock = anyio.Lock()
        self.worker = worker = toolbus.Worker("shop")

        @worker.tool(effect="read")
        async def get_order(order_id: str, ctx: toolbus.Context, verbose: bool = False) -> dict[str, str]:
            """Look up an order."""
            self.note(ctx, f"get {order_id}")
            return {"order_id": order_id, "status": "shipped"}

        @worker.tool(effect="write")
        async def refund(order_id: str, cents: int, ctx: toolbus.Context) -> str:
            """Refund an order."""
            if cents < 0:
                raise RuntimeError("password=hunter2")
            if cents == 0:
                raise toolbus.OutcomeUnknown("the bank hung up")
            self.note(ctx, f"refund {order_id} {cents}")
            return f"refunded {cents}"

        @worker.tool(effect="destructive")
        async def delete_order(order_id: str, ctx: toolbus.Context) -> str:
            """Delete an order."""
            self.note(ctx, f"delete {order_id}")
            return "deleted"

        @worker.tool(effect="write")
        async def slow_write(ctx: toolbus.Context) -> str:
            """Write, once the test allows it."""
            self.note(ctx, "slow_write")
            await self.gate(ctx.session).wait()
            return "written"

        @worker.tool(effect="read")
        async def slow_read(ctx: toolbus.Context, hold: bool = True) -> str:
            """Read under a lock, and hold it until the test allows."""
            async with self.lock:
                self.note(ctx, "slow_read")
                if hold:
                    await self.gate(ctx.session).wait()
            return "read"

        @worker.tool(effect="read")
        async def repeat(times: int) -> str:
            """A long text."""
            return "x" * times

        @worker.tool(effect="write")
        async def count(up_to: int, ctx: toolbus.Context) -> None:
            """Report progress at once, and end."""
            for number in range(up_to):
                ctx.progress(number)

        @worker.tool(effect="read")
        async def awkward(anything: list, pair: tuple[int, str] | None) -> None:
            """Its schema has forms that OpenAI refuses."""

        @worker.flow(effect="write", tools=[])
        async def ship(flow: toolbus.Flow) -> str:
            """Wait for an address."""
            return f"to {await flow.wait('address', str, prompt='Where to?')}"

        @worker.flow(effect="write", tools=["refund"])
        async def stumble(flow: toolbus.Flow) -> str:
            """Fail after a write, which pauses a flow."""
            await flow.call("refund", {"order_id": "A", "cents": 1})
            raise RuntimeError("password=hunter2")

        @worker.flow(effect="write", tools=["delete_order"])
        async def delete_both(flow: toolbus.Flow) -> str:
            """Make two calls that ask for approval, one after the other."""
            for order in "AB":
                await flow.call("delete_order", {"order_id": order})
            return "both"

        slow = {"texts": {"items": {"pattern": "(?=.*c)a|$"}}, "most": {"type": "integer", "default": 5}}
        search = {"type": "object", "properties": slow}
        worker.add_tool(lambda *_: 1, name="search", description="Slow to check.", effect="read", input_schema=search)

        word = {"type": "string", "pattern": r"^\p{L}+$"}
        old_pair = {"type": ["array", "null"], "items": [word, {"type": "array"}]}
        schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": {"a": old_pair}}
        worker.add_tool(lambda *_: 1, name="foreign", description="As MCP has it.", effect="read", input_schema=schema)

    def note(self, ctx, what):
        self.done.setdefault(ctx.session, []).append(what)

    def gate(self, session_id):
        return self.gates.setdefault(session_id, anyio.Event())

    def session(self, *tools):
        return self.bus.session(uuid.uuid4().hex, principal="ann", tools=tools)

    def did(self, session):
        return self.done.get(session.id, [])

    async def until_did(self, session, what):
        async def did():
            return what in self.did(session)

        await until(did)

    async def states(self, session):
        return [call.state for call in reversed(await self.bus.calls(session=session.id, limit=200))]

    async def until_states(self, session, *states):
        async def reached():
            return await self.states(session) == list(states)

        await until(reached)


@pytest.fixture(scope="module")
async def shop(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("shop")) as testbed:
        shop = SharedShop()
        shop.testbed = testbed
        shop.bus = await testbed.start(shop.worker)
        yield shop


@pytest.fixture(scope="module")
def node_project(tmp_path_factory):
    """A project such as a user's, with the npm package and its peers installed."""
    here = Path(__file__).parent
    package, project = here.parents[2] / "bridge" / "web", tmp_path_factory.mktemp("node")
    assert (package / "node_modules").exists(), "Run: npm ci --prefix bridge/web"
    shutil.copytree(package, project / "node_modules" / "toolbus", ignore=shutil.ignore_patterns("node_modules"))
    for name in ("ai", "@nats-io", "@types"):
        (project / "node_modules" / name).symlink_to(package / "node_modules" / name)
    for script in here.glob("*.mjs"):
        shutil.copy(script, project)
    return project
