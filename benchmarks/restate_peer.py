"""Restate as a peer: its server, a service under granian, and a caller over HTTP. Every call has an idempotency key."""

import asyncio
import sys
import uuid
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
import restate

from benchmarks import load
from benchmarks.stage import Stage, free_port

HOST = "127.0.0.1"

service = restate.Service("bench")
app = restate.app([service])


@service.handler()
async def add(_ctx: restate.Context, job: dict[str, Any]) -> int:
    return int(job["a"] + job["b"])


@service.handler()
async def echo(_ctx: restate.Context, job: dict[str, Any]) -> dict[str, Any]:
    return dict(job["document"])


@service.handler()
async def five_steps(ctx: restate.Context, job: dict[str, Any]) -> int:
    async def step() -> int:
        return int(job["a"] + job["b"])

    return [await ctx.run_typed("add", step) for _ in range(load.FLOW_STEPS)][-1]


@service.handler()
async def five_calls(ctx: restate.Context, job: dict[str, Any]) -> int:
    return [await ctx.service_call(add, job) for _ in range(load.FLOW_STEPS)][-1]


def start(stage: Stage, ingress: int, admin: int) -> None:
    """By default the server listens on every interface and reports its usage. One partition is its fastest here."""
    settings = {
        "DISABLE_TELEMETRY": "true",
        "LISTEN_MODE": "tcp",
        "BIND_IP": HOST,
        "ADVERTISED_HOST": HOST,
        "BIND_PORT": free_port(),
        "INGRESS__BIND_ADDRESS": f"{HOST}:{ingress}",
        "ADMIN__BIND_ADDRESS": f"{HOST}:{admin}",
        "DEFAULT_NUM_PARTITIONS": 1,
        "LOG_FILTER": "error",
    }
    env = stage.env | {f"RESTATE_{name}": str(value) for name, value in settings.items()} | {"DO_NOT_TRACK": "1"}
    stage.start_server(admin, "restate-server", env=env)
    endpoint = free_port()
    options = ["--interface", "asginl", "--http", "2", "--loop", "uvloop", "--host", HOST, "--port", endpoint]
    stage.start_server(endpoint, sys.executable, "-m", "granian", *options, f"{__name__}:app")
    asyncio.run(_register(admin, endpoint))


async def _register(admin: int, endpoint: int) -> None:
    async with asyncio.timeout(60), aiohttp.ClientSession() as web:
        while True:
            with suppress(aiohttp.ClientError):
                async with web.post(
                    f"http://{HOST}:{admin}/deployments", json={"uri": f"http://{HOST}:{endpoint}"}
                ) as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(0.5)


async def measure(ingress: int) -> dict[str, float]:
    async with aiohttp.ClientSession() as web:

        async def post(handler: str, job: object) -> object:
            headers = {"idempotency-key": uuid.uuid4().hex, "content-type": "application/json"}
            url = f"http://{HOST}:{ingress}/bench/{handler}"
            async with web.post(url, data=msgspec.json.encode(job), headers=headers) as reply:
                return msgspec.json.decode(await reply.read())

        def adding(handler: str) -> load.Call:
            async def call(_caller: int) -> None:
                load.expect_sum(await post(handler, load.ARGUMENTS))

            return call

        return {
            "ms": await load.median_ms(adding("add")),
            "rate": await load.calls_per_second(adding("add")),
            "5 steps rate": await load.calls_per_second(adding("five_steps")),
            "5 calls rate": await load.calls_per_second(adding("five_calls")),
            "32 KiB JSON rate": await load.calls_per_second(load.echoing(lambda job: post("echo", job))),
        }
