import anyio
import pytest

from tests.kit import until
from tests.promises.harness import Shop, restart_core
from toolbus_actors.client import feed as client_feed
from toolbus_actors.executor.events import feed
from toolbus_actors.executor.store.queries import Queries


@pytest.fixture
def seen(monkeypatch):
    """What the executor is asked, and what it asks the index."""
    seen, answer, run = {"reads": [], "queries": []}, feed.Feed.answer, Queries.run
    monkeypatch.setattr(feed.Feed, "answer", lambda self, read: seen["reads"].append(read) or answer(self, read))
    monkeypatch.setattr(Queries, "run", lambda self, *args: seen["queries"].append(args) or run(self, *args))
    monkeypatch.setattr(feed.Feed.read, "__defaults__", (None, 0.05))
    monkeypatch.setattr(client_feed, "_CHECK_EVERY", 0.05)
    return seen


async def test_idle_readers_cause_no_request_and_no_query_and_still_follow_a_new_leader(testbed, seen):
    shop, got = Shop(), []
    bus = await testbed.start(shop.worker())

    async def read(**filters):
        async for event in bus.events(**filters, types=["call.succeeded"]):
            got.append((*filters.values(), event.key))

    async with anyio.create_task_group() as readers:
        for number in range(50):
            readers.start_soon(lambda number=number: read(principal=f"user-{number}"))
            readers.start_soon(lambda number=number: read(session=f"chat-{number}"))
        await until(lambda: sum(bool(each.idle and each.after) for each in seen["reads"]) >= 100)
        seen["reads"].clear()
        seen["queries"].clear()
        for _ in range(5):
            await shop.session(bus).call("read", {"name": "somebody else's"})
        await until(lambda: len(seen["reads"]) >= 3)
        assert [each.after for each in seen["reads"]] == [None] * len(seen["reads"])
        await shop.session(bus, "chat-3", "user-7").call("read", {"name": "a"}, key="first")
        await until(lambda: len(got) == 2)
        assert not [args for args in seen["queries"] if args[0] is feed.read_events]
        await restart_core(testbed)
        await shop.session(bus, "chat-4", "user-7").call("read", {"name": "a"}, key="second")
        with anyio.fail_after(client_feed.IDLE_WAIT - 10):
            await until(lambda: len(got) == 4)
        readers.cancel_scope.cancel()
    assert sorted(got) == [("chat-3", "first"), ("chat-4", "second"), ("user-7", "first"), ("user-7", "second")]


async def test_a_reader_that_falls_behind_what_is_kept_in_memory_misses_nothing(testbed, monkeypatch):
    monkeypatch.setattr(feed, "_MOST_KEPT_BYTES", 2000)
    shop = Shop()
    bus = await testbed.start(shop.worker())
    events, got = bus.events(session="chat"), []
    for calls in (1, 10, 1, 4):
        for _ in range(calls):
            await shop.session(bus).call("read", {"name": "a"})
        got += [await anext(events) for _ in range(4 * calls)]
    again = bus.events()
    assert [event.id for event in got] == [(await anext(again)).id for _ in got]
