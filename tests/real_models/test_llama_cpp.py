"""Both chat adapters against llama.cpp's server. `scripts/setup-llama` installs it, with a very small model."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import toolbus
from tests.kit import block_until
from toolbus.adapters import openai, pydantic_ai

pytestmark = pytest.mark.timeout(600)

HOME = Path(os.environ.get("LLAMA_HOME", Path(__file__).parents[2] / ".venv" / "llama"))
TEXT = "text-generation"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Weather in a city", "parameters": CITY}}
# A model this small calls a tool only when it has been shown how.
EXAMPLE = [
    {"role": "user", "content": "Weather in Paris?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "rain"},
    {"role": "assistant", "content": "In Paris there is rain."},
]


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --ctx-size 2048 --parallel 1 --threads 1 --jinja --offline".split()
    server = subprocess.Popen([HOME / "bin" / "llama-server", "--model", HOME / "small.gguf", *options])

    def is_up():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        block_until(is_up)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


@pytest.fixture(params=["openai", "pydantic-ai"])
async def bus(request, address, testbed):
    async def spare(_):
        return toolbus.ModelReply(text="{}")

    async with AsyncOpenAI(base_url=address, api_key="unused") as client:
        options = {"provider": "llama", "timeout": 200}
        worker = toolbus.Worker("models")
        worker.add_model(
            openai.language_model(client, "small", **options)
            if request.param == "openai"
            else pydantic_ai.language_model(
                OpenAIChatModel("small", provider=OpenAIProvider(openai_client=client)), **options
            )
        )
        takes = ["messages", "images", "response_format", "json_schema"]
        worker.add_model(
            toolbus.Model(spare, provider="x", model="spare", capabilities=[TEXT], parameters=takes, rank=1)
        )
        yield await testbed.start(worker)


async def test_a_conversation_with_a_tool_call(bus):
    session, pieces = bus.session("s", principal="p", tools=[TEXT]), []
    sampling = {"temperature": 0, "max_output_tokens": 40}
    question = {"messages": [*EXAMPLE, {"role": "user", "content": "Weather in Oslo?"}], "tools": [WEATHER]}
    first = await session.call(TEXT, question | sampling)
    [call] = first.unwrap()["tool_calls"]
    assert (call["name"], "Oslo" in call["arguments"], first.output["finish_reason"]) == ("weather", True, "tool-calls")

    answer = {"after": first.call_id, "messages": [{"role": "tool", "tool_call_id": call["id"], "content": "snow"}]}
    second = await session.call(TEXT, answer | sampling, on_progress=lambda each: pieces.append(each.data["text"]))
    assert "snow" in second.unwrap()["text"].lower()
    assert "".join(pieces) == second.output["text"]
    assert second.output["usage"]["input_tokens"] > first.output["usage"]["input_tokens"]


async def test_what_the_server_cannot_do_goes_to_the_next_model_and_cools_nothing(bus):
    session = bus.session("s", principal="p", tools=[TEXT])
    image = {"type": "image_url", "image_url": {"url": (await session.artifacts.put(PNG)).id}}
    unanchored = {"type": "object", "properties": {"code": {"type": "string", "pattern": "abc"}}}
    for input in (
        {"prompt": "A code", "json_schema": unanchored},
        {"messages": [{"role": "user", "content": [image]}]},
    ):
        result = await session.call(TEXT, input)
        assert [(each.model, each.code) for each in result.tried] == [
            ("small", "parameter-not-supported"),
            ("spare", None),
        ]
    assert (await session.call(TEXT, {"prompt": "word " * 3000})).error.code == "model-rejected-input"
    assert all(each.healthy for each in await bus.models())


async def test_an_input_cannot_lift_its_own_limit(bus):
    session = bus.session("s", principal="p", tools=[TEXT])
    short = {"prompt": "Tell a long story.", "max_output_tokens": 3}
    assert (await session.call(TEXT, short | {"provider_options": {"n_predict": 60}})).error.ran == "no"
    output = (await session.call(TEXT, short)).unwrap()
    assert (output["usage"]["output_tokens"], output["finish_reason"]) == (3, "length")
