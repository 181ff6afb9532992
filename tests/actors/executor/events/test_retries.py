import os
import sys
from collections import Counter

import anyio
import pytest
from msgspec import Raw

import toolbus
from tests.actors.executor.store.histories import writing_to
from tests.actors.shop import granted
from tests.deployments import add_app, add_worker
from tests.kit import until
from tests.promises.harness import STORE, Shop, accepting, all_so_far_is_purged, noise, record_types, restart_core
from toolbus_actors.executor.events import subscriptions
from toolbus_actors.executor.events.retries import tries_by
from toolbus_actors.executor.store.lookups import Lookups
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected
from toolbus_contracts.lifecycle.bus_records import Subscribed
from toolbus_contracts.lifecycle.records import SetAside
from toolbus_contracts.wire import Decoder, encode
from toolbus_contracts.work import EventBatch, TakeEvents


class Mailer:
    def __init__(self, tool="write"):
        self.worker, self.tries, self.sent, self.down = toolbus.Worker("mail"), Counter(), [], True

        @self.worker.on("call.succeeded", tool=tool)
        async def send(event):
            self.tries[event.key] += 1
            if self.down and event.key != "fine":
                raise OSError(f"The mail server is down. {noise(2000)}")
            self.sent.append(event.key)


async def set_aside(bus):
    return (await bus.status()).handlers[0].set_aside


def test_the_pauses_double_up_to_five_minutes():
    assert [tries_by(seconds, 8) for seconds in (-1, 0, 7.9, 8, 23.9, 24, 56)] == [-1, 0, 0, 1, 1, 2, 3]
    assert tries_by(86_400, 8) - tries_by(86_400 - 3000, 8) == 10


async def test_failing_events_hold_up_no_later_one_and_arrive_after_a_restart(testbed, monkeypatch):
    monkeypatch.setattr(subscriptions, "_MAX_OPEN_EVENTS", 4)
    shop, mailer = Shop(), Mailer()
    bus = await testbed.start(shop.worker(), mailer.worker, handler_attempts=2, handler_backoff=0.01)
    keys = [str(number) for number in range(20)]
    calls = [await shop.session(bus).call("write", {"name": "a"}, key=key) for key in [*keys, "fine"]]
    await until(lambda: mailer.sent == ["fine"] and all(mailer.tries[key] > 3 for key in keys))
    assert await set_aside(bus) == 0
    await restart_core(testbed, cold=True)
    mailer.down = False

    async def all_delivered():
        return all([(await record_types(bus, call))[-1] == "Delivered" for call in calls[:-1]])

    await until(all_delivered)
    assert set(mailer.sent) == {*keys, "fine"}


async def test_an_event_is_tried_for_a_day(testbed, monkeypatch):
    monkeypatch.setattr(subscriptions, "_LONGEST_WAIT", 0.02)
    shop, mailer, age = Shop(), Mailer(), Lookups.age.fget
    bus = await testbed.start(shop.worker(), mailer.worker, handler_attempts=1, handler_backoff=0.02)
    await shop.session(bus).call("write", {"name": "a"}, key="a")
    await until(lambda: mailer.tries["a"] > 1)
    # The bus's age does not follow the wall clock, which is all that a testbed moves.
    for hours in (23, 23.9):
        monkeypatch.setattr(Lookups, "age", property(lambda self, hours=hours: age(self) + hours * 3600))
        await until(lambda before=mailer.tries["a"]: mailer.tries["a"] > before)
    assert await set_aside(bus) == 0
    monkeypatch.setattr(Lookups, "age", property(lambda self: age(self) + 24.1 * 3600))
    await until(lambda: set_aside(bus))


async def test_an_operator_has_set_aside_events_delivered_again(testbed):
    shop, mailer = Shop(), Mailer()
    quick = {"handler_attempts": 1, "handler_backoff": 0.02, "handler_retry_for": 0.1}
    bus = await testbed.start(shop.worker(), mailer.worker, **quick)
    first, *_ = [await shop.session(bus).call("write", {"name": "a"}, key=key) for key in "abc"]

    async def all_set_aside():
        return await set_aside(bus) == 3

    await until(all_set_aside)
    mailer.down = False
    assert await bus.redeliver("mail", "send", call_id=first.call_id) == 1
    await until(lambda: mailer.sent == ["a"])
    ended = await anyio.run_process(
        [sys.executable, "-m", "toolbus", "redeliver", "mail:send"], env=os.environ | testbed.env
    )
    assert b"gets again: 2" in ended.stdout
    await until(lambda: sorted(mailer.sent) == ["a", "b", "c"])
    assert await set_aside(bus) == 0
    with pytest.raises(toolbus.RequestRejected, match="no handler 'sent'"):
        await bus.redeliver("mail", "sent")
    app = await testbed.connect(await granted(testbed, add_app(testbed.server.deployment, "other")))
    with pytest.raises(toolbus.Forbidden):
        await app.redeliver("mail", "send")


async def test_an_event_that_format_1_set_aside_can_be_delivered_again(testbed):
    async with writing_to(testbed) as history:
        call, names = history.call(key="fine"), {"at": 1, "worker": "mail", "handler": "send"}
        history.records.append(SetAside(call_id=call, **names, event="call.succeeded", detail="Down."))
        history.records.append(
            Subscribed(**names, types=["call.succeeded"], tool="write", cursor=history.start * 4 + 99)
        )
    mailer = Mailer()
    bus = await testbed.start(mailer.worker)
    assert await bus.redeliver("mail", "send") == 1
    await until(lambda: mailer.sent == ["fine"])


async def test_thousands_of_set_aside_events_leave_a_small_store_room_to_be_pruned(testbed):
    testbed.configure(store_bytes=STORE, handler_attempts=1, handler_retry_for=0, handler_backoff=1000)
    async with writing_to(testbed) as history:
        unknown = history.call("unknown", input=Raw(encode(noise(500_000))))
        history.records.append(
            Subscribed(at=1, worker="mail", handler="send", types=["call.succeeded"], tool="write", cursor=0)
        )
        for _ in range(4000):
            history.call()
    mailer = Mailer()
    bus = await testbed.start()
    part = await testbed.add_worker(mailer.worker)
    await until(lambda: len(mailer.tries) == 4000)
    await part.stop()
    assert 1000 < await set_aside(bus) < 4000
    await restart_core(testbed, retention=0.1)
    await all_so_far_is_purged(testbed)
    assert [call.call_id for call in await bus.calls()] == [unknown]
    assert await accepting(bus)


async def test_a_worker_that_has_lost_a_grant_gets_no_more_of_those_events(testbed):
    shop, mailer, deployment = Shop(), Mailer(), testbed.server.deployment
    bus = await testbed.start(shop.worker())
    await (await testbed.add_worker(mailer.worker)).stop()
    await shop.session(bus).call("write", {"name": "a"}, key="fine")
    peer, decode = subjects.Peer("worker", "mail"), Decoder(EventBatch | Rejected)
    take = TakeEvents(instance="by-hand", handler="send", room=16)
    without = await granted(testbed, add_worker(deployment, "mail", events=["read"]))
    async with open_link(without, "mail", [peer]) as link:
        with pytest.raises(toolbus.Forbidden):
            await link.ask(peer, subjects.listen("mail", "write"), take, decode, 60, 5)
        for subject in (subjects.work("mail"), subjects.listen("mail", "read")):
            assert (await link.ask(peer, subject, take, decode, 60, 5)).events == []
    await testbed.add_worker(mailer.worker)
    await until(lambda: mailer.sent == ["fine"])
