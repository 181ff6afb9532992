"""A bus that keeps a million calls: its speed, memory and disk, and how long it takes to list them and to start.

Filling it takes minutes, so it is filled once. It then takes turns with fresh buses that keep 10,000.
"""

import itertools
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks import load
from benchmarks.scenarios import MIB, Running, dev_bus
from benchmarks.stage import server_of

TOOLS = ["read", "write", "write_in_lane"]
FEW, MANY = 10_000, 1_000_000

_numbers = itertools.count()


async def _fill(running: Running, count: int) -> None:
    """Each call has a key and a session of its own."""

    async def call(_caller: int) -> None:
        number = next(_numbers)
        session = running.bus.session(f"chat-{number}", principal=f"user-{number % 1000}", tools=TOOLS)
        result = await session.call(TOOLS[number % 3], {"a": 1, "b": 2, "note": load.NOTE}, key=f"call-{number}")
        load.expect_sum(result.output if result.ok else result)

    await load.repeat(call, count)


def _processes(running: Running) -> dict[str, psutil.Process]:
    caller = psutil.Process()
    (worker,) = [child for child in caller.children() if "worker" in child.cmdline()]
    return {"core": running.core, "worker": worker, "caller": caller, "nats-server": server_of(running.core.pid)}


async def million(rounds: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = defaultdict(list)
    async with dev_bus() as full:
        stage, processes = full.stage, _processes(full)
        folder = Path(stage.env["TOOLBUS_DIR"])
        for before, stored in itertools.pairwise((0, FEW, 100_000, 500_000, MANY)):
            await _fill(full, stored - before)
            for name, process in processes.items():
                # The system takes mapped files back as it likes, which could hide growth.
                memory = process.memory_info()
                figures[f"{stored:,} stored, {name} MiB"].append((memory.rss - memory.shared) / MIB)
        figures["journal bytes a call"].append((await full.bus.status()).store_used_bytes / MANY)
        figures["index bytes a call"].append(sum(each.stat().st_size for each in (folder / "index").iterdir()) / MANY)
        for _ in range(rounds):
            async with dev_bus() as fresh:
                await _fill(fresh, FEW)
                figures[f"{FEW:,} stored rate"].append(await load.calls_per_second(fresh.caller()))
                figures[f"{MANY:,} stored rate"].append(await load.calls_per_second(full.caller()))
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "toolbus", "calls"], env=stage.env, check=True, capture_output=True)
            figures[f"{MANY:,} stored, toolbus calls s"].append(time.perf_counter() - began)
        core = full.core
        for what in ("its index", "no index"):
            core.terminate()
            core.wait()
            if what == "no index":
                shutil.rmtree(folder / "index")
            began = time.perf_counter()
            core = psutil.Process(stage.start_toolbus("dev").pid)
            figures[f"{MANY:,} stored, start with {what} s"].append(time.perf_counter() - began)
    return figures
