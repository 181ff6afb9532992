"""Child calls, values, sleeps and signals."""

import asyncio
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec
import pytest

import toolbus
from tests.kit import until


@dataclass
class Address:
    city: str
    floor: int = 0


async def test_a_child_has_its_flows_identity_and_runs_once_for_a_key(orders):
    updates = []

    async def order(flow: toolbus.Flow) -> list[str]:
        first = await flow.call("do", {"name": "a"}, on_progress=lambda update: updates.append(update.data))
        second = await flow.call("do", '{"name": "a"}')
        return [first.unwrap(), second.unwrap(), *(spec.name for spec in await flow.definitions())]

    bus = await orders.start(order, tools=["do", "nowhere", "look"])
    result = await orders.order(key="k")
    assert result.output == ["a", "a", "do", "look"]
    assert (await orders.order(key="k")).replayed
    assert (orders.done, updates) == (["a", "a"], ["doing a"])
    ctx = orders.context
    assert (ctx.principal, ctx.session, ctx.claims, ctx.parent) == ("ann", "chat", {"tenant": "acme"}, result.call_id)
    assert [call.tool for call in await bus.calls(parent=result.call_id)] == ["do", "do"]


async def test_a_step_gives_the_same_value_of_the_same_type_in_a_replay(orders):
    runs, ran = [], []

    async def where() -> Address:
        ran.append("where")
        return Address("Oslo")

    async def order(flow: toolbus.Flow) -> None:
        runs.append(
            [
                await flow.step("id", uuid.uuid4),
                await flow.step("now", datetime.now, UTC),
                await flow.step("pair", lambda: (1, 2)),
                await flow.step("where", where),
            ]
        )
        await flow.wait("go")

    await orders.start(order)
    call = await orders.order()
    await orders.deploy(order)
    await orders.bus.signal(call.call_id, "go")
    assert (await orders.bus.wait(call.call_id)).ok
    assert runs[0] == runs[1]
    assert [type(value) for value in runs[1]] == [uuid.UUID, datetime, list, Address]
    assert ran == ["where"]


async def test_a_step_records_only_the_declared_fields(orders):
    @dataclass
    class Home(Address):
        door_code: str = "open sesame"

    def where() -> Address:
        return Home("Oslo")

    async def order(flow: toolbus.Flow) -> str:
        return (await flow.step("where", where)).city

    bus = await orders.start(order)
    result = await orders.order()
    history = msgspec.json.encode(await bus.history(result.call_id))
    assert b'"floor"' in history
    assert b"sesame" not in history


async def test_a_flow_that_is_still_in_memory_goes_on_without_a_replay(orders):
    starts = []

    async def order(flow: toolbus.Flow) -> list[int]:
        starts.append(flow.attempt)
        return [await flow.wait("next") for _ in range(3)]

    bus = await orders.start(order)
    call = await orders.order()
    for number in range(3):
        await orders.reaches(call, "waiting")
        await bus.signal(call.call_id, "next", number)
    result = await bus.wait(call.call_id)
    assert (result.output, result.attempts, starts) == ([0, 1, 2], 1, [1])


async def test_signals_are_checked_kept_and_counted_once(orders):
    async def order(flow: toolbus.Flow) -> list[str]:
        first = await flow.wait("address", Address, prompt="Where to?", timeout=3600)
        return [first.city, (await flow.wait("other", Address)).city, await flow.wait("note", str)]

    bus = await orders.start(order)
    call = await orders.order()
    (waits,) = call.waiting_for
    assert (call.state, waits.kind, waits.name, waits.prompt) == ("waiting", "signal", "address", "Where to?")
    assert "goes on" in call.for_model()["message"]
    with pytest.raises(toolbus.RequestRejected, match="city"):
        await bus.signal(call.call_id, "address", {"town": "Oslo"})
    with pytest.raises(toolbus.CallNotFound):
        await bus.session("x", principal="bob", tools=[]).signal(call.call_id, "address", {"city": "Bobs"})
    with pytest.raises(toolbus.RequestRejected, match="limit"):
        await bus.signal(call.call_id, "note", "x" * 600_000)
    # Early, when nobody knows its type yet.
    await bus.signal(call.call_id, "other", 7)
    for value in ("Rome", "Bern"):
        await bus.signal(call.call_id, "other", {"city": value}, key="delivery-1")
    await bus.signal(call.call_id, "note", "hi", key="last")
    await orders.session.signal(call.call_id, "address", Address("Oslo"))
    assert (await bus.wait(call.call_id)).output == ["Oslo", "Rome", "hi"]
    assert (await bus.signal(call.call_id, "note", "hi", key="last")).ok
    with pytest.raises(toolbus.WrongState, match="ended"):
        await bus.signal(call.call_id, "note", "late")
    with pytest.raises(toolbus.WrongState, match="not a flow"):
        await bus.signal((await orders.session.call("look", {"name": "a"})).call_id, "note")


async def test_a_caller_waits_through_short_timers_but_not_long_ones(orders):
    async def order(seconds: float, flow: toolbus.Flow) -> str:
        await flow.sleep(seconds)
        await flow.sleep(datetime(2020, 1, 1, tzinfo=UTC))
        with pytest.raises(TimeoutError):
            await flow.wait("never", timeout=0)
        return "woke"

    await orders.start(order)
    assert (await orders.order(input={"seconds": 0.2})).output == "woke"
    assert [each.kind for each in (await orders.order(input={"seconds": 60})).waiting_for] == ["timer"]


async def test_a_flow_waits_through_an_approval_and_an_unknown_in_the_flow_below_it(orders):
    async def inner(flow: toolbus.Flow) -> list[str]:
        return [(await flow.call("erase", {"name": "a"})).state, (await flow.call("do", {"name": "unsure"})).output]

    async def order(flow: toolbus.Flow) -> list[str]:
        return (await flow.call("inner")).unwrap()

    bus = await orders.start(order, inner=inner)
    call = await orders.order()
    (parked,) = call.waiting_for
    assert (parked.kind, parked.name, parked.approver) == ("approval", "erase", "principal")
    await bus.approve(parked.call_id, by="olga")
    (unknown,) = (await bus.wait(call.call_id, until="parked")).waiting_for
    assert unknown.kind == "unknown"
    await bus.resolve(unknown.call_id, state="succeeded", output="it did", by="olga")
    assert (await bus.wait(call.call_id)).output == ["succeeded", "it did"]


async def test_a_signal_that_loses_a_race_is_there_for_the_next_wait(orders):
    async def order(flow: toolbus.Flow) -> str:
        signal, read = asyncio.create_task(flow.wait("word")), asyncio.create_task(flow.call("look", {"name": "hold"}))
        await asyncio.wait([signal, read], return_when=asyncio.FIRST_COMPLETED)
        assert signal.cancel()
        return await flow.wait("word")

    bus = await orders.start(order)
    call = await orders.session.submit("order")
    await orders.reaches(call, "waiting")
    await orders.stop_worker()
    orders.release("hold")
    await until(lambda: orders.records(call, "StepEnded"))
    await bus.signal(call.call_id, "word", "kept")
    await orders.deploy(order)
    assert (await bus.wait(call.call_id)).output == "kept"


async def test_code_that_goes_on_by_itself_wakes_its_flow(orders):
    async def order(flow: toolbus.Flow) -> str:
        try:
            return await asyncio.wait_for(flow.wait("never"), 0.3)
        except TimeoutError:
            return (await flow.call("do", {"name": "gave up"})).output

    bus = await orders.start(order)
    assert (await bus.wait((await orders.order()).call_id)).output == "gave up"


async def test_a_flow_gets_its_outcome_only_after_its_children_and_further_calls_wait_their_turn(orders):
    async def order(flow: toolbus.Flow) -> int:
        tasks = [asyncio.create_task(flow.call("parallel", {"name": f"hold {number}"})) for number in range(3)]
        return len(tasks)

    bus = await orders.start(order, settings={"max_flow_children": 2})
    call = await orders.session.submit("order")
    await orders.reaches(call, "waiting")
    assert len(await bus.calls(parent=call.call_id)) == 2
    orders.release("hold 0")
    await until(lambda: orders.records(call, "Ending"))
    assert (await bus.wait(call.call_id, 0)).state == "waiting"
    orders.release("hold 1")
    orders.release("hold 2")
    assert ((await bus.wait(call.call_id)).output, len(orders.done)) == (3, 3)


async def test_children_share_the_turn_of_their_flows_lane(orders):
    async def order(flow: toolbus.Flow) -> None:
        await flow.call("do", {"name": "first"})
        await flow.wait("go")
        await flow.call("do", {"name": "second"})

    bus = await orders.start(order, lane=toolbus.SESSION)
    call = await orders.order()
    behind = await orders.session.submit("do", {"name": "behind"})
    await bus.signal(call.call_id, "go")
    await bus.wait(behind.call_id)
    assert orders.done == ["first", "second", "behind"]


async def test_flows_that_meet_in_a_business_id_share_one_call(orders):
    async def order(flow: toolbus.Flow) -> str:
        return (await flow.call("pay", {"name": "hold"})).unwrap()

    bus = await orders.start(order)
    calls = [await orders.session.submit("order") for _ in range(2)]
    for call in calls:
        await orders.reaches(call, "waiting")
    orders.release("hold")
    calls.append(await orders.order())
    assert [(await bus.wait(call.call_id)).output for call in calls] == ["hold"] * 3
    assert orders.done == ["hold"]


async def test_a_thousand_flows_share_two_slots_with_their_children(testbed):
    worker, shipped = toolbus.Worker("shop", concurrency=2), []

    @worker.tool(effect="write", lane=None)
    async def ship(number: int) -> None:
        """Ship."""
        shipped.append(number)

    @worker.flow(effect="write", tools=["ship"])
    async def order(number: int, flow: toolbus.Flow) -> int:
        """Order."""
        await flow.call("ship", {"number": number})
        return number

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["order"])
    results = await asyncio.gather(*(session.call("order", {"number": number}) for number in range(1000)))
    assert [result.output for result in results] == sorted(shipped) == list(range(1000))
