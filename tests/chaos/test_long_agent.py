"""An agent in a flow outlasts its worker, the executor and a wait for approval, and repeats nothing."""

import os
from collections import Counter
from pathlib import Path

import pytest

from tests.chaos.cluster import Part
from tests.kit import until

AGENTS = ("ours", "theirs")
POLICY = """
[[rule]]
tools = ["pay"]
when = "input.step == 50"
decision = "ask"

[[rule]]
tools = ["*"]
decision = "allow"
"""


@pytest.fixture
def start(testbed, tmp_path):
    """Start a `toolbus` command in a process of its own."""
    testbed.configure(lease=4)
    env, parts = os.environ | testbed.env | {"AGENT_FOLDER": str(tmp_path)}, []

    async def start(*arguments):
        parts.append(part := Part(arguments[0], list(map(str, arguments)), env, tmp_path, None))
        await part.restart()
        return part

    yield start
    for part in parts:
        part.kill()


async def test_an_agent_takes_100_steps_through_crashes_and_an_approval_and_repeats_nothing(testbed, start, tmp_path):
    def runs(what):
        lines = map(str.split, (tmp_path / "runs").read_text().splitlines())
        return Counter((agent, int(step)) for kind, agent, step in lines if kind == what)

    async def both_are_asking_the_model(step):
        await until(lambda: all(runs("asked")[agent, step] for agent in AGENTS), f"step {step}")

    for name in ("runs", "hold-30", "hold-70"):
        (tmp_path / name).touch()
    (tmp_path / "policy.toml").write_text(POLICY)
    core = await start("serve", "--policy", tmp_path / "policy.toml")
    worker = await start("worker", Path(__file__).with_name("long_agent.py"))
    bus = await testbed.connect()
    session = bus.session("chat", principal="ann", tools=AGENTS)
    flows = [await session.submit(agent) for agent in AGENTS]

    await both_are_asking_the_model(30)
    worker.kill()
    (tmp_path / "hold-30").unlink()
    await worker.restart()

    async def parked():
        return len(calls := await bus.calls(state="awaiting-approval")) == len(AGENTS) and calls

    for call in await until(parked, "the approvals"):
        await bus.approve(call.call_id, by="dana")

    await both_are_asking_the_model(70)
    core.kill()
    (tmp_path / "hold-70").unlink()
    await core.restart()

    transcripts = [int((await bus.wait(flow.call_id)).unwrap()) for flow in flows]
    assert min(transcripts) > 1024 * 1024
    assert runs("paid") == {(agent, step): 1 for agent in AGENTS for step in range(1, 100)}
    assert runs("answered") == {(agent, step): 1 for agent in AGENTS for step in range(1, 101)}
    assert (await bus.status()).store_used_bytes < 3 * sum(transcripts)
