"""The worker that the benchmarks call. BENCH_CONCURRENCY and BENCH_TOOLS change its size."""

import asyncio
import os

import toolbus

worker = toolbus.Worker("bench", concurrency=int(os.environ.get("BENCH_CONCURRENCY", 128)))
absent = toolbus.Worker("absent")


async def add(a: int, b: int, note: str) -> int:
    """Add two numbers."""
    return a + b


@worker.tool(effect="read")
async def slow(a: int, b: int, note: str) -> int:
    """Add two numbers in 200 ms."""
    await asyncio.sleep(0.2)
    return a + b


worker.tool(effect="read", name="read")(add)
worker.tool(effect="write", name="write", lane=None)(add)
worker.tool(effect="write", name="write_in_lane")(add)
for number in range(int(os.environ.get("BENCH_TOOLS", 0))):
    worker.tool(effect="read", name=f"read_{number}")(add)
absent.tool(effect="read", name="backlog")(add)
