"""One call through each interface that users have, small and with 32 KiB of real JSON each way, against the plain call.

`ms` is the median time of a call, and `x` its ratio to the plain call's. `CPU ms` is the processor time for a call in
the caller and in any process that is the interface, such as `toolbus mcp`. It is the figure to trust on a busy machine.
"""

import asyncio
import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import toolbus
from benchmarks import load
from benchmarks.stage import ROOT, Stage, free_port

# BENCH_CALLS makes a trial run short.
CALLS = int(os.environ.get("BENCH_CALLS", 300))
WARM_UP = max(CALLS // 10, 2)
TOKEN = "a-token-for-the-benchmark"
WEB = ROOT / "bridge" / "web"

Figures = dict[str, float]
Json = dict[str, Any]


class Times(NamedTuple):
    seconds: list[float]
    cpu: float


def _inputs() -> dict[str, Json]:
    """Entries of an npm lock file: names, versions, hashes and nested maps. 32 KiB is a scope's output budget."""
    records: list[Json] = []
    for name, package in json.loads((WEB / "package-lock.json").read_text())["packages"].items():
        if len(json.dumps([*records, record := {"path": name, **package}], separators=(",", ":"))) <= 32 * 1024:
            records.append(record)
    return {"small": {"records": [{"path": "a", "version": "1.0.0"}]}, "32 KiB": {"records": records}}


def _expect(output: Any, input: Json) -> None:
    if (json.loads(output) if isinstance(output, str) else output) != input["records"]:
        raise SystemExit(f"A call gave {str(output)[:300]}, so this run measures nothing.")


def _cpu(*others: psutil.Process) -> float:
    return time.process_time() + sum(sum(process.cpu_times()[:2]) for process in others)


async def _time(call: Callable[[], Awaitable[Any]], input: Json, *others: psutil.Process) -> Times:
    for _ in range(WARM_UP):
        _expect(await call(), input)
    # Otherwise the frameworks' many objects are walked by a collection, at the cost of whichever way is being timed.
    gc.freeze()
    seconds, cpu, before = [], 0.0, _cpu(*others)
    for _ in range(CALLS):
        began = time.perf_counter()
        output = await call()
        seconds.append(time.perf_counter() - began)
        checking = time.thread_time()
        _expect(output, input)
        cpu -= time.thread_time() - checking
    cpu += _cpu(*others) - before
    gc.unfreeze()
    return Times(seconds, cpu)


async def _plain(session: toolbus.Session, input: Json) -> Any:
    return (await session.call("keep", input)).output


def _blocking(creds: Path, input: Json) -> Times:
    with toolbus.connect_sync(creds=creds) as bus:
        session = bus.session("blocking", principal="user", tools=["keep"])

        async def call() -> Any:
            return session.call("keep", input).output

        # This thread's own loop has nothing else to do.
        return asyncio.run(_time(call, input))


async def _handled(session: toolbus.Session, creds: Path, input: Json) -> Times:
    """From the start of a call until an event handler has read its result."""
    listener, heard = toolbus.Worker("listener"), asyncio.Queue[Any]()

    @listener.on("call.succeeded", tool="keep_and_tell")
    async def hear(event: toolbus.Event) -> None:
        if event.key.startswith(run):
            heard.put_nowait((await event.result()).output)

    async def call() -> Any:
        await session.call("keep_and_tell", input, key=f"{run}-{time.perf_counter_ns()}")
        return await heard.get()

    run = os.urandom(4).hex()
    async with listener.serve(creds=creds.with_name("dev-worker.json")):
        return await _time(call, input)


@asynccontextmanager
async def _mcp_client(stage: Stage, http: bool) -> AsyncIterator[tuple[Any, psutil.Process]]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    if http:
        port = free_port()
        server = stage.start_toolbus("mcp", "--tools", "keep", "--http", "--port", port, TOOLBUS_MCP_TOKEN=TOKEN)
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}) as web,
            Client(streamable_http_client(f"http://127.0.0.1:{port}/mcp", http_client=web)) as client,
        ):
            yield client, psutil.Process(server.pid)
        return
    before, command = set(psutil.Process().children()), ["-m", "toolbus", "mcp", "--tools", "keep"]
    async with Client(StdioServerParameters(command=sys.executable, args=command, env=stage.env)) as client:
        yield client, *set(psutil.Process().children()) - before


async def _mcp(client: Any, input: Json) -> Any:
    return (await client.call_tool("keep", input)).content[0].text


def _node(node: "subprocess.Popen[bytes]", how: str, input: Json) -> Times:
    assert node.stdin and node.stdout
    for calls in (WARM_UP, CALLS):
        node.stdin.write(json.dumps({"how": how, "input": input, "calls": calls}).encode() + b"\n")
        node.stdin.flush()
        if not (answer := node.stdout.readline()):
            raise SystemExit("The JavaScript client has stopped.")
    return Times(**json.loads(answer))


async def _calls(stage: Stage, bus: toolbus.Bus, creds: Path) -> Figures:
    from benchmarks.interface_agents import ways

    session, figures = bus.session("chat", principal="user", tools=["keep"]), {}
    told = bus.session("chat", principal="user", tools=["keep_and_tell"])
    if not (WEB / "node_modules").exists():
        subprocess.run(["npm", "ci", "--silent", "--prefix", WEB], check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
    node = stage.start("node", ROOT / "benchmarks" / "interface_client.mjs", **pipes)
    async with _mcp_client(stage, http=False) as stdio, _mcp_client(stage, http=True) as http:
        for size, input in _inputs().items():
            times = {"plain call": await _time(partial(_plain, session, input), input)}
            times["blocking client"] = await asyncio.to_thread(_blocking, creds, input)
            for name, way in ways(session, input).items():
                times[name] = await _time(way, input)
            for name, (client, server) in {"MCP stdio": stdio, "MCP HTTP": http}.items():
                times[name] = await _time(partial(_mcp, client, input), input, server)
            for name, how in {"JavaScript client": "client", "AI SDK tools": "tools"}.items():
                times[name] = await asyncio.to_thread(_node, node, how, input)
            times["event handler"] = await _handled(told, creds, input)
            plain = statistics.median(times["plain call"].seconds)
            for name, (seconds, cpu) in times.items():
                figures[f"{name}, {size}, ms"] = statistics.median(seconds) * 1000
                figures[f"{name}, {size}, x"] = statistics.median(seconds) / plain
                figures[f"{name}, {size}, CPU ms"] = cpu / CALLS * 1000
    return figures


async def _streams(bus: toolbus.Bus, url: str, worker: psutil.Process) -> Figures:
    from openai import AsyncOpenAI

    from benchmarks.interface_worker import TOKENS

    session, figures = bus.session("chat", principal="user", tools=["text-generation"]), {}
    client, replies = AsyncOpenAI(base_url=url, api_key="unused"), max(CALLS // 10, 3)

    async def directly(prompt: str, hear: Callable[[str], None]) -> None:
        messages: Any = [{"role": "user", "content": prompt}]
        async for chunk in await client.chat.completions.create(model="stand-in", messages=messages, stream=True):
            hear(chunk.choices[0].delta.content or "")

    async def on_the_bus(prompt: str, hear: Callable[[str], None]) -> None:
        await session.call("text-generation", {"prompt": prompt}, on_progress=lambda update: hear(update.data["text"]))

    async def reply(stream: Callable[..., Awaitable[None]], prompt: str) -> tuple[float, float]:
        pieces: list[tuple[float, str]] = []
        began = time.perf_counter()
        await stream(prompt, lambda text: pieces.append((time.perf_counter() - began, text)))
        if len("".join(text for _, text in pieces).split()) != TOKENS:
            raise SystemExit("A stream lost text, so this run measures nothing.")
        return pieces[0][0], pieces[-1][0]

    async with client:
        for size, input in _inputs().items():
            for name, stream in {"provider directly": directly, "model call": on_the_bus}.items():
                await reply(stream, prompt := json.dumps(input))
                before = _cpu(worker)
                firsts, lasts = zip(*[await reply(stream, prompt) for _ in range(replies)], strict=True)
                figures[f"{name}, {size}, first token ms"] = statistics.median(firsts) * 1000
                figures[f"{name}, {size}, tokens/s"] = TOKENS / statistics.median(lasts)
                figures[f"{name}, {size}, CPU ms"] = (_cpu(worker) - before) / replies * 1000
    return figures


@asynccontextmanager
async def _bus(stage: Stage, **env: object) -> AsyncIterator[tuple[toolbus.Bus, Path, psutil.Process]]:
    creds = Path(stage.env["TOOLBUS_DIR"], "creds", "dev-app.json")
    worker = stage.start_toolbus("worker", "benchmarks.interface_worker:worker", **env)
    async with toolbus.connect(creds=creds) as bus:
        yield bus, creds, psutil.Process(worker.pid)
    worker.terminate()
    worker.wait()


async def _backup(size: str, input: Json) -> Figures:
    """For each stored call, so that it stands beside the time of making one. Starting the command is part of it."""
    count = CALLS * (50 if size == "small" else 5)
    with Stage() as stage:

        def ms_for_each(*arguments: str) -> float:
            began = time.perf_counter()
            if stage.start(sys.executable, "-m", "toolbus", *arguments).wait():
                raise stage.failure(arguments)
            return (time.perf_counter() - began) / count * 1000

        core = stage.start_toolbus("dev")
        async with _bus(stage) as (bus, _, _):

            async def call(caller: int) -> None:
                _expect(await _plain(bus.session(f"chat-{caller}", principal="user", tools=["keep"]), input), input)

            await load.repeat(call, count, load.CALLERS)
        backup = ms_for_each("backup", "bus.zip")
        core.terminate()
        core.wait()
        return {f"backup, {size}, ms": backup, f"restore, {size}, ms": ms_for_each("restore", "bus.zip", "--replace")}


async def interfaces() -> Figures:
    # The frameworks are loaded only for this part, and before there is a connection that it would hold up.
    importlib.import_module("benchmarks.interface_agents")
    with Stage() as stage:
        stage.start_toolbus("dev")
        stage.start_server(port := free_port(), sys.executable, "-m", "benchmarks.interface_worker", port)
        async with _bus(stage, BENCH_PROVIDER=(url := f"http://127.0.0.1:{port}/v1")) as (bus, creds, worker):
            figures = await _calls(stage, bus, creds) | await _streams(bus, url, worker)
    for size, input in _inputs().items():
        for name, ms in (await _backup(size, input)).items():
            figures |= {name: ms, f"{name.removesuffix('ms')}x": ms / figures[f"plain call, {size}, ms"]}
    return figures
