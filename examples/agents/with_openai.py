"""An agent on Chat Completions. Start shop.py, set OPENAI_API_KEY, then: python with_openai.py MODEL"""

import sys
import uuid

import anyio
from openai import AsyncOpenAI

import toolbus
from toolbus.adapters.openai import ChatTools


async def main(model: str) -> None:
    async with toolbus.connect() as bus, AsyncOpenAI() as client:
        session = bus.session(f"chat-{uuid.uuid4()}", principal="ann", tools=["look_up_order", "refund_order"])
        tools = ChatTools(session, turn="turn-1")
        messages = [{"role": "user", "content": "Refund 5 dollars of order A-1."}]
        for step in range(10):
            completion = await client.chat.completions.create(
                model=model, messages=messages, tools=await tools.definitions()
            )
            answers = await tools.run(completion, step=step)
            if not answers:
                break
            messages += [completion.choices[0].message, *answers]
        print(completion.choices[0].message.content)


anyio.run(main, sys.argv[1])
