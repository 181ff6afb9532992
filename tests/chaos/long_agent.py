"""Two agents of 100 steps, with their model and their tool. Every run leaves a line in $AGENT_FOLDER/runs."""

import base64
import json
import os
import random
from pathlib import Path

import anyio
from pydantic_ai import Agent, UsageLimits

import toolbus
from toolbus.adapters.pydantic_ai import FlowToolset, ToolbusModel

FOLDER = Path(os.environ["AGENT_FOLDER"])
STEPS = 100
worker = toolbus.Worker("shop")


def note(*words):
    with (FOLDER / "runs").open("a") as runs:
        print(*words, file=runs)


def filler(size):
    """It differs at each run, and hardly compresses."""
    return base64.b64encode(random.randbytes(size * 3 // 4)).decode()


async def scripted(request):
    agent, step = request.messages[0]["content"], len(request.messages) // 2 + 1
    note("asked", agent, step)
    while (FOLDER / f"hold-{step}").exists():
        await anyio.sleep(0.02)
    if step == STEPS:
        reply = toolbus.ModelReply(text=str(len(json.dumps(request.messages))), finish_reason="stop")
    else:
        request.stream(text := filler(5000))
        call = {"id": "", "name": "pay", "arguments": json.dumps({"agent": agent, "step": step})}
        reply = toolbus.ModelReply(text=text, tool_calls=[call])
    note("answered", agent, step)
    return reply


takes = ["system", "messages", "tools"]
worker.add_model(
    toolbus.Model(scripted, provider="acme", model="m", capabilities=["text-generation"], parameters=takes)
)


@worker.tool(effect="write")
async def pay(agent: str, step: int) -> str:
    """Pay a bill."""
    note("paid", agent, step)
    return filler(6000)


@worker.flow(effect="write", tools=["text-generation", "pay"])
async def ours(flow: toolbus.Flow) -> str:
    """Pay all bills."""
    return await flow.agent("ours", instructions="Pay.", max_steps=STEPS)


bookkeeper = Agent(instructions="Pay.")


@worker.flow(effect="write", tools=["text-generation", "pay"])
async def theirs(flow: toolbus.Flow) -> str:
    """Pay all bills."""
    limits = UsageLimits(request_limit=STEPS)
    run = await bookkeeper.run("theirs", model=ToolbusModel(flow), toolsets=[FlowToolset(flow)], usage_limits=limits)
    return run.output
