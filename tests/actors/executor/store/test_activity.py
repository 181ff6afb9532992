import random
import shutil
import time
from collections import Counter

import anyio
import pytest

import toolbus
from tests.actors.executor.store.histories import History
from tests.deployments import add_app, reload_server
from toolbus.console.plots import percentile
from toolbus_actors.executor.store.activity import read_activity, read_totals
from toolbus_contracts.queries import ReadActivity, ReadTotals


def worker():
    made = toolbus.Worker("shop")

    @made.tool(effect="destructive")
    async def delete() -> None:
        """Needs approval."""

    @made.tool(effect="write")
    async def charge() -> None:
        """Ends unknown."""
        raise toolbus.OutcomeUnknown

    return made


def outcomes(tally):
    return {(each.outcome, each.code): each.count for each in tally.outcomes}


async def test_each_outcome_is_counted_once_and_again_the_same_after_a_rebuild(testbed):
    bus = await testbed.start(worker())
    session = bus.session("s", principal="p", tools=["delete", "charge"])
    for _ in range(2):
        charged = await session.call("charge", key="k")
    assert (await bus.status()).unknown_calls == 1
    await bus.resolve(charged.call_id, state="succeeded", by="ops", force=True)
    await bus.deny((await session.call("delete")).call_id, by="ops")
    for number in range(20):
        await session.call(f"made_up_{number}")

    totals = await bus.totals()
    assert {tool: outcomes(tally) for tool, tally in totals.items()} == {
        "@none": {("refused", "out-of-scope"): 20},
        "charge": {("unknown", "outcome-unknown"): 1, ("succeeded", ""): 1},
        "delete": {("denied", "approval-denied"): 1},
    }
    assert [sum(tally.latencies) for tally in totals.values()] == [0, 1, 0]
    for period in ("15m", "1h", "24h", "7d"):
        activity = await bus.activity(period, tool="charge")
        assert sum(sum(outcomes(tally).values()) for tally in activity.tallies) == 2
        assert 0 < activity.start + activity.step * len(activity.tallies) - activity.at <= activity.step

    await testbed.core.stop()
    shutil.rmtree(testbed.folder / "index")
    await testbed.add_core()
    assert await bus.totals() == totals


async def test_a_refused_call_to_a_capability_counts_under_its_name(testbed):
    bus = await testbed.start()
    refused = await bus.session("s", principal="p", tools=["text-to-image"]).call("text-to-image", {"prompt": "A cat"})
    totals = {tool: outcomes(tally) for tool, tally in (await bus.totals()).items()}
    assert totals == {"text-to-image": {("refused", refused.error.code): 1}}


async def test_latency_leaves_out_the_wait_for_an_approver(testbed):
    bus = await testbed.start(worker())
    call_id = (await bus.session("s", principal="p", tools=["delete"]).call("delete")).call_id
    await anyio.sleep(0.05)
    await bus.approve(call_id, by="ops")
    await bus.wait(call_id)
    at = {type(record).__name__: record.at for record in (await bus.history(call_id)).records}
    assert (await bus.totals())["delete"].seconds == pytest.approx(at["Finished"] - at["Rechecked"], abs=1e-4)


async def test_only_operators_read_the_activity(testbed):
    await testbed.start()
    creds = add_app(testbed.server.deployment, "backend")
    await anyio.to_thread.run_sync(reload_server, testbed.server.process)
    app = await testbed.connect(creds)
    for read in (app.activity, app.totals):
        with pytest.raises(toolbus.Forbidden):
            await read()


async def test_outcomes_of_many_minutes_fall_into_their_steps_also_when_the_clock_jumps(ledger):
    chance, began, history = random.Random(1), time.time() - 700, History()
    ended = [(began + 2 * number - chance.choice([0, 0, 25]), chance.choice("ab")) for number in range(300)]
    for number, (at, tool) in enumerate(ended, 1):
        history.call(tool=tool, at=at)
        if number == 150:
            history.call(tool="ahead", at=at + 30 * 86_400)
        if number % 3 == 0:
            history.commit_to(ledger)
            await ledger.flush()

    with ledger.index.snapshot() as db:
        totals = {tool: outcomes(tally)["succeeded", ""] for tool, tally in read_totals(db, ReadTotals()).tools}
        assert totals == Counter(tool for _, tool in ended) + Counter(["ahead"])
        for period in ("15m", "1h", "24h", "7d"):
            read = read_activity(db, ReadActivity(period=period, tool="a"))
            counted = Counter({n: sum(outcomes(tally).values()) for n, tally in enumerate(read.tallies)})
            assert counted == Counter((at - read.start) // read.step for at, tool in ended if tool == "a")


async def test_a_percentile_is_within_a_tenth_of_the_real_latency(ledger):
    history, latencies = History(), [0.00037, 0.0123, 0.26, 4.3, 63, 3100, 80_000]
    for seconds in latencies:
        history.finish(history.begin(history.accept(tool=str(seconds), at=1000)), at=1000 + seconds)
    history.commit_to(ledger)
    await ledger.flush()
    with ledger.index.snapshot() as db:
        tallies = dict(read_totals(db, ReadTotals()).tools)
    for seconds in latencies:
        for share in (0.01, 0.99):
            assert percentile(tallies[str(seconds)].latencies, share) == pytest.approx(seconds, rel=0.1)


async def test_a_rebuild_gives_the_same_plots_of_old_outcomes(ledger):
    history, now = History(), time.time()
    ended = [now - 1.07**number for number in reversed(range(200))]
    ledger.building = True
    for number, at in enumerate(ended, 1):
        history.call(at=at)
        if number % 4 == 0:
            history.commit_to(ledger)
            await ledger.flush()

    with ledger.index.snapshot() as db:
        assert outcomes(dict(read_totals(db, ReadTotals()).tools)["write"]) == {("succeeded", ""): 200}
        for period in ("15m", "1h", "24h", "7d"):
            read = read_activity(db, ReadActivity(period=period))
            counted = Counter({n: sum(outcomes(tally).values()) for n, tally in enumerate(read.tallies)})
            assert counted == Counter((at - read.start) // read.step for at in ended if at >= read.start)
