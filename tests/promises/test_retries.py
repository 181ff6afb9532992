"""`retry=` runs a call again only where that is safe, and `reconcile=` settles one that nobody saw end."""

import math
import threading
import time

import anyio
import pytest

import toolbus
from tests.kit import until
from tests.promises.hand_worker import hand_worker, spec
from tests.promises.harness import ending, reaches, record_types, restart_core
from toolbus_actors.executor.store import clock, queries
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts import subjects
from toolbus_contracts.errors import RunLost
from toolbus_contracts.lifecycle.records import BackingOff, Inconclusive, Started
from toolbus_contracts.work import Beat, Goodbye, TakeInquiries

QUICK = toolbus.Retry(attempts=3, backoff=0.02)


class Bank:
    """Each tool takes a script, which says how each of its attempts ends."""

    def __init__(self, retry=QUICK, concurrency=32):
        self.runs = []
        self.worker = toolbus.Worker("bank", concurrency=concurrency)
        self.worker.tool(name="read", effect="read", retry=retry)(self._run)
        self.worker.tool(name="upsert", effect="write", idempotent=True, retry=retry)(self._run)
        self.worker.tool(name="pay", effect="write", once="{ctx.session}", retry=retry)(self._run)
        self.worker.tool(name="next", effect="write")(self._run)

    def session(self, bus, id="chat"):
        return bus.session(id, principal="ann", tools=["read", "upsert", "pay", "next"])

    async def _run(self, script: str, ctx: toolbus.Context) -> int:
        """Follow the script."""
        self.runs.append((ctx.call_id, ctx.attempt))
        match script.split()[ctx.attempt - 1]:
            case "busy":
                raise toolbus.ToolError("Busy.", code="busy", retryable=True)
            case "no":
                raise toolbus.ToolError("No.", code="no")
            case "partly":
                raise toolbus.ToolError("Half done.", code="partly", retryable=True, may_have_acted=True)
            case "bug":
                raise RuntimeError("hunter2")
            case "unsure":
                raise toolbus.OutcomeUnknown
            case "lost":
                raise RunLost
            case "slow":
                await anyio.sleep_forever()
            case step if step != "ok":
                raise toolbus.ToolError("Later.", code="later", retry_after=float(step))
        return ctx.attempt


async def test_a_call_runs_again_only_where_that_is_safe(testbed):
    bank = Bank()
    bus = await testbed.start(bank.worker)
    for number, (tool, script, attempts, expected) in enumerate([
        ("pay", "busy busy ok", 3, None),
        ("pay", "busy busy busy ok", 3, ("failed", "busy", "yes", True)),
        ("pay", "no ok", 1, ("failed", "no", "yes", False)),
        ("pay", "busy bug ok", 2, ("failed", "tool-failed", "yes", False)),
        ("pay", "partly ok", 1, ("failed", "partly", "yes", False)),
        ("pay", "unsure ok", 1, ("unknown", "outcome-unknown", "maybe", False)),
        ("pay", "busy lost ok", 2, ("unknown", "outcome-unknown", "maybe", False)),
        ("upsert", "bug unsure ok", 3, None),
        ("upsert", "slow ok", 2, None),
        ("upsert", "bug busy busy", 3, ("failed", "busy", "yes", False)),
        ("read", "bug bug bug", 3, ("failed", "tool-failed", "yes", True)),
        ("read", "busy busy lost ok", 4, None),
        ("next", "busy ok", 1, ("failed", "busy", "yes", True)),
    ]):  # fmt: skip
        bank.runs.clear()
        timeout = 1 if "slow" in script else None
        result = await bank.session(bus, str(number)).call(tool, {"script": script}, timeout=timeout, start_within=60)
        assert (ending(result) if result.error else None) == expected, script
        assert bank.runs == [(result.call_id, attempt + 1) for attempt in range(attempts)], script
        assert "hunter2" not in repr(result._sent)


async def test_a_pause_keeps_the_lane_holds_no_slot_and_outlasts_the_executor(testbed):
    bank = Bank(concurrency=1)
    bus = await testbed.start(bank.worker)
    session = bank.session(bus)
    paused = await session.submit("pay", {"script": "200 ok"})
    behind = await session.submit("next", {"script": "ok"})
    short = await bank.session(bus, "other").submit("pay", {"script": "1 ok"})
    await until(lambda: len(bank.runs) == 2)
    await reaches(bus, short, "queued")
    await restart_core(testbed, cold=True)
    assert (await bus.wait(short.call_id)).output == 2
    records = (await bus.history(short.call_id)).records
    (pause,), (_, second) = ([each for each in records if isinstance(each, kind)] for kind in (BackingOff, Started))
    assert second.at >= pause.until >= pause.at + 1
    assert (await bus.wait(behind.call_id, 0)).state == "queued"

    # Each run so far has said that nothing changed, so the business id is free.
    assert ending(await bus.cancel(paused.call_id)) == ("cancelled", "cancelled", "yes", False)
    assert (await bus.wait(behind.call_id)).ok
    assert (await session.call("pay", {"script": "ok"})).ok


async def test_a_pause_longer_than_the_call_may_wait_is_left_to_the_caller(testbed):
    bank = Bank()
    result = await bank.session(await testbed.start(bank.worker)).call("pay", {"script": "3600 ok"})
    assert (*ending(result), result.attempts) == ("failed", "later", "yes", True, 1)
    assert result.error.retry_after == result.for_model()["error"]["retry_after"] == 3600


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (lambda: {"retry": 3}, "must be a toolbus.Retry"),
        (lambda: {"retry": toolbus.Retry(attempts=0)}, "attempts must be"),
        (lambda: {"retry": toolbus.Retry(backoff=float("nan"))}, "backoff must be"),
        (lambda: {"reconcile": True}, "must be a function"),
        (lambda: {"reconcile": lambda input: None}, r"two arguments: \(input, ctx\)"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, why):
    with pytest.raises(toolbus.ConfigError, match=why):
        toolbus.Worker("bank").tool(effect="write", name="pay", **options())(Bank()._run)


def transfers(run, **options):
    worker = toolbus.Worker("bank")

    @worker.tool(effect="write", once="{order}", lane=None, **options)
    async def transfer(order: str, ctx: toolbus.Context) -> str:
        """Send money."""
        return await run(order, ctx)

    return worker


async def test_reconcile_settles_unknown_calls_also_those_from_before_it_was_deployed(testbed):
    booked, asked = {}, []

    async def run(order, ctx):
        booked[ctx.call_id] = f"receipt {order}"
        raise toolbus.OutcomeUnknown

    def reconcile(input, ctx):
        asked.append(input["order"])
        if input["order"] == "flaky" and asked.count("flaky") == 1:
            raise ConnectionError("hunter2")
        return None if input["order"] == "flaky" and asked.count("flaky") == 2 else booked[ctx.call_id]

    bus = await testbed.start(lease=2)
    old = await testbed.add_worker(transfers(run))
    session = bus.session("chat", principal="ann", tools=["transfer"])
    orders = ["flaky", *map(str, range(10))]
    calls = [await session.call("transfer", {"order": order}) for order in orders]
    await old.stop()
    for _ in range(2):
        await testbed.add_worker(transfers(run, reconcile=reconcile))
    assert [(await reaches(bus, call, "succeeded")).output for call in calls] == [f"receipt {each}" for each in orders]
    assert sorted(asked) == sorted([*orders, "flaky", "flaky"]) and len(booked) == len(orders)
    *earlier, last = (await bus.history(calls[0].call_id)).records
    assert (last.by, last.via) == ("reconcile", "worker bank")
    raised, misfit = [each.detail for each in earlier if isinstance(each, Inconclusive)]
    assert "hunter2" in raised and "string" in misfit
    with pytest.raises(toolbus.AlreadyDecided, match="reconcile function already settled"):
        await bus.resolve(calls[0].call_id, state="failed", by="dana")


async def test_reconcile_is_not_asked_while_the_tool_runs_nor_believed_while_its_effect_may_still_come(testbed):
    asked, release = [], anyio.Event()

    async def run(order, ctx):
        if order == "running":
            await release.wait()
        elif not asked:
            raise toolbus.OutcomeUnknown
        return "sent"

    async def reconcile(input, ctx):
        asked.append(input["order"])
        raise toolbus.ToolError("The bank has no such transfer.", code="not-sent")

    bus = await testbed.start(transfers(run, reconcile=reconcile), lease=2)
    session = bus.session("chat", principal="ann", tools=["transfer"])
    running = await session.call("transfer", {"order": "running"}, timeout=0.5, start_within=60)
    dropped = await session.call("transfer", {"order": "dropped"}, timeout=1, start_within=60)
    await until(lambda: len(asked) >= 2)
    assert set(asked) == {"dropped"} and (await bus.wait(dropped.call_id, 0)).state == "unknown"
    release.set()
    await reaches(bus, running, "succeeded")
    await restart_core(testbed, overrun=0.1)
    assert ending(await reaches(bus, dropped, "failed")) == ("failed", "not-sent", "no", True)
    assert await record_types(bus, dropped) == ["Accepted", "Started", "Finished", "Finished"]
    assert (await session.call("transfer", {"order": "dropped"})).output == "sent"


async def test_a_reconcile_that_finds_the_bank_busy_or_hangs_is_asked_again(testbed, monkeypatch):
    asked, over = [], threading.Event()

    async def run(order, ctx):
        raise toolbus.OutcomeUnknown

    def reconcile(input, ctx):
        asked.append(order := input["order"])
        if asked.count(order) == 1:
            if order == "busy":
                raise toolbus.ToolError("The bank is busy.", retryable=True)
            over.wait()
        return "sent"

    # So that "it did not happen" would be believed at once.
    monkeypatch.setattr(queries, "age_at", lambda *_: -3600)
    bus = await testbed.start(transfers(run, reconcile=reconcile, timeout=0.3), lease=1)
    session = bus.session("chat", principal="ann", tools=["transfer"])
    try:
        for call in [await session.submit("transfer", {"order": order}) for order in ("busy", "hangs")]:
            await reaches(bus, call, "succeeded")
    finally:
        over.set()


async def test_a_new_leader_asks_no_reconcile_before_it_can_know_what_still_runs(testbed, monkeypatch):
    bus, credentials = await testbed.start(overrun=0), testbed.server.credentials("worker")
    async with hand_worker(credentials, "bank") as stuck, hand_worker(credentials, "bank", "other") as other:

        async def inquiries():
            return (await other.ask(subjects.work("bank"), TakeInquiries(tool="pay", room=1)))["jobs"]

        async def is_given_up():
            return "Released" in await record_types(bus, call)

        await stuck.offer(spec("pay", timeout=0.05))
        call = await bus.session("chat", principal="ann", tools=["pay"]).submit("pay")
        job = await stuck.take()
        await until(is_given_up)
        assert not await inquiries()
        monkeypatch.setattr(Roster, "complete", False)
        await restart_core(testbed)
        assert not await inquiries()
        await stuck.report(held=[job.run])
        await stuck.ask(subjects.work("bank"), Beat(instance=stuck.instance))
        monkeypatch.setattr(Roster, "complete", True)
        assert not await inquiries()
        await stuck.ask(subjects.work("bank"), Goodbye(instance=stuck.instance))
        assert await inquiries()


@pytest.mark.parametrize("days_at_start", [0, -30])
async def test_a_clock_that_jumps_ahead_does_not_make_reconcile_believed_early(testbed, monkeypatch, days_at_start):
    asked, real = [], time.time

    async def run(order, ctx):
        raise toolbus.OutcomeUnknown

    async def reconcile(input, ctx):
        asked.append(ctx.call_id)
        raise toolbus.ToolError("The bank has no such transfer yet.")

    bus = await testbed.start(lease=2)
    monkeypatch.setattr(clock, "_FAR", math.inf)
    monkeypatch.setattr(time, "time", lambda: real() + days_at_start * 86_400)
    await testbed.add_worker(transfers(run, reconcile=reconcile))
    call = await bus.session("chat", principal="ann", tools=["transfer"]).call("transfer", {"order": "1"})
    monkeypatch.setattr(time, "time", lambda: real() + (days_at_start + 30) * 86_400)
    asked.clear()

    async def asked_twice_or_settled():
        return len(asked) > 2 or (await bus.wait(call.call_id, 0)).state != "unknown"

    await until(asked_twice_or_settled)
    assert (await bus.wait(call.call_id, 0)).state == "unknown"


async def test_a_pause_that_was_set_under_a_clock_a_month_ahead_lasts_only_its_length(testbed, monkeypatch):
    bank, real = Bank(), time.time
    # As if NATS's clock were wrong too.
    monkeypatch.setattr(clock, "_FAR", math.inf)
    bus = await testbed.start(bank.worker)
    monkeypatch.setattr(time, "time", lambda: real() + 30 * 86_400)
    call = await bank.session(bus).submit("pay", {"script": "0.5 ok"})
    await until(lambda: bank.runs)
    await reaches(bus, call, "queued")
    monkeypatch.setattr(time, "time", real)
    assert (await bus.wait(call.call_id, 20)).output == 2


async def test_reconcile_knows_the_flow_that_made_the_call(testbed):
    worker = toolbus.Worker("bank")

    @worker.tool(effect="write", reconcile=lambda input, ctx: ctx.parent)
    async def transfer() -> str | None:
        """Send money."""
        raise toolbus.OutcomeUnknown("No answer.")

    @worker.flow(effect="write", tools=["transfer"])
    async def pay(flow: toolbus.Flow) -> str | None:
        """Pay."""
        return (await flow.call("transfer", {})).unwrap()

    bus = await testbed.start(worker)
    paying = await bus.session("chat", principal="ann", tools=["pay"]).submit("pay")
    assert (await bus.wait(paying.call_id)).output == paying.call_id
