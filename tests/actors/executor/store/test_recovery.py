"""A journal that loses commits, as it does when NATS comes back with an older copy of its data."""

import os
import shutil
import sys
from contextlib import asynccontextmanager

import anyio
import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import Shop, is_gone, journal_api, journal_state, reaches
from toolbus.testing import open_testbed
from toolbus_actors.executor.store.labels import Labels

pytestmark = pytest.mark.logs_error("The journal has lost commits")


async def is_halted(testbed):
    async with journal_api(testbed.server.credentials("core")) as api:
        return Labels.of((await api("INFO"))["config"].get("metadata")).lost is not None


async def recover(testbed, *options):
    command = [sys.executable, "-m", "toolbus", "recover", *options]
    return await anyio.run_process(command, env=os.environ | testbed.env, check=False)


def put_back(folder, copy):
    shutil.rmtree(folder / "node1" / "store")
    shutil.copytree(folder / copy, folder / "node1" / "store")


@asynccontextmanager
async def gone_back(folder, shop):
    """A halted bus, whose index knows that a write was made and another approved, while its journal does not."""
    async with open_testbed(folder) as testbed:
        bus = await testbed.start(shop.worker())
        calls = {"early": await shop.session(bus).call("write", {"name": "early"}, key="early")}
        for name in ("approved", "parked"):
            calls[name] = await shop.session(bus).call("erase", {"name": name}, key=name)
    shutil.copytree(folder / "node1" / "store", folder / "older")
    async with open_testbed(folder) as testbed:
        bus = await testbed.start(shop.worker())
        calls["late"] = await shop.session(bus).call("refund", {"name": "late"}, key="late")
        await bus.approve(calls["approved"].call_id, by="ops")
        await bus.wait(calls["approved"].call_id)
    shutil.copytree(folder / "node1" / "store", folder / "newer")
    put_back(folder, "older")
    async with open_testbed(folder) as testbed:
        bus = await testbed.start()
        await until(lambda: is_halted(testbed))
        yield testbed, bus, calls


async def test_no_executor_takes_calls_until_an_operator_has_the_lost_ones_put_back(tmp_path):
    shop = Shop()
    async with gone_back(tmp_path, shop) as (testbed, bus, calls):
        before = await journal_state(testbed)
        # Its index is new, so only the first executor can tell it that something is missing.
        await testbed.add_core()
        patience = testbed.settings.unavailable_after
        testbed.configure(unavailable_after=0.5)
        with pytest.raises(toolbus.BusUnavailable):
            await (await testbed.connect()).status()
        testbed.configure(unavailable_after=patience)
        assert await journal_state(testbed) == before
        assert (await recover(testbed)).returncode == 0
        await testbed.add_worker(shop.worker())
        for tool, name in [("write", "early"), ("refund", "late"), ("erase", "approved")]:
            again = await shop.session(bus).call(tool, {"name": name}, key=name)
            assert (again.call_id, again.output) == (calls[name].call_id, name)
        await reaches(bus, calls["parked"], "unknown")
        assert b"nothing to do" in (await recover(testbed)).stderr
    assert shop.started == ["early", "late", "approved"]


async def test_an_operator_can_go_on_without_the_lost_calls(tmp_path):
    async with gone_back(tmp_path, Shop()) as (testbed, bus, calls):
        assert (await recover(testbed, "--discard")).returncode == 0
        assert await is_gone(bus, calls["late"])
        assert (await bus.wait(calls["approved"].call_id, 0)).state == "unknown"


async def test_the_bus_goes_on_by_itself_when_the_data_is_back_and_is_recovered_from_an_empty_server(tmp_path):
    shop = Shop()
    async with gone_back(tmp_path, shop) as (_, _, calls):
        pass
    put_back(tmp_path, "newer")
    async with open_testbed(tmp_path) as testbed:
        await reaches(await testbed.start(), calls["parked"], "awaiting-approval")
    shutil.rmtree(tmp_path / "node1" / "store")
    async with open_testbed(tmp_path) as testbed:
        bus = await testbed.start()
        assert (await recover(testbed)).returncode == 0
        assert (await shop.session(bus).call("refund", {"name": "late"})).call_id == calls["late"].call_id


async def test_an_erasure_that_the_journal_has_lost_holds_for_calls_and_refusals(tmp_path):
    shop = Shop()
    async with open_testbed(tmp_path) as testbed:
        bus = await testbed.start(shop.worker())
        for principal in ("ann", "bob"):
            for tool in ("write", "made_up"):
                await shop.session(bus, principal=principal).call(tool, {"name": "a"})
    shutil.copytree(tmp_path / "node1" / "store", tmp_path / "older")
    async with open_testbed(tmp_path) as testbed:
        await (await testbed.start()).erase(principal="ann", by="ops", wait=True)
    put_back(tmp_path, "older")
    async with open_testbed(tmp_path) as testbed:
        bus = await testbed.start()
        await until(lambda: is_halted(testbed))
        assert (await recover(testbed)).returncode == 0
        assert [each.principal for each in await bus.calls()] == ["bob", "bob"]
