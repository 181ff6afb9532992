"""A stand-in for Chat Completions that follows a script, for the frameworks that drive the model themselves."""

import json
from contextlib import asynccontextmanager

from starlette.responses import JSONResponse

from tests.toolbus.adapters.stand_in import chat_call, completion, events, stand_in


def call(name, input, id="call_0"):
    return chat_call(id, name, input if isinstance(input, str) else json.dumps(input))


def refund(cents, id="call_0"):
    return call("refund", {"order_id": "A", "cents": cents}, id)


def delete(order="A", id="call_0"):
    return call("delete_order", {"order_id": order}, id)


@asynccontextmanager
async def scripted(*responses, ends="tool_calls"):
    """Gives the base URL. After its last tool calls, the model says all that its tools have told it, as JSON."""
    script = iter(responses)

    def answer(_, request):
        if calls := next(script, None):
            message, reason = {"tool_calls": [each | {"index": n} for n, each in enumerate(calls)]}, ends
        else:
            told = [message["content"] for message in request["messages"] if message["role"] == "tool"]
            message, reason = {"content": json.dumps(told)}, "stop"
        if request.get("stream"):
            return events(completion(message, reason, "delta"))
        return JSONResponse(completion(message, reason))

    async with stand_in(answer) as address:
        yield f"{address}/v1"
