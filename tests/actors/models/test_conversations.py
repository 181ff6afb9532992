import json

import pytest

import toolbus
from tests.actors.models.talker import asks_weather, talker
from tests.kit import until
from toolbus import ModelError, ModelReply
from toolbus_actors.worker.models import turns
from toolbus_contracts.lifecycle.records import Progressed

TEXT = "text-generation"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def user(text):
    return {"role": "user", "content": text}


def answers(result):
    messages = [
        {"role": "tool", "tool_call_id": call["id"], "content": "sun"} for call in result.unwrap()["tool_calls"]
    ]
    return {"after": result.call_id, "messages": messages}


async def test_a_step_sends_only_what_is_new_and_the_model_gets_everything(serve):
    model = talker("m", asks_weather("a", finish_reason="stop"))
    session = await serve(model)
    first = await session.call(TEXT, {"system": "Be brief.", "tools": [WEATHER], "messages": [user("Oslo?")]})
    assert (first.unwrap()["text"], first.output["finish_reason"]) == ("", "tool-calls")
    assert first.output["tool_calls"] == [{"id": "a", "name": "weather", "arguments": "{}"}]
    second = await session.call(TEXT, answers(first))
    assert second.unwrap()["tool_calls"] == []
    assert (await session.call(TEXT, {"after": second.call_id, "prompt": "Thanks", "system": "Bye.", "tools": []})).ok
    _, middle, last = model.run.requests
    assert (middle.input["system"], middle.input["tools"]) == ("Be brief.", [WEATHER])
    assert (last.input["system"], "tools" in last.input) == ("Bye.", False)
    called = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    assert last.messages == [
        user("Oslo?"),
        {"role": "assistant", "content": None, "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "a", "content": "sun"},
        {"role": "assistant", "content": "ok"},
        user("Thanks"),
    ]


async def test_only_a_succeeded_model_call_of_the_same_principal_can_be_continued(serve):
    model = talker("m", ModelReply(text="secret"), ModelError("model-refused"))
    session = await serve(model)
    good, failed = [await session.call(TEXT, {"prompt": "hi"}) for _ in range(2)]
    bob = serve.bus.session("chat", principal="bob", tools=[TEXT])
    errors = [
        (await caller.call(TEXT, {"after": id, "prompt": "more"}, key="k")).error
        for caller, id in [(bob, good.call_id), (session, failed.call_id), (session, "nothing")]
    ]
    assert {(each.code, each.ran, each.message) for each in errors} == {("invalid-input", "no", errors[0].message)}
    assert len(model.run.requests) == 2
    elsewhere = serve.bus.session("other chat", principal="ann", tools=[TEXT])
    assert (await elsewhere.call(TEXT, {"after": good.call_id, "prompt": "more"})).ok


async def test_another_model_takes_over_in_the_middle_without_the_first_ones_state(serve):
    thinking = asks_weather("functions.weather:0", provider_state={"signature": "sealed"})
    first_choice = talker("a", thinking, ModelError("model-unavailable"))
    spare = talker("b", rank=2)
    session = await serve(first_choice, talker("no tools", rank=1, parameters=["messages"]), spare)
    first = await session.call(TEXT, {"prompt": "Oslo?", "tools": [WEATHER]})
    assert "sealed" not in repr(first._sent)
    second = await session.call(TEXT, answers(first))
    assert [each.model for each in second.tried] == ["a", "b"]
    own, foreign = first_choice.run.requests[1].messages, spare.run.requests[0].messages
    assert (own[1]["provider_state"], own[2]["tool_call_id"]) == ({"signature": "sealed"}, "functions.weather:0")
    assert "sealed" not in repr(foreign)
    assert foreign[1]["tool_calls"][0]["id"] == foreign[2]["tool_call_id"]
    assert foreign[2]["tool_call_id"].isidentifier()


async def test_a_conversation_outgrows_one_message_up_to_its_limit(serve):
    long = ModelReply(text="y" * 450_000, provider_state="z" * 300_000)
    writer, reader = talker("writer", long, long), talker("reader", rank=1)
    session = await serve(writer, reader, max_conversation_bytes=2_600_000)
    last = {}
    for _ in range(2):
        last = {"after": (await session.call(TEXT, last | {"prompt": "x" * 450_000})).call_id}
    for model in (writer, reader):
        assert (await session.call(TEXT, last | {"prompt": "Sum up."}, model=model.model)).ok
        assert [len(each["content"]) for each in model.run.requests[-1].messages] == [450_000] * 4 + [7]
    assert writer.run.requests[-1].messages[3]["provider_state"] == long.provider_state
    error = (await session.call(TEXT, last | {"prompt": "x" * 450_000})).error
    assert (error.code, error.ran, "2,600,000" in error.message) == ("input-too-large", "no", True)


async def test_an_image_is_an_artifact_of_the_principal_and_stays_in_the_conversation(serve):
    eyes = talker("eyes", rank=1)
    session = await serve(talker("blind", parameters=["messages"]), eyes)

    def showing(id):
        return {"messages": [user([{"type": "image_url", "image_url": {"url": id}}])]}

    image = await session.artifacts.put(PNG)
    first = await session.call(TEXT, showing(image.id))
    assert (await session.call(TEXT, {"after": first.call_id, "prompt": "Colour?"})).unwrap()["model"] == "eyes"
    assert eyes.run.requests[1].images == {image.id: toolbus.Media(PNG, "image/png")}
    theirs = await serve.bus.session("chat", principal="bob", tools=[]).artifacts.put(PNG)
    for id in (theirs.id, "file:///a.png"):
        assert (await session.call(TEXT, showing(id))).error.code == "artifact-not-found"


async def test_a_models_slips_do_not_end_the_conversation(serve):
    cut_off = asks_weather("b", arguments="", finish_reason="length")
    model = talker("m", asks_weather("a", "a", ""), asks_weather("a", arguments='{"city": '), cut_off)
    session = await serve(model)
    results = [await session.call(TEXT, {"prompt": "Oslo?", "tools": [WEATHER]})]
    for _ in range(3):
        results.append(await session.call(TEXT, answers(results[-1])))
    calls = [call for result in results for call in result.unwrap()["tool_calls"]]
    assert len({call["id"] for call in calls} - {""}) == 5
    assert [call["arguments"] for call in calls[-2:]] == ['{"city": ', "{"]
    assert model.run.requests[-1].messages[-2]["tool_calls"][0]["function"]["arguments"] == '{"invalid_json":"{"}'


async def test_a_malformed_conversation_reaches_no_provider(serve):
    model = talker("m", asks_weather("a"))
    session = await serve(model)
    asking = await session.call(TEXT, {"prompt": "Oslo?", "tools": [WEATHER]})
    broken = {"type": "function", "function": {"name": "t", "parameters": {"type": "nothing"}}}
    for input, named in [
        ({}, "'prompt' or 'messages'"),
        ({"prompt": "p", "messages": [user("p")]}, "'prompt' or 'messages'"),
        ({"messages": [{"role": "user"}]}, "has content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
        ({"messages": [{"role": "tool", "content": "x", "tool_call_id": "a"}]}, "no tool call"),
        ({"messages": [user("p") | {"provider_state": {}}]}, "provider_state"),
        ({"after": asking.call_id, "prompt": "Never mind"}, "must first be answered"),
        ({"prompt": "p", "tools": [WEATHER, WEATHER]}, "an earlier tool"),
        ({"prompt": "p", "tools": [broken]}, "not a valid JSON Schema"),
        ({"prompt": "p", "tool_choice": "required"}, "not among the tools"),
    ]:
        error = (await session.call(TEXT, input)).error
        assert (error.code, named in error.message) == ("invalid-input", True), error
    assert len(model.run.requests) == 1


@pytest.mark.parametrize("failure", [KeyError("pattern"), ModelError("model-unavailable", may_be_input=True)])
async def test_a_model_that_fails_on_one_principals_schemas_cools_down_only_when_it_fails_another(serve, failure):
    session = await serve(talker("a", *[failure] * 3), talker("b", rank=1))
    bob = serve.bus.session("chat", principal="bob", tools=[TEXT])
    for caller, healthy in [(session, True), (session, True), (bob, False)]:
        result = await caller.call(TEXT, {"prompt": "p", "tools": [WEATHER]})
        assert [each.model for each in result.tried] == ["a", "b"]
        assert (await serve.bus.models())[0].healthy is healthy


async def test_a_budget_counts_the_earlier_turns_before_the_step_runs(serve, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        '[[rule]]\ntools = ["*"]\ndecision = "allow"\n'
        '[[limit]]\nname = "budget"\ntools = ["text-generation"]\n'
        'amount = "estimate.cost"\nsettle = "output.cost"\nmax = 0.05\nwindow = "1d"\n'
    )
    long = ModelReply(text="y" * 60_000, input_tokens=10, output_tokens=10)
    price = toolbus.Price(per_million_input_tokens=1, per_million_output_tokens=1)
    session = await serve(talker("m", long, price=price, max_output_tokens=100), policy=policy)
    first = await session.call(TEXT, {"prompt": "hi"})
    assert (await session.call(TEXT, {"after": first.call_id, "prompt": "hi"})).error.code == "limit-exceeded"
    assert (await session.call(TEXT, {"prompt": "hi"})).ok


async def test_the_caller_gets_each_word_as_it_comes_and_the_journal_gets_them_gathered(serve):
    words, heard = [f"word {number} " for number in range(12)], []

    async def slowly(request):
        for count, word in enumerate(words, 1):
            request.stream(word)
            await until(lambda count=count: len(heard) == count)
        return ModelReply(text="".join(words))

    session = await serve(toolbus.Model(slowly, provider="acme", model="m", capabilities=[TEXT]))
    result = await session.call(TEXT, {"prompt": "p"}, on_progress=lambda update: heard.append(update.data["text"]))
    records = (await serve.bus.history(result.call_id)).records
    stored = [json.loads(bytes(each.data))["text"] for each in records if isinstance(each, Progressed)]
    assert (heard, "".join(stored), len(stored) < len(words)) == (words, result.unwrap()["text"], True)


async def test_an_erased_conversation_cannot_be_continued_though_its_worker_has_read_it(serve):
    model = talker("m")
    session = await serve(model)
    first = await session.call(TEXT, {"prompt": "My card is 1234"})
    assert (await session.call(TEXT, {"after": first.call_id, "prompt": "And?"})).ok
    await serve.bus.erase(principal="ann", by="dana")
    error = (await session.call(TEXT, {"after": first.call_id, "prompt": "What is my card?"})).error
    assert (error.code, len(model.run.requests)) == ("invalid-input", 2)


async def test_an_idle_worker_lets_go_of_old_turns(serve, monkeypatch):
    caches, keep = [], turns.TurnCache._keep
    monkeypatch.setattr(turns, "_KEPT_SECONDS", 0.2)
    monkeypatch.setattr(turns.TurnCache, "_keep", lambda self, *turn: (keep(self, *turn), caches.append(self)))
    session = await serve(talker("m"))
    first = await session.call(TEXT, {"prompt": "My address is private."})
    assert (await session.call(TEXT, {"after": first.call_id, "prompt": "more"})).ok
    await until(lambda: not caches[0]._kept, "the turns to leave memory")
