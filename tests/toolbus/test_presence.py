from tests.toolbus.deploy.plain_nats import connect, settle
from toolbus import presence
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import subjects


async def test_a_frozen_copy_is_there_and_one_that_stops_as_it_is_asked_is_not(testbed, monkeypatch):
    monkeypatch.setattr(presence, "_FIRST_ANSWER_SECONDS", 0.5)
    core = testbed.server.credentials("core")
    async with connect(core) as silent, open_link(core, "test") as link:
        await silent.subscribe(subjects.ping("router"))
        await (await silent.subscribe(subjects.ping("executor"))).unsubscribe(limit=1)
        await settle(silent)
        found = await presence.find_actors(link, ["router", "executor"])
    assert found == {"router": ([], True), "executor": ([], False)}
