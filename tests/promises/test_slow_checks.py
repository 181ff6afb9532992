"""No input, output or schema can stall the bus: its check is stopped, and others are served meanwhile."""

import json
import re

import pytest

import toolbus
from tests.kit import together
from tests.promises.harness import restart_core
from toolbus_actors.worker.models.texts import checked_json

NEIGHBOURS = [2**127 + n for n in range(4500)]
# This takes many seconds to check in full.
LOOK_AHEAD = {"type": "object", "properties": {"texts": {"items": {"pattern": "(?=.*c)a|$"}}}}
TEXTS = {"texts": ["ab" * 12_000] * 20}
POLICY = """
[[rule]]
tools = ["order"]
when = "size(input.lines.filter(line, line.n > 0)) > 100"
decision = "deny"

[[rule]]
tools = ["*"]
decision = "allow"
"""
TOOLS = ["ping", "order", "numbers", "search", "echo"]


def with_search(description):
    worker = toolbus.Worker("shop")
    options = {"name": "search", "description": description, "effect": "read", "input_schema": LOOK_AHEAD}
    worker.add_tool(lambda input, ctx: description, **options)
    return worker


def shop():
    worker = with_search("Find.")
    worker.add_tool(
        lambda input, ctx: {"texts": ["ab" * 6000] * input["copies"]},
        name="echo",
        description="Make up texts.",
        effect="read",
        input_schema={"type": "object"},
        output_schema=LOOK_AHEAD,
    )

    @worker.tool(effect="read")
    async def ping() -> str:
        """Answer."""
        return "pong"

    @worker.tool(effect="write")
    async def order(lines: list[dict[str, int]]) -> int:
        """Count the lines."""
        return len(lines)

    @worker.tool(effect="write")
    async def numbers(count: int) -> set[int]:
        """Make up numbers."""
        return set(NEIGHBOURS[:count])

    return worker


@pytest.fixture(scope="module")
async def bus(tmp_path_factory):
    (policy := tmp_path_factory.mktemp("policy") / "policy.toml").write_text(POLICY)
    async with toolbus.local(shop(), policy=policy, check_timeout=0.4) as bus:
        yield bus


@pytest.mark.parametrize(
    ("tool", "slow", "fine", "code"),
    [
        ("order", {"lines": [{"n": 1}] * 8000}, {"lines": [{"n": 0}] * 8000}, "policy-error"),
        ("echo", {"copies": 20}, {"copies": 0}, "invalid-output"),
        ("search", TEXTS, {"texts": ["ac"]}, "input-too-large"),
    ],
)
async def test_a_slow_check_is_stopped_while_others_are_served(bus, tool, slow, fine, code):
    ann, bob = (bus.session("chat", principal=name, tools=TOOLS) for name in ("ann", "bob"))
    served, results = 0, []

    async def others():
        nonlocal served
        while not results:
            assert (await bob.call("ping")).ok
            served += 1

    async def sender():
        results.append(await ann.call(tool, slow))

    await together(others(), sender())
    assert (results[0].error.code, served > 3) == (code, True)
    # A fast machine takes the filter to the limit on memory before that on time.
    assert re.search("The check of|it needs too much memory", repr((await bus.history(results[0].call_id)).records))
    assert (await ann.call(tool, fine)).ok


async def test_a_set_of_thousands_of_neighbouring_large_numbers_arrives(bus):
    result = await bus.session("chat", principal="ann", tools=TOOLS).call("numbers", {"count": len(NEIGHBOURS)})
    assert sorted(result.unwrap()) == NEIGHBOURS


async def test_a_queued_call_reaches_a_new_version_after_a_slow_check(testbed):
    bus = await testbed.start()
    await (await testbed.add_worker(with_search("Old."))).stop()
    session = bus.session("chat", principal="ann", tools=["search"])
    queued = await session.submit("search", {"texts": ["ac"]})
    await testbed.add_worker(with_search("New."))
    assert (await bus.wait(queued.call_id)).output == "New."


async def test_a_replay_is_no_refusal_though_its_check_is_now_stopped(testbed):
    bus = await testbed.start(with_search("Found."), check_timeout=60)
    session, texts = bus.session("chat", principal="ann", tools=["search"]), {"texts": ["ab" * 8000]}
    assert (await session.call("search", texts, key="k")).ok
    await restart_core(testbed, check_timeout=0.03)
    again, new = [await session.call("search", texts, key=key) for key in ("k", "other")]
    assert (again.output, again.replayed, new.error.code) == ("Found.", True, "input-too-large")


async def test_a_schema_that_takes_too_long_to_compile_is_refused(testbed):
    await testbed.start(check_timeout=0.002)
    rules = {f"a{n}": {} for n in range(5000)}
    worker = toolbus.Worker("shop")
    worker.add_tool(print, name="wide", description="Do.", effect="read", input_schema={"properties": rules})
    with pytest.raises(toolbus.ToolbusError, match="the check of its schemas took more than"):
        await testbed.add_worker(worker)


async def test_a_models_reply_is_checked_against_the_callers_schema_under_the_limit():
    settings = toolbus.Settings(check_timeout=0.3)
    assert await checked_json('{"texts": ["ac"]}', LOOK_AHEAD, settings) == '{"texts":["ac"]}'
    with pytest.raises(toolbus.ModelError, match="took more than"):
        await checked_json(json.dumps(TEXTS), LOOK_AHEAD, settings)
