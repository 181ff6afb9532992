"""A flow is kept whole for as long as it runs, wherever its bus's data goes."""

from anyio.to_thread import run_sync

import toolbus
from tests.actors.flows.orders import Orders
from tests.kit import until
from tests.promises.harness import all_so_far_is_purged, is_gone, restart_core
from tests.toolbus.cli.processes import Shell
from toolbus.testing import open_testbed
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.recovery import end_unfinished
from toolbus_actors.runtime.link import open_link


async def order(flow: toolbus.Flow) -> list[str]:
    first = await flow.call("do", {"name": "charge"})
    await flow.wait("go")
    return [first.unwrap(), (await flow.call("do", {"name": "ship"})).unwrap()]


async def test_a_flow_outlives_the_retention_an_index_rebuild_and_a_restore(tmp_path):
    shell = Shell(tmp_path / "shell")
    async with open_testbed(tmp_path / "old") as testbed:
        old = Orders(testbed)
        bus = await old.start(order, settings={"retention": 0.5})
        call = await old.order()
        plain = await old.session.call("look", {"name": "a"})
        await until(lambda: is_gone(bus, plain))
        await all_so_far_is_purged(testbed)
        await restart_core(testbed, cold=True, retention=1000)
        assert [child.state for child in await bus.calls(parent=call.call_id)] == ["succeeded"]
        await run_sync(lambda: shell.run("backup", "bus.zip", **testbed.env))
    await run_sync(lambda: shell.run("restore", "bus.zip"))
    async with open_testbed(shell.folder / ".toolbus") as testbed:
        new = Orders(testbed)
        bus = await new.start(order)
        # It may have shipped since the backup, so neither a signal nor a new worker sets it going.
        assert (await bus.signal(call.call_id, "go")).error.code == "flow-restored"
        await new.deploy(order)
        assert (await new.session.call("look", {"name": "a"})).ok
        assert (await bus.wait(call.call_id, 0)).state == "paused"
        await bus.resume(call.call_id, by="olga")
        assert (await bus.wait(call.call_id)).output == ["charge", "ship"]
        assert (old.done, new.done) == (["charge"], ["ship"])


async def test_a_flow_that_may_have_paid_since_a_backup_keeps_its_business_id_when_it_is_cancelled(testbed):
    async def order(ref: str, flow: toolbus.Flow) -> None:
        await flow.wait("go")
        await flow.call("do", {"name": "charge"})

    orders = Orders(testbed)
    bus = await orders.start(order, once="order:{ref}")
    call = await orders.order(input={"ref": "A"})
    await testbed.core.stop()
    async with open_link(testbed.server.credentials("core"), "restore") as link:
        await end_unfinished(Journal(link, toolbus.Settings()))
    await testbed.add_core()
    cancelled = await bus.cancel(call.call_id, by="olga")
    assert (cancelled.state, cancelled.error.ran, cancelled.error.retryable) == ("cancelled", "maybe", False)
    assert (await orders.order(input={"ref": "A"})).call_id == call.call_id
