"""pydantic-ai agents whose model is on the bus."""

import pydantic
import pytest
from pydantic_ai import Agent, BinaryContent, ModelAPIError, NativeOutput
from pydantic_ai.messages import ModelMessagesTypeAdapter

import toolbus
from tests.actors.models.talker import EVERYTHING, asks_weather, talker
from toolbus import ModelError, ModelReply
from toolbus.adapters.pydantic_ai import ToolbusModel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


class Forecast(pydantic.BaseModel):
    degrees: int


def weather() -> str:
    """The weather."""
    return "sun"


async def test_an_agent_sends_only_what_is_new_also_after_its_history_was_saved(serve):
    model = talker("m", asks_weather("a"), ModelReply(text="Sunny.", input_tokens=7, output_tokens=2))
    session = await serve(model)
    agent = Agent(ToolbusModel(session), instructions="Be brief.", tools=[weather])
    first = await agent.run(["Here?", BinaryContent(PNG, media_type="image/png")], model_settings={"max_tokens": 9})
    assert (first.output, first.usage.output_tokens, first.response.model_name) == ("Sunny.", 2, "m")
    saved = ModelMessagesTypeAdapter.validate_json(first.all_messages_json())
    second = await agent.run("Thanks", message_history=saved)
    sent = await session.input(second.response.provider_response_id)
    assert sent == {"after": first.response.provider_response_id, "messages": [{"role": "user", "content": "Thanks"}]}
    last = model.run.requests[-1]
    assert [each["role"] for each in last.messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert (last.input["system"], last.input["tools"][0]["function"]["name"]) == ("Be brief.", "weather")
    assert ([image.data for image in last.images.values()], model.run.requests[0].input["max_output_tokens"]) == (
        [PNG],
        9,
    )


async def test_a_history_that_was_changed_or_that_the_bus_lacks_is_sent_whole(serve):
    model = talker("m")
    session = await serve(model)
    agent = Agent(ToolbusModel(session))
    history = (await agent.run("My card is 1234")).all_messages()
    bob = serve.bus.session("chat", principal="bob", tools=["text-generation"])
    await agent.run("And?", message_history=history, model=ToolbusModel(bob))
    history[0].parts[0].content = "My card is ****"
    await agent.run("And?", message_history=history)
    assert [[each["content"] for each in request.messages] for request in model.run.requests[1:]] == [
        ["My card is 1234", "ok", "And?"],
        ["My card is ****", "ok", "And?"],
    ]


async def test_structured_output_is_asked_for_again_until_it_fits(serve):
    def final(arguments):
        return ModelReply(tool_calls=[{"id": "a", "name": "final_result", "arguments": arguments}])

    replies = (final('{"degrees": "warm"}'), final('{"degrees": 20}'), ModelReply(text='{"degrees": 5}'))
    model = talker("m", *replies, parameters=[*EVERYTHING, "response_format", "json_schema"])
    agent = Agent(ToolbusModel(await serve(model)))
    assert (await agent.run("Oslo?", output_type=Forecast)).output == Forecast(degrees=20)
    assert (await agent.run("Oslo?", output_type=NativeOutput(Forecast))).output == Forecast(degrees=5)
    _, again, native = model.run.requests
    assert (again.input["tool_choice"], "degrees" in again.messages[-1]["content"]) == ("required", True)
    assert "degrees" in native.input["json_schema"]["properties"]


async def test_a_streamed_run_ends_with_the_text_of_the_model_that_finished(serve, make, provider):
    provider.script["first"] = {"pieces": ["It is"], "cut": True}
    agent = Agent(ToolbusModel(await serve(make("first"), make("second", rank=1))))
    async with agent.run_stream("Oslo?") as run:
        assert await run.get_output() == "Hello"
    async with agent.run_stream("And?", message_history=run.all_messages()) as run:
        assert "".join([piece async for piece in run.stream_text(delta=True, debounce_by=None)]) == "Hello"
    assert [each["content"] for each in provider.requests[-1][1]["messages"]] == ["Oslo?", "Hello", "And?"]


async def test_a_failed_call_is_an_error_of_both_libraries(serve):
    agent = Agent(ToolbusModel(await serve(talker("m", ModelError("model-rejected-input")))))
    with pytest.raises(ModelAPIError, match="model-rejected-input") as raised:
        await agent.run("hi")
    assert isinstance(raised.value, toolbus.CallFailed)
    assert raised.value.error.code == "model-rejected-input"
