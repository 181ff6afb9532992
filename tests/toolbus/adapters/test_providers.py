import asyncio
import copy
import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from openai.lib._pydantic import _ensure_strict_json_schema
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer
from starlette.responses import JSONResponse

import toolbus
from tests.toolbus.adapters.stand_in import anthropic_message, chat_call, completion, events, stand_in
from toolbus.adapters.anthropic import MessagesTools
from toolbus.adapters.openai import ChatTools, ResponsesTools, collect_completion, collect_response
from toolbus.adapters.openai.strict import strict_schema
from toolbus.adapters.provider import offered_schema

ASK = {"model": "stand-in", "messages": [{"role": "user", "content": "Go."}]}


def arguments(cents):
    return json.dumps({"order_id": "A", "cents": cents})


def piece(text, index=0, id=None, name=None):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": text}}
    return completion({"tool_calls": [call]}, None, "delta")


def whole(cents, index=0, id="a"):
    return piece(arguments(cents), index, id, "refund")


def in_three(cents, index=0, id="a"):
    text = arguments(cents)
    return [piece(text[:5], index, id, "refund"), piece(text[5:12], index), piece(text[12:], index)]


async def streamed(*chunks, on_text=None):
    async with (
        stand_in(lambda *_: events(*chunks)) as address,
        AsyncOpenAI(base_url=f"{address}/v1", api_key="x") as ai,
    ):
        return await collect_completion(await ai.chat.completions.create(**ASK, stream=True), on_text)


async def test_two_calls_with_empty_ids_both_run_and_are_answered_in_order(shop):
    session = shop.session("refund")
    tools = ChatTools(session, turn="t")
    response = JSONResponse(completion({"tool_calls": [chat_call("", "refund", arguments(cents)) for cents in (1, 2)]}))
    async with stand_in(lambda *_: response) as address, AsyncOpenAI(base_url=f"{address}/v1", api_key="x") as ai:
        made = await ai.chat.completions.create(**ASK, tools=await tools.definitions())
    answers = await tools.run(made, step=0)
    assert [answer["content"] for answer in answers] == ["refunded 1", "refunded 2"]
    assert tools.results[0].provenance == toolbus.Provenance(provider="openai", model="stand-in")
    for saved in (json.loads(made.model_dump_json()), made.choices[0].message):
        assert await ChatTools(session, turn="t").run(saved, step=0) == answers
    assert shop.did(session) == ["refund A 1", "refund A 2"]


@pytest.mark.parametrize(
    ("chunks", "refunds"),
    [
        ([*in_three(1), whole(1)], [1]),
        ([*in_three(1), whole(1, index=1)], [1]),
        ([*in_three(1, id=""), whole(1, id="")], [1]),
        ([*in_three(1), piece("", 0, "a", "refund")], [1]),
        ([chunk for pair in zip(in_three(1), in_three(2, 1, "b"), strict=True) for chunk in pair], [1, 2]),
        ([piece("{}", 0, "a", "refund"), piece(arguments(1)[:5]), piece(arguments(1)[5:])], [1]),
        ([*in_three(1), piece("{}")], [1]),
        ([whole(1, None, "a"), whole(1, None, "b")], [1, 1]),
        ([whole(1, 0, ""), whole(1, 1, "")], [1, 1]),
        ([whole(1, 0, ""), whole(2, 0, "")], [1, 2]),
    ],
)
async def test_each_streamed_call_runs_once_however_it_arrives(shop, chunks, refunds):
    session, texts = shop.session("refund"), []
    hello, end = completion({"content": "Hi"}, None, "delta"), completion({}, part="delta")
    made = await streamed(hello, *chunks, end, on_text=texts.append)
    assert texts == [made.choices[0].message.content] == ["Hi"]
    assert len(await ChatTools(session, turn="t").run(made, step=0)) == len(refunds)
    assert len(made.choices[0].message.tool_calls) == len(refunds)
    assert shop.did(session) == [f"refund A {cents}" for cents in refunds]


async def test_a_streamed_reply_holds_all_that_it_would_hold_unstreamed():
    cited = [{"type": "url_citation", "url_citation": {"url": name, "title": name}} for name in "ab"]
    thought = {"type": "reasoning.text", "id": "r", "format": "unknown"}
    deltas = [
        {
            "content": [{"type": "text", "text": "H"}],
            "reasoning": "So",
            "reasoning_details": [thought | {"text": "So"}],
        },
        {"content": "i", "reasoning": " be it", "reasoning_details": [thought | {"text": " be it"}]},
        *({"annotations": [each], "audio": {"id": "a", "transcript": "ha"}} for each in cited),
        {"tool_calls": [{"id": "a", "function": {"name": "refund", "arguments": {"cents": 1}}}]},
    ]
    made = await streamed(*(completion(each, None, "delta") for each in deltas), completion({}, part="delta"))
    assert made.choices[0].message.model_dump(exclude_none=True) == {
        "role": "assistant",
        "content": "Hi",
        "reasoning": "So be it",
        "reasoning_details": [thought | {"text": "So be it"}],
        "annotations": cited,
        "audio": {"id": "a", "transcript": "haha"},
        "tool_calls": [chat_call("a", "refund", '{"cents": 1}')],
    }


async def test_a_call_that_was_cut_off_does_not_run(shop):
    session = shop.session("slow_write", "refund")
    with pytest.raises(toolbus.ToolbusError, match="stream ended"):
        await streamed(whole(1))
    made = await streamed(piece("", 0, "a", "slow_write"), completion({}, "length", "delta"))
    assert "invalid-input" in (await ChatTools(session, turn="t").run(made, step=0))[0]["content"]
    made = await streamed(piece("", 0, "a", "slow_write"), completion({}, "error", "delta"))
    assert "invalid-input" in (await ChatTools(session, turn="t").run(made, step=2))[0]["content"]
    made = await streamed(piece(" ", 0, "a", "slow_write"), completion({}, "max_tokens", "delta"))
    assert "invalid-input" in (await ChatTools(session, turn="t").run(made, step=3))[0]["content"]
    item = {"type": "function_call", "call_id": "a", "name": "slow_write", "arguments": "", "status": "incomplete"}
    assert "invalid-input" in (await ResponsesTools(session, turn="t").run({"output": [item]}, step=1))[0]["output"]
    assert not shop.did(session)


async def test_responses_gives_one_item_for_each_function_call_that_is_not_left_out(shop):
    session = shop.session("refund", "delete_order")
    tools = ResponsesTools(session, turn="t", approve=lambda tool, input: False)
    assert [(tool["name"], tool["strict"]) for tool in await tools.definitions()] == [
        ("refund", True),
        ("delete_order", True),
    ]
    calls = [("refund", arguments(1)), ("mine", "{}"), ("made_up", ""), ("delete_order", '{"order_id": "A"}')]
    items = [{"type": "function_call", "call_id": name, "name": name, "arguments": text} for name, text in calls]
    done = [{"type": "response.output_item.done", "output_index": n, "item": item} for n, item in enumerate(items)]
    stream = events(*done, done[0], {"type": "response.completed", "response": {"output": []}})
    async with stand_in(lambda *_: stream) as address, AsyncOpenAI(base_url=f"{address}/v1", api_key="x") as ai:
        response = await collect_response(await ai.responses.create(model="m", input="Go.", stream=True))
    answers = await tools.run(response, step=0, leave={"mine"})
    assert [answer["call_id"] for answer in answers] == ["refund", "made_up", "delete_order"]
    assert "out-of-scope" in answers[1]["output"] and "approval-denied" in answers[2]["output"]
    assert shop.did(session) == ["refund A 1"]


async def test_a_streamed_anthropic_message_runs_but_for_the_call_that_was_cut_off(shop):
    session = shop.session("refund")
    tools, stream = (
        MessagesTools(session, turn="t"),
        [{"type": "message_start", "message": anthropic_message([], None)}],
    )
    # The second would have been 2500. What there is of it is a valid input.
    for index, text in enumerate([arguments(1), arguments(2500)[:-3]]):
        block = {"type": "tool_use", "id": f"t{index}", "name": "refund", "input": {}}
        stream += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": "input_json_delta", "partial_json": text},
            },
        ]
    stream += [{"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 9}}]
    async with (
        stand_in(lambda *_: events(*stream, {"type": "message_stop"})) as address,
        AsyncAnthropic(base_url=address, api_key="x") as ai,
        ai.messages.stream(**ASK, max_tokens=9, tools=await tools.definitions()) as reply,
    ):
        [answer] = await tools.run(await reply.get_final_message(), step=0)
    assert [(block["tool_use_id"], block["is_error"]) for block in answer["content"]] == [("t0", False), ("t1", True)]
    assert shop.did(session) == ["refund A 1"]


@dataclass
class Line:
    sku: str
    count: int = 1


def schema_of(function):
    worker = toolbus.Worker("w")
    worker.tool(effect="read", name="f", description="F.")(function)
    return worker.tools["f"].spec.input_schema


def test_a_strict_schema_takes_only_inputs_that_the_tool_takes():
    def order(lines: list[Line], first: Line | None = None, speed: Literal["slow", "fast"] = "slow") -> None: ...

    strict = strict_schema(schema_of(order))
    assert strict["required"] == ["lines", "first", "speed"] and '"default"' not in json.dumps(strict)
    assert strict["properties"]["speed"]["description"] == 'Default: "slow".'
    valid = {"lines": [{"sku": "a", "count": 1}], "first": None, "speed": "fast"}
    for schema in (strict, schema_of(order)):
        jsonschema.validate(valid, schema)
    assert not jsonschema.Draft202012Validator(strict).is_valid(valid | {"lines": [{"sku": "a"}]})


def test_a_schema_that_strict_mode_cannot_express_is_left_as_it_is():
    def mapping(counts: dict[str, int]) -> None: ...
    def bounded(name: Annotated[str, msgspec.Meta(max_length=3)]) -> None: ...
    def untyped(items: list) -> None: ...

    optional = {"type": "object", "properties": {"a": {"type": "string"}}}
    either = {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    for schema in (*map(schema_of, (mapping, bounded, untyped)), optional, either):
        assert strict_schema(schema) is None
    assert "oneOf" not in offered_schema(either) and "oneOf" in offered_schema(either)["description"]


def taking(**parameters):
    return {"type": "object", "properties": parameters, "required": list(parameters)}


def test_two_sdks_find_nothing_to_correct_in_a_strict_schema():
    def order(lines: list[Line], first: Line | None = None, size: Literal[1, 2] = 1) -> None: ...
    def nothing() -> None: ...

    tree = taking(name={"const": "a"}, kind={"enum": ["a", None]}, children={"type": "array", "items": {"$ref": "#"}})
    for schema in (schema_of(order), schema_of(nothing), tree, taking(a={"enum": list(map(str, range(1000)))})):
        strict = strict_schema(schema)
        mine = copy.deepcopy(strict)
        assert _ensure_strict_json_schema(mine, path=(), root=mine) == strict
        judge = OpenAIJsonSchemaTransformer(mine)
        assert judge.walk() == strict and judge.is_strict_compatible


@pytest.mark.parametrize(
    "parameters",
    [
        {name: {"enum": [str(value) for value in range(201)]} for name in "abcde"},
        {"a": {"enum": [f"{value:060}" for value in range(251)]}},
        {"a": {"enum": ['12" pizza']}},
        {"a": {"type": "string", "const": "two\nlines"}},
        {'say "when"': {"type": "string"}},
        {"a": {"type": "array", "items": {"type": "integer"}, "enum": [[1]]}},
        {"a": {"type": "string", "pattern": r"(a)\1"}},
    ],
)
def test_a_schema_that_openai_would_refuse_is_not_marked_strict(parameters):
    assert strict_schema(taking(**parameters)) is None


async def test_every_array_is_offered_with_items_and_no_pattern_that_openai_cannot_read(shop):
    session = shop.session("awkward", "foreign")
    own, foreign = [tool["parameters"]["properties"] for tool in await ResponsesTools(session, turn="t").definitions()]
    assert own["anything"] == {"type": "array", "items": {}}
    [pair] = [form for form in own["pair"]["anyOf"] if form["type"] == "array"]
    assert (pair["items"], pair["maxItems"]) == ({}, 2)
    word = {"type": "string", "description": r"It must match the pattern ^\p{L}+$"}
    assert foreign["a"] == {"type": ["array", "null"], "prefixItems": [word, own["anything"]], "items": {}}
    assert (await session.call("foreign", {"a": ["1"]})).error.code == "invalid-input"


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "pydantic_ai", "mcp"])
def test_a_missing_extra_gives_one_clear_line(sdk):
    program = f"import sys; sys.modules['{sdk}'] = None; import toolbus.adapters.{sdk}"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"This needs the '{sdk.replace('_', '-')}' extra of toolbus." in failed.stderr.splitlines()[-1]


async def test_other_tasks_run_between_chunks_that_arrive_together():
    heard, loop = [], asyncio.get_running_loop()

    def hear(text):
        heard.append(text)
        loop.call_soon(heard.append, "sent")

    await streamed(*(completion({"content": text}, "stop", "delta") for text in "ab"), on_text=hear)
    assert heard == ["a", "sent", "b", "sent"]
