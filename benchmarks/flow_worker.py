"""The flows that the benchmarks call. A flow's children are writes, served by its own worker."""

import time
from typing import Any

import toolbus
from benchmarks.load import FLOW_STEPS

worker = toolbus.Worker("bench", concurrency=128)


@worker.tool(effect="write", name="write", lane=None)
async def add(a: int, b: int, note: str) -> int:
    """Add two numbers."""
    return a + b


@worker.tool(effect="write", lane=None)
async def echo(a: int, document: dict[str, Any]) -> dict[str, Any]:
    """Give a document back."""
    return document


@worker.flow(effect="write", tools=["write"])
async def five_calls(a: int, b: int, note: str, flow: toolbus.Flow) -> Any:
    """Add in five calls."""
    return [(await flow.call("write", {"a": a, "b": b, "note": note})).unwrap() for _ in range(FLOW_STEPS)][-1]


@worker.flow(effect="write")
async def five_steps(a: int, b: int, note: str, flow: toolbus.Flow) -> int:
    """Add in five steps."""
    return [await flow.step("add", add, a, b, note) for _ in range(FLOW_STEPS)][-1]


@worker.flow(effect="write", tools=["write"])
async def long(a: int, flow: toolbus.Flow) -> list[float]:
    """Make `a` calls, wait for a signal, and return the seconds that each call took in this run."""
    took = []
    for number in range(a):
        began = time.perf_counter()
        await flow.call("write", {"a": 1, "b": number, "note": ""})
        took.append(time.perf_counter() - began)
    await flow.wait("go")
    return took


@worker.flow(effect="write")
async def sleeper(a: int, b: int, note: str, flow: toolbus.Flow) -> None:
    """Sleep for a day."""
    await flow.sleep(86_400)
