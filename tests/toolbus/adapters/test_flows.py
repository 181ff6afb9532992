"""A flow that waits or is paused comes back to the model as work that goes on, not as a failure."""

import json

import pytest
from pydantic_ai.messages import ToolCallPart

from tests.toolbus.adapters.stand_in import anthropic_message, chat_call, completion
from tests.toolbus.adapters.test_pydantic_ai import agent_that_calls, returns
from toolbus.adapters.anthropic import MessagesTools
from toolbus.adapters.openai import ChatTools, ResponsesTools
from toolbus.adapters.pydantic_ai import ToolbusToolset


async def chat(session, name, **options):
    response = completion({"tool_calls": [chat_call("a", name, "{}")]})
    [answer] = await ChatTools(session, turn="t", **options).run(response, step=0)
    return json.loads(answer["content"])


async def responses(session, name, **options):
    response = {"output": [{"type": "function_call", "call_id": "a", "name": name, "arguments": "{}"}]}
    [answer] = await ResponsesTools(session, turn="t", **options).run(response, step=0)
    return json.loads(answer["output"])


async def anthropic(session, name, **options):
    message = anthropic_message([{"type": "tool_use", "id": "a", "name": name, "input": {}}])
    [answer] = await MessagesTools(session, turn="t", **options).run(message, step=0)
    assert not answer["content"][0]["is_error"]
    return json.loads(answer["content"][0]["content"])


async def pydantic_ai(session, name, **options):
    agent = agent_that_calls([ToolCallPart(name, {}, "a")])
    [part] = returns(await agent.run("go", toolsets=[ToolbusToolset(session, turn="t", **options)]))
    assert part.outcome == "success"
    return part.content


@pytest.mark.parametrize("run", [chat, responses, anthropic, pydantic_ai])
async def test_a_flow_that_waits_or_is_paused_is_reported(shop, run):
    session = shop.session("ship", "stumble")
    for options in ({}, {"approve": lambda *_: True, "errors": "raise"}):
        waiting = await run(session, "ship", **options)
        assert waiting["status"] == "waiting" and "an answer" in waiting["message"]
        assert (await run(session, "stumble", **options))["status"] == "paused"
    assert (await run(session, "stumble", wait_for_approval=True))["status"] == "paused"
    assert shop.did(session) == ["refund A 1"]
