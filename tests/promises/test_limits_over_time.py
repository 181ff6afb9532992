"""Limits, where a call comes back to its queue or the policy file changes under it."""

import sqlite3
import time
from contextlib import closing

import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import ending, reaches
from tests.promises.test_limits import EXCEEDED, Bank, cap, limit
from toolbus_actors.executor.limits.usage import LimitUsage
from toolbus_actors.executor.store.ledger import Ledger


@pytest.fixture
def bank(testbed, monkeypatch):
    monkeypatch.setattr("toolbus_actors.authorizer.policy._POLL_SECONDS", 0.02)
    return Bank(testbed)


def all_last_for_days(testbed):
    """Whether the memos of the limits have been stored, and with the longer window."""
    [index] = (testbed.folder / "index").glob("*.sqlite")
    with closing(sqlite3.connect(index)) as db:
        ends = [end for key, end in db.execute("SELECT key, until FROM memos") if key[:2] in (b"Lc", b"Lk")]
    return ends and min(ends) > 86_400


def age_by(monkeypatch, seconds):
    age = Ledger.age.fget
    monkeypatch.setattr(Ledger, "age", property(lambda ledger: age(ledger) + seconds))


@pytest.mark.parametrize("places", [{}, {"concurrent": 1}], ids=["window", "window and places"])
async def test_a_flow_that_wakes_and_a_retry_do_not_wait_behind_calls_that_wait_for_the_window(testbed, places):
    worker, path = toolbus.Worker("shop"), testbed.folder / "policy.toml"

    @worker.flow(effect="write", tools=[])
    async def order(flow: toolbus.Flow) -> None:
        """Wait for a word."""
        await flow.wait("go")

    @worker.tool(effect="write", lane=None, retry=toolbus.Retry(attempts=2, backoff=0.01))
    async def charge(ctx: toolbus.Context) -> None:
        """Be busy until another call waits."""
        if ctx.attempt == 1:
            await until(lambda: "charge" in waiting)
            raise toolbus.ToolError("Busy.", retryable=True)

    path.write_text("".join(limit(name, max=1, window="1h", over="wait", **places) for name in ("order", "charge")))
    bus, waiting = await testbed.start(worker, policy=path), {}
    session = bus.session("chat", principal="ann", tools=["order", "charge"])
    flow, retried = await session.call("order"), await session.submit("charge")
    await reaches(bus, retried, "running")
    for tool in ("order", "charge"):
        waiting[tool] = await session.submit(tool)
    await bus.signal(flow.call_id, "go", None)
    await reaches(bus, retried, "succeeded")
    await reaches(bus, flow, "succeeded")
    assert [(each.counts[0].used, each.waiting) for each in await bus.limits()] == [(1, 1), (1, 1)]


async def test_a_waiting_call_that_is_over_a_lowered_max_is_denied_and_holds_up_no_other(bank):
    bus = await bank.open(cap("pay", over="wait"), "pay")
    assert (await bank.call("pay", 30)).ok
    large, small = await bank.submit("pay", 80), await bank.submit("pay", 10)
    await bank.edit(cap("pay", over="wait", max=50), lambda limits: limits["pay"].max == 50)
    await reaches(bus, small, "succeeded")
    denied = await bus.wait(large.call_id)
    assert (ending(denied), denied.error.limit) == (("denied", "limit-exceeded", "no", False), "pay")
    assert bank.paid["ann"] == await bank.used("pay") == 40


@pytest.mark.parametrize("over", ["deny", "ask"])
async def test_after_an_edit_of_over_no_call_waits_for_the_room_of_one_that_stands_behind_it(bank, over):
    bus = await bank.open(cap("pay", over="wait", concurrent=1), "pay")
    await reaches(bus, await bank.submit("pay", 0, how="hold"), "running")
    first = await bank.submit("pay", 80)
    await bank.edit(cap("pay", over=over, concurrent=1), lambda limits: limits["pay"].over == over)
    second = await bank.submit("pay", 30)
    bank.gates["hold"].set()
    await reaches(bus, second, "succeeded")
    assert (ending(await bus.wait(first.call_id)), bank.paid["ann"]) == (EXCEEDED, 30)


async def test_a_max_that_is_lowered_while_the_core_is_down_holds_for_the_first_call_that_waited(bank, monkeypatch):
    # So that the calls certainly come before the executor's next look at the limits.
    monkeypatch.setattr("toolbus_actors.executor.limits._ASK_EVERY", 3600)
    bus = await bank.open(cap("pay", over="wait", concurrent=1), "pay")
    await reaches(bus, await bank.submit("pay", 10, how="hold"), "running")
    large, small = await bank.submit("pay", 80), await bank.submit("pay", 10)
    await bank.testbed.core.stop()
    bank.policy.write_text(cap("pay", over="wait", concurrent=1, max=50))
    bank.gates["hold"].set()
    await bank.restart()
    await reaches(bus, small, "succeeded")
    assert ((await bus.wait(large.call_id)).state, bank.paid["ann"]) == ("denied", 20)


async def test_places_that_are_added_to_a_limit_hold_for_the_calls_that_wait_for_it(bank):
    bus = await bank.open(cap("pay", over="wait", max=1), "pay")
    calls = [await bank.submit("pay", how="hold") for _ in range(4)]
    await bank.edit(cap("pay", over="wait", concurrent=2), lambda limits: limits["pay"].running >= 2)
    [found] = await bus.limits()
    assert (found.running, found.waiting) == (2, 2)
    bank.gates["hold"].set()
    assert all([(await bus.wait(call.call_id)).ok for call in calls])


async def test_an_unknown_call_gives_its_amount_back_under_a_window_that_was_made_longer(bank, monkeypatch):
    bus = await bank.open(cap("pay", window="1h"), "pay")
    unknown = await bank.call("pay", 70, how="unsure")
    await bank.edit(cap("pay", window="30d"), lambda limits: limits["pay"].window > 3600)
    await until(lambda: all_last_for_days(bank.testbed))
    age_by(monkeypatch, 7200)
    assert await bank.used("pay") == 70
    await bus.resolve(unknown.call_id, state="failed", ran="no", by="ops")
    assert await bank.used("pay") == 0


async def test_reading_the_counts_while_the_window_is_made_longer_loses_none(bank, monkeypatch):
    bus, ranked = await bank.open(cap("pay", window="1h"), "pay"), LimitUsage._ranked
    await reaches(bus, await bank.submit("pay", 10, how="hold"), "running")

    async def slowly(usage, terms, prefix):
        bank.policy.write_text(cap("pay", window="30d"))
        await until(lambda: all_last_for_days(bank.testbed))
        return await ranked(usage, terms, prefix)

    monkeypatch.setattr(LimitUsage, "_ranked", slowly)
    await bus.limits()
    assert (await bank.call("pay", 60)).ok
    monkeypatch.setattr(LimitUsage, "_ranked", ranked)
    age_by(monkeypatch, 7200)
    # An edit has the counts read again from what is stored.
    await bank.edit(cap("pay", window="30d", max=99), lambda limits: limits["pay"].max == 99)
    assert await bank.used("pay") == 70
    bank.gates["hold"].set()


async def test_a_retry_that_is_over_a_lowered_max_ends_with_the_error_of_its_last_attempt(bank, testbed):
    worker = toolbus.Worker("shop")

    @worker.tool(effect="write", retry=toolbus.Retry(attempts=2, backoff=0.01))
    async def charge(cents: int) -> None:
        """Be busy."""
        raise toolbus.ToolError("Busy.", retryable=True)

    bank.policy.write_text(cap("charge", over="wait", every_attempt=True))
    bus = await testbed.start(worker, policy=bank.policy)
    call = await bus.session("chat", principal="ann", tools=["charge"]).submit("charge", {"cents": 80})

    async def has_run():
        return (await bus.wait(call.call_id, 0)).attempts

    await until(has_run)
    bank.policy.write_text(cap("charge", over="wait", every_attempt=True, max=50))
    result = await reaches(bus, call, "failed")
    assert (result.error.message, result.attempts) == ("Busy.", 1)


async def test_a_limit_that_is_removed_and_added_again_with_a_longer_window_keeps_its_counts_for_it(bank, monkeypatch):
    await bank.open(cap("pay", window="1h"), "pay")
    assert (await bank.call("pay", 70)).ok
    await bank.edit(cap("other", "pay"), lambda limits: "pay" not in limits)
    await bank.edit(cap("pay", window="30d"), lambda limits: "pay" in limits)
    assert await bank.used("pay") == 70
    await until(lambda: all_last_for_days(bank.testbed))
    age_by(monkeypatch, 7200)
    await bank.edit(cap("pay", window="30d", max=99), lambda limits: limits["pay"].max == 99)
    assert (await bank.call("pay", 70)).error.code == "limit-exceeded"


async def test_small_calls_do_not_take_the_room_that_a_retry_waits_for(bank, testbed):
    worker = toolbus.Worker("shop")

    @worker.tool(effect="write", lane=None, retry=toolbus.Retry(attempts=2, backoff=0))
    async def charge(cents: int) -> None:
        """Be too busy for a large amount."""
        if cents > 50:
            raise toolbus.ToolError("Busy.", retryable=True)

    # Unlike new calls, the retry does not wait for the second limit.
    budget = cap("total", "charge", over="wait", max=1000)
    bank.policy.write_text(cap("charge", over="wait", every_attempt=True) + budget)
    bus = await testbed.start(worker, policy=bank.policy)
    session = bus.session("chat", principal="ann", tools=["charge"])
    large = await session.submit("charge", {"cents": 60})

    async def waits_again():
        [result] = await bus.calls()
        return result.attempts and result.state == "queued"

    await until(waits_again)
    await testbed.advance(1)
    small = await session.submit("charge", {"cents": 10})
    [found] = await bus.limits("charge")
    assert (found.counts[0].used, found.waiting) == (60, 2)
    await bus.cancel(large.call_id, by="ops")
    await reaches(bus, small, "succeeded")


async def test_small_calls_of_another_tool_do_not_take_the_room_that_a_large_call_waits_for(bank):
    bus = await bank.open(cap("spend", "*", over="wait"), "pay", "tip")
    assert (await bank.call("pay", 50)).ok
    large = await bank.session().submit("pay", {"cents": 90})
    small = await bank.session().submit("tip", {"cents": 5})
    # By the time that this call has ended, the small one would have started too.
    assert (await bank.call("tip", 5, principal="bob")).ok
    assert [each.call_id for each in await bus.calls(state="queued")] == [small.call_id, large.call_id]
    await bus.cancel(large.call_id, by="ops")
    await reaches(bus, small, "succeeded")


async def test_a_call_that_one_limit_has_parked_may_sit_out_the_window_of_another(bank, testbed):
    bus = await bank.open(cap("daily", "pay", over="ask") + cap("weekly", "pay", over="wait", window="7d"), "pay")
    assert (await bank.call("pay", 70)).ok
    parked = await bank.call("pay", 70)
    assert (await bus.approve(parked.call_id, by="ops")).state == "queued"
    await testbed.advance(7 * 86_400 + 1)
    await reaches(bus, parked, "succeeded")


async def test_advancing_the_clock_starts_each_waiting_call_when_its_window_has_room(bank, testbed):
    bus = await bank.open(cap("pay", over="wait"), "pay")
    session, began = bank.session(), time.time()
    calls = [await session.submit("pay", {"cents": 70}, start_within=60 * 3600) for _ in range(4)]
    await testbed.advance(7 * 86_400)
    assert [(await bus.wait(call.call_id, 0)).state for call in calls] == [*["succeeded"] * 3, "failed"]
    ends = [(await bus.history(call.call_id)).records[-1].at for call in calls]
    assert [round((end - began) / 3600) for end in ends] == [0, 24, 48, 60]


@pytest.mark.parametrize(("options", "state"), [({}, "succeeded"), ({"start_within": 3600}, "failed")])
async def test_a_call_may_sit_out_a_window_that_applies_only_since_its_input_was_changed(bank, testbed, options, state):
    bus = await bank.open(cap("pay", over="wait", window="7d", when="input.cents > 50"), "pay")
    assert (await bank.call("pay", 70)).ok
    parked = await bank.session().call("pay", {"cents": 10}, needs_approval=True, **options)
    assert (await bus.approve(parked.call_id, by="ops", input={"cents": 70})).state == "queued"
    await bank.restart(cold=True)
    await testbed.advance(8 * 86_400)
    await reaches(bus, parked, state)
