"""Senders of large messages are held back, and nobody else is."""

import asyncio
import os
import time

import anyio
import pytest

import toolbus
from tests.kit import together, until
from toolbus_actors.executor.api import credit as credits
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.runtime.connection import Connection
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import credit
from toolbus_contracts.credit import AskCredit, Credit
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder, encode

LARGE = os.urandom(250_000).hex()
# How many of them the executor lets be under way.
AT_ONCE = 4
APP = Peer("app", "default")


class Warehouse:
    def __init__(self):
        self.worker, self.stored, self.giving, self.go = (
            toolbus.Worker("warehouse", concurrency=64),
            [],
            0,
            anyio.Event(),
        )

        @self.worker.tool(effect="write")
        async def store(name: str, text: str = "") -> int:
            """Take a text."""
            self.stored.append(name)
            return len(text)

        @self.worker.tool(effect="read")
        async def give() -> str:
            """Give a large text, together with all other calls."""
            self.giving += 1
            await self.go.wait()
            return LARGE


def call(bus, session, tool="store", **input):
    return bus.session(session, principal="ann", tools=[tool]).call(tool, input)


async def test_large_inputs_of_many_clients_wait_with_them_while_small_calls_go_on(testbed, monkeypatch):
    monkeypatch.setattr(credits, "_LENT_FOR", 8)
    warehouse, reached = Warehouse(), set()

    async def policy(request):
        """Keeps the large calls under way."""
        if request.input.get("text"):
            reached.add(request.session)
            await warehouse.go.wait()
        return "allow"

    await testbed.start(warehouse.worker, policy=policy, policy_timeout=60)
    clients = [await testbed.connect() for _ in range(8)]
    jobs = [call(bus, f"{id(bus)}-{number}", name="large", text=LARGE) for bus in clients for number in range(3)]
    large = asyncio.create_task(together(*jobs))
    await until(lambda: len(reached) >= AT_ONCE)
    for bus in clients:
        assert (await call(bus, "small", name="small")).ok
    assert len(reached) == AT_ONCE
    warehouse.go.set()
    assert [result.unwrap() for result in await large] == [len(LARGE)] * 24


async def test_a_small_call_does_not_overtake_a_large_one_of_its_own_session(testbed):
    warehouse = Warehouse()
    bus = await testbed.start(warehouse.worker)
    await together(*(call(bus, "chat", name=str(n), text=LARGE[: 100_000 * (n % 2 == 0)]) for n in range(8)))
    assert warehouse.stored == list("01234567")


async def test_a_session_asks_for_its_large_calls_together_and_they_keep_their_order_if_a_request_is_lost(
    testbed, monkeypatch
):
    warehouse, asked, post = Warehouse(), [], Connection.post
    bus = await testbed.start(warehouse.worker)

    def lose_the_first(connection, subject, data, *rest):
        if subject == credit.subject(APP):
            asked.append(Decoder(AskCredit)(data))
            if len(asked) == 1:
                return
        post(connection, subject, data, *rest)

    monkeypatch.setattr(Connection, "post", lose_the_first)
    await together(*(call(bus, "chat", name=str(n), text=LARGE[:100_000]) for n in range(6)))
    assert len({each.reply for each in asked[:6]}) == 6
    # The others give their credit back while they wait for the first.
    assert {each.reply for each in asked if not each.size} >= {each.reply for each in asked[1:6]}
    assert warehouse.stored == list("012345")


async def test_no_credit_is_given_back_while_nothing_is_lost(testbed, monkeypatch):
    warehouse, sizes, post = Warehouse(), [], Connection.post
    bus = await testbed.start(warehouse.worker)

    def note(connection, subject, data, *rest):
        if subject == credit.subject(APP):
            sizes.append(Decoder(AskCredit)(data).size)
        post(connection, subject, data, *rest)

    monkeypatch.setattr(Connection, "post", note)
    await together(*(call(bus, "chat", name=str(n), text=LARGE[:100_000]) for n in range(150)))
    assert 0 not in sizes
    assert warehouse.stored == [str(n) for n in range(150)]


async def test_large_outputs_that_end_at_once_reach_the_core_a_few_at_a_time(testbed, monkeypatch):
    warehouse, sizes, append = Warehouse(), [], Journal.append

    def measured(journal, commit, end):
        sizes.append(len(commit))
        return append(journal, commit, end)

    monkeypatch.setattr(Journal, "append", measured)
    bus = await testbed.start(warehouse.worker)

    async def end_all_at_once():
        await until(lambda: warehouse.giving == 30)
        warehouse.go.set()

    _, *results = await together(end_all_at_once(), *(call(bus, "chat", "give") for _ in range(30)))
    assert all(result.unwrap() == LARGE and result.attempts == 1 for result in results)
    assert max(sizes) < (AT_ONCE + 1) * len(LARGE)


async def test_credit_that_is_never_used_comes_back_and_the_wait_for_it_is_no_outage(testbed):
    bus = await testbed.start(Warehouse().worker, unavailable_after=2.5)
    async with open_link(testbed.server.credentials("app"), "hoarder", [APP]) as link:
        with link.exchange(APP) as exchange:
            for number in range(6):
                exchange.send(credit.subject(APP), encode(AskCredit(reply=f"{APP.inbox}.n{number}", size=1_000_000)))
            assert [Decoder(Credit)(await exchange.receive(60)).granted for _ in range(3)] == [True, True, False]
    assert (await call(bus, "chat", name="late", text=LARGE)).ok


async def test_a_large_call_to_a_bus_that_is_down_gives_up_with_its_key(testbed):
    testbed.configure(unavailable_after=0.3)
    session = (await testbed.connect()).session("chat", principal="ann", tools=["store"])
    with pytest.raises(toolbus.BusUnavailable) as raised:
        await session.call("store", {"text": LARGE}, key="mine")
    assert raised.value.key == "mine"


async def test_many_replays_of_a_large_result_leave_the_core_a_few_at_a_time(testbed, monkeypatch):
    warehouse, sizes, send = Warehouse(), [], Connection.send_now
    warehouse.go.set()
    session = (await testbed.start(warehouse.worker)).session("chat", principal="ann", tools=["give"])
    await session.call("give", key="k")
    monkeypatch.setattr(Connection, "send_now", lambda self: sizes.append(self._unsent_bytes) or send(self))
    results = await together(*(session.call("give", key="k") for _ in range(40)))
    assert all(result.replayed and result.output == LARGE for result in results)
    assert max(sizes) < (AT_ONCE + 1) * len(LARGE)


async def _impatient_app(testbed):
    warehouse = Warehouse()
    warehouse.go.set()
    await testbed.start(warehouse.worker)
    testbed.configure(unavailable_after=2)
    bus = await testbed.connect()
    return bus, bus.session("chat", principal="ann", tools=["give"])


@pytest.mark.parametrize("how", ["replay", "wait"])
async def test_an_app_that_is_slow_to_take_its_large_results_gets_them_all(testbed, how):
    bus, session = await _impatient_app(testbed)
    first = await session.call("give", key="k")

    async def take():
        result = await (session.call("give", key="k") if how == "replay" else bus.wait(first.call_id))
        # The app's own work, which holds up its event loop.
        time.sleep(0.035)
        return result.output == LARGE

    assert set(await together(*(take() for _ in range(200)))) == {True}


@pytest.mark.parametrize(("how", "count"), [("input", 200), ("cancel", 200), ("wait", 2000)])
async def test_an_app_that_is_slow_to_take_any_other_answers_gets_them_all(testbed, how, count):
    # Together they are more than NATS holds for one reader.
    warehouse, text = Warehouse(), LARGE[: 100_000_000 // count]

    @warehouse.worker.tool(effect="read")
    async def echo(text: str) -> str:
        """Give the text back."""
        return text

    await testbed.start(warehouse.worker)
    testbed.configure(unavailable_after=2)
    bus = await testbed.connect()
    first = await call(bus, "chat", "echo", text=text)

    async def take():
        answer = await getattr(bus, how)(first.call_id)
        time.sleep(7 / count)
        return (answer["text"] if how == "input" else answer.output) == text

    assert set(await together(*(take() for _ in range(count)))) == {True}


async def test_a_call_that_is_never_answered_gives_up_while_others_get_large_results(testbed, monkeypatch):
    _, session = await _impatient_app(testbed)
    post = Connection.post
    monkeypatch.setattr(
        Connection, "post", lambda self, to, data, *rest: b"unheard-key" in data or post(self, to, data, *rest)
    )
    ignored = asyncio.create_task(session.call("give", key="unheard-key"))
    with anyio.fail_after(20):
        while not ignored.done():
            assert (await session.call("give", key="k")).ok
    assert isinstance(ignored.exception(), toolbus.BusUnavailable)
