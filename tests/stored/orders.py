"""The worker and the policy behind the calls that the fixtures hold from format 2 on."""

import asyncio

import toolbus
from tests.actors.models.talker import talker

# The longest window there can be. So a fixture shows its counts for ten years.
POLICY = """
[[limit]]
name = "payments"
tools = ["pay"]
per = "principal"
amount = "input.cents"
max = 100
window = "3650d"
"""


class Orders:
    """`ran` names every tool and step that ran. Unless it is `mended`, the flow `buggy` raises after its write."""

    TOOLS = ("pay", "send", "busy", "transfer", "order", "buggy", "impatient", "hasty", "text-generation")

    def __init__(self, mended=False):
        self.ran, self.mended, self.model = [], mended, talker("talker")
        self.gate = asyncio.Event()

    def session(self, bus, principal="cy"):
        return bus.session("orders", principal=principal, tools=self.TOOLS)

    def worker(self):
        worker = toolbus.Worker("orders")
        worker.add_model(self.model)
        self._add_tools(worker)
        self._add_flows(worker)
        return worker

    def _add_tools(self, worker):
        @worker.tool(effect="write", lane=None)
        async def pay(name: str, cents: int = 1) -> str:
            """Take money."""
            self.ran.append(f"pay {name}")
            return f"receipt for {name}"

        @worker.tool(effect="write", lane=None)
        async def send(name: str) -> None:
            """Send a parcel."""
            self.ran.append(f"send {name}")
            if name == "held":
                await self.gate.wait()

        @worker.tool(effect="write", retry=toolbus.Retry(backoff=0.01))
        async def busy(ctx: toolbus.Context) -> int:
            """Work at the second attempt."""
            if ctx.attempt == 1:
                raise toolbus.ToolError("Busy.", retryable=True)
            return ctx.attempt

        async def look_up(input: dict, ctx: toolbus.Context) -> str:
            if input["name"] == "inconclusive" and not self.mended:
                raise toolbus.OutcomeUnknown("The bank is closed.")
            return "found"

        @worker.tool(effect="write", lane=None, reconcile=look_up)
        async def transfer(name: str) -> str:
            """Send money, and hear nothing back."""
            self.ran.append(f"transfer {name}")
            raise toolbus.OutcomeUnknown("The bank did not answer.")

    def _add_flows(self, worker):
        def number(name: str) -> int:
            self.ran.append(f"number {name}")
            return 4711

        @worker.flow(effect="write", tools=["pay", "send"])
        async def order(name: str, flow: toolbus.Flow) -> list[int | str]:
            """Take money, hear of a size and a city, and send a parcel."""
            numbered = await flow.step("number", number, name)
            receipt = (await flow.call("pay", {"name": name})).unwrap()
            await flow.sleep(0.01)
            size, city = await flow.wait("size", str), await flow.wait("city", str, prompt="Where to?")
            (await flow.call("send", {"name": name})).unwrap()
            return [numbered, receipt, size, city]

        @worker.flow(effect="write", tools=["pay"])
        async def buggy(flow: toolbus.Flow) -> str:
            """Take money."""
            receipt = (await flow.call("pay", {"name": "buggy"})).unwrap()
            if not self.mended:
                raise RuntimeError("A bug.")
            return receipt

        @worker.flow(effect="read", tools=[])
        async def impatient(flow: toolbus.Flow) -> None:
            """Give up a wait, with no word from the bus."""
            waiting = asyncio.create_task(flow.wait("never"))
            await self.gate.wait()
            waiting.cancel()
            await flow.sleep(0.01)

        @worker.flow(effect="write", tools=["send"])
        async def hasty(flow: toolbus.Flow) -> None:
            """Return before a child has ended."""
            self._child = asyncio.create_task(flow.call("send", {"name": "held"}))
