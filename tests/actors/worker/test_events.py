"""Events: on their subjects, from a cursor, and through durable handlers."""

import json
from collections import Counter

import anyio
import pytest

import toolbus
from tests.actors.shop import PASSWORD, CountingShop, events_until, granted
from tests.deployments import add_app, add_worker
from tests.kit import together, until
from tests.toolbus.deploy.plain_nats import connect, settle

ORDER = {"order_id": "A-1"}


def listener(seen, *types, tool="refund"):
    worker = toolbus.Worker("audit")

    @worker.on(*types, tool=tool)
    async def note(event):
        seen.append((event.type, event.key))

    return worker


async def test_a_plain_client_sees_each_step_on_its_subject_with_no_input_output_or_replay(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    other = await testbed.connect(await granted(testbed, add_app(testbed.server.deployment, "other")))
    async with connect(testbed.server.credentials("app")) as plain:
        subscription = await plain.subscribe("toolbus.events.default.>")
        await settle(plain)
        session = shop.session(bus)
        for _ in range(2):
            result = await session.call("refund", {"order_id": PASSWORD}, key="k")
        await session.call("crash")
        await bus.deny((await session.call("erase", ORDER)).call_id, by="ops")
        await session.call("made up.*")
        expected = [f"refund.call.{step}" for step in ("accepted", "queued", "running", "succeeded")]
        expected += [f"crash.call.{step}" for step in ("accepted", "queued", "running", "failed")]
        expected += [f"erase.call.{step}" for step in ("accepted", "awaiting-approval", "denied")]
        expected += ["@none.call.refused"]
        messages = [await subscription.next_msg(20) for _ in expected]
    assert [message.subject.removeprefix("toolbus.events.default.") for message in messages] == expected
    assert not any(PASSWORD.encode() in message.data for message in messages)
    sent = [json.loads(message.data) for message in messages]
    assert (sent[3]["call_id"], sent[3]["principal"], sent[7]["code"]) == (result.call_id, "ann", "tool-failed")
    assert [event.id for event in await events_until(bus, "call.refused")] == [event["id"] for event in sent]
    await shop.session(other).call("lookup", ORDER)
    assert {event.app for event in await events_until(other, "call.succeeded")} == {"other"}
    with pytest.raises(toolbus.Forbidden):
        await anext(other.events(app="default"))


async def test_events_resume_after_any_cursor_and_can_be_filtered(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    await shop.session(bus, "one").call("lookup", ORDER)
    start = await bus.cursor()
    await shop.session(bus, "two").call("refund", ORDER)
    await shop.session(bus, "one").call("crash")
    events = await events_until(bus, "call.failed", after=start)
    assert [event.tool for event in events] == ["refund"] * 4 + ["crash"] * 4
    for event, following in zip(events, events[1:], strict=False):  # noqa: RUF007
        assert (await events_until(bus, following.type, after=event.cursor))[0].id == following.id
    assert {event.tool for event in await events_until(bus, "call.failed", session="one")} == {"lookup", "crash"}
    (done,) = await events_until(bus, "call.succeeded", tool="refund", types=["call.succeeded"])
    assert (await done.result()).output["order_id"] == "A-1"
    live, _ = await together(events_until(bus, "call.refused", after=events[-1].cursor), shop.session(bus).call("x"))
    assert [event.code for event in live] == ["out-of-scope"]
    with pytest.raises(ValueError, match=r"call\.succeeded"):
        await anext(bus.events(types=["call.done"]))


async def test_a_handler_gets_the_events_that_came_while_it_and_the_executor_were_down(testbed):
    shop, seen = CountingShop(), []
    bus = await testbed.start(shop.worker)
    session = shop.session(bus)
    await session.call("refund", ORDER, key="before")
    part = await testbed.add_worker(listener(seen, "call.succeeded"), drain=30)
    await session.call("refund", ORDER, key="up")
    await until(lambda: seen)
    await part.stop()
    await session.call("refund", ORDER, key="down")
    await session.call("lookup", ORDER, key="another tool")
    await testbed.core.stop()
    await testbed.add_core()
    await testbed.add_worker(listener(seen, "call.succeeded"))
    await session.call("refund", ORDER, key="back")
    await until(lambda: ("call.succeeded", "back") in seen)
    assert [key for _, key in seen] == ["up", "down", "back"]


async def test_a_deploy_that_adds_a_type_loses_no_event_and_gives_the_old_copy_none_of_the_new_type(testbed):
    shop, old, new = CountingShop(), [], []
    session = shop.session(await testbed.start(shop.worker))
    wrong = ORDER | {"amount_cents": -1}
    await (await testbed.add_worker(listener(old, "call.succeeded"))).stop()
    await session.call("refund", wrong, key="before the deploy")
    await session.call("refund", ORDER, key="between")
    part = await testbed.add_worker(listener(new, "call.succeeded", "call.failed"), drain=30)
    await until(lambda: new)
    await part.stop()
    assert new == [("call.succeeded", "between")]

    await testbed.add_worker(listener(old, "call.succeeded"))
    await (await testbed.add_worker(listener(new, "call.succeeded", "call.failed"))).stop()
    await session.call("refund", wrong, key="for the new")
    await session.call("refund", ORDER, key="for either")
    await until(lambda: old)
    await testbed.add_worker(listener(new, "call.succeeded", "call.failed"))
    await until(lambda: len(new) == 2)
    assert (old, new[1]) == ([("call.succeeded", "for either")], ("call.failed", "for the new"))


async def test_copies_share_a_handlers_events_and_each_handler_gets_them_all(testbed):
    shop, by_copy, outputs, gate = CountingShop(), [[], []], [], anyio.Event()

    def copy(seen):
        worker = toolbus.Worker("mail")

        @worker.on("call.succeeded")
        async def send(event):
            seen.append(event.key)
            await gate.wait()

        return worker

    @shop.worker.on("call.succ*")
    async def book(event):
        outputs.append((await event.result()).output["order_id"])

    bus = await testbed.start(shop.worker, *map(copy, by_copy))
    keys = sorted(str(n) for n in range(24))
    await together(*(shop.session(bus).call("lookup", {"order_id": key}, key=key) for key in keys))
    # One copy handles at most 16 at a time.
    await until(lambda: sum(map(len, by_copy)) >= 24 and len(outputs) >= 24)
    gate.set()
    assert all(by_copy)
    assert sorted(by_copy[0] + by_copy[1]) == sorted(outputs) == keys


async def test_a_handler_that_keeps_failing_is_set_aside_visibly_and_blocks_nothing(testbed):
    shop, tries = CountingShop(), Counter()

    @shop.worker.on("call.succeeded", tool="refund")
    def notify(event):
        tries[event.key] += 1
        if event.key == "poison" or (event.key == "flaky" and tries["flaky"] == 1):
            raise OSError("the mail server is down")

    @shop.worker.on("call.succeeded", tool="lookup", timeout=0.05)
    async def hang(event):
        await anyio.sleep_forever()

    bus = await testbed.start(shop.worker, handler_attempts=3, handler_retry_for=0, handler_backoff=0.02)
    session = shop.session(bus)
    poison, *_ = [await session.call("refund", ORDER, key=key) for key in ("poison", "flaky", "fine")]
    hung = await session.call("lookup", ORDER)

    async def set_aside():
        calls = {handler.handler: handler.set_aside_calls for handler in (await bus.status()).handlers}
        return all(calls.values()) and calls

    assert await until(set_aside) == {"notify": [poison.call_id], "hang": [hung.call_id]}
    assert tries == {"poison": 3, "flaky": 2, "fine": 1}
    assert "the mail server is down" in (await bus.history(poison.call_id)).records[-1].detail


async def test_an_event_whose_copy_stops_in_the_middle_goes_to_another(testbed):
    shop, stuck, seen, began = CountingShop(), toolbus.Worker("audit"), [], anyio.Event()

    @stuck.on("call.succeeded", tool="refund")
    async def note(event):
        began.set()
        await anyio.sleep_forever()

    bus = await testbed.start(shop.worker, handler_backoff=0.02)
    part = await testbed.add_worker(stuck, drain=0)
    await shop.session(bus).call("refund", ORDER, key="k")
    await began.wait()
    await part.stop()
    await testbed.add_worker(listener(seen, "call.succeeded"))
    await until(lambda: seen == [("call.succeeded", "k")])


async def test_a_worker_sees_only_its_own_tools_events_unless_granted_more(testbed):
    shop, deployment, seen, own = CountingShop(), testbed.server.deployment, [], toolbus.Worker("own")

    @own.tool(effect="read")
    async def ping() -> None:
        """Answer."""

    @own.on("call.succeeded")
    async def note(event):
        seen.append((await event.result()).tool)

    add_worker(deployment, "own", ["ping"])
    audit = await granted(testbed, add_worker(deployment, "audit", events=["refund"]))
    bus = await testbed.start(shop.worker)
    for tool in ("lookup", "*", None):
        with pytest.raises(toolbus.ConfigError, match="do not grant the events of"):
            await testbed.add_worker(listener([], "call.*", tool=tool), audit)
    await testbed.add_worker(listener(seen, "call.succeeded"), audit)
    await testbed.add_worker(own, deployment.credentials("own"))
    session = bus.session("chat", principal="ann", tools=["lookup", "refund", "ping"])
    for tool, input in [("lookup", ORDER), ("refund", ORDER), ("ping", {})]:
        await session.call(tool, input, key=tool)
    await until(lambda: len(seen) >= 2)
    assert set(seen) == {"ping", ("call.succeeded", "refund")}
