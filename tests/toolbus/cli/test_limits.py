"""One bus with a limit in use, as operators, scripts, Prometheus and a backup see it."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from anyio.to_thread import run_sync
from prometheus_client.parser import text_string_to_metric_families

import toolbus
from tests.kit import until
from tests.promises.deployed import deploy
from tests.toolbus.cli.processes import Shell
from toolbus.monitoring.metrics import exposition
from toolbus.testing import open_testbed

POLICY = """
[[limit]]
name = "daily"
tools = ["pay"]
per = "principal"
amount = "input.cents"
settle = "output.charged"
max = 100
window = "1 day"

[[limit]]
name = "api"
tools = ["pay"]
concurrent = 1
"""
SERVER = Path(__file__).parents[3] / "bridge/web/server/index.js"


def bank(held):
    worker = toolbus.Worker("bank")

    @worker.tool(effect="write", lane=None)
    async def pay(cents: float, hold: bool = False) -> dict:
        """Pay."""
        if hold:
            held.append(cents)
            await anyio.sleep_forever()
        return {"charged": cents}

    return worker


def session_of(bus, principal):
    return bus.session("chat", principal=principal, tools=["pay"])


@pytest.fixture(scope="module")
async def scene(tmp_path_factory):
    """Ann has used 60.5. Bob has a call of 70 running, and one of 20 waiting behind it."""
    shell, held = Shell(tmp_path_factory.mktemp("limits")), []
    policy = shell.folder / "policy.toml"
    policy.write_text(POLICY)
    async with open_testbed(shell.folder / ".toolbus") as testbed:
        bus = await testbed.start(policy=policy)
        await testbed.add_worker(bank(held), drain=0)
        assert [(await session_of(bus, "ann").call("pay", {"cents": 60.5})).ok for _ in range(2)] == [True, False]
        await session_of(bus, "bob").submit("pay", {"cents": 70, "hold": True})
        await until(lambda: held)
        queued = await session_of(bus, "bob").submit("pay", {"cents": 20})

        async def run(*arguments, **options):
            return (await run_sync(lambda: shell.run(*arguments, **options))).stdout

        yield SimpleNamespace(bus=bus, testbed=testbed, run=run, policy=policy, queued=queued, folder=shell.folder)


async def test_the_command_shows_who_is_nearest_to_each_limit(scene):
    rows = [re.split(r"\s{2,}", line.strip()) for line in (await scene.run("limits")).splitlines()[1:]]
    assert rows == [
        ["api", "1 of 1", "1", "wait"],
        ["daily", "default", "bob", "90 of 100 in 24h", "1", "0", "deny"],
        ["daily", "default", "ann", "60.5 of 100 in 24h", "0", "0", "deny"],
    ]


async def test_policy_check_judges_a_call_by_the_live_count_and_takes_nothing(scene):
    said = await scene.run("policy", "check", "policy.toml", "pay", '{"cents": 40}', "--principal", "ann", code=1)
    assert "60.5 is taken, so it does not fit" in " ".join(said.split()) and "deny: policy.toml limit daily" in said
    assert "100 in 24h" in await scene.run("policy", "check", "policy.toml")


async def test_the_metrics_show_each_limit_and_no_name(scene):
    text = await exposition(True, scene.bus)
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    found = {
        " ".join([each.name, *each.labels.values()]).removeprefix("toolbus_limit_"): each.value for each in samples
    }
    expected = {"used daily": 90, "max daily": 100, "running api": 1, "concurrent api": 1, "waiting api": 1}
    assert expected.items() <= found.items() and "bob" not in text
    assert [each.value for each in samples if each.labels == {"limit": "daily", "action": "deny"}] == [1]


async def test_the_javascript_client_reads_limits_and_is_told_when_to_try_again(scene):
    script = f"""
        const bus = await (await import({json.dumps(SERVER.as_uri())})).connect();
        const result = await bus.session("js", {{ principal: "ann", tools: ["pay"] }}).call("pay", {{ cents: 50 }});
        console.log(JSON.stringify([await bus.limits({{ per: "ann" }}), result.error]));
        await bus.close();
    """
    done = await anyio.run_process(["node", "--input-type=module", "-e", script], env=os.environ | scene.testbed.env)
    [limit], error = json.loads(done.stdout)
    assert (limit["name"], limit["max"], limit["window"], limit["counts"][0]["used"]) == ("daily", 100, 86_400, 60.5)
    assert (error["code"], error["limit"], error["retry_after"] > 80_000) == ("limit-exceeded", "daily", True)


@pytest.mark.parametrize(
    ("resolution", "left"),
    [
        ({"state": "failed", "ran": "no"}, 70),
        ({"state": "failed", "ran": "maybe"}, 90),
        ({"state": "succeeded", "output": {"charged": 5}}, 75),
    ],
    ids=["did not run", "may have run", "succeeded"],
)
async def test_a_backup_holds_the_counts_and_a_call_that_may_have_run_since_keeps_its_amount(
    scene, tmp_path, resolution, left
):
    await scene.run("backup", tmp_path / "backup.zip")
    await run_sync(Shell(tmp_path).run, "restore", "backup.zip")
    async with open_testbed(tmp_path / ".toolbus") as testbed:
        bus = await testbed.start(policy=scene.policy)

        async def used():
            return {each.per: float(each.used) for each in (await bus.limits("daily"))[0].counts}

        assert await used() == {"bob": 90, "ann": 60.5}
        await bus.resolve(scene.queued.call_id, by="ops", **resolution)
        assert await used() == {"bob": left, "ann": 60.5}


async def test_each_app_has_its_own_counts_and_sees_no_others(tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    users = ["--app", "one", "--app", "two", "--operator", "ops", "--worker", "bank=pay"]
    async with deploy(tmp_path / "bus", *users) as deployed:
        await deployed.add_core(tmp_path / "policy.toml")
        await deployed.add_worker(bank([]))
        one, two, ops = [await deployed.connect(name) for name in ("one", "two", "ops")]
        for bus, cents in ((one, 100), (two, 99)):
            assert (await session_of(bus, "ann").call("pay", {"cents": cents})).ok
        assert [(each.name, [count.used for count in each.counts]) for each in await two.limits()] == [("daily", [99])]
        with pytest.raises(toolbus.Forbidden):
            await two.limits(app="one")
        assert [(each.app, each.per) for each in (await ops.limits("daily"))[0].counts] == [
            ("one", "ann"),
            ("two", "ann"),
        ]
