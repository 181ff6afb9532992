"""The store: the bytes that a call takes, and a rebuild, lists and an erasure among a million calls.

A million real calls take minutes, so `stored` makes one, and writes its records into the journal again and again under
other names and ids. From there on everything is real. BENCH_CALLS sets how many.
"""

import os
import random
import shutil
import sqlite3
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

import toolbus
from benchmarks import load
from benchmarks.stage import Stage
from toolbus.deploy.local import LocalServer
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import keys
from toolbus_contracts.errors import failure
from toolbus_contracts.lifecycle.bus_records import Commit
from toolbus_contracts.lifecycle.records import Accepted, AnyCallRecord, Finished, Started
from toolbus_contracts.wire import NULL, encode

WORKER = "benchmarks.bench_worker:worker"
CALLS = int(os.environ.get("BENCH_CALLS", 1_000_000))
_SECONDS = 6 * 86_400
# As many as share a commit under 64 callers.
_CALLS_PER_COMMIT = 20


async def small_write(bus: toolbus.Bus) -> None:
    """Its principal, session and key are random, so none of them compresses."""
    session = bus.session(str(uuid.uuid4()), principal=str(uuid.uuid4()), tools=["write"])
    result = await session.call("write", {"a": 1, "b": 2, "note": os.urandom(4).hex()}, key=str(uuid.uuid4()))
    load.expect_sum(result.output if result.ok else result)


def _connect(stage: Stage) -> AbstractAsyncContextManager[toolbus.Bus]:
    return toolbus.connect(creds=Path(stage.env["TOOLBUS_DIR"], "creds", "dev-app.json"))


async def disk() -> dict[str, float]:
    figures = {}
    for callers, count in ((64, min(CALLS, 50_000)), (1, min(CALLS // 10, 5000))):
        with Stage() as stage:
            core = stage.start_toolbus("dev")
            stage.start_toolbus("worker", WORKER)
            async with _connect(stage) as bus:
                before = (await bus.status()).store_used_bytes
                await load.repeat(lambda _: small_write(bus), count, callers)
                # Also time for the executor to ask NATS how full the store is.
                await load.median_ms(lambda _: bus.status(), 1)
                journal = (await bus.status()).store_used_bytes - before
            core.terminate()
            core.wait()
            with closing(sqlite3.connect(Path(stage.env["TOOLBUS_DIR"], "index", "0.sqlite"))) as db:
                (index,) = db.execute(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                ).fetchone()
        figures |= {
            f"{callers} callers, journal bytes": journal / count,
            f"{callers} callers, index bytes": index / count,
        }
    return figures


async def fill_journal(
    core: Credentials, model: Sequence[AnyCallRecord], count: int, principal_of: Callable[[int], str]
) -> None:
    """Write copies of one call, as made over the last six days. No executor may be running."""
    accepted, started, finished = model
    assert isinstance(accepted, Accepted) and isinstance(started, Started) and isinstance(finished, Finished)
    chance, position = random.Random(1), time.time_ns() // 1000 - 3 * count
    position = max(position, (keys.position_of(accepted.call_id) or 0) + 1_000)
    async with open_link(core, "filler") as link:
        journal = Journal(link, toolbus.Settings())
        end = (await journal.extent()).last
        for start in range(0, count, _CALLS_PER_COMMIT):
            records: list[AnyCallRecord] = []
            for number in range(start, min(start + _CALLS_PER_COMMIT, count)):
                at, call_id = accepted.at - _SECONDS * (1 - number / count), keys.new_call_id(position + len(records))
                names = {
                    "app": f"app-{number % 2}",
                    "principal": principal_of(number),
                    "session": f"chat-{number // 10}",
                }
                ids = {
                    "key": str(uuid.uuid4()),
                    "request_id": os.urandom(12).hex(),
                    "fingerprint": os.urandom(32).hex(),
                }
                failed = {"state": "failed", "error": failure("tool-failed"), "output": NULL}
                ending = failed if chance.random() < 0.03 else {}
                records += [
                    replace(accepted, call_id=call_id, at=at, tool=f"tool_{chance.randrange(20)}", **names, **ids),
                    replace(started, call_id=call_id, at=at),
                    replace(finished, call_id=call_id, at=at + chance.lognormvariate(-4, 1), **ending),
                ]
            commit = Commit(position=position, records=[msgspec.Raw(encode(each)) for each in records], age=0)
            end, position = (await journal.append(encode(commit), end)).sequence, position + len(records)


async def _seconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def stored() -> dict[str, float]:
    """Each call has a principal of its own."""
    with Stage() as stage:
        folder = Path(stage.env["TOOLBUS_DIR"])
        server = stage.stack.enter_context(LocalServer(folder))
        serve = ("serve", "--creds", server.deployment.credentials_path("core"))
        core = stage.start_toolbus(*serve)
        worker = stage.start_toolbus("worker", WORKER)
        async with _connect(stage) as bus:
            await small_write(bus)
            model = (await bus.history((await bus.calls())[0].call_id)).records
            for process in (worker, core):
                process.terminate()
                process.wait()
            await fill_journal(server.credentials("core"), model, CALLS, "Customer {}".format)
            shutil.rmtree(folder / "index")
            began = time.perf_counter()
            core = stage.start_toolbus(*serve)
            figures = {"rebuild s": time.perf_counter() - began}
            figures["rebuild, core CPU s"] = sum(psutil.Process(core.pid).cpu_times()[:2])
            for name, filters in {
                "newest": {},
                "search that finds nothing": {"search": "lovelace"},
                "search for the oldest": {"search": "CUSTOMER 12", "until": time.time() - _SECONDS * 0.99},
                "by business id": {"once": "refund:A-2"},
                "by expiry": {"order": "expiry"},
            }.items():
                figures[f"list, {name} s"] = await _seconds(bus.calls(**filters))
            began = time.perf_counter()
            if (await bus.erase(principal="Customer 2", by="the benchmark", app="app-0")).calls != 1:
                raise SystemExit("The erasure did not find the principal's call.")
            figures["erase s"] = time.perf_counter() - began
            figures["erase and wait s"] = await _seconds(
                bus.erase(principal="Customer 4", by="me", app="app-0", wait=True)
            )
    return {f"{CALLS:,} stored, {name}": value for name, value in figures.items()}
