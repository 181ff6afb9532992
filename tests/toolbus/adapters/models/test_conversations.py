"""Conversations through both chat adapters and their real SDKs, and what real providers send in a stream."""

import json

import pytest
from anthropic import AsyncAnthropic
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from tests.toolbus.adapters.stand_in import anthropic_message, events, stand_in
from toolbus.adapters import openai, pydantic_ai

TEXT = "text-generation"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": CITY}}
ASK = {"system": "Be brief.", "messages": [{"role": "user", "content": "Oslo?"}], "tools": [WEATHER]}
CALLING = [
    {"tool_calls": [{"index": 0, "id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"ci'}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": 'ty": "Oslo"}'}}]},
]


def answer(result):
    [call] = result.unwrap()["tool_calls"]
    return {"after": result.call_id, "messages": [{"role": "tool", "tool_call_id": call["id"], "content": "sun"}]}


async def test_a_tool_is_called_and_answered_and_another_model_takes_over(make, serve, provider):
    session = await serve(make("first"), make("second", rank=1))
    provider.script["first"] = {"deltas": [{"content": "Looking."}, *CALLING], "finish": "tool_calls"}
    image = {"type": "image_url", "image_url": {"url": (await session.artifacts.put(PNG)).id}}
    shown = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Here?"}, image]}]}
    first = await session.call(TEXT, ASK | shown | {"tool_choice": "required"})
    assert first.unwrap()["tool_calls"] == [{"id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'}]
    assert provider.requests[0][1]["tool_choice"] == "required"

    provider.script["first"], pieces = {"pieces": ["It is"], "cut": True}, []
    second = await session.call(TEXT, answer(first), on_progress=lambda update: pieces.append(update.data))
    assert (second.unwrap()["model"], second.output["text"]) == ("second", "Hello")
    assert "".join(each["text"] for each in pieces[pieces.index({"text": "", "restart": True}) :]) == "Hello"
    body = provider.requests[-1][1]
    system, user, assistant, tool = body["messages"]
    assert (system["content"], user["content"][1]["image_url"]["url"][:22]) == ("Be brief.", "data:image/png;base64,")
    assert (assistant["content"], json.loads(assistant["tool_calls"][0]["function"]["arguments"])) == (
        "Looking.",
        {"city": "Oslo"},
    )
    assert tool == {"role": "tool", "tool_call_id": "a", "content": "sun"}
    assert (body["tools"][0]["function"]["name"], body.get("tool_choice", "auto")) == ("weather", "auto")


async def test_reasoning_and_signatures_go_back_only_to_the_model_that_wrote_them(serve, provider):
    session = await serve(*(openai.language_model(provider.client, name) for name in ("thinker", "other")))
    label = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "AAAA", "index": 0}
    signature = {"extra_content": {"google": {"thought_signature": "sig-2"}}}
    pieces = [label | {"text": "Let me "}, label | {"text": "see."}, label | {"signature": "sig-1"}, sealed, sealed]
    deltas = [{"reasoning_details": [piece]} for piece in pieces]
    provider.script["thinker"] = {"deltas": [*deltas, *CALLING, {"tool_calls": [{"index": 0} | signature]}]}
    first = await session.call(TEXT, ASK, model="thinker")
    for name in ("thinker", "other"):
        assert (await session.call(TEXT, answer(first), model=name)).ok
    own, foreign = (body["messages"][2] for _, body in provider.requests[1:])
    assert own["reasoning_details"] == [label | {"text": "Let me see.", "signature": "sig-1"}, sealed, sealed]
    assert own["tool_calls"][0]["extra_content"] == signature["extra_content"]
    assert "sig-" not in json.dumps(foreign) + repr(first._sent)


async def test_anthropic_gets_its_signed_thinking_back_in_its_place(serve):
    requests = []

    def claude(_, request):
        requests.append(request)
        blocks = [
            (
                {"type": "thinking", "thinking": "", "signature": ""},
                {"type": "thinking_delta", "thinking": "Hm."},
                {"type": "signature_delta", "signature": "sig"},
            ),
            ({"type": "text", "text": ""}, {"type": "text_delta", "text": "Looking."}),
            (
                {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}},
                {"type": "input_json_delta", "partial_json": '{"city": "Oslo"}'},
            ),
        ]
        sent = [{"type": "message_start", "message": anthropic_message([], None)}]
        for index, (block, *deltas) in enumerate(blocks):
            sent.append({"type": "content_block_start", "index": index, "content_block": block})
            sent += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            sent.append({"type": "content_block_stop", "index": index})
        end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 5}}
        return events(*sent, end, {"type": "message_stop"})

    async with stand_in(claude) as address, AsyncAnthropic(base_url=address, api_key="x") as client:
        model = AnthropicModel("claude-sonnet-5-6", provider=AnthropicProvider(anthropic_client=client))
        session = await serve(pydantic_ai.language_model(model))
        first = await session.call(TEXT, ASK)
        assert (await session.call(TEXT, answer(first))).ok
    _, assistant, user = requests[1]["messages"]
    assert assistant["content"] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    assert (user["content"][0]["tool_use_id"], first.output["text"]) == ("toolu_1", "Looking.")


async def test_content_that_comes_as_parts_is_its_text(make, serve, provider):
    session, pieces = await serve(make("chat")), []
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    provider.script["chat"] = {"pieces": [[thinking], [{"type": "text", "text": "Hel"}], "lo", []]}
    result = await session.call(TEXT, {"prompt": "hi"}, on_progress=lambda update: pieces.append(update.data["text"]))
    assert result.unwrap()["text"] == "".join(pieces) == "Hello"


async def test_a_model_that_cannot_do_what_one_call_asks_is_passed_over_and_stays_healthy(make, serve, provider):
    session = await serve(make("picky"), make("spare", rank=1))
    provider.script["spare"] = {"pieces": ["{}"]}
    asked = {"prompt": "hi", "temperature": 0, "json_schema": CITY}
    for how, code in [
        ({"status": 400, "code": "unsupported_parameter"}, "parameter-not-supported"),
        ({"status": 400, "code": "unsupported_value"}, "parameter-not-supported"),
        ({"status": 500, "message": "JSON schema conversion failed"}, "parameter-not-supported"),
        ({"error": {"code": 500, "message": "Failed to parse grammar"}}, "parameter-not-supported"),
        ({"status": 500}, "model-unavailable"),
    ]:
        provider.script["picky"] = how
        result = await session.call(TEXT, asked)
        assert [(each.model, each.code) for each in result.tried] == [("picky", code), ("spare", None)], how
        assert (await serve.bus.models())[0].healthy, how


@pytest.mark.parametrize(
    "usage", [{"prompt_tokens": "7", "completion_tokens": -1, "cost": "free"}, {"prompt_tokens": None}]
)
async def test_a_reply_survives_figures_that_make_no_sense_and_half_an_emoji(serve, provider, usage):
    session = await serve(openai.language_model(provider.client, "chat"))
    provider.script["chat"] = {"pieces": ["\ud83d", "\ude00", "\ud83d"], "usage": usage}
    output = (await session.call(TEXT, {"prompt": "hi"})).unwrap()
    assert (output["text"], output["cost"], "usage" in output) == ("😀\ufffd", None, False)
