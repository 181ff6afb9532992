import asyncio
import shutil

import anyio
import msgspec
import pytest

from tests.chaos.cluster import open_cluster
from tests.chaos.disk import why_no_power_cuts
from tests.chaos.load import flawless_load
from tests.kit import until
from toolbus_contracts import subjects

FRONT, EXECUTOR = ("router", "authorizer"), ("executor",)


async def test_a_waiting_call_returns_its_result_after_every_actor_and_the_server_were_killed(open_shop):
    shop = await open_shop(cores=[("router",), ("authorizer",), EXECUTOR])
    cluster, results = shop.cluster, []

    async def call(ticket):
        results.append(await shop.call("charge", ticket, gate="go"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call, "running")
        await cluster.started("running")
        queued = await shop.submit("charge", "queued")
        for process in (*shop.cores, *cluster.nodes):
            process.kill()
        shutil.rmtree(shop.cores[-1].env["TOOLBUS_DIR"])
        tasks.start_soon(call, "sent to nobody")
        cluster.open_gate("go")
        for core in shop.cores:
            core.start()
        await cluster.nodes[0].restart()
    results.append(await shop.operator.wait(queued.call_id))
    assert {result.key: [result.output] for result in results} == {
        ticket: [entry.run for entry in cluster.starts(ticket)] for ticket in ("running", "queued", "sent to nobody")
    }


async def test_calls_go_on_when_the_server_is_killed_twice_in_quick_succession(open_shop):
    shop = await open_shop()
    async with flawless_load(shop):
        for _ in range(2):
            shop.cluster.nodes[0].kill()
            await shop.cluster.nodes[0].restart()
            await until(lambda: shop.cluster.link.connected)


async def test_a_frozen_leader_that_thaws_after_another_took_over_starts_nothing(open_shop):
    shop = await open_shop(cores=[FRONT, EXECUTOR, EXECUTOR], failover_after=0.5)
    cluster = shop.cluster
    first = await shop.submit("charge", "first", gate="go")
    await cluster.started("first")
    cancelled, last = await shop.submit("charge", "cancelled"), await shop.submit("charge", "last")
    old = await until(cluster.leading_executor)
    async with flawless_load(shop):
        old.freeze()
        # It misses the cancel, so it will think that `cancelled` is next in the lane.
        old.proxy.cut()
        assert (await shop.operator.cancel(cancelled.call_id)).error.ran == "no"
        seen = len(old.output)
        old.thaw()
        cluster.open_gate("go")
        await until(lambda: "this executor follows" in old.output[seen:], "the old leader to step down")
        assert (await shop.operator.wait(last.call_id)).ok
    next(core for core in shop.cores[1:] if core is not old).kill()
    assert [await shop.state(each) for each in (first, cancelled, last)] == ["succeeded", "cancelled", "succeeded"]
    assert [len(cluster.starts(ticket)) for ticket in ("first", "cancelled", "last")] == [1, 0, 1]


async def test_a_result_that_the_store_refuses_is_stored_later_and_the_tool_runs_once(open_shop):
    shop = await open_shop()
    cluster, core = shop.cluster, shop.cores[0]
    parked = await shop.call("erase", "mail", gate="go")
    await shop.operator.approve(parked.call_id, by="dana")
    await cluster.started("mail")

    config = (await until(lambda: cluster.jetstream("INFO")))["config"]
    assert "config" in await cluster.jetstream("UPDATE", msgspec.json.encode(config | {"max_msg_size": 1}))
    cluster.open_gate("go")
    await until(lambda: "refuses to store" in core.output, "the store to fail")
    told = []

    async def wait():
        told.append(await shop.operator.wait(parked.call_id))

    async with cluster.overhear("toolbus.>") as heard, anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await until(lambda: heard["toolbus.operator.ops.request"], "the question")
        tries = heard[subjects.JOURNAL]
        await until(lambda: heard[subjects.JOURNAL] > tries + 3, "more tries to store it")
        assert told == [], "A caller was told an outcome that is not stored."
        await cluster.jetstream("UPDATE", msgspec.json.encode(config))
    assert told[0].output == cluster.starts("mail")[0].run
    assert await shop.records(parked) == ["Accepted", "Decided", "Rechecked", "Started", "Finished"]
    assert len(cluster.starts("mail")) == 1


async def test_an_executor_that_misses_the_answers_to_its_writes_recognises_them(open_shop):
    shop = await open_shop(cores=[FRONT, EXECUTOR])
    executor = shop.cores[1]
    async with flawless_load(shop) as load:
        for _ in range(2):
            await executor.proxy.lose_answer(b'"seq"')
            await load.goes_on()
    assert executor.output.count("lost its connection") >= 2
    assert "follows" not in executor.output


async def test_half_a_commit_from_a_killed_leader_counts_for_nothing(open_shop):
    shop = await open_shop()
    cluster, core = shop.cluster, shop.cores[0]
    before = await shop.call("charge", "before")
    core.kill()
    with cluster.link.exchange() as exchange:
        exchange.send(subjects.JOURNAL, b'toolbus/1 1/2\n{"position":1,"records":[{"type":"Acc')
        assert b'"seq"' in await exchange.receive(30)
    await core.restart()
    after = await shop.call("charge", "after")
    core.kill()
    shutil.rmtree(core.env["TOOLBUS_DIR"])
    await core.restart()
    assert [await shop.state(each) for each in (before, after)] == ["succeeded", "succeeded"]


async def test_a_job_that_is_lost_on_its_way_to_an_idle_worker_is_given_out_again(open_shop):
    shop = await open_shop()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(shop.workers[0].proxy.lose_answer, b'"lost job"')
        result = await shop.session.call("charge", {"ticket": "lost job"}, timeout=30)
    assert (result.state, result.attempts) == ("succeeded", 1)
    assert await shop.records(result) == ["Accepted", "Started", "Released", "Started", "Finished"]


async def test_sigterm_lets_running_calls_finish_and_takes_no_new_ones(open_shop):
    shop = await open_shop()
    running = [await shop.submit(tool, tool, gate="go") for tool in ("refund", "move")]
    await shop.cluster.started("refund")
    worker = await shop.cluster.started("move")

    async def is_draining():
        return all(each.draining for each in (await shop.operator.status()).workers)

    worker.process.terminate()
    await until(is_draining)
    later = await shop.submit("refund", "later")
    shop.cluster.open_gate("go")
    assert await worker.ended() == 0
    assert [await shop.state(each) for each in (*running, later)] == ["succeeded", "succeeded", "queued"]
    assert (await shop.operator.status()).workers == []
    worker.start()
    assert (await shop.operator.wait(later.call_id)).ok


async def test_a_rolling_deploy_of_the_core_and_of_a_changed_schema_loses_nothing(open_shop):
    shop = await open_shop(cores=[(), ()], workers=0)
    cluster = shop.cluster
    old_workers = [await cluster.add_worker("versions.py", CHAOS_VERSION="old") for _ in range(2)]
    await cluster.ready()
    async with flawless_load(shop, "charge") as load:
        for old, core in zip(old_workers, shop.cores, strict=True):
            await (await cluster.add_worker("versions.py", CHAOS_VERSION="new")).ready()
            # Only the new version fits this, whichever worker has more room.
            assert (await shop.call("charge", f"new for {old.name}", currency="CHF")).unwrap()[1] == "CHF"
            await load.goes_on()
            assert await old.terminate() == 0
            assert await core.terminate() == 0
            await core.restart()
    assert {type(result.output) for result in load.results.values()} == {str, list}


async def test_a_new_leader_refuses_no_call_for_a_version_whose_worker_it_has_yet_to_hear(open_shop):
    shop = await open_shop(workers=0)
    earlier = await shop.cluster.add_worker("versions.py", CHAOS_VERSION="new")
    await earlier.ready()
    await (await shop.cluster.add_worker("versions.py", CHAOS_VERSION="old")).ready()
    earlier.freeze()
    shop.cores[0].kill()
    await shop.cores[0].restart()
    asyncio.get_running_loop().call_later(0.3, earlier.thaw)
    assert (await shop.call("charge", "a", currency="CHF")).unwrap()[1] == "CHF"


async def test_workers_and_actors_may_start_before_the_server(tmp_path):
    async with open_cluster(tmp_path) as cluster:
        cluster.nodes[0].kill()
        parts = [await cluster.add_worker(), await cluster.add_core()]
        await until(lambda: all(part.proxy.connections for part in parts), "both to try")
        await cluster.nodes[0].restart()
        await cluster.ready()
        session = (await cluster.connect("store")).session("chat", principal="user", tools=["charge"])
        assert (await session.call("charge", {"ticket": "a"})).ok


@pytest.mark.parametrize("flush", [True, False])
async def test_a_key_outlasts_a_power_cut_only_if_the_server_flushes(open_shop, flush):
    if reason := why_no_power_cuts():
        pytest.skip(f"This machine allows no power cuts: {reason}.")
    shop = await open_shop(disks=True, flush=flush)
    node, core = shop.cluster.nodes[0], shop.cores[0]
    await shop.call("charge", "a")
    node.unplug()
    core.kill()
    shutil.rmtree(core.env["TOOLBUS_DIR"])
    await node.restart()
    await core.restart()
    shop.workers[0].kill()
    await shop.workers[0].restart()
    assert (await shop.call("charge", "a")).ok
    assert len(shop.cluster.starts("a")) == (1 if flush else 2)
