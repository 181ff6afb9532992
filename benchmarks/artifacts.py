"""Artifacts through `toolbus dev`, beside nats-py's own object store client on the same server, flushed alike."""

import filecmp
import hashlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import nats
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, ObjectMeta, ObjectMetaOptions

import toolbus
from benchmarks.stage import Stage, server_of
from toolbus.deploy.deployment import Deployment
from toolbus_contracts.artifacts import CHUNK_BYTES

MIB = 1024 * 1024
SPEED_MIB, MEMORY_MIB = 256, 1024
# A transfer's speed depends on whether the system has used pages at hand, so the two sides take turns.
TURNS = 5


async def _speed(transfer: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await transfer()
    return SPEED_MIB / (time.perf_counter() - began)


async def _pull_object(js: JetStreamContext) -> bytes:
    """nats-py's own `get` sleeps between its answers to flow control, so it would measure a timer."""
    pull = await js.pull_subscribe("$O.bare.C.>", stream="OBJ_bare", config=ConsumerConfig(ack_policy=AckPolicy.NONE))
    digest, chunks = hashlib.sha256(), []
    while len(chunks) < SPEED_MIB * MIB // CHUNK_BYTES:
        for message in await pull.fetch(8):
            digest.update(message.data)
            chunks.append(message.data)
    return b"".join(chunks)


async def artifacts() -> dict[str, float]:
    """From memory to memory. Both sides compute a SHA-256, and use chunks of one size."""
    data = os.urandom(SPEED_MIB * MIB)
    speeds: dict[str, list[float]] = defaultdict(list)
    with Stage() as stage:
        stage.start_toolbus("dev")
        deployment = Deployment.open(stage.folder / "bus")
        core = deployment.credentials("dev-core")
        client = await nats.connect(core.urls, user=core.user, password=core.password)
        bare = await client.jetstream(timeout=60).create_object_store("bare")
        async with toolbus.connect(creds=deployment.credentials("dev-app")) as bus:
            ours = bus.session("bench", principal="user", tools=[]).artifacts
            same_chunks = ObjectMeta(name="data", options=ObjectMetaOptions(max_chunk_size=CHUNK_BYTES))
            for _ in range(TURNS):
                speeds["bare put"].append(await _speed(lambda: bare.put("data", data, same_chunks)))
                speeds["bare get"].append(await _speed(lambda: _pull_object(client.jetstream(timeout=60))))
                await bare.delete("data")
                speeds["artifact put"].append(await _speed(lambda: ours.put(data, "application/octet-stream")))
                [stored] = await ours.list()
                speeds["artifact get"].append(await _speed(partial(ours.get, stored)))
                await ours.delete(stored)
        await client.close()
    return {f"{name} MiB/s": statistics.median(each) for name, each in speeds.items()}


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
        server = server_of(core.pid).pid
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
