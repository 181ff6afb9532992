"""Tools and handlers that are gone from the code can be taken out of the catalog, and nothing else can."""

import json

import pytest
from msgspec.structs import replace

import toolbus
from tests.kit import until
from tests.promises.harness import Shop, all_so_far_is_purged, restart_core
from toolbus_actors.executor.workers.registration import Registration
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import subjects
from toolbus_contracts.wire import encode
from toolbus_contracts.work import Goodbye, TakeEvents


def mailer(heard, *names):
    worker = toolbus.Worker("mailer")
    for name in names:
        worker.on("call.succeeded", name=name)(lambda event, name=name: heard.append((name, event.key)))
    return worker


async def handlers(bus):
    return {each.handler: each.copies for each in (await bus.status()).handlers}


async def test_a_tool_is_retired_only_once_nothing_serves_it_or_waits_for_it(testbed):
    shop, bus = Shop(), await testbed.start()
    worker, session = await testbed.add_worker(shop.worker()), shop.session(bus)
    await session.call("write", {"name": "done"}, key="done")
    unsure = await session.call("write", {"name": "unsure"})
    with pytest.raises(toolbus.WrongState, match="shop serves write"):
        await bus.retire_tool("write")
    await worker.stop()
    queued = await session.submit("write", {"name": "queued"})
    with pytest.raises(toolbus.WrongState, match="Unfinished calls of write: 1"):
        await bus.retire_tool("write")
    await bus.cancel(queued.call_id)
    with pytest.raises(toolbus.WrongState, match="unknown outcome: 1"):
        await bus.retire_tool("write")
    await bus.resolve(unsure.call_id, state="failed", by="ops")
    app = await testbed.connect(replace(testbed.server.credentials("app"), operator=None))
    with pytest.raises(toolbus.Forbidden):
        await app.retire_tool("write")
    with pytest.raises(toolbus.RequestRejected, match="model capability"):
        await bus.retire_tool("text-generation")

    for _ in range(2):
        await bus.retire_tool("write")
    assert {each.spec.name for each in await bus.tools()} == set(Shop.TOOLS) - {"write"}
    assert (await session.call("write", {"name": "new"}, key="new")).error.code == "unknown-tool"
    assert (await session.call("write", {"name": "done"}, key="done")).output == "done"

    await testbed.add_worker(shop.worker())
    assert (await session.call("write", {"name": "new"}, key="new")).ok
    assert shop.started == ["done", "unsure", "new"]


async def test_a_retired_handler_loses_its_place_and_the_others_keep_theirs(testbed):
    shop, heard = Shop(), []
    bus = await testbed.start(shop.worker())
    copy = await testbed.add_worker(mailer(heard, "kept", "gone"))

    async def both_run():
        return await handlers(bus) == {"kept": 1, "gone": 1}

    await until(both_run)
    with pytest.raises(toolbus.WrongState, match="mailer runs the handler 'gone'"):
        await bus.retire_handler("mailer", "gone")
    await copy.stop()
    await bus.retire_handler("mailer", "gone")
    assert await handlers(bus) == {"kept": 0}

    await shop.session(bus).call("read", {"name": "a"}, key="meanwhile")
    await testbed.add_worker(mailer(heard, "kept", "gone"))
    await shop.session(bus).call("read", {"name": "a"}, key="later")
    await until(lambda: {("gone", "later"), ("kept", "later"), ("kept", "meanwhile")} <= set(heard))
    assert ("gone", "meanwhile") not in heard


async def test_a_retirement_holds_through_restarts_an_index_rebuild_and_pruning(testbed):
    bus = await testbed.start()
    for worker in (Shop().worker(), mailer([], "kept", "gone")):
        await (await testbed.add_worker(worker)).stop()
    for tool in ("read", "write"):
        await bus.retire_tool(tool)
    await bus.retire_handler("mailer", "gone")
    again = toolbus.Worker("other")
    again.tool(effect="read", name="read", description="Another tool under the old name.")(lambda: None)
    await (await testbed.add_worker(again)).stop()
    expected = dict.fromkeys(set(Shop.TOOLS) - {"write"}, "shop") | {"read": "other"}

    for options in ({}, {"cold": True}, {"retention": 0.1}, {}, {"cold": True}):
        await restart_core(testbed, **options)
        if "retention" in options:
            await all_so_far_is_purged(testbed)
        assert {each.spec.name: each.worker for each in await bus.tools()} == expected
        assert await handlers(bus) == {"kept": 0}


async def test_a_request_for_events_just_before_a_goodbye_neither_revives_the_copy_nor_gets_any(testbed):
    shop, peer = Shop(), subjects.Peer("worker", "mailer")
    bus = await testbed.start(shop.worker())
    await (await testbed.add_worker(mailer([], "gone"))).stop()
    await shop.session(bus).call("write", {"name": "done"})
    async with open_link(testbed.server.credentials("worker"), "test", [peer]) as link:
        with link.exchange(peer) as taking, link.exchange(peer) as leaving:
            taking.send(subjects.work("mailer"), encode(TakeEvents(instance="i", handler="gone", room=1)))
            leaving.send(subjects.work("mailer"), encode(Goodbye(instance="i")))
            answer = json.loads(await taking.receive(30))
    assert await handlers(bus) == {"gone": 0}
    assert answer["events"] == []
    await bus.retire_handler("mailer", "gone")


async def test_a_new_leader_retires_nothing_before_it_has_heard_from_the_workers(testbed):
    bus = await testbed.start(Shop().worker(), mailer([], "kept"))
    await restart_core(testbed)
    with pytest.raises(toolbus.WrongState):
        await bus.retire_handler("mailer", "kept")
    await restart_core(testbed)
    with pytest.raises(toolbus.WrongState):
        await bus.retire_tool("read")


async def test_a_tool_that_is_retired_while_another_worker_takes_it_over_goes_to_that_worker(testbed, monkeypatch):
    shop, bus = Shop(), await testbed.start()
    await (await testbed.add_worker(shop.worker())).stop()
    take_over = Registration._take_over

    async def retire_first(*args):
        await bus.retire_tool("write")
        await take_over(*args)

    monkeypatch.setattr(Registration, "_take_over", retire_first)
    successor = toolbus.Worker("successor")
    successor.tool(name="write", effect="write")(shop._run)
    await testbed.add_worker(successor)
    assert (await shop.session(bus).call("write", {"name": "a"})).ok
    assert [info.worker for info in await bus.tools(["write"])] == ["successor"]
