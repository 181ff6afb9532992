"""What the artifact tests share."""

import random
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import nats

from toolbus_actors.artifacts.bucket import STREAM
from toolbus_actors.artifacts.record import ALL_CHUNKS
from toolbus_contracts.artifacts import CHUNK_BYTES

CHUNK = CHUNK_BYTES
MIB = 1024 * 1024
WITHOUT_STORE = ("router", "authorizer", "executor")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def artifacts_of(bus, principal="ann"):
    return bus.session("chat", principal=principal, tools=[]).artifacts


@asynccontextmanager
async def jetstream(credentials):
    """nats-py's own client."""
    client = await nats.connect(credentials.urls, user=credentials.user, password=credentials.password)
    try:
        yield client.jetstream(timeout=30)
    finally:
        await client.close()


async def stored_chunks(testbed):
    async with jetstream(testbed.server.credentials("core")) as js:
        return sum(((await js.stream_info(STREAM, ALL_CHUNKS)).state.subjects or {}).values())


async def fill_to_the_last_byte(testbed):
    async with jetstream(testbed.server.credentials("core")) as js:
        info = await js.stream_info(STREAM)
        await js.update_stream(info.config, max_bytes=info.state.bytes)


async def no_chunks(testbed):
    return await stored_chunks(testbed) == 0


@asynccontextmanager
async def toolbus_process(env, *arguments):
    """Yields once it has printed `ready`."""
    command = [sys.executable, "-m", "toolbus", *map(str, arguments)]
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE)
    try:
        assert await anyio.to_thread.run_sync(lambda: any(b"ready" in line for line in process.stdout))
        yield process
    finally:
        process.kill()
        process.communicate()
