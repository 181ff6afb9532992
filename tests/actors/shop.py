"""A small worker that notes each run, and ways to wait for what it does."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import anyio

import toolbus
from tests.deployments import reload_server

PASSWORD = "hunter2-swordfish"


@dataclass
class Refund:
    order_id: str
    amount_cents: int


class CountingShop:
    """`runs` counts the starts of each tool. `slow_read` and `slow_write` end when their gate is opened."""

    def __init__(self, name="shop", concurrency=32):
        self.worker = worker = toolbus.Worker(name, concurrency=concurrency)
        self.runs = runs = Counter()
        self.gates = defaultdict(anyio.Event)
        self.contexts = {}
        self.interrupted = []

        @worker.tool(effect="read")
        async def lookup(order_id: str) -> dict[str, str]:
            """Find an order."""
            runs["lookup"] += 1
            return {"order_id": order_id}

        @worker.tool(effect="write")
        async def refund(order_id: str, amount_cents: int = 100) -> Refund:
            """Refund an order."""
            runs["refund"] += 1
            if amount_cents < 0:
                raise toolbus.ToolError("That is less than nothing.", code="too-little")
            return Refund(order_id, amount_cents)

        @worker.tool(effect="destructive")
        async def erase(order_id: str) -> None:
            """Erase an order."""
            runs["erase"] += 1

        @worker.tool(effect="write")
        def crash() -> None:
            """Fail."""
            runs["crash"] += 1
            raise RuntimeError(f"postgres://shop:{PASSWORD}@db")

        async def slow(gate: str, ctx: toolbus.Context) -> str:
            """Wait."""
            runs[gate] += 1
            self.contexts[gate] = ctx
            try:
                await self.gates[gate].wait()
            except anyio.get_cancelled_exc_class():
                self.interrupted.append(gate)
                raise
            return gate

        worker.tool(effect="read", name="slow_read")(slow)
        worker.tool(effect="write", name="slow_write")(slow)

    def session(self, bus, id="chat", principal="ann", **options):
        return bus.session(id, principal=principal, tools=list(self.worker.tools), **options)


async def events_until(bus, last_type, **filters):
    events = []
    with anyio.fail_after(30):
        async for event in bus.events(**filters):
            events.append(event)
            if event.type == last_type:
                return events


def outcome(result):
    """A row of the table of outcomes."""
    assert result.error, result
    return result.state, result.error.code, result.error.ran, result.error.retryable


async def granted(testbed, credentials):
    """The credentials of a user who was just added, once the server takes them."""
    await anyio.to_thread.run_sync(reload_server, testbed.server.process)
    return credentials
