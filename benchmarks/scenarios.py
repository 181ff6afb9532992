"""toolbus as a user gets it: `toolbus dev`, a worker process, and this process as the caller.

Every call passes credentials, validation and a CEL rule, has a key of its own, and is flushed to disk.
"""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

import toolbus
from benchmarks import load
from benchmarks.artifacts import artifact_memory, artifacts
from benchmarks.chats import chats
from benchmarks.flows import flows, long_flows, sleeping_flows
from benchmarks.interfaces import interfaces
from benchmarks.limits import limit_memory, limits
from benchmarks.progress import progress
from benchmarks.slow_checks import slow_checks
from benchmarks.stage import ROOT, Stage
from benchmarks.stalls import stalls
from benchmarks.store import disk, stored
from toolbus.deploy import users
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.process import NatsProcess

Figures = dict[str, float]
POLICY = ROOT / "benchmarks" / "policy.toml"
WORKER = "benchmarks.bench_worker:worker"
MIB = 1024 * 1024

_keys = itertools.count()


class Running(NamedTuple):
    stage: Stage
    bus: toolbus.Bus
    core: psutil.Process

    def caller(self, tools: Sequence[str] = ("read",), note: str = load.NOTE, key: str | None = None) -> load.Call:
        """Each caller has a session of its own, whose scope is the tool that it calls."""
        arguments, turns = {"a": 1, "b": 2, "note": note}, itertools.cycle(tools)

        async def call(number: int) -> None:
            tool = next(turns)
            session = self.bus.session(f"chat-{number}", principal="user", tools=[tool])
            result = await session.call(tool, arguments, key=key or f"key-{next(_keys)}")
            load.expect_sum(result.output if result.ok else result)

        return call


@asynccontextmanager
async def dev_bus(*, workers: int = 1, **env: object) -> AsyncIterator[Running]:
    with Stage() as stage:
        core = stage.start_toolbus("dev", "--policy", POLICY, **env)
        for _ in range(workers):
            stage.start_toolbus("worker", WORKER, **env)
        async with toolbus.connect(creds=Path(stage.env["TOOLBUS_DIR"], "creds", "dev-app.json")) as bus:
            yield Running(stage, bus, psutil.Process(core.pid))


async def basics() -> Figures:
    async with dev_bus() as running:
        read = running.caller()
        figures = {
            "toolbus ms": await load.median_ms(read),
            "replay ms": await load.median_ms(running.caller(key="again")),
            "write ms": await load.median_ms(running.caller(["write_in_lane"])),
            "toolbus rate": await load.calls_per_second(read),
            "write rate": await load.calls_per_second(running.caller(["write"])),
            "lane rate": await load.calls_per_second(running.caller(["write_in_lane"])),
        }
        median, p99 = await load.open_loop_ms(read, figures["toolbus rate"] / 2)
        return figures | {"open-loop median ms": median, "open-loop p99 ms": p99}


async def processor() -> Figures:
    """The executor alone bounds what one bus can do on a larger machine, so here it has a process to itself."""
    with Stage() as stage:
        deployment = Deployment.create(stage.folder / "deployment")
        deployment.change_users(add=[users.worker("bench", ["*"]), users.app("bench-app")])
        app, core = deployment.credentials("bench-app"), ("--creds", deployment.credentials_path("core"))
        (config,) = deployment.config_paths
        server = stage.stack.enter_context(NatsProcess(find_server(), config, stage.folder / "nats.log"))
        pids = {
            "executor": stage.start_toolbus("serve", "executor", *core).pid,
            "router and authorizer": stage.start_toolbus(
                "serve", "router", "authorizer", "--policy", POLICY, *core
            ).pid,
            "worker": stage.start_toolbus("worker", WORKER, "--creds", deployment.credentials_path("bench")).pid,
            "nats-server": server.pid,
            "caller": os.getpid(),
        }
        async with toolbus.connect(creds=app) as bus:
            call, count = Running(stage, bus, psutil.Process(pids["executor"])).caller(["write"]), 30_000
            await load.repeat(call, 2000, load.CALLERS)
            before = {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}
            await load.repeat(call, count, load.CALLERS)
            return {
                f"{name} µs a call": (sum(psutil.Process(pid).cpu_times()[:2]) - before[name]) / count * 1e6
                for name, pid in pids.items()
            }


async def sizes() -> Figures:
    figures = {}
    for kib in (1, 32, 500):
        async with dev_bus() as running:
            call = running.caller(note="n" * (kib * 1024 - 30))
            figures[f"{kib} KiB ms"] = await load.median_ms(call, 2)
            figures[f"{kib} KiB rate"] = await load.calls_per_second(call, seconds=3)
    return figures


async def scaling() -> Figures:
    figures = {}
    async with dev_bus(workers=0) as running:
        for copies in range(1, 9):
            running.stage.start_toolbus("worker", WORKER, BENCH_CONCURRENCY=8)
            if copies in (1, 2, 4, 8):
                figures[f"{copies} workers rate"] = await load.calls_per_second(
                    running.caller(["slow"]), 16 * copies, 8
                )
    return figures


async def tools() -> Figures:
    async with dev_bus(BENCH_TOOLS=1) as one, dev_bus(BENCH_TOOLS=500) as many:
        every_tool = many.caller([f"read_{number}" for number in range(500)])
        return await load.rates_in_turns({"1 tools rate": one.caller(["read_0"]), "500 tools rate": every_tool})


async def backlog() -> Figures:
    # One principal may fill only nine tenths of a queue.
    async with dev_bus(TOOLBUS_MAX_WAITING=200_000) as running:
        gone = running.stage.start_toolbus("worker", "benchmarks.bench_worker:absent")
        gone.terminate()
        gone.wait()
        before = await load.median_ms(running.caller())
        session = running.bus.session("backlog", principal="user", tools=["backlog"])
        await load.repeat(lambda _: session.submit("backlog", {"a": 1, "b": 2, "note": load.NOTE}), 100_000)
        (queue,) = await running.bus.tools(["backlog"])
        if queue.queued != 100_000:
            raise SystemExit(f"The backlog holds {queue.queued} calls.")
        return {"no backlog ms": before, "backlog ms": await load.median_ms(running.caller())}


async def nodes() -> Figures:
    figures = {}
    for count in (1, 3):
        with Stage() as stage:
            deployment = Deployment.create(stage.folder / "deployment", nodes=count)
            deployment.change_users(add=[users.worker("bench", ["*"]), users.app("bench-app")])
            app = deployment.credentials("bench-app")
            for number, config in enumerate(deployment.config_paths):
                stage.stack.enter_context(NatsProcess(find_server(), config, stage.folder / f"nats{number}.log"))
            core = stage.start_toolbus("serve", "--policy", POLICY, "--creds", deployment.credentials_path("core"))
            stage.start_toolbus("worker", WORKER, "--creds", deployment.credentials_path("bench"))
            async with toolbus.connect(creds=app) as bus:
                call = Running(stage, bus, psutil.Process(core.pid)).caller()
                figures[f"{count} nodes ms"] = await load.median_ms(call)
                figures[f"{count} nodes rate"] = await load.calls_per_second(call)
    return figures


async def idle() -> Figures:
    helps, cached = [], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "toolbus", "--help"], env=cached, check=True, capture_output=True)
        helps.append(time.perf_counter() - began)
    with Stage() as stage:
        began = time.perf_counter()
        dev = psutil.Process(stage.start_toolbus("dev").pid)
        ready = time.perf_counter() - began
        await asyncio.sleep(3)
        everything = [dev, *dev.children(recursive=True)]
        for process in everything:
            process.cpu_percent()
        await asyncio.sleep(10)
        return {
            "help s": statistics.median(helps),
            "ready s": ready,
            "idle CPU %": sum(process.cpu_percent() for process in everything),
            "idle MiB": sum(process.memory_info().rss for process in everything) / MIB,
        }


SCENARIOS = {
    each.__name__: each
    for each in (
        basics,
        processor,
        sizes,
        scaling,
        tools,
        backlog,
        nodes,
        artifacts,
        artifact_memory,
        progress,
        disk,
        stored,
        idle,
        flows,
        long_flows,
        sleeping_flows,
    )
} | {each.__name__: each for each in (chats, interfaces, limits, limit_memory, slow_checks, stalls)}
