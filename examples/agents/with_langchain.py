"""A LangChain agent that asks before a refund. Start shop.py, then: python with_langchain.py PROVIDER:MODEL"""

import sys
import uuid

import anyio
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import toolbus
from toolbus.adapters.langchain import ToolbusTools


async def decide(action: dict) -> dict:
    reply = await anyio.to_thread.run_sync(input, f"Run {action['name']} with {action['args']!r}? [y/N] ")
    return {"type": "approve" if reply.strip().lower() == "y" else "reject"}


async def main(model: str) -> None:
    async with toolbus.connect() as bus:
        session = bus.session(f"chat-{uuid.uuid4()}", principal="ann", tools=["look_up_order", "refund_order"])
        tools = ToolbusTools(session, needs_approval=lambda tool, input: tool.effect != "read")
        agent = create_agent(model, middleware=[tools], checkpointer=InMemorySaver())
        thread = {"configurable": {"thread_id": session.id}}
        state = await agent.ainvoke({"messages": [("user", "Refund 5 dollars of order A-1.")]}, thread)
        while interrupts := state.get("__interrupt__"):
            answers = {
                each.id: {"decisions": [await decide(action) for action in each.value["action_requests"]]}
                for each in interrupts
            }
            state = await agent.ainvoke(Command(resume=answers), thread)
        print(state["messages"][-1].text)


anyio.run(main, sys.argv[1])
