import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

import toolbus
from tests.toolbus.adapters.scripted import call, delete, refund, scripted
from toolbus.adapters.langchain import ToolbusTools

THREAD = {"configurable": {"thread_id": "1"}}
GO = {"messages": [("user", "Go.")]}
APPROVE = {"type": "approve"}


def as_agent(model, tools, saver, **more):
    return create_agent(model, middleware=[tools], checkpointer=saver, **more)


def as_graph(model, tools, saver):
    async def ask(state):
        return {"messages": [await model.bind_tools(await tools.definitions()).ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node("model", ask).add_node("tools", tools.node())
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile(checkpointer=saver)


both = pytest.mark.parametrize("build", [as_agent, as_graph])


@asynccontextmanager
async def agent_of(build, tools, *responses, ends="tool_calls", saver=None, **more):
    async with scripted(*responses, ends=ends) as url:
        model = ChatOpenAI(model="stand-in", base_url=url, api_key="x", streaming=ends != "tool_calls")
        yield build(model, tools, saver or InMemorySaver(), **more)


def told(state):
    return json.loads(state["messages"][-1].content)


def asked(state):
    [interrupt] = state["__interrupt__"]
    return interrupt.value


async def resume(agent, *decisions):
    return await agent.ainvoke(Command(resume={"decisions": list(decisions)}), THREAD)


@both
@pytest.mark.parametrize("id", ["call_0", "", None])
async def test_writes_keep_their_order_and_ids_that_are_reused_or_missing_do_not_collide(shop, build, id):
    session, amounts = shop.session("refund"), [1, 1, 2, 3, 4, 5, 6, 7]
    async with agent_of(build, ToolbusTools(session), [refund(n, id) for n in amounts], [refund(1, id)]) as agent:
        assert told(await agent.ainvoke(GO, THREAD)) == [f"refunded {n}" for n in [*amounts, 1]]
    assert shop.did(session) == [f"refund A {n}" for n in [*amounts, 1]]


@both
async def test_a_run_from_an_earlier_checkpoint_replays_and_a_new_turn_does_not(shop, build):
    session = shop.session("refund")
    async with agent_of(build, ToolbusTools(session), [refund(1)], None, None, [refund(1)]) as agent:
        await agent.ainvoke(GO, THREAD)
        [before] = [state async for state in agent.aget_state_history(THREAD) if state.next == ("tools",)]
        assert told(await agent.ainvoke(None, before.config)) == ["refunded 1"]
        assert len(shop.did(session)) == 1
        await agent.ainvoke(GO, THREAD)
    assert len(shop.did(session)) == 2


async def test_an_approval_resumes_in_a_new_process(shop, tmp_path):
    session, saved = shop.session("refund", "delete_order"), str(tmp_path / "threads.db")
    async with (
        AsyncSqliteSaver.from_conn_string(saved) as saver,
        agent_of(as_agent, ToolbusTools(session), [refund(1), delete()], saver=saver) as agent,
    ):
        [action] = asked(await agent.ainvoke(GO, THREAD))["action_requests"]
    assert (action["name"], action["args"], shop.did(session)) == ("delete_order", {"order_id": "A"}, ["refund A 1"])
    async with scripted([refund(1)]) as url:
        command = [sys.executable, Path(__file__).with_name("resuming_agent.py"), "langchain", session.id, saved, url]
        ran = await anyio.run_process(command, env=os.environ | shop.testbed.env, stderr=None)
    assert json.loads(ran.stdout) == ["refunded 1", "deleted", "refunded 1"]
    assert shop.did(session) == ["refund A 1", "delete A", "refund A 1"]


@both
async def test_a_bad_answer_is_asked_for_again_and_an_edit_and_a_message_reach_the_model(shop, build):
    session = shop.session("delete_order")

    def edit(**args):
        return {"type": "edit", "edited_action": {"name": "delete_order", "args": args}}

    async with agent_of(build, ToolbusTools(session), [delete("A")], [delete("C")]) as agent:
        assert "error" not in asked(await agent.ainvoke(GO, THREAD))
        assert "decisions" in asked(await agent.ainvoke(Command(resume="no"), THREAD))["error"]
        assert "order_id" in asked(await resume(agent, edit(order_id=7)))["error"]
        assert asked(await resume(agent, edit(order_id="B")))["action_requests"][0]["args"] == {"order_id": "C"}
        edited, denied = told(await resume(agent, {"type": "reject", "message": "Keep that one."}))
    assert json.loads(edited)["edited_input"] == {"order_id": "B"} and "Keep that one." in denied
    assert (shop.did(session), await shop.states(session)) == (["delete B"], ["succeeded", "denied"])


async def test_answers_stay_with_their_calls_when_an_operator_has_decided_one_meanwhile(shop):
    session = shop.session("delete_order")
    async with agent_of(as_graph, ToolbusTools(session), [delete("A"), delete("B")]) as agent:
        first, _ = asked(await agent.ainvoke(GO, THREAD))["action_requests"]
        await shop.bus.approve(first["call_id"], by="olga")
        assert told(await resume(agent, {"type": "reject"}, APPROVE)) == ["deleted", "deleted"]


@both
async def test_an_answer_about_one_step_of_a_flow_does_not_approve_the_next(shop, build):
    session = shop.session("delete_both")
    async with agent_of(build, ToolbusTools(session), [call("delete_both", {})]) as agent:
        [first] = asked(await agent.ainvoke(GO, THREAD))["action_requests"]
        await shop.bus.approve(first["call_id"], by="olga")
        [second] = asked(await resume(agent, APPROVE))["action_requests"]
        assert (second["args"], shop.did(session)) == ({"order_id": "B"}, ["delete A"])
        assert told(await resume(agent, APPROVE)) == ["both"]


@both
@pytest.mark.parametrize("ends", ["length", "error", None])
async def test_an_input_that_was_cut_off_does_not_run(shop, build, ends):
    session, half = shop.session("refund"), call("refund", '{"order_id": "A", "cents": 12', "b")
    async with agent_of(build, ToolbusTools(session), [refund(1), half], ends=ends) as agent:
        assert "invalid-input" in told(await agent.ainvoke(GO, THREAD))[1]
    assert shop.did(session) == ["refund A 1"]


@both
async def test_an_input_that_was_cut_off_does_not_run_after_a_malformed_one(shop, build):
    session, half = shop.session("refund"), call("refund", '{"order_id": "A", "cents": 12', "b")
    async with agent_of(build, ToolbusTools(session), [call("refund", "["), half], ends="length") as agent:
        await agent.ainvoke(GO, THREAD)
    assert not shop.did(session)


async def test_a_stream_that_ends_by_itself_runs_its_last_call(shop):
    session = shop.session("refund")
    async with agent_of(as_agent, ToolbusTools(session), [refund(12)], ends="stop") as agent:
        assert told(await agent.ainvoke(GO, THREAD)) == ["refunded 12"]


async def test_sessions_of_the_same_name_on_two_connections_stay_apart(shop, testbed):
    ours = shop.session("slow_write")
    worker = toolbus.Worker("other")

    @worker.tool(effect="write")
    async def slow_write() -> str:
        """Write on another bus."""
        return "elsewhere"

    theirs = (await testbed.start(worker)).session(ours.id, principal=ours.principal, tools=ours.tools)
    tools = ToolbusTools(lambda context: [ours, theirs][context["tenant"]])
    async with agent_of(as_agent, tools, *[[call("slow_write", {})]] * 2) as agent, anyio.create_task_group() as group:
        group.start_soon(lambda: agent.ainvoke(GO, THREAD, context={"tenant": 0}))
        await shop.until_did(ours, "slow_write")
        with anyio.fail_after(10):
            state = await agent.ainvoke(GO, {"configurable": {"thread_id": "2"}}, context={"tenant": 1})
        shop.gate(ours.id).set()
    assert (told(state), shop.did(ours)) == (["elsewhere"], ["slow_write"])


async def test_failures_reach_the_model_or_are_raised(shop):
    session, calls = shop.session("refund"), [refund(-1), call("get_order", {"order_id": "A"}), call("refund", "[")]
    async with agent_of(as_graph, ToolbusTools(session), calls) as agent:
        state = await agent.ainvoke(GO, THREAD)
    assert [message.status for message in state["messages"][2:-1]] == ["error"] * 3
    assert "hunter2" not in str(state) and not shop.did(session)
    async with agent_of(as_agent, ToolbusTools(session, errors="raise"), [refund(-1)]) as agent:
        with pytest.raises(toolbus.CallFailed):
            await agent.ainvoke(GO, THREAD)


async def test_one_agent_serves_many_sessions_beside_its_own_tools(shop):
    @tool
    def weather() -> str:
        """Say how the weather is."""
        return "fine"

    sessions = [shop.session("refund"), shop.session("refund")]
    script = [[refund(1, "a"), call("weather", {})], None, [refund(2)]]
    tools = ToolbusTools(lambda context: sessions[context["user"]])
    async with scripted(*script) as url:
        agent = create_agent(ChatOpenAI(model="m", base_url=url, api_key="x"), [weather], middleware=[tools])
        assert told(await agent.ainvoke(GO, context={"user": 0})) == ["refunded 1", "fine"]
        await agent.ainvoke(GO, context={"user": 1})
    assert [shop.did(session) for session in sessions] == [["refund A 1"], ["refund A 2"]]


@both
async def test_a_flow_that_waits_or_is_paused_is_reported(shop, build):
    session = shop.session("ship", "stumble")
    async with agent_of(build, ToolbusTools(session), [call("ship", {}), call("stumble", {})]) as agent:
        state = await agent.ainvoke(GO, THREAD)
    assert [json.loads(each)["status"] for each in told(state)] == ["waiting", "paused"]
    waiting, paused = state["messages"][2:4]
    assert (waiting.status, paused.status) == ("success", "success")
    [wait] = waiting.artifact["waiting_for"]
    await session.signal(wait["call_id"], wait["name"], "Rome")
    assert (await session.wait(waiting.artifact["call_id"])).output == "to Rome"


@both
async def test_an_agent_that_waits_for_operators_still_asks_its_user(shop, build):
    session = shop.session("delete_order", "delete_both")
    tools = ToolbusTools(session, wait_for_approval=True)
    async with agent_of(build, tools, [delete("C")], [call("delete_both", {})]) as agent:
        with anyio.fail_after(30):
            state = await agent.ainvoke(GO, THREAD)
            for order in "CAB":
                assert asked(state)["action_requests"][0]["args"] == {"order_id": order}
                state = await resume(agent, APPROVE)
    assert told(state) == ["deleted", "both"]
