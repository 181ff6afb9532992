"""No input, output or schema can stall the bus: its check is stopped, and others are served meanwhile."""

import pytest

import toolbus
from tests.kit import together

# Each takes many seconds to check in full.
NEIGHBOURS = [2**127 + n for n in range(4500)]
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
TOOLS = ["ping", "order", "numbers", "search"]


def with_search(description):
    worker = toolbus.Worker("shop")
    options = {"name": "search", "description": description, "effect": "read", "input_schema": LOOK_AHEAD}
    worker.add_tool(lambda input, ctx: description, **options)
    return worker


def shop():
    worker = with_search("Find.")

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
        ("numbers", {"count": len(NEIGHBOURS)}, {"count": 300}, "invalid-output"),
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
    assert "The check of" in repr((await bus.history(results[0].call_id)).records)
    assert (await ann.call(tool, fine)).ok


async def test_a_queued_call_reaches_a_new_version_after_a_slow_check(testbed):
    bus = await testbed.start()
    await (await testbed.add_worker(with_search("Old."))).stop()
    session = bus.session("chat", principal="ann", tools=["search"])
    queued = await session.submit("search", {"texts": ["ac"]})
    await testbed.add_worker(with_search("New."))
    assert (await bus.wait(queued.call_id)).output == "New."
