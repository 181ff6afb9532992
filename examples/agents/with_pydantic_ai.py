"""A pydantic-ai agent that asks before a refund. Start shop.py, then: python with_pydantic_ai.py PROVIDER:MODEL"""

import sys
import uuid

import anyio
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults

import toolbus
from toolbus.adapters.pydantic_ai import ToolbusToolset


async def main(model: str) -> None:
    agent = Agent(model, output_type=[str, DeferredToolRequests])
    async with toolbus.connect() as bus:
        session = bus.session(f"chat-{uuid.uuid4()}", principal="ann", tools=["look_up_order", "refund_order"])
        toolset = ToolbusToolset(session, turn="turn-1", needs_approval=lambda tool, input: tool.effect != "read")
        run = await agent.run("Refund 5 dollars of order A-1.", toolsets=[toolset])
        while isinstance(run.output, DeferredToolRequests):
            answers = DeferredToolResults()
            for call in run.output.approvals:
                reply = await anyio.to_thread.run_sync(input, f"Run {call.tool_name} with {call.args!r}? [y/N] ")
                answers.approvals[call.tool_call_id] = reply.strip().lower() == "y"
            run = await agent.run(message_history=run.all_messages(), deferred_tool_results=answers, toolsets=[toolset])
        print(run.output)


anyio.run(main, sys.argv[1])
