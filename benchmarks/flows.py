"""Flows: their rate, the cost of a late step and of a replay, and what BENCH_SLEEPERS sleeping ones take."""

import asyncio
import os
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

import toolbus
from benchmarks import load
from benchmarks.stage import ROOT, Stage

WORKER = "benchmarks.flow_worker:worker"
SLEEPERS = int(os.environ.get("BENCH_SLEEPERS", 100_000))
MIB = 1024 * 1024
# The other parts' rule, with room for the input of the long flow.
_POLICY = (ROOT / "benchmarks" / "policy.toml").read_text().replace("> 1000", "> 100000")


@asynccontextmanager
async def _bus(stage: Stage) -> AsyncIterator[tuple[toolbus.Bus, psutil.Process]]:
    (policy := stage.folder / "policy.toml").write_text(_POLICY)
    core = stage.start_toolbus("dev", "--policy", policy)
    async with toolbus.connect(creds=Path(stage.env["TOOLBUS_DIR"], "creds", "dev-app.json")) as bus:
        yield bus, psutil.Process(core.pid)


async def _output(bus: toolbus.Bus, tool: str, input: dict[str, object], caller: int = 0) -> object:
    result = await bus.session(f"chat-{caller}", principal="user", tools=[tool]).call(tool, input)
    return result.output if result.ok else result


def _adding(bus: toolbus.Bus, flow: str) -> load.Call:
    async def call(number: int) -> None:
        load.expect_sum(await _output(bus, flow, load.ARGUMENTS, number))

    return call


async def flows() -> dict[str, float]:
    with Stage() as stage:
        async with _bus(stage) as (bus, _):
            stage.start_toolbus("worker", WORKER)
            return {
                "toolbus 5 steps ms": await load.median_ms(_adding(bus, "five_steps"), 2),
                "toolbus 5 calls ms": await load.median_ms(_adding(bus, "five_calls"), 2),
                "toolbus 5 steps rate": await load.calls_per_second(_adding(bus, "five_steps")),
                "toolbus 5 calls rate": await load.calls_per_second(_adding(bus, "five_calls")),
                "toolbus 32 KiB JSON rate": await load.calls_per_second(
                    load.echoing(lambda job: _output(bus, "echo", job))
                ),
            }


async def long_flows() -> dict[str, float]:
    with Stage() as stage:
        async with _bus(stage) as (bus, _):
            worker = stage.start_toolbus("worker", WORKER)
            session = bus.session("chat", principal="user", tools=["long"])
            replayed, timed = [await session.call("long", {"a": steps}) for steps in (1000, 5050)]
            await bus.signal(timed.call_id, "go")
            took = (await bus.wait(timed.call_id)).unwrap()
            worker.terminate()
            worker.wait()
            stage.start_toolbus("worker", WORKER)
            began = time.perf_counter()
            await bus.signal(replayed.call_id, "go")
            (await bus.wait(replayed.call_id)).unwrap()
            return {
                "replay of 1,000 steps s": time.perf_counter() - began,
                "step 5 ms": statistics.median(took[4:104]) * 1000,
                "step 5,000 ms": statistics.median(took[-100:]) * 1000,
            }


async def sleeping_flows() -> dict[str, float]:
    with Stage() as stage:
        async with _bus(stage) as (bus, core):
            worker = psutil.Process(stage.start_toolbus("worker", WORKER, TOOLBUS_FLOW_LINGER=1).pid)
            session = bus.session("chat", principal="user", tools=["sleeper"])

            async def put_to_sleep(count: int) -> list[float]:
                await load.repeat(lambda _: session.call("sleeper", load.ARGUMENTS), count)
                await asyncio.sleep(3)
                return [process.memory_info().rss / MIB for process in (core, worker)]

            # The first ones show what the processes need anyway.
            warm_up = SLEEPERS // 20
            before, after = await put_to_sleep(warm_up), await put_to_sleep(SLEEPERS)
            if (asleep := sum(queue.waiting for queue in (await bus.status()).queues)) != warm_up + SLEEPERS:
                raise SystemExit(f"{asleep} flows are asleep.")
            core.cpu_percent(), worker.cpu_percent()
            await asyncio.sleep(10)
            figures = {
                "sleeping flows, executor MiB": after[0] - before[0],
                "sleeping flows, worker MiB": after[1] - before[1],
                "sleeping flows, CPU %": core.cpu_percent() + worker.cpu_percent(),
            }
            core.terminate()
            core.wait()
            began = time.perf_counter()
            core = psutil.Process(stage.start_toolbus("dev").pid)
            figures["sleeping flows, restart s"] = time.perf_counter() - began
            await asyncio.sleep(15)
            return figures | {"sleeping flows, executor MiB after it": core.memory_info().rss / MIB - before[0]}
