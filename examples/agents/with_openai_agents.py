"""An OpenAI Agents SDK agent that asks before a refund. Start shop.py, then: python with_openai_agents.py MODEL"""

import sys
import uuid

import anyio
from agents import Agent, Runner

import toolbus
from toolbus.adapters.openai_agents import ToolbusTools


async def main(model: str) -> None:
    async with toolbus.connect() as bus:
        session = bus.session(f"chat-{uuid.uuid4()}", principal="ann", tools=["look_up_order", "refund_order"])
        tools = ToolbusTools(session, turn="turn-1", needs_approval=lambda tool, input: tool.effect != "read")
        agent = await tools.add_to(Agent("Shop assistant", model=model))
        run = await Runner.run(agent, "Refund 5 dollars of order A-1.")
        while run.interruptions:
            state = run.to_state()
            for call in run.interruptions:
                reply = await anyio.to_thread.run_sync(input, f"Run {call.name} with {call.arguments!r}? [y/N] ")
                (state.approve if reply.strip().lower() == "y" else state.reject)(call)
            run = await Runner.run(agent, state)
        print(run.final_output)


anyio.run(main, sys.argv[1])
