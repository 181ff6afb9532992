"""What limits cost: the rate under three of them, and the core's memory under a million different values of `per`."""

import itertools
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

import toolbus
from benchmarks import load
from benchmarks.stage import ROOT, Stage

# BENCH_PER_VALUES makes a trial run short.
PER_VALUES = int(os.environ.get("BENCH_PER_VALUES", 1_000_000))
LIMITS = """
[[limit]]
name = "daily"
tools = ["write"]
per = "principal"
amount = "input.a"
max = 1_000_000_000
window = "24h"

[[limit]]
name = "monthly"
tools = ["write"]
per = "claims.tenant"
max = 1_000_000_000
window = "30d"

[[limit]]
name = "api"
tools = ["write"]
concurrent = 100
"""

_numbers = itertools.count()


@asynccontextmanager
async def _bus(limits: str) -> AsyncIterator[tuple[toolbus.Bus, psutil.Process]]:
    with Stage() as stage:
        policy = stage.folder / "policy.toml"
        policy.write_text((ROOT / "benchmarks" / "policy.toml").read_text() + limits)
        core = stage.start_toolbus("dev", "--policy", policy)
        stage.start_toolbus("worker", "benchmarks.bench_worker:worker")
        async with toolbus.connect(creds=Path(stage.env["TOOLBUS_DIR"], "creds", "dev-app.json")) as bus:
            yield bus, psutil.Process(core.pid)


def _caller(bus: toolbus.Bus, *, always_new: bool = False) -> load.Call:
    """Each caller is a principal, in one of eight tenants. With `always_new`, each call has a principal of its own."""

    async def call(caller: int) -> None:
        number = next(_numbers)
        principal, claims = f"user-{number if always_new else caller}", {"tenant": f"tenant-{caller % 8}"}
        session = bus.session("chat", principal=principal, tools=["write"], claims=claims)
        result = await session.call("write", {"a": 1, "b": 2, "note": load.NOTE}, key=f"key-{number}")
        load.expect_sum(result.output if result.ok else result)

    return call


async def limits() -> dict[str, float]:
    async with _bus("") as (plain, _), _bus(LIMITS) as (limited, _):
        rates = await load.rates_in_turns({"no limits rate": _caller(plain), "3 limits rate": _caller(limited)})
        if not all(each.counts for each in await limited.limits() if each.window):
            raise SystemExit("The limits counted nothing, so this run measures nothing.")
        return rates


async def limit_memory() -> dict[str, float]:
    figures = {}
    async with _bus(LIMITS) as (bus, core):
        for before, count in itertools.pairwise((0, PER_VALUES // 10, PER_VALUES // 2, PER_VALUES)):
            await load.repeat(_caller(bus, always_new=True), count - before, load.CALLERS)
            memory = core.memory_info()
            figures[f"{count:,} per values, core MiB"] = (memory.rss - memory.shared) / 2**20
        began = time.perf_counter()
        await bus.limits()
        return figures | {f"{PER_VALUES:,} per values, bus.limits s": time.perf_counter() - began}
