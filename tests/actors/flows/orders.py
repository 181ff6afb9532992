"""Tools for flows to call, and a way to deploy one version of a flow after another."""

from collections import defaultdict

import anyio

import toolbus
from tests.kit import until

TOOLS = ["look", "do", "parallel", "erase", "pay", "put", "order", "inner"]


class Orders:
    """`done` lists what the writes did. A name that starts with "hold" runs until it is released."""

    def __init__(self, testbed):
        self.testbed = testbed
        self.started = []
        self.done = []
        self.looked = []
        self._gates = defaultdict(anyio.Event)
        self._copy = None

    async def start(self, fn=None, *, policy=None, settings=None, **options):
        tools = toolbus.Worker("tools")
        tools.tool(name="look", effect="read")(self._look)
        tools.tool(name="do", effect="write")(self._do)
        tools.tool(name="parallel", effect="write", lane=None)(self._do)
        tools.tool(name="erase", effect="destructive")(self._do)
        tools.tool(name="pay", effect="write", once="pay:{name}")(self._do)
        tools.tool(name="put", effect="write", idempotent=True)(self._do)
        self.bus = await self.testbed.start(tools, policy=policy, **settings or {})
        self.session = self.bus.session("chat", principal="ann", tools=TOOLS, claims={"tenant": "acme"})
        if fn:
            await self.deploy(fn, **options)
        return self.bus

    async def deploy(self, fn, *, inner=None, creds=None, **options):
        """Replace the flows' worker, so that every flow has to be replayed."""
        await self.stop_worker()
        worker = toolbus.Worker("flows")
        worker.flow(**{"name": "order", "description": "Order.", "effect": "write", "tools": TOOLS} | options)(fn)
        if inner:
            worker.flow(name="inner", description="A part.", effect="write", tools=TOOLS)(inner)
        self._copy = await self.testbed.add_worker(worker, creds)

    async def stop_worker(self):
        if self._copy:
            await self._copy.stop()

    async def order(self, **options):
        return await self.session.call("order", options.pop("input", {}), **options)

    async def reaches(self, call, state):
        async def there():
            result = await self.bus.wait(call.call_id, 0)
            assert result.state == state or not result.finished, result
            return result if result.state == state else None

        return await until(there)

    async def records(self, call, kind):
        return [each for each in (await self.bus.history(call.call_id)).records if type(each).__name__ == kind]

    def release(self, name):
        self._gates[name].set()

    async def _look(self, name: str) -> str:
        """Read."""
        self.looked.append(name)
        if name.startswith("hold"):
            await self._gates[name].wait()
        return name

    async def _do(self, name: str, ctx: toolbus.Context) -> str:
        """Write."""
        self.started.append(name)
        self.context = ctx
        ctx.progress(f"doing {name}")
        if name.startswith("hold"):
            await self._gates[name].wait()
        if name.endswith("declined"):
            raise toolbus.ToolError("No.", code="declined")
        self.done.append(name)
        if name.endswith("unsure"):
            raise toolbus.OutcomeUnknown
        return name
