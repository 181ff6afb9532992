"""Sessions, keys, waiting and what a tool is told."""

import math
import time
from typing import Annotated

import anyio
import msgspec
import pytest

import toolbus
from tests.actors.shop import CountingShop, events_until, granted, outcome
from tests.deployments import add_app
from tests.kit import together, until

ORDER = {"order_id": "A-1"}
CONFLICT = ("failed", "key-conflict", "no", False)


async def test_fifty_calls_at_once_with_one_key_run_once_on_two_executors_and_two_workers(testbed):
    shop = CountingShop()
    buses = [await testbed.start(shop.worker, shop.worker), await testbed.connect()]
    await testbed.add_core()
    results = await together(*(shop.session(buses[n % 2]).call("refund", ORDER, key="k") for n in range(50)))
    assert shop.runs == {"refund": 1}
    assert all(result.output == {"order_id": "A-1", "amount_cents": 100} for result in results)
    assert len({result.call_id for result in results}) == 1
    assert sum(result.replayed for result in results) == 49


async def test_a_key_replays_the_same_input_however_spelled_and_refuses_any_other(testbed):
    shop = CountingShop()
    session = shop.session(await testbed.start(shop.worker))
    first = await session.call("refund", {"order_id": "A", "amount_cents": 2**53}, key="k")
    again = await session.call("refund", f' {{"amount_cents": {2**53}.0,\r\n "order_id": "\\u0041"}}', key="k")
    assert (again.replayed, again.call_id, again.output) == (True, first.call_id, first.output)
    assert outcome(await session.call("refund", {"order_id": "A", "amount_cents": 2**53 + 1}, key="k")) == CONFLICT
    failed = [await session.call("crash", key="k") for _ in range(2)]
    assert ([each.replayed for each in failed], failed[0].error) == ([False, True], failed[1].error)
    assert shop.runs == {"refund": 1, "crash": 1}


async def test_calls_without_a_key_and_keys_of_other_apps_principals_and_sessions_are_all_new(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    other = await testbed.connect(await granted(testbed, add_app(testbed.server.deployment, "other")))
    texts = ["a", "a.a", "*", ">", "a a", " a", "A", "а", "注文", "🧾", "a\r\nPUB x 0", '","', "\0", "x" * 512]  # noqa: RUF001
    triples = {(text, "a", "a") for text in texts} | {("a", text, "a") for text in texts}
    triples |= {("a", "a", text) for text in texts}
    for replayed in (False, True):
        results = await together(
            *(shop.session(app, s, p).call("refund", ORDER, key=k) for s, p, k in triples for app in (bus, other))
        )
        assert {(result.ok, result.replayed) for result in results} == {(True, replayed)}
    await together(*(shop.session(bus).call("refund", ORDER) for _ in range(2)))
    assert shop.runs == {"refund": 2 * len(triples) + 2}
    with pytest.raises(toolbus.CallNotFound):
        await other.wait(results[0].call_id)
    with pytest.raises(toolbus.CallNotFound):
        await shop.session(bus, principal="someone else").cancel(results[0].call_id)
    with pytest.raises(toolbus.Forbidden):
        await other.history(results[1].call_id)


async def test_a_business_id_holds_across_sessions_and_is_freed_by_a_tool_error(testbed):
    worker, runs = toolbus.Worker("shop"), []

    @worker.tool(effect="write", once="refund:{order_id}")
    async def refund(order_id: str, cents: int) -> int:
        """Refund."""
        if cents > 100:
            raise toolbus.ToolError("Too much.")
        runs.append(order_id)
        return cents

    bus = await testbed.start(worker)

    async def call(session, cents):
        return await bus.session(session, principal="ann", tools=["refund"]).call("refund", ORDER | {"cents": cents})

    assert (await call("one", 500)).error.code == "tool-error"
    assert [(await call(session, 50)).replayed for session in ("one", "two")] == [False, True]
    assert outcome(await call("three", 60)) == CONFLICT
    assert runs == ["A-1"]


async def test_input_text_is_read_strictly_before_policy_sees_it(testbed):
    worker, asked = toolbus.Worker("text"), []

    @worker.tool(effect="read")
    async def now() -> str:
        """Tell the time."""
        return "noon"

    @worker.tool(effect="write")
    async def pay(amount: Annotated[float, msgspec.Meta(ge=0, le=100)], extra: dict[str, int] | None = None) -> None:
        """Pay."""

    bus = await testbed.start(worker, policy=lambda request: asked.append(request.tool) or "allow")
    session = bus.session("chat", principal="ann", tools=["now", "pay"])
    for empty in ("", " \r\n", b"", None, {}):
        assert (await session.call("now", empty)).output == "noon"
    for input, says in [
        ("", "amount"),
        ('{"amount":1,"amount":100}', "twice"),
        ('{"amount":1,"extra":{"a":1,"\\u0061":1000}}', "twice"),
        ('{"amount":NaN}', "NaN"),
        ({"amount": math.nan}, "Not JSON"),
        ('{"amount":1e999}', "too large"),
        ('{"amount":1},"tool":"now"', "Not valid JSON"),
        ('{"amount":1,"extra":{"\\ud800":1,"\\ud801":2}}', "twice"),
        (b'{"amount":"\xff"}', "UTF-8"),
        ("null", "object"),
        ("[1]", "object"),
        ({"amount": object()}, "Not JSON"),
    ]:
        result = await session.call("pay", input)
        assert outcome(result) == ("failed", "invalid-input", "no", False)
        assert says in result.error.message
    assert "pay" not in asked


async def test_a_tool_name_that_a_model_made_up_is_out_of_scope(testbed):
    shop = CountingShop()
    session = shop.session(await testbed.start(shop.worker))
    for name in ("", "*", ">", "a.b", "a b\r\nPUB x 0", "Lookup", "調べる", "\ud800", "x" * 10_000):
        assert (await session.call(name, ORDER)).error.code == "out-of-scope"


async def test_a_mistake_in_the_callers_own_code_raises(testbed):
    bus = await testbed.start()
    with pytest.raises(TypeError, match="tools"):
        bus.session("chat", principal="ann")
    with pytest.raises(TypeError, match="list of names"):
        bus.session("chat", principal="ann", tools="lookup")
    for wrong in ({"tools": ["*"]}, {"id": ""}, {"principal": "x" * 513}, {"claims": {"a": "x" * 20_000}}):
        with pytest.raises(ValueError):
            bus.session(**{"id": "chat", "principal": "ann", "tools": []} | wrong)
    session = bus.session("chat", principal="ann", tools=["lookup"])
    for wrong in ({"key": ""}, {"key": "\ud800"}, {"timeout": 0}, {"timeout": math.nan}, {"max_output_bytes": -1}):
        with pytest.raises(ValueError):
            await session.call("lookup", **wrong)
    with pytest.raises(TypeError, match="no option 'timout'"):
        await session.call("lookup", timout=1)
    for call_id in ("nonsense", "0" * 21, "f" * 23, "a.b *"):
        with pytest.raises(toolbus.CallNotFound):
            await bus.wait(call_id)


async def test_wait_gives_the_present_state_at_its_timeout_and_cancels_nothing(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    pending = await shop.session(bus).submit("slow_read", {"gate": "g"})
    await until(lambda: shop.runs["g"])
    present = await bus.wait(pending.call_id, timeout=0.05)
    assert (present.state, present.finished, present.for_model()["status"]) == ("running", False, "running")
    with pytest.raises(toolbus.CallFailed, match="slow_read is running"):
        present.unwrap()
    with anyio.move_on_after(0.05):
        await bus.wait(pending.call_id)
    shop.gates["g"].set()
    assert (await (await testbed.connect()).wait(pending.call_id)).output == "g"


async def test_cancelling_the_task_cancels_the_call_only_if_it_made_it(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    session = shop.session(bus)
    theirs = await session.submit("slow_read", {"gate": "theirs"}, key="k")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: session.call("slow_read", {"gate": "theirs"}, key="k"))
        tasks.start_soon(session.call, "slow_read", {"gate": "mine"})
        await until(lambda: shop.runs["mine"])
        tasks.cancel_scope.cancel()
    await events_until(bus, "call.cancelled")
    shop.gates["theirs"].set()
    assert (await bus.wait(theirs.call_id)).ok
    await until(lambda: shop.interrupted == ["mine"])


async def test_a_tool_and_the_policy_are_told_who_calls_and_the_input_with_its_defaults(testbed):
    shop, asked = CountingShop(), []
    bus = await testbed.start(shop.worker, policy=lambda request: asked.append(request) or "allow")
    session = shop.session(bus, claims={"role": "clerk"})
    shop.gates["g"].set()
    result = await session.call("slow_read", {"gate": "g"}, key="k", timeout=600)
    ctx = shop.contexts["g"]
    assert (ctx.call_id, ctx.key, ctx.app, ctx.principal) == (result.call_id, "k", "default", "ann")
    assert (ctx.session, ctx.claims, ctx.attempt, ctx.cancelled) == ("chat", {"role": "clerk"}, 1, False)
    # A caller cannot lengthen the tool's 60 seconds.
    assert 30 < ctx.deadline - time.time() <= 60
    provenance = toolbus.Provenance(provider="acme", model="m-1", tool_call_id="call_0")
    result = await session.call("refund", ORDER, provenance=msgspec.structs.asdict(provenance))
    assert (asked[-1].input, asked[-1].provenance) == (ORDER | {"amount_cents": 100}, provenance)
    assert (await bus.history(result.call_id)).records[0].provenance == provenance


async def test_progress_reaches_the_caller_in_order_and_a_model_sees_only_the_projection(testbed):
    worker, updates = toolbus.Worker("report"), []

    @worker.tool(effect="read", model_output=lambda output: {"rows": len(output)})
    def export(ctx: toolbus.Context) -> list[int]:
        """Export rows."""
        for step in range(5):
            ctx.progress({"step": step})
        return [7, 8, 9]

    bus = await testbed.start(worker)
    session = bus.session("chat", principal="ann", tools=["export"])
    result = await session.call("export", key="k", on_progress=updates.append)
    assert updates == [toolbus.ProgressUpdate({"step": step}, 1, step) for step in range(5)]
    for each in (result, await session.call("export", key="k")):
        assert (each.output, each.for_model()) == ([7, 8, 9], {"rows": 3})


async def test_a_session_describes_only_the_tools_in_its_scope(testbed):
    bus = await testbed.start(CountingShop().worker)
    session = bus.session("chat", principal="ann", tools=["refund", "absent", "lookup"])
    assert [spec.name for spec in await session.definitions()] == ["refund", "lookup"]
    assert await session.narrowed(["erase"]).definitions() == []


async def test_a_silent_bus_raises_with_the_key_to_send_again(testbed):
    shop = CountingShop()
    await testbed.start(shop.worker)
    await testbed.core.stop()
    testbed.configure(unavailable_after=0.3)
    with pytest.raises(toolbus.BusUnavailable, match="same key") as raised:
        await shop.session(await testbed.connect()).call("refund", ORDER)
    bus = await testbed.start(unavailable_after=60)
    assert (await shop.session(bus).call("refund", ORDER, key=raised.value.key)).key == raised.value.key
    assert shop.runs == {"refund": 1}


async def test_local_keeps_keys_in_a_folder_and_connect_finds_it(tmp_path, monkeypatch):
    shop = CountingShop()
    monkeypatch.setenv("TOOLBUS_DIR", str(tmp_path / "bus"))
    with pytest.raises(toolbus.ConfigError, match="toolbus dev"):
        await toolbus.connect().__aenter__()
    async with toolbus.local(shop.worker, dir=tmp_path / "bus") as bus:
        assert (await shop.session(bus).call("refund", ORDER, key="k")).ok
    async with toolbus.local(dir=tmp_path / "bus"), toolbus.connect() as bus:
        assert (await shop.session(bus).call("refund", ORDER, key="k")).replayed
