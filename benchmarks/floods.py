"""Inputs that could stop the bus for everyone. `python -m benchmarks.floods NAME` sends one; see stalls.py."""

import asyncio
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
import uvloop

import toolbus
from benchmarks.slow_checks import SLOW_SCHEMA, SLOW_TEXTS
from toolbus_actors.runtime.credentials import load_credentials

POLICY = """
[[rule]]
tools = ["order"]
when = "size(input.lines.filter(line, line.qty > 0)) > 100000"
decision = "ask"

[[rule]]
tools = ["*"]
decision = "allow"
"""
# The floods that need other settings than the defaults.
ENVIRONMENTS = {
    "set_aside": {"STORE_BYTES": 8 << 20, "RETENTION": 2, "HANDLER_ATTEMPTS": 1, "HANDLER_RETRY_FOR": 0},
}
_SECONDS = 4

worker = toolbus.Worker("noisy", concurrency=300)
_TOOLS = ["order", "texts", "take", "give", "chatter", "ping", "hang", "leave"]


# 500 kB of JSON that does not compress away.
_ROWS = [{"id": number, "sku": os.urandom(16).hex(), "price": number / 8} for number in range(7300)]


@worker.tool(effect="read")
async def order(lines: list[dict[str, int]]) -> int:
    """Count the lines of an order."""
    return len(lines)


worker.add_tool(
    lambda input, ctx: SLOW_TEXTS,
    name="texts",
    description="Give texts that are slow to check.",
    effect="read",
    input_schema={"type": "object"},
    output_schema=SLOW_SCHEMA,
)


@worker.tool(effect="read")
async def take(rows: list[dict[str, Any]]) -> int:
    """Count the rows."""
    return len(rows)


@worker.tool(effect="read")
async def give(at: float) -> list[dict[str, Any]]:
    """Give 500 kB at that time."""
    await asyncio.sleep(at - time.time())
    return _ROWS


@worker.tool(effect="read")
def chatter(ctx: toolbus.Context) -> None:
    """Report as fast as Python can."""
    end = time.monotonic() + _SECONDS
    while time.monotonic() < end:
        ctx.progress({"left": end - time.monotonic()})


@worker.tool(effect="read")
async def ping() -> None:
    """Do nothing."""


@worker.tool(effect="write")
async def hang() -> None:
    """Leave the outcome unknown."""
    raise toolbus.OutcomeUnknown("The bank closed the connection.")


@worker.tool(effect="read")
async def leave() -> None:
    """Exit, in a task of its own."""

    async def inner() -> None:
        sys.exit(2)

    await asyncio.wait_for(inner(), 10)


def _call(bus: toolbus.Bus, tool: str, input: Any = None, *, number: int = 0, **options: Any) -> Any:
    return bus.session(f"flood-{number}", principal="noisy", tools=_TOOLS).call(tool, input, **options)


async def _again_and_again(once: Callable[[], Awaitable[Any]]) -> list[Any]:
    end, results = time.monotonic() + _SECONDS, []
    while time.monotonic() < end:
        results.append(await once())
    return results


async def slow_rule(bus: toolbus.Bus) -> list[Any]:
    return await _again_and_again(lambda: _call(bus, "order", {"lines": [{"qty": 100}] * 8000}))


async def slow_output(bus: toolbus.Bus) -> list[Any]:
    return await _again_and_again(lambda: _call(bus, "texts"))


async def _from_16_clients(input: dict[str, Any], calls_each: int) -> list[Any]:
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        clients, calls = [await stack.enter_async_context(toolbus.connect()) for _ in range(16)], []
        for number in range(calls_each):
            calls += [tasks.create_task(_call(bus, "take", input, number=number)) for bus in clients]
            # All share this process, which must answer the server's pings while it encodes.
            await asyncio.sleep(0)
    return [call.result() for call in calls]


async def large_inputs(_bus: toolbus.Bus) -> list[Any]:
    return await _from_16_clients({"rows": [{"text": os.urandom(250_000).hex()}]}, 40)


async def large_json_inputs(_bus: toolbus.Bus) -> list[Any]:
    return await _from_16_clients({"rows": _ROWS}, 10)


async def large_outputs(bus: toolbus.Bus) -> list[Any]:
    at = time.time() + 1

    async def one(number: int) -> str:
        return (await _call(bus, "give", {"at": at}, number=number)).state

    return await asyncio.gather(*map(one, range(300)))


async def large_replays(bus: toolbus.Bus) -> list[Any]:
    async def one(_: int) -> str:
        return (await _call(bus, "give", {"at": 0}, key="same")).state

    await one(0)
    return await asyncio.gather(*map(one, range(300)))


async def progress(bus: toolbus.Bus) -> list[Any]:
    return [await _call(bus, "chatter", on_progress=lambda _: None)]


async def _idle_readers(count: int, field: str) -> list[Any]:
    async def read(bus: toolbus.Bus, after: str, number: int) -> None:
        async for _ in bus.events(after=after, **{field: f"nobody-{number}"}):
            pass

    async with toolbus.connect() as bus:
        after = await bus.cursor()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(read(bus, after, number) for number in range(count))), _SECONDS)
    return []


async def principal_readers(_bus: toolbus.Bus) -> list[Any]:
    return await _idle_readers(200, "principal")


async def session_readers(_bus: toolbus.Bus) -> list[Any]:
    return await _idle_readers(4500, "session")


async def set_aside(bus: toolbus.Bus) -> list[Any]:
    mailer = toolbus.Worker("mailer")

    @mailer.on("call.succeeded", tool="ping")
    async def send(event: toolbus.Event) -> None:
        raise ConnectionError("The mail server is down.")

    async with mailer.serve():
        results = [await _call(bus, "hang")]
        for _ in range(125):
            results += await asyncio.gather(*(_call(bus, "ping", number=number) for number in range(32)))
    return results


async def retire(bus: toolbus.Bus) -> list[Any]:
    async def serve_briefly(name: str) -> None:
        heir = toolbus.Worker(name)
        heir.tool(effect="read", name="contested")(ping)
        with suppress(toolbus.ConfigError):
            async with heir.serve():
                pass

    async def retire_it() -> None:
        for _ in range(10):
            with suppress(toolbus.WrongState):
                await bus.retire_tool("contested")

    async def race() -> str:
        await serve_briefly("first")
        await asyncio.gather(serve_briefly("second"), retire_it())
        return "raced"

    return await _again_and_again(race)


async def deleted_index(_bus: toolbus.Bus) -> list[Any]:
    await asyncio.sleep(1)
    shutil.rmtree(Path(os.environ["TOOLBUS_DIR"], "index"))
    await asyncio.sleep(_SECONDS)
    return []


async def exiting_tool(bus: toolbus.Bus) -> list[Any]:
    return await _again_and_again(lambda: _call(bus, "leave"))


async def unusable_client(_bus: toolbus.Bus) -> list[Any]:
    async def attempt() -> str:
        async with toolbus.connect() as closed:
            pass
        with suppress(toolbus.ConfigError):
            async with toolbus.connect(creds=msgspec.structs.replace(load_credentials("app"), app=" default ")):
                return "connected"
        with suppress(toolbus.ConfigError):
            return str(await _call(closed, "ping"))
        return "refused"

    return await _again_and_again(attempt)


FLOODS = {
    each.__name__: each
    for each in (
        *(slow_rule, slow_output, large_inputs, large_json_inputs, large_outputs, large_replays, progress),
        *(principal_readers, session_readers, set_aside, retire, deleted_index, exiting_tool, unusable_client),
    )
}


async def _main(name: str) -> None:
    async with toolbus.connect() as bus:
        print("ready", flush=True)
        results = await FLOODS[name](bus)
    outcomes = Counter(each if isinstance(each, str) else each.error.code if each.error else "ok" for each in results)
    print(dict(outcomes))


if __name__ == "__main__":
    uvloop.run(_main(sys.argv[1]))
