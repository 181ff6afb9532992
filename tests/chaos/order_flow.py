"""The flow of the crash tests. Its tools write to the ledger, under the order's ticket and the step's name."""

import asyncio
import os
import random
import uuid
from pathlib import Path

import toolbus

PARTS = 20
BOUNDARIES = 6


def add_order_flow(worker, recorded):
    # Each copy has one of two versions of the code, so a flow that changes its worker may meet a deploy.
    new_version = os.environ.get("CHAOS_VERSION", random.choice(["old", "new"])) == "new"

    @worker.tool(effect="write", lane=None, retry=toolbus.Retry(attempts=4, backoff=0.01))
    async def act(ticket: str, ctx: toolbus.Context, mode: str = "ok", nonce: str = "") -> str:
        """One effect of an order."""
        if mode == "balk" and ctx.attempt < 3:
            raise toolbus.ToolError("Busy.", retryable=True)
        with recorded("act", ticket, None, mode, ctx) as run:
            await asyncio.sleep(0.005)
        return run

    @worker.tool(effect="read")
    async def peek(ticket: str) -> str:
        """A read that only the new version makes."""
        return ticket

    @worker.flow(effect="write", tools=["act", "peek"], once="order:{ticket}", timeout=365 * 86_400)
    async def order(
        ticket: str, flow: toolbus.Flow, parts: int = 0, ships: bool = True, steady: bool = True, gated: bool = False
    ) -> str:
        """Reserve, charge, pack and ship, or undo. Unless it is `steady`, its charge differs from run to run."""

        async def do(step, **input):
            # A wrong clock can end a call before it starts.
            make = flow.undo if step == "undo" else flow.call
            while (result := await make("act", {"ticket": f"{ticket}.{step}", **input})).error:
                if result.error.ran != "no" and not result.error.retryable:
                    break
            return result

        async def boundary(number):
            if gated:
                await _pass_gate(f"{ticket}-{number}")

        await boundary(0)
        receipt = await flow.step("receipt", uuid.uuid4)
        await boundary(1)
        if new_version:
            await flow.call("peek", {"ticket": ticket})
        await do("reserve", mode="balk")
        await boundary(2)
        try:
            await do("charge", nonce=str(receipt if steady else uuid.uuid4()))
            await boundary(3)
            names = [f"pack{number}" for number in range(parts)]
            await asyncio.gather(*map(do, reversed(names) if new_version else names))
            await boundary(4)
            racers = [asyncio.create_task(flow.wait("hurry")), asyncio.create_task(flow.sleep(0.15))]
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            # Who won is in the input, so a replay with another winner would ship twice or pause.
            winner = "signal" if racers[0].done() else "timer"
            for racer in racers:
                racer.exception() if racer.done() else racer.cancel()
            if flow.cancelled:
                raise toolbus.FlowCancelled
            shipment = await do("ship", mode="ok" if ships else "decline", nonce=winner)
            await boundary(5)
        except toolbus.FlowCancelled:
            await do("undo")
            raise
        if not shipment.ok:
            await do("undo")
            raise toolbus.ToolError("It could not be shipped, so it was undone.", code="undone")
        return winner


async def _pass_gate(name):
    folder = Path(os.environ["CHAOS_LEDGER"]).parent
    (folder / f"at-{name}").touch()
    while not (folder / name).exists():
        await asyncio.sleep(0.01)
