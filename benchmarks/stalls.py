"""What each flood of floods.py costs another client, on a bus with two executors.

The target is a p99 under 250 ms, no change of leader, and no dropped connection. `python -m benchmarks.stalls NAME...`
runs some of the floods alone.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

import uvloop

import toolbus
from benchmarks import load
from benchmarks.floods import ENVIRONMENTS, FLOODS, POLICY
from benchmarks.stage import Stage

_CALLS_A_SECOND = 50


async def _beside(flood: "subprocess.Popen[bytes]", bus: toolbus.Bus) -> tuple[list[float], int]:
    """Calls start on a schedule during the flood, and are timed from when they were due. Counts failures too."""
    session, took, failed = bus.session("chat", principal="bystander", tools=["read"]), [], 0

    async def timed(due: float) -> None:
        nonlocal failed
        result = await session.call("read", {"a": 1, "b": 2, "note": load.NOTE})
        took.append(time.perf_counter() - due)
        failed += not result.ok

    due = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        while flood.poll() is None:
            due += 1 / _CALLS_A_SECOND
            await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(timed(due))
    return took, failed


async def _measure(name: str) -> dict[str, float]:
    with Stage() as stage:
        stage.env |= {f"TOOLBUS_{setting}": str(value) for setting, value in ENVIRONMENTS.get(name, {}).items()}
        folder = Path(stage.env["TOOLBUS_DIR"])
        (policy := stage.folder / "policy.toml").write_text(POLICY)
        standby = {"TOOLBUS_DIR": stage.folder / "standby", "TOOLBUS_CREDS": folder / "creds" / "dev-core.json"}
        parts = [
            stage.start_toolbus("dev", "--policy", policy),
            stage.start_toolbus("serve", "executor", **standby),
            stage.start_toolbus("worker", "benchmarks.bench_worker:worker"),
            stage.start_toolbus("worker", "benchmarks.floods:worker"),
        ]
        async with toolbus.connect(creds=folder / "creds" / "dev-app.json") as bus:
            flood = stage.start(sys.executable, "-m", "benchmarks.floods", name, stdout=subprocess.PIPE)
            assert flood.stdout is not None
            flood.stdout.readline()
            began = time.perf_counter()
            took, failed = await _beside(flood, bus)
        if flood.returncode or any(part.poll() is not None for part in parts):
            raise stage.failure(name)
        print(f"{name}: its own calls ended as {flood.stdout.read().decode().strip()}", file=sys.stderr)
        log = (stage.folder / "log").read_text(errors="replace")
        for line in log.splitlines():
            if "lost its connection" in line:
                print(line, file=sys.stderr)
        figures = {
            "p99 ms": statistics.quantiles(took, n=100, method="inclusive")[98] * 1000,
            "median ms": statistics.median(took) * 1000,
            "failed": failed,
            "lead changes": log.count("This executor leads.") - 1,
            "dropped connections": log.count("lost its connection"),
            "s": time.perf_counter() - began,
        }
    return {f"{name} {what}": value for what, value in figures.items()}


async def stalls(*names: str) -> dict[str, float]:
    return {what: value for name in names or FLOODS for what, value in (await _measure(name)).items()}


if __name__ == "__main__":
    for flood_name in sys.argv[1:] or FLOODS:
        print(", ".join(f"{what} {value:,.0f}" for what, value in uvloop.run(stalls(flood_name)).items()), flush=True)
