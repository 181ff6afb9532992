"""Handlers through deploys: copies that disagree on the types or the tool, and a name that is retired."""

import time

import anyio
import pytest

import toolbus
from tests.actors.shop import CountingShop
from tests.kit import until
from tests.promises.harness import record_types, restart_core
from toolbus.backups.archive import open_backup, write_backup
from toolbus.backups.restore import restore
from toolbus_actors.executor.events import subscriptions
from toolbus_actors.runtime.link import open_link
from toolbus_actors.worker import subscriber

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


@pytest.mark.parametrize(("retry_for", "record"), [(0, "SetAside"), (1000, "Retrying")])
async def test_a_retired_handler_comes_back_without_the_events_that_it_had_failed_on(testbed, retry_for, record):
    shop, broken, seen = CountingShop(), toolbus.Worker("audit"), []
    broken.on("call.succeeded", tool="refund", name="note")(lambda event: 1 / 0)
    bus = await testbed.start(shop.worker, handler_attempts=1, handler_retry_for=retry_for)
    part = await testbed.add_worker(broken, drain=30)
    call = await shop.session(bus).call("refund", ORDER, key="old")

    async def put_off():
        return record in await record_types(bus, call)

    await until(put_off)
    await part.stop()
    await bus.retire_handler("audit", "note")
    await testbed.add_worker(listener(seen, "call.succeeded"))
    await shop.session(bus).call("refund", ORDER, key="new")
    await until(lambda: "new" in seen)
    assert (seen, (await bus.status()).handlers[0].set_aside) == (["new"], 0)


async def test_a_new_copy_that_is_busy_loses_no_events_to_an_old_one(testbed, monkeypatch):
    monkeypatch.setattr(subscriptions, "_WIDEN_AFTER", 0.8)
    monkeypatch.setattr(subscriber, "_EVENTS_AT_ONCE", 1)
    monkeypatch.setattr(subscriber, "_BUSY_PAUSE", 0.02)
    shop, new, seen, go = CountingShop(), toolbus.Worker("audit"), [], anyio.Event()
    old_asked_at, hear = [], subscriptions.Subscriptions.hear

    @new.on("call.accepted", tool="refund")
    async def note(event):
        seen.append(event.key)
        await go.wait()

    def note_old(self, worker, request):
        if seen and request.room:
            old_asked_at.append(time.monotonic())
        hear(self, worker, request)

    monkeypatch.setattr(subscriptions.Subscriptions, "hear", note_old)
    session = shop.session(await testbed.start(shop.worker))
    old = await testbed.add_worker(listener([], "call.succeeded"))
    await testbed.add_worker(new)
    for key in "ab":
        await session.call("refund", ORDER, key=key)
    await until(lambda: old_asked_at and old_asked_at[-1] - old_asked_at[0] > 0.9)
    await old.stop()
    go.set()
    await until(lambda: seen == ["a", "b"])


async def test_a_handler_that_is_newer_than_a_backup_misses_no_event_after_the_restore(testbed, tmp_path):
    shop, seen = CountingShop(), []
    session = shop.session(await testbed.start(shop.worker))
    await session.call("refund", ORDER, key="before its first start")
    async with open_link(testbed.server.credentials("core"), "backup") as link:
        await write_backup(link, tmp_path / "bus.zip")
        await testbed.add_worker(listener(seen, "call.succeeded"))
        await testbed.core.stop()
        with open_backup(tmp_path / "bus.zip") as backup:
            await restore(link, backup, testbed.settings, replace=True)
    await restart_core(testbed)
    await session.call("refund", ORDER, key="at once")
    await until(lambda: seen == ["at once"])
