"""A bus with a shop's tools, two models and a console, which the tests of a module share."""

import os
import struct
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

import toolbus
from toolbus.console import serve_console
from toolbus.testing import Testbed, open_testbed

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
"""


def _png() -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 40, 20, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(41 * 20))) + chunk(b"IEND", b"")


def shop(refunds: list[tuple[str, int]]) -> toolbus.Worker:
    worker = toolbus.Worker("shop")

    @worker.tool(effect="read")
    async def lookup_order(order_id: str) -> dict[str, str]:
        """Look up an order."""
        return {"order_id": order_id, "item": "Teapot"}

    @worker.tool(effect="write", lane=None)
    async def refund_order(order_id: str, amount_cents: int, note: str = "") -> int:
        """Refund part or all of an order."""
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

    async def overloaded(request: toolbus.ModelRequest) -> toolbus.ModelReply:
        raise toolbus.ModelError("model-rate-limited", retry_after=300) from RuntimeError("HTTP 429")

    async def answer(request: toolbus.ModelRequest) -> toolbus.ModelReply:
        return toolbus.ModelReply(text="Hello", finish_reason="stop")

    for rank, (name, run) in enumerate([("large", overloaded), ("small", answer)]):
        worker.add_model(toolbus.Model(run, provider="acme", model=name, capabilities=["text-generation"], rank=rank))
    return worker


@dataclass
class Scene:
    testbed: Testbed
    bus: toolbus.Bus
    link: str
    refunds: list[tuple[str, int]]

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


@asynccontextmanager
async def open_scene(folder: Path) -> AsyncIterator[Scene]:
    policy = folder / "policy.toml"
    policy.write_text(_POLICY)
    refunds: list[tuple[str, int]] = []
    async with open_testbed(folder / "bus") as testbed:
        bus = await testbed.start(shop(refunds), policy=policy)
        async with serve_console(testbed.server.credentials("app"), testbed.settings) as link:
            yield Scene(testbed, bus, link, refunds)
