import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from agents import (
    Agent,
    AgentHooks,
    OpenAIChatCompletionsModel,
    Runner,
    RunState,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    function_tool,
    tool_input_guardrail,
)
from openai import AsyncOpenAI

from tests.toolbus.adapters.scripted import call, delete, refund, scripted
from toolbus.adapters.openai_agents import ToolbusTools


@asynccontextmanager
async def agent_of(session, *responses, own=None, turn="t", **options):
    async with scripted(*responses) as url, AsyncOpenAI(base_url=url, api_key="x") as client:
        agent = Agent("shop", model=OpenAIChatCompletionsModel("stand-in", client), **own or {})
        yield await ToolbusTools(session, turn=turn, **options).add_to(agent)


async def told(agent, input="Go.", streamed=False):
    if not streamed:
        return json.loads((await Runner.run(agent, input)).final_output)
    run = Runner.run_streamed(agent, input)
    async for _ in run.stream_events():
        pass
    return json.loads(run.final_output)


async def parked(session, *responses):
    async with agent_of(session, *responses) as agent:
        return (await Runner.run(agent, "Go.")).to_state().to_string()


@pytest.mark.parametrize(("id", "streamed"), [("call_0", False), ("call_0", True), ("", False), (None, True)])
async def test_writes_keep_their_order_and_ids_that_are_reused_or_missing_do_not_collide(shop, id, streamed):
    session, amounts = shop.session("refund"), [1, 1, 2, 3, 4, 5]
    # The second run is the same turn after a restart.
    for _ in range(2):
        async with agent_of(session, [refund(n, id) for n in amounts], [refund(1, id)]) as agent:
            assert await told(agent, streamed=streamed) == [f"refunded {n}" for n in [*amounts, 1]]
    assert shop.did(session) == [f"refund A {n}" for n in [*amounts, 1]]


async def test_nothing_runs_when_the_sdk_itself_refuses_a_response_without_ids(shop):
    session = shop.session("refund")
    async with agent_of(session, [refund(1, None)]) as agent:
        with pytest.raises(ValueError, match="call_id"):
            await told(agent)
    assert await shop.states(session) == []


async def test_an_approval_resumes_in_a_new_process_and_runs_once(shop, tmp_path):
    session, saved = shop.session("refund", "delete_order"), tmp_path / "state.json"
    saved.write_text(await parked(session, [refund(1), delete()]))
    assert sorted(await shop.states(session)) == ["awaiting-approval", "succeeded"]
    async with scripted([refund(1)]) as url:
        script = Path(__file__).with_name("resuming_agent.py")
        command = [sys.executable, script, "openai_agents", session.id, saved, url]
        ran = await anyio.run_process(command, env=os.environ | shop.testbed.env, stderr=None)
    assert json.loads(ran.stdout) == ["refunded 1", "deleted", "refunded 1"]
    async with agent_of(session, [refund(1)]) as agent:
        state = await RunState.from_string(agent, saved.read_text())
        state.approve(*state.get_interruptions())
        assert await told(agent, state) == json.loads(ran.stdout)
    assert shop.did(session) == ["refund A 1", "delete A", "refund A 1"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_rejection_reaches_the_bus_and_the_model_hears_of_an_earlier_approval(shop, streamed):
    session = shop.session("delete_order")
    saved = await parked(session, [delete("A"), delete("B")])
    second, first = await shop.bus.calls(session=session.id)
    await shop.bus.approve(second.call_id, by="olga")
    async with agent_of(session) as agent:
        state = await RunState.from_string(agent, saved)
        for item in state.get_interruptions():
            state.reject(item, rejection_message="Keep it.")
        assert await told(agent, state, streamed) == ["Keep it.", "deleted"]
    denied = await session.wait(first.call_id, 0)
    assert denied.state == "denied" and "Keep it." in denied.error.message


async def test_a_rejection_reaches_the_bus_when_the_provider_keeps_the_conversation(shop):
    session = shop.session("delete_order")
    async with agent_of(session, [delete()]) as agent:
        state = (await Runner.run(agent, "Go.", conversation_id="kept")).to_state()
        state.reject(*state.get_interruptions(), rejection_message="Keep it.")
        assert await told(agent, state) == ["Keep it."]
    assert await shop.states(session) == ["denied"]


async def test_a_number_with_many_digits_is_approved_as_the_model_wrote_it(shop):
    session = shop.session("foreign")
    long = call("foreign", '{"amount": 0.12345678901234567890123}')
    async with agent_of(session, [long], needs_approval=lambda *_: True) as agent:
        state = (await Runner.run(agent, "Go.")).to_state()
        state.approve(*state.get_interruptions())
        assert await told(agent, state) == ["1"]


async def test_always_approve_holds_for_later_calls(shop):
    session = shop.session("delete_order")
    async with agent_of(session, [delete("A")], [delete("B")]) as agent:
        state = (await Runner.run(agent, "Go.")).to_state()
        state.approve(*state.get_interruptions(), always_approve=True)
        assert await told(agent, state) == ["deleted", "deleted"]


async def test_bad_arguments_reach_the_model_and_ask_nobody(shop):
    session = shop.session("refund", "slow_read")
    shop.gate(session.id).set()
    twice = '{"order_id": "A", "cents": 1, "cents": 9}'
    async with agent_of(session, [call("refund", "{"), call("refund", twice), call("slow_read", "")]) as agent:
        broken, doubled, empty = await told(agent)
    assert "invalid-input" in broken and "appears twice" in doubled and empty == "read"


async def test_the_agent_keeps_its_own_tools_hooks_and_guardrails(shop):
    @function_tool
    def weather() -> str:
        return "fine"

    @tool_input_guardrail
    def never(_):
        return ToolGuardrailFunctionOutput.reject_content("Not today.")

    class Hooks(AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            seen.append(result)

        async def on_llm_end(self, context, agent, response):
            seen.append("model")

    session, seen = shop.session("refund"), []
    async with agent_of(session, [call("weather", {}), refund(1)], own={"tools": [weather], "hooks": Hooks()}) as agent:
        agent.tools[1].tool_input_guardrails = [never]
        assert await told(agent) == ["fine", "Not today."]
    assert (seen, await shop.states(session)) == (["model", "fine", "model"], [])


async def test_a_flow_that_waits_or_is_paused_is_reported_and_approve_answers_for_its_steps(shop):
    session = shop.session("ship", "stumble", "delete_both")
    async with agent_of(session, [call(name, {}) for name in session.tools], approve=lambda *_: True) as agent:
        waiting, paused, done = await told(agent)
    assert (json.loads(waiting)["status"], json.loads(paused)["status"], done) == ("waiting", "paused", "both")


async def test_writes_keep_their_order_after_always_approve(shop):
    session = shop.session("refund", "slow_write")
    shop.gate(session.id).set()
    later = [refund(1), call("slow_write", {}), refund(200), refund(2), call("slow_write", {})]
    asks = {"needs_approval": lambda _, input: input.get("cents", 0) >= 100}
    async with agent_of(session, [refund(100)], later, **asks) as agent:
        state = (await Runner.run(agent, "Go.")).to_state()
        state.approve(*state.get_interruptions(), always_approve=True)
        await told(agent, state)
    did = [each.removeprefix("refund A ") for each in shop.did(session)]
    assert did == ["100", "1", "slow_write", "200", "2", "slow_write"]


@pytest.mark.parametrize("hands_off", [False, True])
async def test_a_rejection_reaches_the_bus_when_the_agent_asks_its_model_no_more(shop, hands_off):
    session = shop.session("delete_order")
    async with agent_of(session, [delete(), *[call("transfer_to_other", {})] * hands_off]) as agent:
        if hands_off:
            agent.handoffs = [Agent("other", model=agent.model)]
        else:
            agent.tool_use_behavior = "stop_on_first_tool"
        state = (await Runner.run(agent, "Go.")).to_state()
        state.reject(*state.get_interruptions())
        await Runner.run(agent, state)
    assert await shop.states(session) == ["denied"]


async def test_always_reject_leaves_the_calls_of_earlier_turns_alone(shop):
    session, history = shop.session("refund"), SQLiteSession("chat")
    async with agent_of(session, [refund(1, "a")], turn="earlier") as agent:
        await Runner.run(agent, "Go.", session=history)
    async with agent_of(session, [refund(2, "b")], needs_approval=lambda *_: True) as agent:
        saved = (await Runner.run(agent, "Again.", session=history)).to_state().to_string()
    async with agent_of(session) as agent:
        state = await RunState.from_string(agent, saved)
        state.reject(*state.get_interruptions(), always_reject=True)
        await Runner.run(agent, state, session=history)
    history.close()
    assert await shop.states(session) == ["succeeded", "denied"]
