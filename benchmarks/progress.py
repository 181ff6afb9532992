"""What a tool that calls `ctx.progress` in a tight loop costs the callers of another worker."""

import asyncio
import time

import toolbus
from benchmarks import load

noisy = toolbus.Worker("noisy")


@noisy.tool(effect="read")
def flood(a: int, seconds: float, ctx: toolbus.Context) -> None:
    """Report as fast as Python can. The benchmarks' policy reads `a`."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        ctx.progress({"left": end - time.monotonic()})


async def progress() -> dict[str, float]:
    from benchmarks.scenarios import dev_bus

    async with dev_bus() as running:
        running.stage.start_toolbus("worker", "benchmarks.progress:noisy")
        read, heard = running.caller(), []
        quiet = await load.median_ms(read, 2)
        session = running.bus.session("noisy", principal="user", tools=["flood"])
        flooding = asyncio.create_task(session.call("flood", {"a": 1, "seconds": 2}, on_progress=heard.append))
        beside = await load.median_ms(read, 2)
        (await flooding).unwrap()
    return {
        "no progress ms": quiet,
        "beside progress ms": beside,
        "progress updates made": heard[-1].number + 1,
        "progress updates sent": len(heard),
    }
