"""The bridge with many open chats, against the plain call. The bridge, the bus and this client each have a process."""

import asyncio
import os
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psutil

from benchmarks import load
from benchmarks.stage import Stage, free_port
from toolbus import ToolCall, connect
from toolbus.adapters.vercel import Asked, Prompt, Question, Response, Say, VercelChat, Words
from toolbus.bridge import Bridge, Catalog, Limits, Tokens
from toolbus_contracts.inputs import to_json

SECRET = "for the benchmark, which listens only on loopback"
CHATS = int(os.environ.get("BENCH_CHATS", "1000"))
SECONDS = float(os.environ.get("BENCH_SECONDS", "5"))
CALLERS = min(64, CHATS)
_CHAT_RULE = '[[rule]]\ntools = ["bridge_chat_*"]\ndecision = "allow"\n\n'


class InstantModel:
    """Makes one call and then says one word, so a turn's time is all the bridge's and the bus's."""

    async def respond(self, prompt: Prompt, say: Say) -> Response:
        asked = isinstance(prompt.history[-1], Question)
        return Response([Asked(ToolCall("read", load.ARGUMENTS)) if asked else Words("Three.")])


bridge = Bridge(
    Catalog(default_tools=["read"]),
    chat=VercelChat(InstantModel()),
    secret=SECRET,
    limits=Limits(requests_per_minute=10**6, turns_per_minute=10**6),
)


class Tab:
    """Raw HTTP, since a client library would use more processor time than the bridge does."""

    def __init__(self, port: int, number: int) -> None:
        self._port = port
        self._token = Tokens(SECRET).mint(principal=f"user-{number}", chat=f"chat-{number}", may_call=True)
        self.live = asyncio.Event()
        self._heard: dict[bytes, asyncio.Event] = {}

    @asynccontextmanager
    async def _request(self, line: str, header: str = "", body: bytes = b"") -> AsyncIterator[asyncio.StreamReader]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{line} HTTP/1.0\r\nauthorization: Bearer {self._token}\r\ncontent-length: {len(body)}\r\n{header}\r\n"
        writer.write(head.encode() + body)
        try:
            if b" 200 " not in (status := await reader.readline()):
                raise SystemExit(f"{line} got {status + await reader.read()!r}")
            yield reader
        finally:
            writer.close()

    async def follow(self) -> None:
        """As the browser module does: the chat's calls and turns, resumed when the bridge ends a stream."""
        header, newest = "", ""
        while True:
            async with self._request(f"GET /v1/events?turns={newest}", header) as reader:
                async for line in reader:
                    if line.startswith(b"id: "):
                        header = f"last-event-id: {line[4:].strip().decode()}\r\n"
                        self.live.set()
                    elif line.startswith(b'data: {"run"') and b'"final":true' in line:
                        newest = line.split(b'"')[3].decode()
                    for sign in [sign for sign in self._heard if sign in line]:
                        self._heard.pop(sign).set()

    async def call(self) -> None:
        """Until the tab's event stream has the outcome."""
        await self._post(
            "calls", {"name": "read", "input": load.ARGUMENTS, "turn": _unique(), "step": 0}, b'"succeeded"'
        )

    async def turn(self) -> None:
        """Until the tab's event stream has the whole reply."""
        question = {"id": _unique(), "role": "user", "parts": [{"type": "text", "text": "Add one and two."}]}
        await self._post("chat", {"messages": [question]}, b'"state":"finished"')

    async def _post(self, path: str, body: dict[str, Any], sign: bytes) -> None:
        heard = self._heard[sign] = asyncio.Event()
        async with self._request(f"POST /v1/{path}", body=to_json(body)):
            pass
        await heard.wait()


def _unique() -> str:
    return os.urandom(8).hex()


@asynccontextmanager
async def _bus() -> AsyncIterator[Any]:
    """The usual one, whose policy also allows the chat's own tools."""
    from benchmarks.scenarios import POLICY, WORKER, Running

    with Stage() as stage:
        (policy := stage.folder / "policy.toml").write_text(_CHAT_RULE + POLICY.read_text())
        core = stage.start_toolbus("dev", "--policy", policy)
        stage.start_toolbus("worker", WORKER)
        async with connect(creds=stage.folder / "bus" / "creds" / "dev-app.json") as bus:
            yield Running(stage, bus, psutil.Process(core.pid))


async def chats() -> dict[str, float]:
    # Each chat is a socket here and one in the bridge, which inherits this.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    figures: dict[str, float] = {}
    async with _bus() as running, asyncio.TaskGroup() as tasks:
        port, plain = free_port(), running.caller()
        process = psutil.Process(running.stage.start_toolbus("bridge", "benchmarks.chats:bridge", "--port", port).pid)
        figures["no chats plain ms"] = await load.median_ms(plain, SECONDS / 2)
        empty = process.memory_info().rss
        tabs, following = [Tab(port, number) for number in range(CHATS)], []
        for tab in tabs:
            following.append(tasks.create_task(tab.follow()))
            await tab.live.wait()
        figures["KiB for an open chat"] = (process.memory_info().rss - empty) / 1024 / CHATS

        # As long as a stream lives, so that each is resumed once.
        used, began = sum(process.cpu_times()[:2]), time.monotonic()
        await asyncio.sleep(5 * SECONDS)
        figures["idle chats % of a core"] = 100 * (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began)

        free = asyncio.Queue[Tab]()
        for tab in tabs:
            free.put_nowait(tab)

        def in_next_tab(act: Any) -> Any:
            async def run(_caller: int) -> None:
                await act(tab := await free.get())
                free.put_nowait(tab)

            return run

        for name, act in {"plain": plain, "call": in_next_tab(Tab.call), "turn": in_next_tab(Tab.turn)}.items():
            figures[f"chats {name} ms"] = await load.median_ms(act, SECONDS / 2)
            figures[f"chats {name} rate"] = await load.calls_per_second(
                act, CALLERS, SECONDS * (4 if name == "turn" else 1)
            )
        for task in following:
            task.cancel()
    return figures
