"""A loopback server that speaks for a model, in the protocols of OpenAI and Anthropic."""

import json
import uuid
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from toolbus_actors.runtime.http import serve_app

REFUND = {"order_id": "A-1", "amount_cents": 500}


def events(*items):
    lines = (f"event: {item.get('type')}\n" * ("type" in item) + f"data: {json.dumps(item)}\n\n" for item in items)
    return Response("".join(lines), media_type="text/event-stream")


def chat_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def completion(message, finish_reason="tool_calls", part="message"):
    choice = {"index": 0, "finish_reason": finish_reason, part: {"role": "assistant", **message}}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "stand-in", "choices": [choice]}


def anthropic_message(content, stop_reason="tool_use"):
    head = {"id": "m", "type": "message", "role": "assistant", "model": "stand-in"}
    return head | {"content": content, "stop_reason": stop_reason, "usage": {"input_tokens": 1, "output_tokens": 1}}


def refunding(path, request):
    """Asks for one refund, under a new id each time, and then says what it was told."""
    id, last = uuid.uuid4().hex, (request.get("messages") or request["input"])[-1]
    assert "refund_order" in json.dumps(request["tools"])
    if path == "chat/completions":
        if last["role"] == "tool":
            return JSONResponse(completion({"content": last["content"]}, "stop"))
        return JSONResponse(completion({"tool_calls": [chat_call(id, "refund_order", json.dumps(REFUND))]}))
    if path == "messages":
        if isinstance(last["content"], list):
            return JSONResponse(
                anthropic_message([{"type": "text", "text": last["content"][0]["content"]}], "end_turn")
            )
        return JSONResponse(
            anthropic_message([{"type": "tool_use", "id": id, "name": "refund_order", "input": REFUND}])
        )
    item = {"type": "function_call", "call_id": id, "name": "refund_order", "arguments": json.dumps(REFUND)}
    if not request.get("stream"):
        if "output" in last:
            text = {"type": "output_text", "text": last["output"], "annotations": []}
            item = {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": [text]}
        return JSONResponse({"id": id, "status": "completed", "model": "stand-in", "output": [item]})
    if "output" in last:
        done = {"type": "response.completed", "response": {"output": []}}
        return events({"type": "response.output_text.delta", "delta": last["output"]}, done)
    return events(
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"model": "stand-in", "output": [item]}},
    )


@asynccontextmanager
async def stand_in(answer=refunding):
    """Gives the address. `answer(path, request)` makes each response."""

    async def handle(request):
        return answer(request.path_params["path"], await request.json())

    async with serve_app(Starlette(routes=[Route("/v1/{path:path}", handle, methods=["POST"])])) as address:
        yield address
