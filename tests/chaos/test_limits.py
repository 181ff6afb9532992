"""Limits under races and kills, judged by the ledger that the tools keep outside the bus."""

import anyio
import pytest

from tests.chaos import limits
from tests.chaos.cluster import TOOLS, open_cluster
from tests.kit import together, until
from toolbus_contracts.lifecycle.records import Finished

CAP = 700
PLACES = 5
POLICY = f"""
[[limit]]
name = "cap"
tools = ["move"]
amount = "1 + input.account % 3"
max = {CAP}
window = "24h"

[[limit]]
name = "api"
tools = ["refund"]
concurrent = {PLACES}
"""


@pytest.fixture
async def cluster(tmp_path):
    async with open_cluster(tmp_path, lease=3, failover_after=1) as cluster:
        cluster.policy.write_text(POLICY)
        yield cluster


async def test_1000_racing_calls_book_exactly_what_fits_through_two_routers_and_a_killed_leader(cluster):
    for actors in [("router", "authorizer"), ("executor",)] * 2:
        await cluster.add_core(*actors)
    await cluster.add_worker()
    await cluster.ready()
    session = (await cluster.connect("store")).session("chat", principal="user", tools=TOOLS)
    leader = await until(cluster.leading_executor)

    def move(number):
        input = {"ticket": str(number), "account": number, "mode": "decline" if number % 10 == 0 else "ok"}
        return session.call("move", input, key=str(number))

    async def kill_the_leader():
        await until(lambda: len(cluster.entries()) > 60)
        leader.kill()

    *results, _ = await together(*map(move, range(1000)), kill_the_leader())
    assert {each.error.code for each in results if each.error} == {"declined", "limit-exceeded"}
    # A call that was refused while a doomed one held its room fits now. Calls of 1 take all that is left.
    number = 1002
    while (result := await move(number)).ok:
        number += 30
    assert result.error.code == "limit-exceeded"
    assert sum(1 + int(entry.ticket) % 3 for entry in cluster.entries() if entry.event == "done") == CAP


async def test_four_copies_never_run_more_than_concurrent_and_a_lost_one_keeps_its_places_for_its_lease(cluster):
    await cluster.add_core()
    for _ in range(4):
        await cluster.add_worker()
    await cluster.ready()
    session = (await cluster.connect("store")).session("chat", principal="user", tools=TOOLS)
    operator = await cluster.connect("ops")
    calls = [await session.submit("refund", {"ticket": str(n), "gate": "go", "pause": 0.03}) for n in range(100)]
    victim = await cluster.started(str(0))
    await until(lambda: len(cluster.entries()) >= PLACES)
    victim.kill()
    lost = {entry.call_id for entry in cluster.entries() if entry.pid == victim.pid}
    cluster.open_gate("go")
    results = [await operator.wait(call.call_id) for call in calls]
    assert {each.call_id for each in results if not each.ok} >= lost

    # Each place of the dead copy counts until the bus has given its run up.
    ends = {}
    for call_id in lost:
        ends[call_id] = next(
            each.at for each in (await operator.history(call_id)).records if isinstance(each, Finished)
        )
    for start, running in limits.crowds(cluster.entries(), places=PLACES):
        assert sum(ends.get(entry.call_id, float("inf")) > start.at for entry in running) <= PLACES
    assert len({entry.pid for entry in cluster.entries()}) == 4

    with anyio.fail_after(60):
        await together(*(session.submit("refund", {"ticket": f"late-{n}", "gate": "never"}) for n in range(PLACES)))
        for number in range(PLACES):
            await cluster.started(f"late-{number}")
