"""Two versions of one tool, of which CHAOS_VERSION chooses."""

import os

import anyio

import toolbus
from tests.chaos import shop

worker = toolbus.Worker("shop", concurrency=4)


async def old(ticket: str, ctx: toolbus.Context) -> str:
    """Charge, in the only currency."""
    with shop.recorded("charge", ticket, None, "ok", ctx) as run:
        await anyio.sleep(0.02)
    return run


async def new(ticket: str, ctx: toolbus.Context, currency: str = "EUR") -> list[str]:
    """Charge, in any currency."""
    return [await old(ticket, ctx), currency]


worker.tool(name="charge", effect="write", lane=None)({"old": old, "new": new}[os.environ["CHAOS_VERSION"]])
