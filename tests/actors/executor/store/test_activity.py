import random
import shutil
import time
from collections import Counter

import anyio
import pytest

import toolbus
from toolbus_actors.executor.store.activity import count_new, read_activity, read_totals
from toolbus_actors.executor.store.index import open_index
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
    creds = testbed.server.deployment.add_app("backend")
    await anyio.to_thread.run_sync(testbed.server.process.reload)
    app = await testbed.connect(creds)
    for read in (app.activity, app.totals):
        with pytest.raises(toolbus.Forbidden):
            await read()


def test_outcomes_of_many_minutes_fall_into_their_steps_also_when_the_clock_goes_back(tmp_path):
    chance, began = random.Random(1), time.time() - 700
    ended = [(began + 2 * number - chance.choice([0, 0, 25]), chance.choice("ab")) for number in range(300)]
    with open_index(tmp_path) as index, index.db as db:
        for position, (at, tool) in enumerate(ended, 1):
            db.execute("INSERT INTO calls (position, tool, attempts, refused) VALUES (?, ?, 0, 0)", (position, tool))
            db.execute("INSERT INTO records VALUES (?1, ?1, ?2, 'call.succeeded', NULL, NULL)", (position, at))
            if position % 3 == 0:
                count_new(db, position - 3)

        totals = read_totals(db, None, ReadTotals()).tools
        assert {tool: outcomes(tally)["succeeded", ""] for tool, tally in totals} == Counter(tool for _, tool in ended)
        for period in ("15m", "1h", "24h", "7d"):
            read = read_activity(db, None, ReadActivity(period=period, tool="a"))
            counted = Counter({n: sum(outcomes(tally).values()) for n, tally in enumerate(read.tallies)})
            assert counted == Counter((at - read.start) // read.step for at, tool in ended if tool == "a")
