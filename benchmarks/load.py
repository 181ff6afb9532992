"""The loads that every system is put under."""

import asyncio
import inspect
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Awaitable, Callable

# Takes the number of the caller, and checks its own result.
Call = Callable[[int], Awaitable[object]]

CALLERS = 64
NOTE = "n" * 200
ARGUMENTS: dict[str, object] = {"a": 1, "b": 2, "note": NOTE}
FLOW_STEPS = 5
WARM_UP, SECONDS = 1.0, 5.0
_WORDS = re.findall(r"[a-z]+", inspect.getdoc(statistics) or "")


def expect_sum(result: object) -> None:
    if result != 3:
        raise SystemExit(f"A call gave {result!r}, so this run measures nothing.")


def document(size: int, seed: int) -> dict[str, object]:
    """About `size` bytes of JSON as a shop's API gives it: small objects with ids, words, numbers and dates."""
    chance, orders = random.Random(seed), list[object]()
    while len(json.dumps(orders, separators=",:")) < size:
        orders.append(
            {
                "id": f"ord_{chance.getrandbits(64):016x}",
                "placed_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(chance.uniform(1.7e9, 1.8e9))),
                "paid": chance.random() < 0.9,
                "coupon": chance.choice([None, None, "SPRING"]),
                "note": " ".join(chance.choices(_WORDS, k=chance.randint(3, 14))),
                "lines": [
                    {
                        "sku": chance.randint(1000, 99_999),
                        "count": chance.randint(1, 5),
                        "price": chance.randint(99, 9999) / 100,
                    }
                    for _ in range(chance.randint(1, 4))
                ],
            }
        )
    return {"orders": orders}


def echoing(send: Callable[[dict[str, object]], Awaitable[object]]) -> Call:
    """Calls that send 32 KiB and must get it back. The documents differ, so that none compresses against the last."""
    documents = itertools.cycle([document(32 * 1024, seed) for seed in range(2 * CALLERS)])

    async def call(_caller: int) -> None:
        sent = next(documents)
        if (result := await send({"a": 1, "document": sent})) != sent:
            raise SystemExit(f"A call gave {str(result)[:300]}, so this run measures nothing.")

    return call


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
