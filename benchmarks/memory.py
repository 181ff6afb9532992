"""Memory over many calls, and how long an executor then takes to start: `python -m benchmarks.memory --calls 1000000`.

Calls go through `toolbus dev` and one worker process. Each has its own key and session, and they take turns between a
read, a write and a write in a lane. All are kept, unless `--retention` is short enough to prune them.
"""

import argparse
import itertools
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import uvloop

import toolbus
from benchmarks.load import NOTE, expect_sum, repeat
from benchmarks.stage import ROOT, Stage

TOOLS = ["read", "write", "write_in_lane"]
MIB = 2**20
SAMPLES = 10


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


async def call_and_watch(folder: Path, processes: dict[str, psutil.Process], calls: int) -> int:
    """Returns the size of the journal."""
    numbers = itertools.count()
    async with toolbus.connect(creds=folder / "creds" / "dev-app.json") as bus:

        async def call(_caller: int) -> None:
            number = next(numbers)
            session = bus.session(f"chat-{number}", principal=f"user-{number % 1000}", tools=TOOLS)
            result = await session.call(TOOLS[number % 3], {"a": 1, "b": 2, "note": NOTE}, key=f"call-{number}")
            expect_sum(result.output if result.ok else result)

        row("Calls", "Seconds", *(f"{name}, MiB" for name in processes))
        row(*["---"] * (2 + len(processes)))
        began, step = time.monotonic(), calls // SAMPLES
        for sample in range(SAMPLES + 1):
            if sample:
                await repeat(call, step, callers=64)
            resident = [round(process.memory_info().rss / MIB) for process in processes.values()]
            row(f"{sample * step:,}", round(time.monotonic() - began), *resident)
        return (await bus.status()).store_used_bytes


def stop(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    process.wait()


def time_a_start(stage: Stage, what: str) -> None:
    began = time.monotonic()
    dev = stage.start_toolbus("dev")
    took, resident = time.monotonic() - began, psutil.Process(dev.pid).memory_info().rss
    print(f"`toolbus dev` with {what}: ready in {took:.1f} s, at {resident / MIB:.0f} MiB.", flush=True)
    stop(dev)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000)
    parser.add_argument("--retention", type=float, default=toolbus.Settings().retention, metavar="SECONDS")
    arguments = parser.parse_args()
    calls = max(arguments.calls // SAMPLES, 1) * SAMPLES
    with Stage() as stage:
        stage.env["TOOLBUS_RETENTION"] = str(arguments.retention)
        folder = Path(stage.env["TOOLBUS_DIR"])
        time_a_start(stage, "no calls")
        dev = stage.start_toolbus("dev")
        worker = stage.start_toolbus("worker", f"{ROOT / 'benchmarks' / 'bench_worker.py'}:worker")
        core = psutil.Process(dev.pid)
        (server,) = [child for child in core.children() if child.name().startswith("nats-server")]
        watched = {
            "Core": core,
            "Worker": psutil.Process(worker.pid),
            "Caller": psutil.Process(),
            "nats-server": server,
        }
        print()
        journal = uvloop.run(call_and_watch(folder, watched, calls))
        stop(worker)
        stop(dev)
        index = size_of(folder / "index")
        print(f"\nOn disk for each call: {journal / calls:,.0f} bytes of journal, {index / calls:,.0f} of index.")
        time_a_start(stage, "its index")
        shutil.rmtree(folder / "index")
        time_a_start(stage, "no index")


if __name__ == "__main__":
    main()
