"""How long the console's pages and `toolbus calls` take with a million stored calls: python -m benchmarks.listing

A million real calls take minutes. So one real call is made, and its rows in the executor's index are copied under other
apps, principals, sessions, tools and states. From there on everything is real: HTTP, NATS, the executor and SQLite.
"""

import argparse
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import anyio
import httpx

import toolbus
from toolbus.console import serve_console
from toolbus.testing import open_testbed
from toolbus_actors.executor.store import activity

_SECONDS = 6 * 86_400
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
    # The worst case: each filter matches half of all calls, and no call matches both.
    "/calls?app=app-0&principal=robot",
]

worker = toolbus.Worker("shop")


@worker.tool(effect="read")
async def tool_0(order_id: str) -> dict[str, str]:
    """Look up an order."""
    return {"order_id": order_id, "item": "Teapot"}


def fill(index: Path, count: int) -> None:
    chance = random.Random(1)
    with closing(sqlite3.connect(index)) as db, db:
        db.execute("PRAGMA cache_size=-1000000")
        db.row_factory = sqlite3.Row
        model = dict(db.execute("SELECT * FROM calls").fetchone())
        steps = db.execute("SELECT events, body FROM records ORDER BY position").fetchall()
        db.row_factory = None
        insert = f"INSERT INTO calls VALUES ({','.join(':' + column for column in model)})"
        for number in range(count):
            position = model["position"] - (count - number) * 10
            at, took = model["created_at"] - _SECONDS * (1 - number / count), chance.lognormvariate(-4, 1)
            call_id, failed = f"{position:013x}00000000", chance.random() < 0.03
            row = {
                "position": position,
                "call_id": call_id,
                "app": f"app-{number % 2}",
                "principal": "robot" if number % 2 else f"user-{chance.randrange(10_000)}",
                "session": f"chat-{number // 10}",
                "tool": f"tool_{chance.randrange(20)}",
                "state": "failed" if failed else "succeeded",
                "code": "tool-failed" if failed else None,
                "created_at": at,
                "finished_at": at + took,
                "done_at": at + took,
            }
            db.execute(insert, model | row)
            times, events = (at, at, at + took), (steps[0]["events"], steps[1]["events"], f"call.{row['state']}")
            db.executemany(
                "INSERT INTO records (position, call, at, events, body) VALUES (?,?,?,?,?)",
                [(position + n, position, times[n], events[n], step["body"]) for n, step in enumerate(steps)],
            )
        db.execute("DELETE FROM activity")
        db.execute("DELETE FROM latest")
        activity.count_new(db, 0)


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
            await session.call("tool_0", {"order_id": "A-1"})
            assert testbed.core
            await testbed.core.stop()
            await anyio.to_thread.run_sync(fill, testbed.folder / "index" / "0.sqlite", count)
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

                await browser.get(link)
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
