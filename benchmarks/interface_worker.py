"""The worker and the provider that the part `interfaces` calls. `python -m` runs the provider, on the given port."""

import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from openai import AsyncOpenAI
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.routing import Route

import toolbus
from toolbus.adapters import openai

TOKENS = 500

worker = toolbus.Worker("interfaces")


async def keep(records: list[dict[str, Any]], note: str = "") -> list[dict[str, Any]]:
    """Give the records back."""
    return records


worker.tool(effect="write", name="keep")(keep)
worker.tool(effect="write", name="keep_and_tell")(keep)
if url := os.environ.get("BENCH_PROVIDER"):
    worker.add_model(openai.language_model(AsyncOpenAI(base_url=url, api_key="unused"), "stand-in"))


def _event(delta: dict[str, str], finish_reason: str | None = None) -> str:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "stand-in", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n"


async def _complete(request: Request) -> StreamingResponse:
    """Streams as fast as it can, so that the rate is that of whoever reads it."""
    await request.body()

    async def events() -> AsyncIterator[str]:
        for number in range(TOKENS):
            yield _event({"content": f"w{number} "})
        yield _event({}, "stop") + "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


if __name__ == "__main__":
    provider = Starlette(routes=[Route("/v1/chat/completions", _complete, methods=["POST"])])
    uvicorn.run(provider, port=int(sys.argv[1]), log_level="warning")
