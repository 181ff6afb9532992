"""Each row of the table of outcomes that needs no crash."""

import json
import math
from typing import Annotated

import msgspec
import pytest

import toolbus
from tests.actors.shop import PASSWORD, CountingShop, events_until, outcome
from tests.kit import until

ORDER = {"order_id": "A-1"}


async def test_a_tool_out_of_scope_is_refused_the_same_whether_or_not_it_exists(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    session = bus.session("chat", principal="ann", tools=["lookup", "never_registered"])
    real, made_up = await session.call("refund", ORDER), await session.call("no_such_tool", ORDER)
    assert outcome(real) == ("failed", "out-of-scope", "no", False)
    assert real.error == made_up.error == (await session.call("refund", "{broken")).error
    assert (await bus.session("chat", principal="ann", tools=[]).call("lookup", ORDER)).error == real.error
    assert outcome(await session.call("never_registered")) == ("failed", "unknown-tool", "no", False)
    assert not shop.runs


async def test_a_refusal_names_the_path_and_rule_keeps_no_input_and_leaves_the_key_free(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    session = shop.session(bus)
    refused = await session.call("refund", {"order_id": "A-1", "amount_cents": PASSWORD}, key="k")
    assert outcome(refused) == ("failed", "invalid-input", "no", False)
    assert "$.amount_cents" in refused.error.message
    assert "integer" in refused.error.message
    history = await bus.history(refused.call_id)
    assert history.call.refused
    assert PASSWORD.encode() not in msgspec.json.encode(history.records)
    assert "discount" in (await session.call("refund", ORDER | {"discount": 1}, key="k")).error.message
    second = await session.call("refund", ORDER, key="k")
    assert (second.ok, second.replayed, shop.runs) == (True, False, {"refund": 1})


async def test_input_past_a_limit_is_refused(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    session = shop.session(bus)
    wide = bus.session("chat", principal="ann", tools=["lookup", *(f"t{n}" for n in range(256))])
    for result in [
        await session.call("lookup", {"order_id": "x" * 512 * 1024}),
        await session.call("lookup", {"order_id": "x" * 3_000_000}),
        await session.call("lookup", '{"order_id":' + "[" * 64 + "]" * 64 + "}"),
        await session.call("lookup", '{"order_id":' + "[" * 100_000 + "]" * 100_000 + "}"),
        await wide.call("lookup", ORDER),
    ]:
        assert outcome(result) == ("failed", "input-too-large", "no", False)
    assert (await session.call("lookup", {"order_id": "x" * 511 * 1024})).ok


async def test_a_full_queue_refuses_new_calls_and_still_answers_replays(testbed):
    shop = CountingShop()
    bus = await testbed.start(max_waiting=2)
    await (await testbed.add_worker(shop.worker)).stop()
    session = shop.session(bus)
    first, _, third = [await session.submit("refund", ORDER, key=key) for key in "abc"]
    assert outcome(third) == ("failed", "overloaded", "no", True)
    again = await session.submit("refund", ORDER, key="a")
    assert (again.call_id, again.state, again.replayed) == (first.call_id, "queued", True)


async def test_policy_refuses_by_saying_no_or_by_failing_and_its_error_is_for_operators_only(testbed):
    def policy(request):
        if request.tool == "lookup":
            raise ConnectionError(f"ldap://admin:{PASSWORD}@directory")
        return "deny"

    shop = CountingShop()
    bus = await testbed.start(shop.worker, policy=policy)
    denied, erred = [await shop.session(bus).call(tool, ORDER) for tool in ("refund", "lookup")]
    assert outcome(denied) == ("denied", "policy-denied", "no", False)
    assert outcome(erred) == ("denied", "policy-error", "no", True)
    events = await events_until(bus, "call.refused", call_id=erred.call_id)
    assert PASSWORD not in repr([erred, erred.for_model(), events, await events[0].result(), await bus.calls()])
    assert PASSWORD in (await bus.history(erred.call_id)).records[0].detail
    assert not shop.runs


async def test_a_replay_that_scope_or_policy_no_longer_allows_is_never_said_not_to_have_run(testbed):
    answer = "allow"
    shop = CountingShop()
    bus = await testbed.start(shop.worker, policy=lambda _: answer)
    session = shop.session(bus)
    assert (await session.call("refund", ORDER, key="k")).ok
    hidden = ("denied", "replay-denied", "maybe", False)
    assert outcome(await session.narrowed(["lookup"]).call("refund", ORDER, key="k")) == hidden
    answer = "deny"
    assert outcome(await session.call("refund", ORDER, key="k")) == hidden
    answer = "ask"
    assert (await session.call("refund", ORDER, key="k")).replayed
    assert shop.runs == {"refund": 1}


async def test_a_call_that_times_out_or_is_cancelled_before_its_start_never_starts(testbed):
    shop = CountingShop()
    bus = await testbed.start()
    await (await testbed.add_worker(shop.worker)).stop()
    session = shop.session(bus)
    assert outcome(await session.call("refund", ORDER, start_within=0.1)) == ("failed", "timeout", "no", True)
    assert outcome(await session.call("lookup", ORDER, timeout=0.1)) == ("failed", "timeout", "maybe", True)
    write, read = await session.submit("refund", ORDER), await session.submit("lookup", ORDER)
    assert outcome(await bus.cancel(write.call_id)) == ("cancelled", "cancelled", "no", False)
    assert outcome(await session.cancel(read.call_id)) == ("cancelled", "cancelled", "maybe", False)
    await testbed.add_worker(shop.worker)
    assert (await session.call("refund", ORDER)).ok
    assert shop.runs == {"refund": 1}


async def test_a_tool_error_reaches_the_model_as_the_tool_wrote_it(testbed):
    shop = CountingShop()

    @shop.worker.tool(effect="write")
    async def busy() -> None:
        """Decline."""
        raise toolbus.ToolError("Try later.", retryable=True) from OSError(PASSWORD)

    session = shop.session(await testbed.start(shop.worker))
    result = await session.call("refund", ORDER | {"amount_cents": -1})
    assert outcome(result) == ("failed", "too-little", "yes", False)
    assert result.for_model()["error"]["message"] == "That is less than nothing."
    with pytest.raises(toolbus.CallFailed, match="refund: too-little: That is less") as raised:
        result.unwrap()
    assert raised.value.result == result
    later = await session.call("busy")
    assert outcome(later) == ("failed", "tool-error", "yes", True)
    assert PASSWORD not in repr(later)


async def test_the_text_of_an_exception_reaches_operators_only(testbed, caplog):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    result = await shop.session(bus).call("crash")
    assert outcome(result) == ("failed", "tool-failed", "yes", False)
    assert "must not be repeated" in result.for_model()["error"]["message"]
    events = await events_until(bus, "call.failed")
    seen = repr([result, result.for_model(), events, await events[-1].result(), await bus.calls()]) + caplog.text
    assert PASSWORD not in seen
    assert "RuntimeError" not in repr([result, events])
    assert PASSWORD in (await bus.history(result.call_id)).records[-1].detail


@pytest.mark.parametrize("error", [ValueError, SystemExit, TimeoutError, StopIteration, KeyboardInterrupt])
async def test_whatever_a_repeatable_tool_raises_is_a_failure_that_its_worker_survives(testbed, error):
    shop = CountingShop()

    @shop.worker.tool(effect="read")
    def plain() -> None:
        """Fail."""
        raise error

    @shop.worker.tool(effect="write", idempotent=True)
    async def awaited() -> None:
        """Fail."""
        raise error

    session = shop.session(await testbed.start(shop.worker))
    for tool in ("plain", "awaited"):
        result = await session.call(tool, timeout=20)
        assert outcome(result) == ("failed", "tool-failed", "yes", tool == "plain")
        assert ("repeated" in result.for_model()["error"]["message"]) == (tool == "awaited")
    assert (await session.call("lookup", ORDER)).ok


async def test_an_output_that_is_not_json_or_breaks_its_schema_fails_and_never_becomes_null(testbed):
    worker = toolbus.Worker("odd")
    outputs = {"nan": math.nan, "inf": [math.inf], "text": PASSWORD, "none": None, "object": object(), "over": 101}

    @worker.tool(effect="write")
    async def percent(which: str) -> Annotated[float, msgspec.Meta(ge=0, le=100)]:
        """Return something else."""
        return outputs[which]

    @worker.tool(effect="write")
    async def untyped(which: str):
        """Return anything."""
        return outputs[which]

    bus = await testbed.start(worker)
    session = bus.session("chat", principal="ann", tools=["percent", "untyped"])
    for tool, which in [*(("percent", which) for which in outputs), *(("untyped", w) for w in ("nan", "inf"))]:
        result = await session.call(tool, {"which": which})
        assert outcome(result) == ("failed", "invalid-output", "yes", False)
        assert PASSWORD not in json.dumps(result.for_model())


async def test_a_write_that_returns_three_mebibytes_runs_once_and_the_connection_survives(testbed):
    shop = CountingShop()

    @shop.worker.tool(effect="write")
    async def export(size: int) -> str:
        """Return a long text."""
        shop.runs[size] += 1
        return "x" * size

    session = shop.session(await testbed.start(shop.worker))
    too_large = ("failed", "output-too-large", "yes", False)
    for _ in range(2):
        assert outcome(await session.call("export", {"size": 3 * 2**20}, key="k")) == too_large
    assert outcome(await session.call("export", {"size": 99}, max_output_bytes=100)) == too_large
    assert (await session.call("export", {"size": 98}, max_output_bytes=100)).ok
    assert len((await session.call("export", {"size": 512 * 1024 - 2})).output) == 512 * 1024 - 2
    assert set(shop.runs.values()) == {1}


async def test_a_repeatable_call_is_interrupted_at_its_deadline_and_at_a_cancel(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    session = shop.session(bus)
    late = await session.call("slow_read", {"gate": "late"}, timeout=1, start_within=30)
    assert outcome(late) == ("failed", "timeout", "maybe", True)
    unwanted = await session.submit("slow_read", {"gate": "unwanted"})
    await until(lambda: shop.runs["unwanted"])
    assert outcome(await bus.cancel(unwanted.call_id)) == ("cancelled", "cancelled", "maybe", False)
    await until(lambda: sorted(shop.interrupted) == ["late", "unwanted"])


async def test_a_write_past_its_deadline_is_unknown_until_its_real_outcome_settles_it(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    result = await shop.session(bus).call("slow_write", {"gate": "g"}, timeout=1, start_within=30)
    assert outcome(result) == ("unknown", "outcome-unknown", "maybe", False)
    assert "must not be repeated" in result.for_model()["error"]["message"]
    await until(lambda: shop.runs["g"] and shop.contexts["g"].cancelled)
    with pytest.raises(toolbus.WrongState):
        await bus.resolve(result.call_id, state="failed", by="ops")
    shop.gates["g"].set()
    await events_until(bus, "call.succeeded")
    assert ((await bus.wait(result.call_id)).output, shop.interrupted, shop.runs) == ("g", [], {"g": 1})


async def test_a_tool_that_cannot_tell_how_it_ended_is_unknown_until_an_operator_resolves_it(testbed):
    worker = toolbus.Worker("bank")

    @worker.tool(effect="write")
    async def pay() -> int:
        """Pay."""
        raise toolbus.OutcomeUnknown(PASSWORD)

    bus = await testbed.start(worker)
    session = bus.session("chat", principal="ann", tools=["pay"])
    result = await session.call("pay", key="k")
    assert outcome(result) == ("unknown", "outcome-unknown", "maybe", False)
    assert PASSWORD not in repr(result)
    with pytest.raises(toolbus.RequestRejected, match="not an output of pay"):
        await bus.resolve(result.call_id, state="succeeded", output="seven", by="ops")
    assert (await bus.resolve(result.call_id, state="succeeded", output=7, by="ops")).output == 7
    assert (await session.call("pay", key="k")).output == 7
    with pytest.raises(toolbus.AlreadyDecided):
        await bus.resolve(result.call_id, state="failed", by="ops")


async def test_a_cancel_only_signals_a_running_write(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    pending = await shop.session(bus).submit("slow_write", {"gate": "g"})
    await until(lambda: shop.runs["g"])
    assert (await bus.cancel(pending.call_id)).state == "running"
    await until(lambda: shop.contexts["g"].cancelled)
    shop.gates["g"].set()
    assert (await bus.wait(pending.call_id)).ok
