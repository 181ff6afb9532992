"""Both chat adapters against the same stand-in server, through their real SDKs."""

import base64
import socket

import anyio
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.toolbus.adapters.stand_in import anthropic_message, events, stand_in
from toolbus.adapters import pydantic_ai

TEXT = "text-generation"
HI = {"prompt": "hi"}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


async def test_every_parameter_reaches_the_provider_and_the_reply_streams(make, serve, provider):
    session = await serve(
        make(
            "chat", provider="office", model="nickname", input_options=["seed", "temperature", "Messages", "n_predict"]
        )
    )
    given = HI | {
        "system": "Be brief.",
        "max_output_tokens": 5,
        "temperature": 0,
        "top_p": 0.5,
        "stop_sequences": ["x"],
    }
    pieces = []
    result = await session.call(
        TEXT,
        given | {"provider_options": {"seed": 2}},
        provider_options={"openai": {"seed": 1, "presence_penalty": 0.5}},
        on_progress=lambda update: pieces.append(update.data["text"]),
    )
    output = result.unwrap()
    assert (output["text"], "".join(pieces), output["finish_reason"]) == ("Hello", "Hello", "stop")
    assert (output["provider"], output["model"], output["cost"]) == ("office", "nickname", None)
    assert output["usage"] == {"input_tokens": 7, "output_tokens": 2}
    [(_, body)] = provider.requests
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    expected = {"model": "chat", "temperature": 0, "top_p": 0.5, "stop": ["x"], "seed": 2, "presence_penalty": 0.5}
    assert expected.items() <= body.items()
    assert body.get("max_tokens", body.get("max_completion_tokens")) == 5

    assert (await session.call(TEXT, HI | {"top_k": 3})).error.code == "parameter-not-supported"
    # Ollama reads a field's name in any letter case.
    for options in ({"temperature": 2}, {"Messages": []}, {"n_predict": 60}):
        clash = await session.call(TEXT, given | {"provider_options": options})
        assert (clash.error.code, len(provider.requests)) == ("parameter-not-supported", 1)
    provider.script["chat"] = {"usage": False}
    assert "usage" not in (await session.call(TEXT, HI)).unwrap()


async def test_only_the_host_may_steer_pydantic_ai_and_a_bad_value_cools_no_model(serve, provider):
    chat = OpenAIChatModel("chat", provider=OpenAIProvider(openai_client=provider.client))
    session = await serve(
        pydantic_ai.language_model(chat, input_options=["thinking", "stop_sequences", "logit_bias", "max_tokens"])
    )
    stored = {"openai_store": True}
    assert (await session.call(TEXT, HI | {"provider_options": stored})).error.code == "parameter-not-supported"
    unsent = await session.call(TEXT, HI, provider_options={"openai": {"top_k": 3}})
    assert (unsent.error.code, provider.requests) == ("parameter-not-supported", [])
    assert (await session.call(TEXT, HI, provider_options={"openai": stored})).ok
    assert provider.requests[0][1]["store"] is True
    for name in ("thinking", "stop_sequences", "logit_bias", "max_tokens"):
        for value in ({"a": [1]}, 5, "x"):
            await session.call(TEXT, HI | {"provider_options": {name: value}})
            assert (await serve.bus.models())[0].healthy, (name, value)


async def test_images_go_in_order_before_the_text_and_json_is_asked_for(make, serve, provider):
    session = await serve(make("eyes", "vision_model"))
    provider.script["eyes"] = {"pieces": ['{"n": ', "2}"]}
    ids = [(await session.artifacts.put(PNG + bytes([n]))).id for n in range(2)]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    result = await session.call(
        "image-to-text", {"prompt": "Count", "json_schema": schema, "references": {"source": ids}}
    )
    assert result.unwrap()["text"] == '{"n":2}'
    body = provider.requests[0][1]
    *images, text = body["messages"][-1]["content"]
    sent = [image["image_url"]["url"] for image in images]
    assert sent == [f"data:image/png;base64,{base64.b64encode(PNG + bytes([n])).decode()}" for n in range(2)]
    assert (text["text"], "JSON" in body["messages"][0]["content"]) == ("Count", True)
    assert body["response_format"]["json_schema"]["schema"]["properties"] == schema["properties"]


async def test_each_provider_error_has_its_code_and_costs_one_request(make, serve, provider):
    failures = {
        "limited": ({"status": 429, "headers": {"retry-after": "30"}}, "model-rate-limited"),
        "down": ({"status": 503}, "model-unavailable"),
        "unpaid": ({"status": 401, "code": "invalid_api_key"}, "model-unavailable"),
        "gone": ({"status": 404, "code": "model_not_found"}, "model-unavailable"),
        "long": ({"status": 400, "code": "context_length_exceeded"}, "model-rejected-input"),
        "filtered": ({"finish": "content_filter"}, "model-refused"),
        "refusing": ({"field": "refusal"}, "model-refused"),
        "gateway": ({"finish": "error"}, "model-unavailable"),
        "cut": ({"cut": True}, "model-unavailable"),
    }
    provider.script = {name: how for name, (how, _) in failures.items()}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = provider.client.with_options(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        session = await serve(*map(make, failures), make("unreachable", client=nowhere))
        assert (await session.call(TEXT, HI, model="unreachable")).error.code == "model-unavailable"
    for name, (_, code) in failures.items():
        result = await session.call(TEXT, HI, model=name)
        assert (name, result.error and result.error.code) == (name, code)
        assert "sk-planted" not in repr(result._sent)
    assert [body["model"] for _, body in provider.requests] == list(failures)
    cooling = {each.envelope.model: each.cooling_for for each in await serve.bus.models()}
    assert (cooling["limited"] > 10, cooling["long"]) == (True, 0)


RESPONSE = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
STREAMS = {
    "messages": [
        {"type": "message_start", "message": anthropic_message([], None)},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hello"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    ],
    "responses": [
        {"type": "response.created", "response": RESPONSE | {"status": "in_progress"}},
        {"type": "response.output_text.delta", "item_id": "i", "output_index": 0, "content_index": 0, "delta": "Hello"},
        {"type": "response.completed", "response": RESPONSE | {"status": "completed"}},
    ],
}


@pytest.mark.parametrize("api", STREAMS)
async def test_half_a_reply_is_no_success_in_other_protocols_either(serve, api):
    replies = iter([STREAMS[api], STREAMS[api][:-1]])
    async with (
        stand_in(lambda *_: events(*next(replies))) as url,
        AsyncAnthropic(base_url=url, api_key="x") as anthropic,
        AsyncOpenAI(base_url=f"{url}/v1", api_key="x") as openai,
    ):
        model = (
            AnthropicModel("m", provider=AnthropicProvider(anthropic_client=anthropic))
            if api == "messages"
            else OpenAIResponsesModel("m", provider=OpenAIProvider(openai_client=openai))
        )
        session = await serve(pydantic_ai.language_model(model))
        whole, half = [await session.call(TEXT, HI) for _ in range(2)]
    assert (whole.unwrap()["text"], half.error and half.error.code) == ("Hello", "model-unavailable")


async def test_cancel_closes_the_providers_stream(make, serve, provider):
    session = await serve(make("chat"))
    provider.script["chat"] = {"hang": True}
    with anyio.CancelScope() as scope:
        await session.call(TEXT, HI, on_progress=lambda _: scope.cancel())
    with anyio.fail_after(10):
        await provider.hung_up.wait()
