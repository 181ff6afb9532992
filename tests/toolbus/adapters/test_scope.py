import anyio
import pytest

import toolbus
from toolbus_actors.client.scope import ToolCall, ToolRoute, ToolScope, default_key
from toolbus_contracts.calls import Component


def refund(cents, id="call_0", order="A"):
    return ToolCall("refund", {"order_id": order, "cents": cents}, id)


async def test_an_empty_scope_offers_and_runs_nothing(shop):
    scope = ToolScope(shop.session(), turn="t")
    assert await scope.definitions() == []
    [result] = await scope.run([refund(1)], step=0)
    assert result.error.code == "out-of-scope"


async def test_a_response_that_is_run_again_replays_and_a_reused_id_does_not(shop):
    session = shop.session("refund")
    calls = [refund(1, ""), refund(1, "")]
    first = await ToolScope(session, turn="t").run(calls, step=0)
    again = await ToolScope(session, turn="t").run(calls, step=0)
    assert [result.replayed for result in first + again] == [False, False, True, True]
    await ToolScope(session, turn="t").run(calls, step=1)
    await ToolScope(session, turn="u").run(calls, step=0)
    assert len(shop.did(session)) == 6


def test_default_keys_keep_their_parts_apart_and_fit_the_limit():
    assert default_key("turn 1", 2, 0, "call_9") == "turn%201/2/0/call_9"
    assert default_key("a/1", 2, 3, "") != default_key("a", 1, 2, "3/")
    assert len({default_key("é" * 512, 0, 0, id) for id in "ab"}) == 2
    assert len(default_key("é" * 512, 0, 0, "x" * 9000)) == 64


async def test_writes_keep_the_models_order_across_several_routers(shop):
    extra = [await shop.testbed.add_core(["router", "authorizer"]) for _ in range(2)]
    session = shop.session("refund")
    await ToolScope(session, turn="t").run([refund(cents) for cents in range(1, 41)], step=0)
    for part in extra:
        await part.stop()
    assert shop.did(session) == [f"refund A {cents}" for cents in range(1, 41)]


async def test_cancelling_a_run_cancels_the_calls_that_it_created_and_no_others(shop):
    session = shop.session("slow_write", "refund")
    await session.submit("slow_write")
    await session.submit("refund", refund(1).input, key=default_key("t", 0, 0, "call_0"))
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: ToolScope(session, turn="t").run([refund(1), refund(2), refund(3)], step=0))
        await shop.until_states(session, "running", "queued", "queued", "queued")
        group.cancel_scope.cancel()
    shop.gate(session.id).set()
    await shop.until_states(session, "succeeded", "succeeded", "cancelled", "cancelled")


async def test_a_stopped_turn_gives_every_call_its_true_result(shop):
    session = shop.session("slow_write", "refund")
    scope = ToolScope(session, turn="t", errors="raise")
    calls = [refund(1), ToolCall("slow_write"), refund(2)]

    async def stop():
        await shop.until_states(session, "succeeded", "running", "queued")
        await shop.until_did(session, "slow_write")
        scope.cancel()
        await shop.until_states(session, "succeeded", "running", "cancelled")
        shop.gate(session.id).set()

    async with anyio.create_task_group() as group:
        group.start_soon(stop)
        results = await scope.run(calls, step=0)
    assert [result.state for result in results] == ["succeeded", "succeeded", "cancelled"]
    [late] = await scope.run([refund(3)], step=1)
    assert (late.state, late.error.ran) == ("cancelled", "no")
    assert shop.did(session) == ["refund A 1", "slow_write"]


async def test_a_business_key_holds_when_the_model_invents_new_ids(shop):
    session = shop.session("refund")
    scope = ToolScope(session, turn="t", key=lambda tool, input: input["order_id"])
    await scope.run([refund(5, "a")], step=0)
    again, broken = await scope.run([refund(5, "b"), ToolCall("refund", "{}")], step=1)
    assert again.replayed and broken.error.code == "invalid-input"
    assert shop.did(session) == ["refund A 5"]


async def test_the_approval_predicate_sees_defaults_and_the_user_answers(shop):
    session, asked = shop.session("get_order", "refund"), []

    async def approve(tool, input):
        asked.append(input)
        return {7: True, 8: False}.get(input.get("cents"))

    scope = ToolScope(
        session,
        turn="t",
        needs_approval=lambda tool, input: input.get("verbose") is False or input["cents"] > 5,
        approve=approve,
    )
    results = await scope.run([refund(1), refund(7), refund(8), ToolCall("get_order", '{"order_id": "A"}')], step=0)
    assert [result.state for result in results] == ["succeeded", "succeeded", "denied", "awaiting-approval"]
    assert asked[-1] == {"order_id": "A", "verbose": False}
    assert shop.did(session) == ["refund A 1", "refund A 7"]


async def test_the_user_can_change_the_input_or_say_why_not(shop):
    session, calls = shop.session("refund"), [refund(70), refund(80)]
    answers = {70: toolbus.Approve({"order_id": "A", "cents": 7}), 80: toolbus.Deny("Offer a voucher.")}
    scope = ToolScope(
        session, turn="t", needs_approval=lambda *_: True, approve=lambda _, input: answers[input["cents"]]
    )
    edited, denied = map(scope.for_model, calls, await scope.run(calls, step=0))
    assert (edited["edited_input"]["cents"], denied["error"]["message"]) == (7, "Offer a voucher.")
    assert shop.did(session) == ["refund A 7"]


async def test_a_scope_can_wait_for_an_operator(shop):
    session = shop.session("delete_order")

    async def operator():
        await shop.until_states(session, "awaiting-approval")
        await shop.bus.approve((await shop.bus.calls(session=session.id))[0].call_id, by="ops")

    async with anyio.create_task_group() as group:
        group.start_soon(operator)
        scope = ToolScope(session, turn="t", wait_for_approval=True)
        [result] = await scope.run([ToolCall("delete_order", {"order_id": "A"})], step=0)
    assert result.output == "deleted"


async def test_failures_reach_the_model_safely_or_are_raised(shop):
    session = shop.session("refund", "repeat")
    scope = ToolScope(session, turn="t")
    calls = [refund(-1), refund(0), ToolCall("repeat", {"times": 40_000})]
    texts = list(map(scope.text_for_model, calls, await scope.run(calls, step=0)))
    assert "tool-failed" in texts[0] and "hunter2" not in texts[0]
    assert "Do not try again" in texts[1] and "output-too-large" in texts[2]
    with pytest.raises(toolbus.CallFailed, match="tool-failed"):
        await ToolScope(session, turn="u", errors="raise").run([refund(-1), refund(4)], step=0)
    assert shop.did(session) == ["refund A 4"]


async def test_a_route_renames_a_tool_and_its_own_name_is_then_refused(shop):
    component = Component(id="chart", tool="show")
    route = ToolRoute("get_order", "Show it.", component=component, for_model=lambda result: {"status": "applied"})
    scope = ToolScope(shop.session("get_order"), turn="t", tools={"chart_show": route, "other": "refund"})
    assert [(spec.name, spec.description) for spec in await scope.definitions()] == [("chart_show", "Show it.")]
    calls = [ToolCall(name, {"order_id": "A"}, "c1", "acme", "m1") for name in ("chart_show", "get_order", "other")]
    shown, *refused = await scope.run(calls, step=0)
    assert scope.for_model(calls[0], shown) == {"status": "applied"}
    assert [result.error.code for result in refused] == ["out-of-scope"] * 2
    accepted = (await shop.bus.history(shown.call_id)).records[0]
    assert accepted.component == component
    assert accepted.provenance == toolbus.Provenance(provider="acme", model="m1", tool_call_id="c1")


async def test_a_call_met_through_a_business_id_stays_its_own_users_to_approve_or_stop(shop):
    worker = toolbus.Worker("closer")

    @worker.tool(effect="destructive", once="close:{account}")
    async def close(account: str) -> str:
        """Close an account."""
        return "closed"

    part = await shop.testbed.add_worker(worker)
    calls = [ToolCall("close", {"account": "X"})]
    [parked] = await ToolScope(shop.session("close"), turn="t").run(calls, step=0)
    other = ToolScope(shop.bus.session("other", principal="bob", tools=["close"]), turn="t", approve=lambda *_: True)
    [met] = await other.run(calls, step=0)
    other.cancel()
    [stopped] = await other.run(calls, step=1)
    assert {result.error.code for result in (met, stopped)} == {"key-conflict"}
    assert (await shop.bus.wait(parked.call_id, 0)).state == "awaiting-approval"
    await part.stop()


async def test_stopping_a_turn_leaves_alone_a_call_that_another_chat_of_the_same_user_made(shop):
    worker = toolbus.Worker("mover")

    @worker.tool(effect="destructive", once="move:{account}")
    async def move(account: str) -> str:
        """Move an account."""
        return "moved"

    part = await shop.testbed.add_worker(worker)
    first, calls = shop.session("move"), [ToolCall("move", {"account": "X"})]
    await ToolScope(first, turn="t").run(calls, step=0)
    second = ToolScope(shop.session("move"), turn="t")
    second.cancel()
    await second.run(calls, step=0)
    assert await shop.states(first) == ["awaiting-approval"]
    await part.stop()


async def test_a_stopped_turn_does_not_start_a_call_that_was_approved(shop):
    session, call = shop.session("delete_order"), ToolCall("delete_order", {"order_id": "A"})
    scope = ToolScope(session, turn="t")
    await scope.run([call], step=0)
    scope.cancel()
    assert (await scope.resume(call, step=0, position=0, approved=True)).state == "cancelled"
    assert not shop.did(session)


async def test_a_saved_response_replays_although_other_calls_are_now_left_out(shop):
    session, calls = shop.session("refund"), [ToolCall("mine"), refund(1)]
    await ToolScope(session, turn="t").run(calls, step=0)
    [again] = await ToolScope(session, turn="t").run(calls, step=0, leave={"mine"})
    assert again.replayed


@pytest.mark.parametrize("asks", [False, True])
async def test_progress_arrives_once_from_a_calls_first_instant(shop, asks):
    seen = {id: [] for id in "abcde"}

    async def on_progress(call, update):
        seen[call.id].append(update.data)

    scope = ToolScope(
        shop.session("count"),
        turn="t",
        on_progress=on_progress,
        needs_approval=lambda *_: asks,
        approve=lambda *_: True,
    )
    calls = [ToolCall("count", {"up_to": 3}, id) for id in seen]
    await scope.run(calls, step=0)
    assert list(seen.values()) == [[0, 1, 2]] * 5


async def test_a_wait_that_begins_after_the_end_still_hears_the_progress(shop):
    session, seen = shop.session("count"), []
    done = await session.call("count", {"up_to": 3})
    await session.wait(done.call_id, on_progress=seen.append)
    assert [update.data for update in seen] == [0, 1, 2]


async def test_a_tool_that_no_worker_has_registered_is_named_once(shop, caplog):
    scope = ToolScope(shop.session("refund", "refnud"), turn="t")
    assert len(await scope.definitions()) == len(await scope.definitions()) == 1
    assert caplog.text.count("No worker has registered refnud") == 1


async def test_an_input_whose_check_is_endless_is_refused_and_holds_up_no_other_task(shop):
    session, asked = shop.session("search", "get_order"), []
    scope = ToolScope(session, turn="t", key=lambda tool, input: asked.append(input))
    endless = ToolCall("search", {"texts": ["ab" * 12_000] * 10})
    await scope.definitions()

    async def search():
        [result] = await scope.run([endless], step=0)
        assert result.error.code == "invalid-input" and "took more than" in result.error.message
        asked.append("refused")

    async with anyio.create_task_group() as group:
        group.start_soon(search)
        await anyio.lowlevel.checkpoint()
        asked.append((await session.call("get_order", {"order_id": "A"})).state)
    await scope.run([ToolCall("search", {"texts": ["c"]})], step=1)
    assert asked == ["succeeded", "refused", {"texts": ["c"], "most": 5}]


async def test_a_scope_that_waits_for_an_operator_asks_the_user_about_a_flows_next_step(shop):
    session, asked, left = shop.session("delete_both"), [], anyio.Event()

    def approve(_, input):
        asked.append(input["order_id"])
        return left.set() if input["order_id"] == "A" else True

    async def operator():
        await left.wait()
        [parked] = await shop.bus.calls(session=session.id, state="awaiting-approval")
        await shop.bus.approve(parked.call_id, by="ops")

    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(operator)
            scope = ToolScope(session, turn="t", approve=approve, wait_for_approval=True)
            [result] = await scope.run([ToolCall("delete_both", {})], step=0)
    assert (result.output, asked) == ("both", ["A", "B"])
