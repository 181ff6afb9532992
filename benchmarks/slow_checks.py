"""What one principal's slow checks cost another's calls."""

import asyncio
import statistics
import time
from pathlib import Path
from typing import Any

import toolbus
from benchmarks import load
from benchmarks.stage import Stage

POLICY = """
[[rule]]
tools = ["order"]
when = "size(input.lines.filter(line, line.n > 0)) > 100"
decision = "deny"

[[rule]]
tools = ["*"]
decision = "allow"
"""
# A look-ahead must scan these texts again at each letter.
SLOW_TEXTS, SLOW_SCHEMA = ["ab" * 12_000] * 20, {"items": {"pattern": "(?=.*c)a|$"}}
LOADS: dict[str, tuple[str, dict[str, Any]]] = {
    "filter": ("order", {"lines": [{"n": 1}] * 8000}),
    "look-ahead": ("search", {"texts": SLOW_TEXTS}),
}
SENDERS = 4

costly = toolbus.Worker("costly")


@costly.tool(effect="read")
async def order(lines: list[dict[str, int]]) -> int:
    """Count the lines."""
    return len(lines)


costly.add_tool(
    lambda input, ctx: None,
    name="search",
    description="Take texts that are slow to check.",
    effect="read",
    input_schema={"properties": {"texts": SLOW_SCHEMA}},
)


async def _p99_ms(bus: toolbus.Bus, seconds: float) -> float:
    session, took, end = bus.session("chat", principal="other", tools=["read"]), [], time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        load.expect_sum((await session.call("read", {"a": 1, "b": 2, "note": load.NOTE})).output)
        took.append(time.perf_counter() - began)
    return statistics.quantiles(took, n=100, method="inclusive")[-1] * 1000


async def slow_checks(seconds: float = 8) -> dict[str, float]:
    with Stage() as stage:
        (policy := stage.folder / "policy.toml").write_text(POLICY)
        stage.start_toolbus("dev", "--policy", policy)
        for worker in ("benchmarks.bench_worker:worker", "benchmarks.slow_checks:costly"):
            stage.start_toolbus("worker", worker)
        creds = Path(stage.env["TOOLBUS_DIR"], "creds", "dev-app.json")
        async with toolbus.connect(creds=creds) as bus, toolbus.connect(creds=creds) as flooding:

            async def keep_sending(tool: str, input: dict[str, Any], until: float) -> None:
                while time.perf_counter() < until:
                    result = await flooding.session("chat", principal="sender", tools=[tool]).call(tool, input)
                    if result.ok:
                        raise SystemExit(f"The check of {tool} was not slow, so this run measures nothing.")

            figures = {"no slow checks p99 ms": await _p99_ms(bus, seconds / 2)}
            for name, (tool, input) in LOADS.items():
                until = time.perf_counter() + seconds
                senders = asyncio.gather(*(keep_sending(tool, input, until) for _ in range(SENDERS)))
                figures[f"beside {name} p99 ms"] = await _p99_ms(bus, seconds)
                await senders
            return figures
