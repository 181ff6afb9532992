"""The peers, each set up for its best speed. Run as a module, this is one peer's worker or caller."""

import asyncio
import collections
import json
import logging
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

import uvloop

from benchmarks import load
from benchmarks.load import ARGUMENTS
from benchmarks.stage import Stage, free_port

Figures = dict[str, float]
HOST = "127.0.0.1"
# No one set-up of these is best for both figures, so each is run, and a figure is the best that any gave.
SET_UPS = {"Taskiq": ("1", "16", "64"), "Celery": ("solo", "prefork")}
SET_UP = os.environ.get("BENCH_SET_UP", "")


async def add(a: int, b: int, note: str) -> int:
    return a + b


async def _measure(call: Callable[[], Awaitable[object]]) -> Figures:
    async def checked(_caller: int) -> None:
        load.expect_sum(await call())

    return {"ms": await load.median_ms(checked), "rate": await load.calls_per_second(checked)}


async def _rate(call: Callable[[], Awaitable[object]]) -> float:
    async def checked(_caller: int) -> None:
        load.expect_sum(await call())

    return await load.calls_per_second(checked)


def _best(tries: list[Figures]) -> Figures:
    return {what: (min if what == "ms" else max)(each[what] for each in tries) for what in tries[0]}


async def _restate(_serving: bool, ingress: int, _admin: int) -> Figures:
    from benchmarks import restate_peer

    return await restate_peer.measure(ingress)


async def _faststream(serving: bool, nats: int, _other: int) -> Figures:
    from faststream.nats import NatsBroker

    broker = NatsBroker(f"nats://{HOST}:{nats}", logger=None)
    if serving:
        broker.subscriber("add", queue="workers")(add)
    await broker.start()
    if serving:
        await asyncio.Event().wait()

    async def call() -> object:
        answer = await broker.request(ARGUMENTS, "add", timeout=30)
        return await answer.decode()

    return await _measure(call)


async def _taskiq(serving: bool, nats: int, redis: int) -> Figures:
    from taskiq.api import run_receiver_task
    from taskiq_nats import PullBasedJetStreamBroker
    from taskiq_redis import RedisAsyncResultBackend

    results = RedisAsyncResultBackend(f"redis://{HOST}:{redis}")
    batch = int(SET_UP)
    broker = PullBasedJetStreamBroker(
        f"nats://{HOST}:{nats}", pull_consume_batch=batch, pull_consume_timeout=0.005 if batch > 1 else None
    ).with_result_backend(results)
    task = broker.register_task(add, "add")
    await broker.startup()
    if serving:
        await run_receiver_task(broker, max_async_tasks=2 * load.CALLERS, max_prefetch=2 * load.CALLERS)

    async def polling(interval: float) -> Figures:
        async def call() -> object:
            sent = await task.kiq(**ARGUMENTS)
            return (await sent.wait_result(check_interval=interval)).return_value

        return await _measure(call)

    # Its callers poll for results. A short pause suits one caller and a longer one suits many, so it gets each.
    return _best([await polling(interval) for interval in (0.0005, 0.005, 0.01, 0.02)])


async def _celery(serving: bool, _other: int, redis: int) -> Figures:
    from celery import Celery

    url = f"redis://{HOST}:{redis}"
    app = Celery(broker=url, backend=url)
    app.conf.worker_prefetch_multiplier = 2 * load.CALLERS

    def plain_add(a: int, b: int, note: str) -> int:
        return a + b

    task = app.task(name="add")(plain_add)
    if serving:
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
        app.worker_main(["worker", f"--pool={SET_UP}", *quiet])
    # Its client blocks, so one thread keeps the calls in flight, and waits for the oldest.
    in_flight: collections.deque[Any] = collections.deque()

    async def call(_caller: int) -> None:
        in_flight.append(task.delay(**ARGUMENTS))
        load.expect_sum(in_flight.popleft().get(timeout=30))

    ms = await load.median_ms(call)
    in_flight.extend(task.delay(**ARGUMENTS) for _ in range(load.CALLERS - 1))
    return {"ms": ms, "rate": await load.calls_per_second(call, callers=1)}


async def _dbos(_serving: bool, postgres: int, _other: int) -> Figures:
    from dbos import DBOS, SetWorkflowID

    url = f"postgresql://bench@{HOST}:{postgres}/bench"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    workflow = DBOS.workflow()(add)

    @DBOS.step()
    async def step(a: int, b: int, note: str) -> int:
        return a + b

    @DBOS.workflow()
    async def five_steps(a: int, b: int, note: str) -> int:
        return int([await step(a, b, note) for _ in range(load.FLOW_STEPS)][-1])

    DBOS.launch()

    async def call(workflow: Callable[..., Awaitable[object]]) -> object:
        with SetWorkflowID(str(uuid.uuid4())):
            return await workflow(**ARGUMENTS)

    return await _measure(partial(call, workflow)) | {"5 steps rate": await _rate(partial(call, five_steps))}


async def _temporal(serving: bool, port: int, _other: int) -> Figures:
    from temporalio import activity
    from temporalio.client import Client
    from temporalio.worker import UnsandboxedWorkflowRunner, Worker

    from benchmarks.temporal_workflows import FiveCalls, FiveSteps

    client, defined = await Client.connect(f"{HOST}:{port}"), activity.defn(add)
    if serving:
        await Worker(
            client,
            task_queue="bench",
            activities=[defined],
            workflows=[FiveSteps, FiveCalls],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_concurrent_activity_task_polls=32,
            max_concurrent_workflow_task_polls=16,
        ).run()
    options: dict[str, Any] = {"task_queue": "bench", "start_to_close_timeout": timedelta(minutes=1)}
    args = list(ARGUMENTS.values())

    def run(workflow: str) -> Awaitable[object]:
        return client.execute_workflow(workflow, args=args, id=str(uuid.uuid4()), task_queue="bench")

    return await _measure(lambda: client.execute_activity(defined, args=args, id=str(uuid.uuid4()), **options)) | {
        "5 steps rate": await _rate(partial(run, "FiveSteps")),
        "5 calls rate": await _rate(partial(run, "FiveCalls")),
    }


async def _mcp(serving: bool, port: int, _other: int) -> Figures:
    from mcp import Client
    from mcp.server import MCPServer

    if serving:
        server = MCPServer("bench", log_level="ERROR")
        server.add_tool(add)
        await server.run_streamable_http_async(host=HOST, port=port, json_response=True)
    async with Client(f"http://{HOST}:{port}/mcp") as client:

        async def call() -> object:
            answer = await client.call_tool("add", ARGUMENTS)
            return answer.structured_content["result"]

        return await _measure(call)


PEERS = {
    "Restate": _restate,
    "Taskiq": _taskiq,
    "Celery": _celery,
    "DBOS": _dbos,
    "MCP": _mcp,
    "Temporal": _temporal,
    "FastStream": _faststream,
}
KEEPS = {
    "Restate": "flushes each call",
    "Taskiq": "no flush",
    "Celery": "no flush",
    "DBOS": "flushes each call",
    "MCP": "stores nothing",
    "Temporal": "dev server",
    "FastStream": "stores nothing",
}


def _start_postgres(stage: Stage, port: int) -> None:
    data = stage.folder / "postgres"
    data.mkdir()
    owner: dict[str, Any] = {}
    # PostgreSQL will not run as root.
    if os.geteuid() == 0:
        owner = {"user": "nobody"}
        stage.folder.chmod(0o755)
        shutil.chown(data, "nobody")
    if stage.start("initdb", "--auth=trust", "--username=bench", data, **owner).wait():
        raise stage.failure("initdb")
    stage.start_server(port, "postgres", "-D", data, "-h", HOST, "-p", port, "-k", data, **owner)


def _start_servers(name: str, stage: Stage, first: int, second: int) -> None:
    from toolbus.deploy.binary import find_server

    if name in ("Taskiq", "FastStream"):
        stage.start_server(first, find_server().path, "-a", HOST, "-p", first, "-js", "-sd", stage.folder)
    if name in ("Taskiq", "Celery"):
        stage.start_server(second, "redis-server", "--bind", HOST, "--port", second, "--save", "")
    if name == "Restate":
        from benchmarks import restate_peer

        restate_peer.start(stage, first, second)
    if name == "DBOS":
        _start_postgres(stage, first)
    if name == "Temporal":
        values = ["activity.enableStandalone=true"]
        # By default it looks for new tasks 20 times a second, which would set its latency.
        values += ["history.transferProcessorMaxPollRPS=10000"]
        values += [f"matching.numTaskqueue{side}Partitions=1" for side in ("Read", "Write")]
        flags = [
            "--headless",
            f"--ip={HOST}",
            f"--port={first}",
            "--db-filename=db",
            "--sqlite-pragma=journal_mode=wal",
        ]
        flags += [f"--dynamic-config-value={value}" for value in values]
        stage.start_server(first, "temporal", "server", "start-dev", *flags)


def measure(name: str) -> Figures:
    best = _best([_measure_set_up(name, each) for each in SET_UPS.get(name, [""])])
    return {f"{name} {what}": value for what, value in best.items()}


def _measure_set_up(name: str, set_up: str) -> Figures:
    with Stage() as stage:
        stage.env["BENCH_SET_UP"] = set_up
        ports = free_port(), free_port()
        process = (sys.executable, "-m", "benchmarks.peers", name)
        _start_servers(name, stage, *ports)
        # None of them says when it is ready.
        time.sleep(2)
        # DBOS is fastest with the workflow in its caller's process, and Restate's service is up already.
        if name not in ("DBOS", "Restate"):
            stage.start(*process, "worker", *ports)
            time.sleep(4)
        caller = stage.start(*process, "caller", *ports, stdout=subprocess.PIPE)
        printed, _ = caller.communicate(timeout=180)
        if caller.returncode:
            raise stage.failure(name)
        return dict(json.loads(printed.splitlines()[-1]))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    name, role, first, second = sys.argv[1:]
    running = PEERS[name](role == "worker", int(first), int(second))
    print(json.dumps(uvloop.new_event_loop().run_until_complete(running)), flush=True)
    # Some of them leave threads that would keep the process alive.
    os._exit(0)
