"""An agent that saves the model's response before it runs it, and runs the saved one if there is one."""

import json
import sys
from pathlib import Path

import anyio
from openai import AsyncOpenAI

import toolbus
from toolbus.adapters.openai import ChatTools


async def main(saved):
    async with toolbus.connect() as bus, AsyncOpenAI() as client:
        tools = ChatTools(bus.session("chat", principal="ann", tools=["refund_order"]), turn="turn-1")
        if not saved.exists():
            messages = [{"role": "user", "content": "Refund me."}]
            made = await client.chat.completions.create(model="m", messages=messages, tools=await tools.definitions())
            saved.write_text(made.model_dump_json())
        print(json.dumps(await tools.run(json.loads(saved.read_text()), step=0)))


anyio.run(main, Path(sys.argv[1]))
