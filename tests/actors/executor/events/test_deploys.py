"""A handler whose copies disagree on its types or its tool, as in a deploy that is rolled back."""

import pytest

import toolbus
from tests.actors.shop import CountingShop
from tests.kit import until
from toolbus_actors.executor.events import subscriptions

ORDER = {"order_id": "A-1"}


@pytest.fixture(autouse=True)
def short_polls(monkeypatch):
    monkeypatch.setattr(subscriptions, "_LONGEST_WAIT", 0.2)


def listener(seen, *types, tool="refund"):
    worker = toolbus.Worker("audit")

    @worker.on(*types, tool=tool)
    async def note(event):
        seen.append(event.key)

    return worker


@pytest.mark.parametrize(("type", "tool"), [("call.failed", "refund"), ("call.succeeded", "lookup")])
async def test_a_copy_that_stays_up_gets_its_events_after_a_deploy_is_rolled_back(testbed, monkeypatch, type, tool):
    shop, seen = CountingShop(), []
    session = shop.session(await testbed.start(shop.worker))
    await testbed.add_worker(listener(seen, "call.succeeded"))
    await (await testbed.add_worker(listener([], type, tool=tool))).stop()
    await session.call("refund", ORDER, key="after")
    monkeypatch.setattr(subscriptions, "_WIDEN_AFTER", 0)
    await until(lambda: seen == ["after"])


async def test_events_of_a_type_that_was_rolled_back_do_not_hold_up_the_rest(testbed, monkeypatch):
    monkeypatch.setattr(subscriptions, "_MAX_OPEN_EVENTS", 1)
    shop, seen = CountingShop(), []
    session = shop.session(await testbed.start(shop.worker))
    await testbed.add_worker(listener(seen, "call.succeeded"))
    await (await testbed.add_worker(listener([], "call.succeeded", "call.accepted"))).stop()
    for key in "abc":
        await session.call("refund", ORDER, key=key)
    monkeypatch.setattr(subscriptions, "_NARROW_AFTER", 0)
    await until(lambda: sorted(seen) == ["a", "b", "c"])
