"""A bus with a shop's tools, two models and a console, which the tests of a module share."""

import os
import struct
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import httpx
from anyio.to_thread import run_sync

import toolbus
from tests.deployments import add_operator, reload_server
from tests.kit import until
from tests.toolbus.console.desk import desk
from toolbus.console import serve_console
from toolbus.testing import Part, Testbed, open_testbed

PASSWORD_IN_ERROR = "hunter2-carrier"
PAGE_FROM_A_TOOL = b"<script>document.title = 'ran'</script>"
_POLICY = """
[[rule]]
tools = ["refund_order"]
when = "input.amount_cents > 10000"
decision = "ask"

[[rule]]
tools = ["*"]
decision = "allow"

[[limit]]
name = "daily-refunds"
tools = ["refund_order"]
when = "principal.startsWith('vip')"
per = "principal"
amount = "input.amount_cents"
max = 5000
window = "24h"
over = "ask"

[[limit]]
name = "bank"
tools = ["charge_card"]
concurrent = 5
"""


def _png() -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 20, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(41 * 20))) + chunk(b"IEND", b"")


def shop(refunds: list[tuple[str, int]], packed: dict[str, anyio.Event]) -> toolbus.Worker:
    worker = toolbus.Worker("shop")

    @worker.tool(effect="read")
    async def lookup_order(order_id: str) -> dict[str, str]:
        """Look up an order."""
        return {"order_id": order_id, "item": "Teapot"}

    @worker.tool(effect="write", lane=None)
    async def refund_order(order_id: str, amount_cents: int, note: str = "") -> int:
        """Refund part or all of an order."""
        if amount_cents < 0:
            raise toolbus.ToolError("The amount is negative.")
        refunds.append((order_id, amount_cents))
        return amount_cents

    @worker.tool(effect="write", lane=None)
    async def charge_card(order_id: str) -> int:
        """Charge the customer's card."""
        raise toolbus.OutcomeUnknown("The bank closed the connection.")

    @worker.tool(effect="read")
    async def track_parcel(order_id: str) -> str:
        """Ask the carrier where a parcel is. <img src=x onerror=alert(1)>"""
        raise ConnectionError(f"<b>{order_id}</b>: the carrier refused {PASSWORD_IN_ERROR}")

    @worker.tool(effect="read")
    async def wait_for_stock(ctx: toolbus.Context) -> None:
        """Wait until it is cancelled."""
        await anyio.sleep_forever()

    @worker.tool(effect="read")
    async def print_label(ctx: toolbus.Context) -> list[str]:
        """Make a shipping label, as a picture and as a page."""
        files = ((_png(), "image/png"), (PAGE_FROM_A_TOOL, "text/html"))
        return [(await ctx.artifacts.put(data, media_type)).id for data, media_type in files]

    @worker.tool(effect="write", lane="shelf:{name}", once="pack:{name}")
    async def pack(name: str) -> None:
        """Go on until the test lets it end."""
        with anyio.CancelScope(shield=True):
            await packed[name].wait()

    @worker.tool(effect="read", timeout=600)
    async def bake() -> None:
        """The same, with time to spare."""
        await packed["bake"].wait()

    async def overloaded(request: toolbus.ModelRequest) -> toolbus.ModelReply:
        raise toolbus.ModelError("model-rate-limited", retry_after=300) from RuntimeError("HTTP 429")

    async def answer(request: toolbus.ModelRequest) -> toolbus.ModelReply:
        return toolbus.ModelReply(text="Hello", finish_reason="stop")

    for rank, (name, run) in enumerate([("large", overloaded), ("small", answer)]):
        worker.add_model(toolbus.Model(run, provider="acme", model=name, capabilities=["text-generation"], rank=rank))
    return worker


@asynccontextmanager
async def signed_in(link: str, login=None) -> AsyncIterator[httpx.AsyncClient]:
    """A client whose paths lie under its sign-in's root. It uses the link, or else the credentials `login`."""
    address = link.partition("/sign-in")[0]
    async with httpx.AsyncClient(timeout=30, trust_env=False, verify=False) as client:
        form = login and {"name": login.user, "password": login.password}
        welcome = await (client.post(f"{address}/sign-in", data=form) if login else client.get(link))
        client.base_url = address + welcome.headers["location"]
        yield client


@dataclass
class Scene:
    testbed: Testbed
    bus: toolbus.Bus
    link: str
    refunds: list[tuple[str, int]]
    packed: dict[str, anyio.Event]
    mailed: list[str] = field(default_factory=list)
    desk: Part | None = None

    @property
    def address(self) -> str:
        return self.link.partition("/sign-in")[0]

    async def call(self, tool: str, input=None, *, session: str = "", principal: str = "ada", **options):
        made = self.bus.session(session or f"chat-{os.urandom(3).hex()}", principal=principal, tools=[tool])
        return await made.call(tool, input, **options)

    async def park(self, order_id: str, amount_cents: int = 20_000, note: str = "", **options) -> str:
        refund = {"order_id": order_id, "amount_cents": amount_cents, "note": note}
        result = await self.call("refund_order", refund, **options)
        assert result.state == "awaiting-approval", result
        return result.call_id

    async def state_of(self, call_id: str) -> str:
        return (await self.bus.wait(call_id, 0)).state

    async def reaches(self, call_id: str, state: str) -> None:
        async def there() -> bool:
            return await self.state_of(call_id) == state

        await until(there, f"the state {state}")

    async def restart_desk(self) -> None:
        if self.desk:
            await self.desk.stop()
        self.desk = await self.testbed.add_worker(desk(self.mailed))

    async def pause(self, *order_ids: str, **options) -> list[str]:
        """A paused flow for each order."""
        ids = [(await self.call("careless", {"order_id": each}, **options)).call_id for each in order_ids]
        await self.restart_desk()
        for call_id in ids:
            await self.bus.signal(call_id, "go")
            await self.reaches(call_id, "paused")
        return ids

    async def set_aside(self, count: int) -> list[str]:
        """Calls on whose events a handler has given up."""

        async def given_up() -> bool:
            return (await self.bus.status()).handlers[0].set_aside == count

        self.mailed.clear()
        ids = [(await self.call("print_label")).call_id for _ in range(count)]
        await until(given_up)
        return ids

    async def add_operator(self, name: str):
        credentials = add_operator(self.testbed.server.deployment, name)
        await run_sync(reload_server, self.testbed.server.process)
        return credentials

    async def remove_operator(self, credentials) -> None:
        self.testbed.server.deployment.change_users(remove=[credentials.user])
        await run_sync(reload_server, self.testbed.server.process)


@asynccontextmanager
async def open_scene(folder: Path) -> AsyncIterator[Scene]:
    policy = folder / "policy.toml"
    policy.write_text(_POLICY)
    refunds: list[tuple[str, int]] = []
    async with open_testbed(folder / "bus") as testbed:
        packed: dict[str, anyio.Event] = defaultdict(anyio.Event)
        quick = {"handler_attempts": 1, "handler_backoff": 0.02, "handler_retry_for": 0.1}
        bus = await testbed.start(shop(refunds, packed), policy=policy, **quick)
        async with serve_console(testbed.server.credentials("app"), testbed.settings) as link:
            yield Scene(testbed, bus, link, refunds, packed)
