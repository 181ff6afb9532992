"""An authorizer that was started without the bus's policy lets nothing through, and `doctor` finds it."""

import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import Shop, restart_core
from toolbus.core import Core
from toolbus.doctor.actors import check_policies
from toolbus.presence import find_actors
from toolbus_actors.authorizer.announcing import is_policy_required
from toolbus_actors.runtime.link import open_link


def authorizer(testbed, policy):
    """As `toolbus serve authorizer` runs it."""
    core = testbed.server.credentials("core")
    return Core(core, toolbus.Settings(), testbed.folder, ["authorizer"], policy, remember_policy=True).serve()


async def doctor_finds(testbed):
    async with open_link(testbed.server.credentials("core"), "doctor") as link:
        required, present = await is_policy_required(link, 30), await find_actors(link, ["authorizer"])
    (finding,) = check_policies(present["authorizer"], required=required)
    return f"{finding.level}: {finding.found}"


@pytest.mark.logs_error("served with a policy")
async def test_a_bus_remembers_that_it_was_served_with_a_policy(testbed, tmp_path, caplog):
    shop, deny = Shop(), tmp_path / "deny.toml"
    deny.write_text('[[rule]]\ntools = ["*"]\ndecision = "deny"\n')
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    assert (await session.call("write", {"name": "before"})).ok

    async with authorizer(testbed, deny):
        # A router asks the authorizer in its own process, if there is one. This one has none, and asks either.
        await testbed.add_core(["router"])
        assert "problem: This bus needs a policy" in await doctor_finds(testbed)
        codes = {(await session.call("write", {"name": "both"})).error.code for _ in range(100)}
        assert codes == {"policy-denied", "policy-error"}

    await restart_core(testbed, cold=True)
    refused = await session.call("write", {"name": "after"})
    assert "--policy default" in (await bus.history(refused.call_id)).records[0].detail
    await until(lambda: "--policy default" in caplog.text)

    await restart_core(testbed, policy="default")
    assert (await session.call("write", {"name": "chosen"})).ok
    assert shop.started == ["before", "chosen"]
    async with authorizer(testbed, deny):
        assert "problem: The authorizers differ" in await doctor_finds(testbed)
