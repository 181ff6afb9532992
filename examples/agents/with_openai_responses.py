"""A streaming agent on Responses. Start shop.py, set OPENAI_API_KEY, then: python with_openai_responses.py MODEL"""

import sys
import uuid

import anyio
from openai import AsyncOpenAI

import toolbus
from toolbus.adapters.openai import ResponsesTools, collect_response


async def main(model: str) -> None:
    async with toolbus.connect() as bus, AsyncOpenAI() as client:
        session = bus.session(f"chat-{uuid.uuid4()}", principal="ann", tools=["look_up_order", "refund_order"])
        tools = ResponsesTools(session, turn="turn-1")
        items = [{"role": "user", "content": "Refund 5 dollars of order A-1."}]
        for step in range(10):
            stream = await client.responses.create(
                model=model, input=items, tools=await tools.definitions(), stream=True
            )
            response = await collect_response(stream, on_text=sys.stdout.write)
            answers = await tools.run(response, step=step)
            if not answers:
                break
            items += [*response.output, *answers]
        print()


anyio.run(main, sys.argv[1])
