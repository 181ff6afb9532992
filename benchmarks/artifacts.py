"""Artifacts through `toolbus dev`, beside nats-py's own object store client on the same server, flushed alike."""

import filecmp
import io
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import nats
import psutil

import toolbus
from benchmarks.stage import Stage
from toolbus_actors.deploy.deployment import Deployment

MIB = 1024 * 1024
SPEED_MIB, MEMORY_MIB = 256, 1024


async def _speed(transfer: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await transfer()
    return SPEED_MIB / (time.perf_counter() - began)


async def artifacts() -> dict[str, float]:
    """From memory to memory. Both sides check a SHA-256."""
    data = os.urandom(SPEED_MIB * MIB)
    with Stage() as stage:
        stage.start_toolbus("dev")
        deployment = Deployment.open(stage.folder / "bus")
        core = deployment.credentials("dev-core")
        client = await nats.connect(core.urls, user=core.user, password=core.password)
        bare = await client.jetstream(timeout=60).create_object_store("bare")
        async with toolbus.connect(creds=deployment.credentials("dev-app")) as bus:
            ours = bus.session("bench", principal="user", tools=[]).artifacts
            figures = {"bare put MiB/s": await _speed(lambda: bare.put("data", data))}
            figures["artifact put MiB/s"] = await _speed(lambda: ours.put(data, "application/octet-stream"))
            [stored] = await ours.list()
            # Without `writeinto`, nats-py takes quadratic time.
            figures["bare get MiB/s"] = await _speed(lambda: bare.get("data", writeinto=io.BytesIO()))
            figures["artifact get MiB/s"] = await _speed(lambda: ours.get(stored))
        await client.close()
    return figures


def _peak_mib(pid: int) -> float:
    [line] = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) / 1024


def _run(stage: Stage, *arguments: object) -> tuple[str, float]:
    """What `toolbus artifacts` printed, and its peak memory."""
    process = stage.start(sys.executable, "-m", "toolbus", "artifacts", *arguments, stdout=subprocess.PIPE)
    peak = 0.0
    while process.poll() is None:
        # A process that has just ended has no such figure.
        with suppress(ValueError):
            peak = _peak_mib(process.pid)
        time.sleep(0.005)
    if process.returncode or process.stdout is None:
        raise stage.failure(arguments)
    return process.stdout.read().decode().strip(), peak


async def artifact_memory() -> dict[str, float]:
    """Peak memory for a file of 1 GiB, beyond that for a file of one byte. Linux only."""
    with Stage() as stage:
        core = stage.start_toolbus("dev")
        (server,) = [child.pid for child in psutil.Process(core.pid).children() if child.name().startswith("nats")]
        peaks = []
        for name, block, count in ("small", b"x", 1), ("large", os.urandom(MIB), MEMORY_MIB):
            source, copy = stage.folder / name, stage.folder / f"{name}.copy"
            with source.open("wb") as file:
                file.writelines(block for _ in range(count))
            id, putting = _run(stage, "put", source)
            server_putting = _peak_mib(server)
            _, getting = _run(stage, "get", id, copy)
            if not filecmp.cmp(source, copy, shallow=False):
                raise SystemExit("The copy differs.")
            peaks.append((putting, getting, _peak_mib(core.pid), server_putting, _peak_mib(server)))
    names = ("put", "get", "store", "nats-server put", "nats-server get")
    return {f"1 GiB {name} extra MiB": large - small for name, small, large in zip(names, *peaks, strict=True)}
