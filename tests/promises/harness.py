"""Tools that a test can hold and release, and ways to restart or watch a bus."""

import json
import os
import shutil
from collections import defaultdict
from contextlib import asynccontextmanager

import anyio

import toolbus
from tests.kit import until
from tests.toolbus.deploy.plain_nats import connect
from toolbus.core import ACTORS
from toolbus_actors.executor.store.journal import STREAM
from toolbus_contracts.errors import RunLost

PATIENCE = 60
# The smallest store there can be.
STORE = 8 * 1024 * 1024
_PRINTABLE = (bytes(each for each in range(32, 128) if each not in b'"\\') * 3)[:256]
OVERLOADED = ("failed", "overloaded", "no", True)


async def reaches(bus, call, state):
    async def there():
        result = await bus.wait(call.call_id, 0)
        assert result.state == state or not result.finished or result.state == "unknown", result
        return result if result.state == state else None

    return await until(there)


async def is_gone(bus, call):
    try:
        await bus.wait(call.call_id, 0)
    except toolbus.CallNotFound:
        return True
    return False


def ending(result):
    """A row of the table of outcomes."""
    return result.state, result.error.code, result.error.ran, result.error.retryable


def noise(size):
    """Text that takes room in the store, as it hardly compresses."""
    return os.urandom(max(size, 0)).translate(_PRINTABLE).decode()


async def fill(session, tool, name="fill", size=50_000, **options):
    """Submit calls until one is refused, and return those that were accepted."""
    accepted = []
    while not (call := await session.submit(tool, {"name": name, "note": noise(size)}, **options)).error:
        accepted.append(call)
        assert len(accepted) < 2000, "The store never filled."
    assert ending(call) == OVERLOADED
    return accepted


async def accepting(bus):
    return (await bus.status()).accepting


async def record_types(bus, call):
    return [type(record).__name__ for record in (await bus.history(call.call_id)).records]


async def restart_core(testbed, *, cold=False, actors=ACTORS, policy=None, **settings):
    """With `cold`, the new executor has only the journal to go by."""
    await testbed.core.stop()
    if cold:
        shutil.rmtree(testbed.folder / "index")
    testbed.configure(**settings)
    # In the old core's place, so that it still outlasts the workers when the test ends.
    testbed.core.stack.push_async_callback((await testbed.add_core(actors, policy=policy)).stop)


@asynccontextmanager
async def journal_api(credentials):
    """Yields a function that asks JetStream about the journal, as in `await api("INFO")`."""
    async with connect(credentials) as nc:

        async def api(operation, body=None):
            data = json.dumps(body).encode() if body else b""
            answer = json.loads((await nc.request(f"$JS.API.STREAM.{operation}.{STREAM}", data, PATIENCE)).data)
            assert "error" not in answer, answer
            return answer

        yield api


async def journal_state(testbed):
    async with journal_api(testbed.server.credentials("core")) as api:
        return (await api("INFO"))["state"]


async def all_so_far_is_purged(testbed):
    last = (await journal_state(testbed))["last_seq"]

    async def purged():
        return (await journal_state(testbed))["first_seq"] > last

    await until(purged)


class Shop:
    """Each tool takes a `name` for its run. A name that starts with "hold" runs until the test releases it."""

    TOOLS = ("read", "write", "upsert", "erase", "parallel", "ship", "refund", "credit", "top_up")

    def __init__(self):
        self.started = []
        self.ended = []
        self.interrupted = []
        self.contexts = {}
        self._gates = defaultdict(anyio.Event)

    def worker(self, concurrency=32):
        worker = toolbus.Worker("shop", concurrency=concurrency)
        for name, options in {
            "read": {"effect": "read"},
            "write": {"effect": "write"},
            "upsert": {"effect": "write", "idempotent": True},
            "erase": {"effect": "destructive"},
            "parallel": {"effect": "write", "lane": None},
            "ship": {"effect": "write", "lane": "order:{order}"},
            "refund": {"effect": "write", "once": "refund:{order}"},
            "credit": {"effect": "write", "once": "refund:{order}"},
            "top_up": {"effect": "write", "idempotent": True, "once": "top-up:{ctx.principal}:{order}"},
        }.items():
            worker.tool(name=name, **options)(self._run)
        return worker

    def session(self, bus, id="chat", principal="ann"):
        return bus.session(id, principal=principal, tools=self.TOOLS)

    def release(self, name):
        self._gates[name].set()

    async def running(self, name):
        await until(lambda: name in self.started)

    async def _run(self, name: str, ctx: toolbus.Context, order: int = 0, note: str = "", size: int = 0) -> str:
        """Do as the name says, and return it, padded to `size`."""
        self.started.append(name)
        self.contexts[name] = ctx
        try:
            if name.startswith("hold"):
                await self._gates[name].wait()
        except anyio.get_cancelled_exc_class():
            self.interrupted.append(name)
            raise
        self.ended.append(name)
        if name.startswith("lost") and ctx.attempt == 1:
            raise RunLost("It vanished after it had acted.")
        if name.endswith("declined"):
            raise toolbus.ToolError("No.", code="declined")
        if name.endswith("crashes"):
            raise RuntimeError("A bug.")
        if name.endswith("unsure"):
            raise toolbus.OutcomeUnknown("The bank did not answer.")
        return name + noise(size - len(name))
