"""Approves what an agent in another process has asked for, and prints its answer: STACK SESSION SAVED BASE_URL"""

import sys
from pathlib import Path

import anyio

import toolbus


async def langchain(session, saved, url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.types import Command

    from toolbus.adapters.langchain import ToolbusTools

    async with AsyncSqliteSaver.from_conn_string(saved) as saver:
        model = ChatOpenAI(model="stand-in", base_url=url, api_key="x")
        agent = create_agent(model, middleware=[ToolbusTools(session)], checkpointer=saver)
        answer = Command(resume={"decisions": [{"type": "approve"}]})
        return (await agent.ainvoke(answer, {"configurable": {"thread_id": "1"}}))["messages"][-1].content


async def openai_agents(session, saved, url):
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, RunState
    from openai import AsyncOpenAI

    from toolbus.adapters.openai_agents import ToolbusTools

    model = OpenAIChatCompletionsModel("stand-in", AsyncOpenAI(base_url=url, api_key="x"))
    agent = await ToolbusTools(session, turn="t").add_to(Agent("shop", model=model))
    state = await RunState.from_string(agent, Path(saved).read_text())
    state.approve(*state.get_interruptions())
    return (await Runner.run(agent, state, run_config=RunConfig(tracing_disabled=True))).final_output


async def main(stack, session_id, saved, url):
    async with toolbus.connect() as bus:
        session = bus.session(session_id, principal="ann", tools=["refund", "delete_order"])
        print(await globals()[stack](session, saved, url))


anyio.run(main, *sys.argv[1:])
