"""Which clock an executor goes by, when its own and NATS's are far apart."""

import time
from datetime import UTC, datetime

import pytest

from tests.kit import until
from tests.promises.harness import Shop, record_types
from tests.stored.orders import Orders
from toolbus_actors.executor.flows.second_tries import SecondTries
from toolbus_actors.executor.store.clock import Clock

MONTH = 30 * 86_400


@pytest.mark.parametrize(
    ("agreed_before", "ours", "of_nats", "expected"),
    [
        (True, MONTH, 0, 0),
        (True, -MONTH, 0, 0),
        (True, 0, MONTH, 0),
        (True, 0, -MONTH, 0),
        (True, MONTH, MONTH, MONTH),
        (False, MONTH, 0, 0),
        (False, 0, MONTH, 0),
    ],
)
def test_it_goes_by_the_clock_that_did_not_jump_or_else_by_the_earlier(
    monkeypatch, agreed_before, ours, of_nats, expected
):
    clock, real = Clock(), time.time
    monkeypatch.setattr(Clock, "skipped", 0)
    if agreed_before:
        clock.hear(datetime.fromtimestamp(real(), UTC).isoformat())
        clock.now()
    monkeypatch.setattr(time, "time", lambda: real() + ours)
    clock.hear(datetime.fromtimestamp(real() + of_nats, UTC).isoformat())
    assert round((clock.now() - real()) / MONTH) * MONTH == expected


async def test_calls_that_are_made_while_the_executors_clock_is_wrong_get_the_right_time(testbed, monkeypatch):
    shop, real = Shop(), time.time
    bus = await testbed.start(shop.worker())
    for jump in (MONTH, -MONTH):
        monkeypatch.setattr(time, "time", lambda jump=jump: real() + jump)
        call = await shop.session(bus).call("write", {"name": "paid"})
        assert {round((each.at - real()) / MONTH) for each in (await bus.history(call.call_id)).records} == {0}


async def test_a_parked_call_can_be_approved_while_the_executors_clock_is_ahead(testbed, monkeypatch):
    shop, real = Shop(), time.time
    bus = await testbed.start(shop.worker())
    parked = await shop.session(bus).call("erase", {"name": "parked"})
    monkeypatch.setattr(time, "time", lambda: real() + MONTH)
    await bus.approve(parked.call_id, by="ops")
    assert (await bus.wait(parked.call_id)).ok


async def test_a_worker_that_joins_while_the_clock_is_ahead_does_not_count_as_new_ever_after(testbed, monkeypatch):
    orders, real = Orders(), time.time
    bus = await testbed.start()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: real() + MONTH)
        await testbed.add_worker(orders.worker())
    paused = await orders.session(bus).call("buggy")
    checks, check = [], SecondTries.check
    monkeypatch.setattr(SecondTries, "check", lambda self: checks.append(check(self)))
    await until(lambda: len(checks) > 1)
    assert (await record_types(bus, paused)).count("Started") == 1
    assert (await bus.wait(paused.call_id, 0)).state == "paused"
