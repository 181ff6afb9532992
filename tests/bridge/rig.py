"""A page's catalog, its worker and a scripted model, for the bridge's tests."""

import json
import os
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from pydantic_ai.messages import ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

import toolbus
from toolbus.adapters.vercel import VercelChat
from toolbus.bridge import Address, Bridge, BridgeClient, BridgeError, Catalog, Limits, Tokens, serve_http
from toolbus.testing import Testbed
from toolbus_bridge.catalog import model_name

WEB = Path(__file__).parents[2] / "bridge" / "web"
SECRET = "a secret of the tests, 32 bytes or more"
PLANTED = "planted-password"
ANYTHING = {"type": "object"}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 99}}, "required": ["n"]}
TOOLS = {
    "chart": ["show", "count", "narrow", "broken", "mistyped", "spoiled"],
    "twin": ["show"],
    "form": ["pay", "pay-large", "pay-once", "order"],
    "note": ["display", "append", "brief"],
}
MANIFEST = {"version": "1", "components": [{"id": id, "tools": tools} for id, tools in TOOLS.items()]}


def named(address):
    """The model's name for `component.tool`. Any other name is left as it is."""
    component, _, tool = address.partition(".")
    return model_name(Address(component=component, tool=tool)) if tool else address


def worker_tools():
    """A catalog for a bridge of any name: no tool in it is the bridge's own."""
    catalog = Catalog(version="1", default_tools=["payments"])
    catalog.add("chart", "show", server_tool="series")
    catalog.add("twin", "show", server_tool="series")
    catalog.add("chart", "count", server_tool="series", projection=lambda output: {"count": len(output["points"])})
    catalog.add("chart", "narrow", server_tool="series", description="Few points.", input_schema=NUMBER)
    catalog.add("chart", "broken", server_tool="explode")
    catalog.add("chart", "mistyped", server_tool="series", output_schema={"type": "string"})
    catalog.add("chart", "spoiled", server_tool="series", projection=lambda output: output[PLANTED])
    catalog.add("form", "pay", server_tool="pay", approval="always")
    catalog.add("form", "pay-large", server_tool="pay", approval=lambda input: input["cents"] > 100)
    catalog.add("form", "pay-once", server_tool="pay_once")
    catalog.add("form", "order", server_tool="order")
    return catalog


def make_catalog():
    catalog = worker_tools()
    catalog.add("note", "display", description="Show a number.", effect="read", input_schema=NUMBER)
    catalog.add("note", "append", description="Add.", effect="write", input_schema=NUMBER, output_schema=ANYTHING)
    catalog.add("note", "brief", description="Add at once.", effect="write", input_schema=NUMBER, timeout=2)

    @catalog.default_tool(effect="read")
    async def today() -> str:
        """Today's date."""
        return "2030-01-02"

    return catalog


@dataclass
class Rig:
    """Everything is kept by chat, so that tests can share one bus."""

    testbed: Testbed
    bus: toolbus.Bus = None
    copies: list = field(default_factory=list)
    runs: Counter = field(default_factory=Counter)
    paid: dict = field(default_factory=lambda: defaultdict(list))
    gates: dict = field(default_factory=lambda: defaultdict(anyio.Event))
    questions: dict = field(default_factory=lambda: defaultdict(list))
    incidents: list = field(default_factory=list)
    # By chat and cents: policy waits for this before it answers.
    held: dict = field(default_factory=dict)
    banned: set = field(default_factory=set)
    prompts: list = field(default_factory=list)

    async def start(self):
        self.bus = await self.testbed.start(self._worker(), policy=self._policy)

    async def add_copy(self, catalog=None, *, name=None, model=None, origins=(), on_error=..., **limits):
        limits = {"tab_lease": 2, "requests_per_minute": 100_000, "turns_per_minute": 10_000} | limits
        bridge = Bridge(
            catalog or make_catalog(),
            chat=VercelChat(
                model or FunctionModel(stream_function=self._model), instructions="Be brief.", max_steps=12
            ),
            secret=SECRET,
            origins=origins,
            on_error=self.incidents.append if on_error is ... else on_error,
            limits=Limits(**limits),
            name=name,
        )
        stack = AsyncExitStack()
        await stack.enter_async_context(self.serve(bridge))
        copy = Copy(bridge, await stack.enter_async_context(serve_http(bridge, grace=1)), stack)
        self.copies.append(copy)
        return copy

    def serve(self, bridge):
        server = self.testbed.server
        return bridge.serve(server.url, server.credentials("app"), worker_creds=server.credentials("worker"))

    async def _policy(self, request):
        self.questions[request.session].append(request)
        if gate := self.held.get((request.session, request.input.get("cents"))):
            await gate.wait()
        if request.session in self.banned:
            return "deny"
        return "ask" if request.input.get("cents", 0) > 9000 else "allow"

    def _worker(self):
        worker = toolbus.Worker("backend")

        @worker.tool(effect="read")
        async def series(n: int, ctx: toolbus.Context, gated: bool = False) -> dict:
            """Some points."""
            self.runs[ctx.session] += 1
            if gated:
                await self.gates[ctx.session].wait()
            return {"points": [f"point-{number}" for number in range(n)]}

        @worker.tool(effect="read")
        async def explode() -> None:
            """Fails."""
            raise ConnectionError(PLANTED)

        @worker.tool(effect="write")
        async def pay(cents: int, ctx: toolbus.Context) -> dict:
            """Pay."""
            self.paid[ctx.session].append(cents)
            return {"receipt": cents}

        @worker.tool(effect="write", once="bill:{bill}")
        async def pay_once(bill: str, ctx: toolbus.Context) -> dict:
            """Pay a bill."""
            self.paid[ctx.session].append(bill)
            if not bill.startswith("quick"):
                await self.gates[ctx.session].wait()
            return {"receipt": bill}

        @worker.flow(effect="write", tools=["pay"])
        async def order(flow: toolbus.Flow, broken: bool = False) -> dict:
            """Ask what to pay, pay it, and wait for the shipment."""
            if broken:
                await flow.call("pay", {"cents": 1})
                raise RuntimeError(PLANTED)
            cents = await flow.wait("cents", int, prompt="How much?")
            paid = await flow.call("pay", {"cents": cents}, needs_approval=True)
            await flow.wait("shipped")
            return paid.unwrap()

        @worker.tool(effect="read")
        async def payments(ctx: toolbus.Context) -> list[int | str]:
            """What this chat has paid."""
            return self.paid[ctx.session]

        return worker

    async def _model(self, messages, info):
        """The user's text is its script: for each step, the calls. It then says what results it has been shown."""
        self.prompts.append((messages, info))
        asked = max(at for at, each in enumerate(messages) if isinstance(each.parts[0], UserPromptPart))
        script, step = json.loads(messages[asked].parts[0].content), len(messages[asked:]) // 2
        if script == "fail":
            raise RuntimeError(PLANTED)
        if step < len(script):
            yield {0: DeltaThinkingPart(content="Hm.", signature="signed")}
            for position, (address, input) in enumerate(script[step], 1):
                text = input if isinstance(input, str) else json.dumps(input)
                yield {position: DeltaToolCall(named(address), text[:3], tool_call_id=f"call_{position}")}
                yield {position: DeltaToolCall(json_args=text[3:])}
        else:
            parts = [part for each in messages for part in each.parts if isinstance(part, ToolReturnPart)]
            told = json.dumps([part.content for part in parts])
            yield told[:1]
            yield told[1:]


@dataclass
class Copy:
    bridge: Bridge
    url: str
    stack: AsyncExitStack


class Page(BridgeClient):
    """A client for a chat of its own, unless it is given one."""

    def __init__(self, copy, chat=None, *, principal="ada", may_call=True):
        self.url, self.chat, self.principal = copy.url, chat or os.urandom(6).hex(), principal
        self.token = Tokens(SECRET).mint(principal=principal, chat=self.chat, claims={"plan": "pro"}, may_call=may_call)
        self.headers = {"authorization": f"Bearer {self.token}"}
        super().__init__(copy.url, self.token)

    async def run(self, address, input=None, *, turn="t1", step=0, id="call_1"):
        return await self.call(named(address), input, turn=turn, step=step, tool_call_id=id, manifest=MANIFEST)

    async def until(self, call, *states):
        return await eventually(lambda: self.get(call.id), lambda now: now.state in states)


async def eventually(read, holds=bool, seconds=30):
    value = None
    with anyio.move_on_after(seconds) as waiting:
        while not holds(value := await read()):
            await anyio.sleep(0.02)
    assert not waiting.cancelled_caught, f"It stayed at {value!r}"
    return value


async def try_claim(page, call, claim):
    try:
        return await page.claim(call.id, claim)
    except BridgeError as error:
        assert error.code == "not-offered"


async def claim(page, call, claim="mine"):
    return await eventually(lambda: try_claim(page, call, claim))
