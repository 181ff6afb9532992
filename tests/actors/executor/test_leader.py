import sqlite3
import time
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

import toolbus
from tests.kit import until
from tests.promises.harness import Shop, ending, record_types, restart_core
from toolbus_actors.client import caller
from toolbus_actors.executor import quarantine
from toolbus_actors.executor.api.admission import Admission
from toolbus_actors.executor.calls.waiters import Waiters
from toolbus_actors.executor.flows.steps import Steps
from toolbus_actors.executor.quarantine import Quarantine
from toolbus_actors.executor.store import listing, writer
from toolbus_actors.executor.store.index import Index
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.workers import dispatch
from toolbus_contracts.lifecycle import rules


@pytest.mark.logs_error("failed in the middle of its work")
async def test_a_failure_in_the_middle_of_a_change_stores_none_of_it(testbed, monkeypatch):
    shop = Shop()
    bus = await testbed.start(shop.worker())
    add, half_made = Waiters.add, []

    def fail_once(waiters, call, *args, **options):
        if not half_made:
            half_made.append(call.id)
            raise KeyError("a bug")
        return add(waiters, call, *args, **options)

    # Admission calls it after it has added the call's first record.
    monkeypatch.setattr(Waiters, "add", fail_once)
    result = await shop.session(bus).call("write", {"name": "a"}, key="k")
    assert (result.ok, shop.started) == (True, ["a"])
    assert [call.call_id for call in await bus.calls()] == [result.call_id] != half_made
    assert await record_types(bus, result) == ["Accepted", "Started", "Finished"]


@pytest.mark.logs_error("failed in the middle of its work", "failed twice")
@pytest.mark.parametrize("what", ["call", "query", "result", "step"])
async def test_a_message_that_always_makes_the_executor_fail_does_so_only_twice(testbed, monkeypatch, what):
    shop, terms, barred = Shop(), [], []
    owner, name, is_bad = {
        "call": (Admission, "admit", lambda _, routed: routed.request.key == "bad"),
        "query": (listing, "list_calls", lambda _, request: request.search == "bad"),
        "result": (rules, "report", lambda _call, _now, result, _settings: bytes(result.output) == b'"bad"'),
        "step": (Steps, "_begin", lambda _, _call, _flow, ask: bytes(ask.value) == b'"bad"'),
    }[what]
    sound, worker, bars, take_lead = getattr(owner, name), shop.worker(), Quarantine.bars, writer.Writer.take_lead

    def buggy(*args):
        if is_bad(*args):
            raise KeyError("a bug")
        return sound(*args)

    @worker.flow(effect="read", tools=["read"])
    async def order(flow: toolbus.Flow) -> None:
        """Record a value."""
        await flow.step("value", lambda: "bad")

    monkeypatch.setattr(owner, name, buggy)
    monkeypatch.setattr(Quarantine, "bars", lambda *args: bars(*args) and not barred.append(args))
    monkeypatch.setattr(writer.Writer, "take_lead", lambda *args: terms.append(args) or take_lead(*args))
    monkeypatch.setattr(caller, "RESEND_AFTER", 0.2)
    monkeypatch.setattr(caller.Caller.ask, "__defaults__", (0.2,))
    monkeypatch.setattr("toolbus_actors.worker.flows.asks.RESEND_AFTER", 0.2)
    bus = await testbed.start(worker)
    session = bus.session("chat", principal="ann", tools=["write", "order"])
    async with anyio.create_task_group() as tasks:
        if what == "query":
            tasks.start_soon(partial(bus.calls, search="bad"))
        elif what == "step":
            flow = await session.submit("order")
        elif what == "call":
            tasks.start_soon(partial(session.call, "write", {"name": "bad"}, key="bad"))
        else:
            assert (await session.call("write", {"name": "bad"})).state == "unknown"
        await until(lambda: barred or len(terms) > 3)
        assert (await session.call("write", {"name": "good"})).ok
        tasks.cancel_scope.cancel()
    if what == "step":
        await bus.cancel(flow.call_id, force=True)
    assert (len(terms), shop.started.count("bad")) == (3, what == "result")


@pytest.mark.logs_error("failed in the middle of its work", "failed twice")
@pytest.mark.parametrize("what", ["read", "parallel", "stored", "timer"])
async def test_a_call_whose_start_or_timer_always_fails_waits_until_its_bar_lapses(testbed, monkeypatch, what):
    shop, terms, take_lead = Shop(), [], writer.Writer.take_lead
    owner, name = (rules, "expire") if what == "timer" else (dispatch, "job_for")
    sound, tool = getattr(owner, name), "read" if what == "read" else "parallel"

    def buggy(call, *args, **options):
        if call.accepted.key == "bad":
            raise KeyError("a bug")
        return sound(call, *args, **options)

    monkeypatch.setattr(owner, name, buggy)
    monkeypatch.setattr(writer.Writer, "take_lead", lambda *args: terms.append(args) or take_lead(*args))
    monkeypatch.setattr(caller, "RESEND_AFTER", 0.2)
    bus = await testbed.start()
    copy, session = await testbed.add_worker(shop.worker()), shop.session(bus)
    if what in ("stored", "timer"):
        # Otherwise the commit that fails may be the one that accepts the call, which then gets another id.
        await copy.stop()
    bad = await session.submit(tool, {"name": "bad"}, key="bad", start_within=0.2 if what == "timer" else 60)
    if what == "timer":
        await until(lambda: len(terms) > 1)
    if what in ("stored", "timer"):
        await testbed.add_worker(shop.worker())
    await until(lambda: len(terms) > 2)
    assert (await session.call(tool, {"name": "good"})).ok
    assert (len(terms), shop.started, (await bus.wait(bad.call_id, 0)).state) == (3, ["good"], "queued")

    monkeypatch.setattr(owner, name, sound)
    monkeypatch.setattr(quarantine, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 601))
    result = await bus.wait(bad.call_id)
    if what == "timer":
        assert (ending(result), shop.started) == (("failed", "timeout", "no", True), ["good"])
    else:
        assert (result.ok, shop.started) == (True, ["good", "bad"])


async def test_a_stored_result_is_given_at_once_only_while_the_lead_is_not_in_doubt(testbed, monkeypatch):
    shop = Shop()
    session = shop.session(await testbed.start(shop.worker()))
    await session.call("write", {"name": "a"}, key="k")
    journal_is_back, confirm = anyio.Event(), Journal.confirm

    async def slow_to_confirm(journal, end):
        await journal_is_back.wait()
        await confirm(journal, end)

    monkeypatch.setattr(Journal, "confirm", slow_to_confirm)
    monkeypatch.setattr(writer, "_TRUSTED_FOR", 3600)
    assert (await session.call("write", {"name": "a"}, key="k")).replayed
    monkeypatch.setattr(writer, "_TRUSTED_FOR", 0)
    with anyio.move_on_after(0.3) as waiting:
        await session.call("write", {"name": "a"}, key="k")
    journal_is_back.set()
    assert waiting.cancelled_caught
    assert (await session.call("write", {"name": "a"}, key="k")).replayed


@pytest.mark.logs_error("Cannot write the index")
async def test_an_executor_does_not_lead_until_its_rebuilt_index_can_find_keys(testbed, monkeypatch):
    shop, tries, index_names = Shop(), [], Index.index_names
    session = shop.session(await testbed.start(shop.worker()))
    await session.call("write", {"name": "a"}, key="k")
    led_with_names, take_lead = [], writer.Writer.take_lead

    def full_disk_at_first(index):
        tries.append(index)
        if len(tries) < 4:
            raise sqlite3.OperationalError("database or disk is full")
        index_names(index)

    def noted(self, end):
        led_with_names.append(self._ledger.index.has_names)
        return take_lead(self, end)

    monkeypatch.setattr(Index, "index_names", full_disk_at_first)
    monkeypatch.setattr(writer.Writer, "take_lead", noted)
    await restart_core(testbed, cold=True)
    assert (await session.call("write", {"name": "a"}, key="k")).replayed
    assert (led_with_names, len(tries)) == ([True], 4)
