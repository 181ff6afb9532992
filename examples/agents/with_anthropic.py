"""An agent on Anthropic Messages. Start shop.py, set ANTHROPIC_API_KEY, then: python with_anthropic.py MODEL"""

import sys
import uuid

import anyio
from anthropic import AsyncAnthropic

import toolbus
from toolbus.adapters.anthropic import MessagesTools


async def main(model: str) -> None:
    async with toolbus.connect() as bus, AsyncAnthropic() as client:
        session = bus.session(f"chat-{uuid.uuid4()}", principal="ann", tools=["look_up_order", "refund_order"])
        tools = MessagesTools(session, turn="turn-1")
        messages = [{"role": "user", "content": "Refund 5 dollars of order A-1."}]
        for step in range(10):
            message = await client.messages.create(
                model=model, max_tokens=1024, messages=messages, tools=await tools.definitions()
            )
            answers = await tools.run(message, step=step)
            if not answers:
                break
            messages += [{"role": "assistant", "content": message.content}, *answers]
        print("".join(block.text for block in message.content if block.type == "text"))


anyio.run(main, sys.argv[1])
