"""The loads that every system is put under."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable

# Takes the number of the caller, and checks its own result.
Call = Callable[[int], Awaitable[object]]

CALLERS = 64
NOTE = "n" * 200
WARM_UP, SECONDS = 1.0, 5.0


def expect_sum(result: object) -> None:
    if result != 3:
        raise SystemExit(f"A call gave {result!r}, so this run measures nothing.")


async def median_ms(call: Call, seconds: float = 3) -> float:
    """One caller, one call after another."""
    for _ in range(20):
        await call(0)
    took = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        await call(0)
        took.append(time.perf_counter() - began)
    return statistics.median(took) * 1000


async def calls_per_second(call: Call, callers: int = CALLERS, seconds: float = SECONDS) -> float:
    """Each caller starts a call when its last one returns. Only calls that end inside the window count."""
    opens = time.perf_counter() + WARM_UP
    closes, counted = opens + seconds, 0

    async def keep_calling(number: int) -> None:
        nonlocal counted
        while time.perf_counter() < closes:
            await call(number)
            counted += opens <= time.perf_counter() < closes

    await asyncio.gather(*map(keep_calling, range(callers)))
    return counted / seconds


async def rates_in_turns(calls: dict[str, Call], turns: int = 5) -> dict[str, float]:
    """For rates that differ by less than the machine's speed drifts from one long window to the next."""
    rates = dict.fromkeys(calls, 0.0)
    for _ in range(turns):
        for name, call in calls.items():
            rates[name] += await calls_per_second(call, seconds=2) / turns
    return rates


async def repeat(call: Call, count: int, callers: int = 256) -> None:
    numbers = itertools.count()

    async def keep_calling(number: int) -> None:
        while next(numbers) < count:
            await call(number)

    await asyncio.gather(*map(keep_calling, range(callers)))


async def open_loop_ms(call: Call, rate: float, seconds: float = SECONDS) -> tuple[float, float]:
    """The median and p99 when calls start on a schedule. A call is timed from when it was due, however late it left."""
    took: list[float] = []

    async def timed(due: float) -> None:
        await call(0)
        took.append(time.perf_counter() - due)

    began = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for number in range(int(rate * seconds)):
            due = began + number / rate
            while (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))
            tasks.create_task(timed(due))
    return statistics.median(took) * 1000, statistics.quantiles(took, n=100)[98] * 1000
