"""Actors alone, in any order and in several copies; and workers that come and go."""

import itertools
import threading

import anyio
import pytest

import toolbus
from tests.actors.shop import CountingShop, granted
from tests.deployments import add_worker
from tests.kit import PATIENCE, together, until
from tests.toolbus.deploy.plain_nats import connect, settle
from toolbus_contracts import subjects

ORDER = {"order_id": "A-1"}


@pytest.mark.parametrize("order", list(itertools.permutations(["router", "authorizer", "executor"])), ids="-".join)
async def test_actors_start_alone_in_any_order_after_their_worker(testbed, order):
    shop = CountingShop()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(testbed.add_worker, shop.worker)
        for actor in order:
            await testbed.add_core([actor])
    assert (await shop.session(await testbed.connect()).call("refund", ORDER)).ok


@pytest.mark.parametrize("actor", ["router", "authorizer"])
async def test_nothing_runs_while_an_actor_is_missing_and_the_call_goes_on_when_it_comes(testbed, actor):
    shop = CountingShop()
    await testbed.add_core({"router", "authorizer", "executor"} - {actor})
    await testbed.add_worker(shop.worker)
    session = shop.session(await testbed.connect())

    async def start_late():
        # The client sends again only when its first request has come to nothing.
        await calls.next_msg(PATIENCE)
        await calls.next_msg(PATIENCE)
        assert not shop.runs
        await testbed.add_core([actor])

    async with connect(testbed.server.credentials("core")) as watcher:
        calls = await watcher.subscribe(subjects.call("*"))
        await settle(watcher)
        result, _ = await together(session.call("refund", ORDER), start_late())
    assert (result.ok, result.replayed, shop.runs) == (True, False, {"refund": 1})


async def test_copies_of_every_actor_run_each_call_once_and_take_over_from_one_that_stops(testbed):
    shop = CountingShop()
    actors = ["router", "authorizer", "executor"]
    first = [await testbed.add_core([actor]) for actor in actors]
    await together(*(testbed.add_core([actor]) for actor in actors * 2))
    await testbed.add_worker(shop.worker)
    bus = await testbed.connect()

    async def calls(numbers):
        return await together(*(shop.session(bus, f"s{n}").call("refund", ORDER, key="k") for n in numbers))

    assert all(result.ok for result in await calls(range(40)))
    for part in first:
        await part.stop()
    assert [result.replayed for result in await calls(range(80))] == [True] * 40 + [False] * 40
    assert shop.runs == {"refund": 80}


async def test_copies_of_a_worker_share_the_load_and_none_takes_more_than_its_concurrency(testbed):
    copies = [CountingShop(concurrency=2), CountingShop(concurrency=2)]
    bus = await testbed.start(*(copy.worker for copy in copies))
    pending = [await copies[0].session(bus).submit("slow_read", {"gate": "g"}) for _ in range(6)]
    await until(lambda: sum(copy.runs["g"] for copy in copies) >= 4)
    (info,) = await bus.tools(["slow_read"])
    assert ([copy.runs["g"] for copy in copies], info.copies, info.running, info.queued) == ([2, 2], 2, 4, 2)
    for copy in copies:
        copy.gates["g"].set()
    assert all(result.ok for result in await together(*(bus.wait(each.call_id) for each in pending)))


async def test_calls_wait_while_no_worker_is_up_and_follow_a_tool_to_another_worker(testbed):
    old, new = CountingShop("old"), CountingShop("new")
    bus = await testbed.start()
    part = await testbed.add_worker(old.worker)
    session = old.session(bus)
    await session.call("refund", ORDER, key="done")
    with pytest.raises(toolbus.ConfigError, match=r"live worker 'old' already serves a tool named '\w+'. Rename"):
        await testbed.add_worker(new.worker)
    await part.stop()
    pending = await session.submit("refund", ORDER)
    assert (await bus.wait(pending.call_id, timeout=0.1)).state == "queued"
    await testbed.add_worker(new.worker)
    assert (await bus.wait(pending.call_id)).ok
    assert (await session.call("refund", ORDER, key="done")).replayed
    assert (old.runs, new.runs) == ({"refund": 1}, {"refund": 1})


async def test_a_new_version_of_a_tool_judges_new_calls_but_not_replays(testbed):
    shop, changed = CountingShop(), toolbus.Worker("shop")

    @changed.tool(effect="write")
    async def refund(order_number: int) -> int:
        """Refund."""
        return order_number

    bus = await testbed.start()
    part = await testbed.add_worker(shop.worker)
    session = shop.session(bus)
    await session.call("refund", ORDER, key="k")
    await part.stop()
    await testbed.add_worker(changed)
    assert (await session.call("refund", {"order_number": 1})).output == 1
    assert (await session.call("refund", ORDER)).error.code == "invalid-input"
    assert (await session.call("refund", ORDER, key="k")).replayed


async def test_plain_functions_run_side_by_side_in_threads(testbed):
    worker, all_in = toolbus.Worker("threads", concurrency=50), threading.Barrier(50, timeout=30)

    @worker.tool(effect="read")
    def meet() -> int:
        """Wait for the others."""
        return all_in.wait()

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["meet"])
    assert {result.output for result in await together(*(session.call("meet") for _ in range(50)))} == set(range(50))


async def test_a_worker_that_stops_finishes_its_running_calls_first(testbed):
    shop = CountingShop()
    bus = await testbed.start()
    part = await testbed.add_worker(shop.worker, drain=30)
    pending = await shop.session(bus).submit("slow_write", {"gate": "g"})
    await until(lambda: shop.runs["g"])

    async def draining():
        return (await bus.status()).workers[0].draining

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(part.stop)
        await until(draining)
        shop.gates["g"].set()
    assert (await bus.wait(pending.call_id)).ok


async def test_a_worker_whose_credentials_lack_a_tool_or_its_name_is_told_what_to_change(testbed):
    await testbed.start()
    credentials = await granted(testbed, add_worker(testbed.server.deployment, "shop", ["lookup"]))
    with pytest.raises(toolbus.ConfigError, match=r"do not list the tool '\w+'. Add it with `toolbus init"):
        await testbed.add_worker(CountingShop().worker, credentials)
    with pytest.raises(toolbus.ConfigError, match="not those of the worker 'other'"):
        await testbed.add_worker(CountingShop("other").worker, credentials)
