"""Data of every released format still opens, and data of a newer one is left alone."""

import json
import os
import subprocess
import sys
import tarfile
from typing import get_args

import msgspec
import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import Shop, is_gone, journal_state, reaches, restart_core
from tests.stored.make_fixture import HERE, KEEP_ALL, describe, policy_in
from tests.stored.orders import Orders
from toolbus.testing import open_testbed
from toolbus_actors.executor.store import index, journal
from toolbus_actors.runtime.link import open_link
from toolbus_contracts.errors import State
from toolbus_contracts.lifecycle.bus_records import AnyRecord
from toolbus_contracts.lifecycle.records import FORMAT


def unpack(number, folder):
    with tarfile.open(HERE / f"format-{number}" / "data.tar.gz") as tar:
        tar.extractall(folder, filter="data")
    return json.loads((HERE / f"format-{number}" / "calls.json").read_text())


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
async def test_stored_data_opens_and_its_unfinished_calls_go_on(tmp_path, number):
    calls, shop, policy = unpack(number, tmp_path), Shop(), policy_in(tmp_path) if number > 1 else None
    ids = {call["key"]: call_id for call_id, call in calls.items()}
    async with open_testbed(tmp_path) as testbed:
        bus = await testbed.start(policy=policy, **KEEP_ALL, lease=600)
        assert {each.call_id: await describe(bus, each.call_id) for each in await bus.calls(limit=1000)} == calls
        assert await bus.tools(["retired"]) == []
        session = shop.session(bus)
        assert await session.artifacts.get(calls[ids["report"]]["output"]) == b"a report"
        for name in ("succeeded", "carried-unsure"):
            assert (await session.call("write", {"name": name}, key=name)).call_id == ids[name]
        assert (await shop.session(bus, "new chat").call("refund", {"name": "once"})).call_id == ids["once"]

        await restart_core(testbed, policy=policy, lease=1)
        await testbed.add_worker(shop.worker())
        assert (await bus.wait(ids["running"])).state == "unknown"
        await bus.approve(ids["parked"], by="ops")
        assert (await bus.wait(ids["parked"])).ok
        assert (await session.call("write", {"name": "pruned"}, key="pruned")).ok
    assert shop.started == ["queued", "parked", "pruned"]


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
async def test_stored_flows_go_on_and_nothing_that_was_done_is_done_again(tmp_path, number):
    ids, orders = {call["key"]: call_id for call_id, call in unpack(number, tmp_path).items()}, Orders(mended=True)
    async with open_testbed(tmp_path) as testbed:
        bus = await testbed.start(orders.worker(), policy=policy_in(tmp_path), **KEEP_ALL)
        await bus.signal(ids["waiting flow"], "city", "Lima")
        assert (await bus.wait(ids["waiting flow"])).output == [4711, "receipt for waiting", "large", "Lima"]
        for key, output in [("paused flow", "receipt for buggy"), ("inconclusive", "found")]:
            assert (await reaches(bus, await bus.wait(ids[key], 0), "succeeded")).output == output
        again = await orders.session(bus).call("order", {"name": "finished"}, key="finished flow")
        assert (again.replayed, again.output) == (True, [4711, "receipt for finished", "large", "Oslo"])
    assert orders.ran == ["send waiting"]


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
async def test_stored_counts_conversations_edits_and_erasures_still_hold(tmp_path, number):
    ids = {call["key"]: call_id for call_id, call in unpack(number, tmp_path).items()}
    shop, orders = Shop(), Orders()
    async with open_testbed(tmp_path) as testbed:
        bus = await testbed.start(shop.worker(), orders.worker(), policy=policy_in(tmp_path), **KEEP_ALL)
        dee = orders.session(bus, "dee")
        assert (await dee.call("pay", {"name": "too much", "cents": 31})).error.code == "limit-exceeded"
        assert (await dee.call("pay", {"name": "the rest", "cents": 30})).ok

        assert (await orders.session(bus).call("text-generation", {"after": ids["turn 2"], "prompt": "Three."})).ok
        [request] = orders.model.run.requests
        assert [each["content"] for each in request.messages] == ["One.", "ok", "Two.", "ok", "Three."]

        assert (await bus.wait(ids["edited"])).edited_input["name"] == "granted"
        session, eve = shop.session(bus, "new chat"), shop.session(bus, principal="eve")
        assert (await session.call("refund", {"name": "pruned-once", "order": 1})).error.code == "result-gone"
        assert (await session.call("refund", {"name": "after all", "order": 2})).ok

        assert [each.call_id for each in await bus.calls(principal="eve")] == [ids["to be erased"]]
        assert (await eve.call("write", {"name": "erased"}, key="erased")).error.code == "result-gone"
        resolved = await bus.resolve(ids["to be erased"], state="failed", by="ops")
        await until(lambda: is_gone(bus, resolved))


async def test_the_fixture_of_the_present_format_holds_every_record_type_and_state(tmp_path):
    calls, found = unpack(FORMAT, tmp_path), set()
    async with open_testbed(tmp_path) as testbed, open_link(testbed.server.credentials("core"), "reader") as link:
        stored = journal.Journal(link, testbed.settings)
        async for commit, _ in stored.read(*await stored.extent()):
            found |= {record["type"] for record in msgspec.json.decode(commit)["records"]}
    missing = {each.__name__ for each in get_args(AnyRecord)} - found
    assert not missing, "Make such a record in tests/stored/make_fixture.py, and run that."
    assert {call["state"] for call in calls.values()} == set(get_args(State))


async def write_as_a_newer_version(testbed, monkeypatch):
    """Its executor also leaves an index that is up to date."""
    with monkeypatch.context() as patch:
        patch.setattr(journal, "FORMAT", FORMAT + 1)
        patch.setattr(index, "FORMAT", FORMAT + 1)
        await (await testbed.add_core()).stop()


async def test_a_newer_format_is_refused_and_left_as_it_is(testbed, monkeypatch):
    await write_as_a_newer_version(testbed, monkeypatch)
    before = await journal_state(testbed)
    with pytest.raises(toolbus.ConfigError, match=f"format {FORMAT + 1}.* up to {FORMAT}. Upgrade toolbus"):
        await testbed.add_core()
    assert await journal_state(testbed) == before


async def test_toolbus_dev_names_a_newer_format_in_one_line(tmp_path, monkeypatch):
    async with open_testbed(tmp_path) as testbed:
        await write_as_a_newer_version(testbed, monkeypatch)
    command = [sys.executable, "-m", "toolbus", "dev"]
    ended = subprocess.run(command, env=os.environ | testbed.env, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    assert "Upgrade toolbus" in ended.stderr.splitlines()[-1]
    assert "Traceback" not in ended.stderr
