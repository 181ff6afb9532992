import json
import os
import shutil
import subprocess
from pathlib import Path

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

import toolbus
from toolbus.adapters.provider import offered_schema
from toolbus_actors.client.scope import ToolCall, ToolScope, default_key

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "bridge" / "web"
TSC = PACKAGE / "node_modules" / ".bin" / "tsc"
DELETE = ("delete_order", {"order_id": "A"}, "d")


class Backend:
    def __init__(self, process):
        self.process = process
        self.lines = BufferedByteReceiveStream(process.stdout)

    async def send(self, order):
        await self.process.stdin.send(json.dumps(order).encode() + b"\n")

    async def ask(self, order):
        await self.send(order)
        return json.loads(await self.lines.receive_until(b"\n", 2**24))

    async def turn(self, session, *responses, **more):
        return await self.ask({"session": session.id, "tools": session.tools, "responses": responses, **more})

    async def answer(self, session, chat, approved, earlier=(), more=None, **changes):
        parts = [
            part | {"state": "approval-responded", "approval": part["approval"] | {"approved": approved}} | changes
            if part.get("state") == "approval-requested"
            else part
            for part in chat["parts"]
        ]
        return (await self.turn(session, chat=chat | {"parts": parts}, earlier=earlier, **more or {}))["told"]


@pytest.fixture(scope="module")
async def node(shop, node_project):
    command = ["node", node_project / "ai_sdk_turn.mjs"]
    async with await anyio.open_process(command, env=os.environ | shop.testbed.env, stderr=None) as process:
        yield Backend(process)


def refund(cents, id="call_0"):
    return ("refund", {"order_id": "A", "cents": cents}, id)


async def test_default_keys_equal_those_of_python(node):
    keys = [["t", 0, 0, ""], ["a/b ü😀!*'()~%", "x y", 3, "call_9"], ["é" * 512, 1, 2, "x"], ["t", 0, 0, "\ud800"]]
    assert await node.ask({"keys": keys}) == [default_key(*parts) for parts in keys]


async def test_python_replays_what_node_ran_and_words_it_the_same(shop, node):
    session = shop.session("refund", "repeat")
    calls = [refund(1, "a"), refund(0, "b"), refund(-1, "c"), ("repeat", {"times": 40_000}, "d"), ("refund", {}, "e")]
    outcome = await node.turn(session, calls)
    assert [tool["name"] for tool in outcome["offered"]] == ["refund", "repeat"]
    results = await ToolScope(session, turn="t").run([ToolCall(*call) for call in calls], step=0)
    assert outcome["told"] == [result.for_model() for result in results]
    assert [result.replayed for result in results] == [True] * 4 + [False]
    assert results[0].provenance.model == "mock-model-id" and "hunter2" not in json.dumps(outcome)


async def test_an_empty_scope_offers_nothing(shop, node):
    session = shop.session()
    assert (await node.turn(session, [refund(1)]))["offered"] == [] and not shop.did(session)


async def test_writes_keep_their_order_and_reused_ids_do_not_collide(shop, node):
    session = shop.session("refund")
    await node.turn(session, [refund(cents, "") for cents in range(1, 21)], [refund(1, "")])
    assert shop.did(session) == [f"refund A {cents}" for cents in [*range(1, 21), 1]]
    shortened = shop.session("refund")
    await node.turn(shortened, *[[refund(1)]] * 4, window=True)
    assert len(shop.did(shortened)) == 4


async def test_a_business_key_holds_when_the_model_invents_new_ids(shop, node):
    session = shop.session("refund")
    assert (await node.turn(session, [refund(1, "a")], [refund(1, "b")], byOrder=True))["told"] == ["refunded 1"]
    assert shop.did(session) == ["refund A 1"]


async def test_a_response_that_was_cut_off_starts_nothing(shop, node):
    session = shop.session("refund")
    await node.turn(session, [refund(1)], ends="length")
    assert await shop.states(session) == []


async def test_an_approval_from_the_page_runs_the_parked_call_once(shop, node):
    session = shop.session("refund")
    second = [("refund", "{not json", "x"), refund(2, "y"), refund(9)]
    chat = (await node.turn(session, [refund(1)], second, askAbove=5))["chat"]
    assert await shop.states(session) == ["succeeded", "awaiting-approval", "succeeded"]
    for _ in range(2):
        assert (await node.answer(session, chat, True))[-1] == "refunded 9"
    assert shop.did(session) == ["refund A 1", "refund A 2", "refund A 9"]


async def test_an_approval_finds_its_call_after_one_without_arguments_threw(shop, node):
    session = shop.session("refund")
    calls = [("refund", {}, "a"), ("refund", "{not json", "b"), refund(9, "c")]
    asked = await node.turn(session, calls, askAbove=5, options={"errors": "throw"})
    assert (await node.answer(session, asked["chat"], True))[-1] == "refunded 9"
    # A backend without a page keeps the SDK's own messages.
    [id] = [part["approvalId"] for part in asked["made"][0]["content"] if "approvalId" in part]
    answer = {"role": "tool", "content": [{"type": "tool-approval-response", "approvalId": id, "approved": True}]}
    history = [{"role": "user", "content": "Go."}, *asked["made"], answer]
    assert (await node.turn(session, history=history, chat=asked["chat"]))["told"][-1] == "refunded 9"
    assert shop.did(session) == ["refund A 9"]


async def test_an_approval_runs_neither_changed_input_nor_a_call_that_was_never_parked(shop, node):
    session, other = shop.session("delete_order"), shop.session("delete_order")
    chat = (await node.turn(session, [DELETE]))["chat"]
    [changed] = await node.answer(session, chat, True, input={"order_id": "B"})
    [never_parked] = await node.answer(other, chat, True)
    assert [changed["error"]["code"], never_parked["error"]["code"]] == ["key-conflict", "cancelled"]
    assert not shop.did(session) and not shop.did(other)


async def test_a_denial_reaches_the_bus_and_a_late_one_does_not_hide_the_effect(shop, node):
    session, late = shop.session("delete_order"), shop.session("delete_order")
    assert await node.answer(session, (await node.turn(session, [DELETE]))["chat"], False) == ["execution-denied"]
    assert await shop.states(session) == ["denied"]
    chat = (await node.turn(late, [DELETE]))["chat"]
    await shop.bus.approve((await shop.bus.calls(session=late.id))[0].call_id, by="ops")
    assert await node.answer(late, chat, False) == ["deleted"]


async def test_a_yes_for_a_call_that_went_to_an_operator_meanwhile_gives_the_parked_call(testbed, node_project):
    worker = toolbus.Worker("bank")
    worker.add_tool(lambda *_: 1, name="pay", description="Pay.", effect="destructive", input_schema={"type": "object"})
    (policy := testbed.folder / "policy.toml").write_text(
        '[[rule]]\ntools = ["pay"]\nwhen = "has(input.tip)"\ndecision = "ask"\napprover = "operator"\n'
        '[[rule]]\ntools = ["pay"]\ndecision = "ask"\napprover = "principal"\n'
    )
    session = (await testbed.start(worker, policy=policy)).session("s", principal="ann", tools=["pay"])
    command = ["node", node_project / "ai_sdk_turn.mjs"]
    async with await anyio.open_process(command, env=os.environ | testbed.env, stderr=None) as process:
        node = Backend(process)
        chat = (await node.turn(session, [("pay", {}, "p")]))["chat"]
        [told] = await node.answer(session, chat, True, more={"overtakenWith": {"tip": 1}})
    assert (told["status"], told["edited_input"]) == ("awaiting-approval", {"tip": 1})


async def test_an_edit_a_denials_message_and_a_warning_reach_the_model_as_in_python(shop, node):
    session = shop.session("delete_order", "refund")
    edited, denied = [await session.call("delete_order", {"order_id": "A"}) for _ in range(2)]
    crashed = await session.call("refund", {"order_id": "A", "cents": -1})
    steps = [
        ("decide", edited.call_id, True, {"input": {"order_id": 7}}),
        ("decide", edited.call_id, True, {"input": {"order_id": "B"}}),
        ("wait", edited.call_id),
        ("decide", denied.call_id, False, {"message": "Archive it."}),
        ("wait", crashed.call_id),
    ]
    refused, _, *told = await node.ask({"session": session.id, "tools": session.tools, "steps": steps})
    assert refused == "invalid-input" and shop.did(session) == ["delete B"]
    assert told == [(await session.wait(call.call_id)).for_model() for call in (edited, denied, crashed)]
    assert (told[0]["edited_input"], told[1]["error"]["message"]) == ({"order_id": "B"}, "Archive it.")


async def test_the_reason_of_a_denial_in_the_page_becomes_the_calls_message(shop, node):
    session = shop.session("delete_order")
    chat = (await node.turn(session, [DELETE]))["chat"]
    (asked,) = [part["approval"] for part in chat["parts"] if "approval" in part]
    await node.answer(session, chat, False, approval=asked | {"approved": False, "reason": "Keep it."})
    (call,) = await shop.bus.calls(session=session.id)
    assert (await session.wait(call.call_id)).error.message == "Keep it."


async def test_the_policy_decides_who_is_asked_and_each_call_is_recorded_once(shop, node, tmp_path):
    rules = [(100, "deny", ""), (50, "ask", ""), (5, "ask", 'approver = "principal"')]
    text = "".join(
        f'[[rule]]\ntools = ["refund"]\nwhen = "input.cents > {cents}"\ndecision = "{decision}"\n{more}\n'
        for cents, decision, more in rules
    )
    (tmp_path / "policy.toml").write_text(text + '[[rule]]\ntools = ["refund", "delete_order"]\ndecision = "allow"\n')
    await shop.testbed.core.stop()
    strict = await shop.testbed.add_core(policy=tmp_path / "policy.toml")
    try:
        session = shop.session("refund", "delete_order")
        calls = [refund(101, "a"), refund(51, "b"), refund(6, "c"), refund(1, "e"), DELETE]
        chat = (await node.turn(session, calls))["chat"]
        assert [part["toolCallId"] for part in chat["parts"] if part.get("state") == "approval-requested"] == ["c"]
        await node.answer(session, chat, True)
        assert sorted(await shop.states(session)) == ["awaiting-approval", "denied", *["succeeded"] * 3]
        assert shop.did(session) == ["refund A 1", "delete A", "refund A 6"]
    finally:
        await strict.stop()
        shop.testbed.core = await shop.testbed.add_core()


async def test_an_approval_finds_its_call_although_the_model_saw_a_shortened_history(shop, node):
    session = shop.session("delete_order")
    earlier = [{"role": role, "parts": [{"type": "text", "text": "Hi."}]} for role in ("user", "assistant") * 2]
    chat = (await node.turn(session, [DELETE], earlier=earlier, window=True))["chat"]
    assert await node.answer(session, chat, True, earlier) == ["deleted"]


async def test_a_key_function_that_throws_runs_nothing_and_leaks_nothing(shop, node):
    session = shop.session("refund", "count")
    calls = [("refund", {}, "a"), ("count", {"up_to": 1}, "b")]
    bad_input, no_key = (await node.turn(session, calls, byOrder=True))["told"]
    assert bad_input["error"]["code"] == "invalid-input" and "could not make its key" in no_key
    assert await shop.states(session) == ["failed", "cancelled"]


async def test_progress_arrives_from_a_calls_first_instant(shop, node):
    calls = [("count", {"up_to": 2}, id) for id in "abc"]
    assert (await node.turn(shop.session("count"), calls))["progress"] == [0, 1] * 3


@pytest.mark.parametrize("callback", ["onResult", "onProgress"])
async def test_a_callback_that_throws_does_not_turn_a_success_into_an_error(shop, node, callback):
    calls = [refund(1, "a"), ("count", {"up_to": 1}, "b")]
    assert (await node.turn(shop.session("refund", "count"), calls, deaf=callback))["told"] == ["refunded 1", "json"]


async def test_schemas_are_offered_as_in_python(shop, node):
    session = shop.session("awkward", "foreign")
    offered = [tool["inputSchema"] for tool in (await node.turn(session))["offered"]]
    assert offered == [offered_schema(spec.input_schema) for spec in await session.definitions()]


async def test_an_abort_drops_a_read_and_frees_its_key(shop, node):
    session = shop.session("slow_read")
    async with anyio.create_task_group() as group:
        group.start_soon(node.turn, session, [("slow_read", {})])
        await shop.until_did(session, "slow_read")
        await node.send("abort")
    await shop.until_states(session, "cancelled")
    shop.gate(session.id).set()
    await node.turn(session, [("slow_read", {})])
    assert await shop.states(session) == ["cancelled", "succeeded"]


async def test_a_call_outlives_the_loss_of_the_core_actors(shop, node):
    session = shop.session("slow_write")
    async with anyio.create_task_group() as group:

        async def restart():
            await shop.until_did(session, "slow_write")
            await shop.testbed.core.stop()
            shop.gate(session.id).set()
            shop.testbed.core = await shop.testbed.add_core()

        group.start_soon(restart)
        assert (await node.turn(session, [("slow_write", {})]))["told"] == ["written"]


def test_the_source_type_checks_and_its_declarations_are_current(tmp_path, node_project):
    subprocess.run([TSC, "-p", PACKAGE / "server", "--outDir", tmp_path], check=True)
    made, kept = (
        {path.name: path.read_text() for path in folder.iterdir()} for folder in (tmp_path, PACKAGE / "server/types")
    )
    assert made == kept, "Run: npx tsc -p server, in bridge/web"
    example = shutil.copy(ROOT / "examples/agents/with_ai_sdk.mjs", node_project / "example.mts")
    options = ["--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext", "--types", "node"]
    subprocess.run([TSC, *options, example], check=True, cwd=node_project)


async def test_a_flow_that_waits_or_is_paused_is_reported_and_a_signal_lets_it_go_on(shop, node):
    session, calls = shop.session("ship", "stumble"), [("ship", {}, "a"), ("stumble", {}, "b")]
    told = (await node.turn(session, calls, options={"errors": "throw"}))["told"]
    results = await ToolScope(session, turn="t").run([ToolCall(*call) for call in calls], step=0)
    assert [result.state for result in results] == ["waiting", "paused"]
    assert told == [result.for_model() for result in results]
    assert (await node.turn(session, calls[1:], options={"waitForApproval": True}))["told"] == told[1:]
    assert await node.ask({"session": session.id, "tools": session.tools, "shipTo": "Rome"}) == ["waiting", "to Rome"]
