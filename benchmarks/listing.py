"""How long the console's pages and `toolbus calls` take with a million stored calls: python -m benchmarks.listing

A million real calls take minutes. So one real call is made, and its records are copied into the journal under other
apps, principals, sessions, tools and states. From there on everything is real: HTTP, NATS, the executor and SQLite.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import anyio
import httpx

import toolbus
from benchmarks.store import fill_journal
from toolbus.console import serve_console
from toolbus.testing import open_testbed

_YESTERDAY = date.today() - timedelta(days=1)
_PAGES = [
    "/",
    "/?period=7d",
    "/approvals",
    "/unknown",
    "/tools",
    "/calls",
    "/calls?app=app-1",
    "/calls?principal=user-7",
    "/calls?session=chat-7",
    "/calls?tool=tool_3",
    "/calls?state=succeeded",
    "/calls?state=failed",
    "/calls?state=cancelled",
    "/calls?app=app-0&principal=user-7&tool=tool_3&state=failed",
    "/flows",
    "/limits",
    "/session?app=app-1&principal=robot&session=chat-7",
    "/calls?search=USER-77",
    "/calls?search=robot+tool_3&state=failed",
    f"/calls?from={_YESTERDAY}&to={_YESTERDAY}&state=failed&search=user-7",
    # No call matches these, so all are read.
    "/calls?search=lovelace",
    "/calls?search=robot+chat+lovelace",
    "/calls?to=2000-01-01",
    "/calls?once=refund:A-2",
    "/calls?lane=order:A-2",
    # Each filter matches half of all calls, and no call matches both.
    "/calls?app=app-0&principal=robot",
]

worker = toolbus.Worker("shop")


@worker.tool(effect="read")
async def tool_0(order_id: str) -> dict[str, str]:
    """Look up an order."""
    return {"order_id": order_id, "item": "Teapot"}


def principal_of(number: int) -> str:
    return "robot" if number % 2 else f"user-{random.Random(number).randrange(10_000)}"


def cpu_seconds() -> float:
    """Of the client, console, actors and command line together. Unlike the clock, it holds on a busy machine."""
    return sum(os.times()[:4])


async def report(name: str, fetch: Callable[[], Awaitable[object]]) -> float:
    times, cpu_before = [], cpu_seconds()
    for _ in range(5):
        began = time.perf_counter()
        await fetch()
        times.append(time.perf_counter() - began)
    figures = (statistics.median(times), max(times), (cpu_seconds() - cpu_before) / len(times))
    print(*(f"{each * 1000:9.0f}" for each in figures), "", name, flush=True)
    return max(times)


async def main(count: int) -> int:
    with tempfile.TemporaryDirectory(prefix="toolbus-bench-") as folder:
        async with open_testbed(Path(folder)) as testbed:
            bus = await testbed.start(worker)
            session = bus.session("chat", principal="ada", tools=["tool_0"])
            model = (await bus.history((await session.call("tool_0", {"order_id": "A-1"})).call_id)).records
            assert testbed.core
            await testbed.core.stop()
            await fill_journal(testbed.server.credentials("core"), model, count, principal_of)
            await testbed.add_core()
            for _ in range(25):
                await session.call("tool_0", {"order_id": "A-1"}, needs_approval=True)
            stored = sum(each.count for tally in (await bus.totals()).values() for each in tally.outcomes)
            print(f"{stored:,} calls, 5 tries each\nmedian ms  worst ms    CPU ms")
            async with (
                serve_console(testbed.server.credentials("app"), testbed.settings, on_demand=False) as link,
                httpx.AsyncClient(base_url=link.partition("/sign-in")[0], timeout=60, trust_env=False) as browser,
            ):

                async def visit(path: str) -> None:
                    (await browser.get(path)).raise_for_status()

                browser.base_url = browser.base_url.join((await browser.get(link)).headers["location"])
                worst = [await report(path, partial(visit, path)) for path in _PAGES]
            for arguments in ([], ["--principal", "user-7"], ["--state", "failed"]):
                command = ["toolbus", "calls", *arguments]
                run = partial(anyio.run_process, [sys.executable, "-m", *command], env=os.environ | testbed.env)
                worst.append(await report(" ".join(command), run))
    return int(max(worst) >= 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Exits with 1 if anything took a second or more.")
    parser.add_argument("--calls", type=int, default=1_000_000)
    sys.exit(anyio.run(main, parser.parse_args().calls, backend_options={"use_uvloop": True}))
