"""A worker that cannot be served is refused as it is defined, in one line that says what to change."""

import socket
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import msgspec
import pydantic
import pytest

import toolbus


def sound(order_id: str) -> None:
    """Do."""


@dataclass
class Folder:
    inside: "deque[Folder]"


def nested(folder: Folder): ...
def undocumented(order_id: str): ...
def unannotated(order_id): ...
def many(*ids: str): ...
def any_option(**options: str): ...
def connected(to: socket.socket): ...
def returns_socket() -> socket.socket: ...
def misspelt(order: "Ordr"): ...  # noqa: F821
def over_by_default(count: Annotated[int, msgspec.Meta(le=5)] = 9): ...
def bounded(amount: Annotated[Decimal, msgspec.Meta(gt=0)]): ...
def mixed(count: Annotated[int, msgspec.Meta(gt=0), pydantic.Field(lt=5)]): ...
async def awaited(output): ...
def steps():
    yield


@contextmanager
def refused(*says):
    with pytest.raises(toolbus.ConfigError) as raised:
        yield
    assert "\n" not in str(raised.value)
    assert [part for part in says if part not in str(raised.value)] == [], raised.value


@pytest.mark.parametrize(
    ("function", "options", "says"),
    [
        (undocumented, {"description": None}, "Give it a docstring or description="),
        (sound, {"description": "x" * 4001}, "shorten it to 4,000"),
        (sound, {"effect": None}, 'states no effect. Write effect="read"'),
        (sound, {"effect": "delete"}, "'delete' is not an effect"),
        (sound, {"timeout": 0}, "timeout= must be a number of seconds above 0"),
        (sound, {"timeout": "30s"}, "timeout= must be a number"),
        (sound, {"idempotent": "no"}, "True or False"),
        (sound, {"lane": "order:{id}"}, "names 'id', which is not a text or number field of its input (parameters: "),
        (sound, {"lane": "order:{"}, "malformed"),
        (sound, {"once": "refund"}, "names no input field"),
        (sound, {"model_output": awaited}, "must be a plain function"),
        (sound, {"onec": "refund:{order_id}"}, "no option onec=. Did you mean once=?"),
        (unannotated, {}, "Give it a type, as in `order_id: str`"),
        (many, {}, "*ids has no schema"),
        (any_option, {}, "**options has no schema"),
        (connected, {}, "parameter 'to' is not supported: socket has no JSON form"),
        (returns_socket, {}, "its return value is not supported"),
        (misspelt, {}, "'Ordr' is not defined. Define it at module level"),
        (over_by_default, {}, "the default 9 at #/properties/count breaks its own schema"),
        (bounded, {}, "extra_json_schema"),
        (nested, {}, "Folder holds itself"),
        (mixed, {}, "use one kind"),
        (steps, {}, "it is a generator"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_named_with_the_cure(function, options, says):
    with refused(f"Tool {function.__name__!r}: ", says):
        toolbus.Worker("w").tool(**{"effect": "read", "description": "Do."} | options)(function)


@pytest.mark.parametrize("name", ["", "a.b", "a b", "*", "1st", "注文", "a\n", "x" * 64])
def test_a_bad_name_is_refused_with_the_rule(name):
    with refused("1 to 63 letters"):
        toolbus.Worker("w").tool(effect="read", name=name)(sound)
    with refused("1 to 63 letters"):
        toolbus.Worker(name)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"fn": sound}, "two arguments: (input, ctx)"),
        ({"fn": "sound"}, "must be a function"),
        ({"description": " "}, "no description"),
        ({"input_schema": '{"type": "object"}'}, "must be a dict"),
        ({"input_schema": {"type": "string"}}, '"type": "object" at its root'),
        ({"input_schema": {"type": "object", "properties": {"a": {"type": "text"}}}}, "at $.properties.a.type"),
        ({"input_schema": {"type": "object", "$ref": "#/$defs/Gone"}}, "must point into the schema itself"),
        ({"input_schema": {"type": "object", "title": "x" * 70_000}}, "cut it to 65,536"),
        ({"output_schema": {"maximum": float("nan")}}, "Not JSON"),
    ],
)
def test_a_raw_tool_that_cannot_be_served_is_named_with_the_cure(changes, says):
    tool = {"fn": lambda input, ctx: None, "name": "raw", "description": "Do.", "effect": "read"}
    tool |= {"input_schema": {"type": "object"}} | changes
    with refused("Tool 'raw': ", says):
        toolbus.Worker("w").add_tool(tool.pop("fn"), **tool)


async def test_mistakes_in_the_worker_itself_are_refused():
    worker = toolbus.Worker("w")
    with refused("has no tools"):
        await worker.serve().__aenter__()
    with refused("concurrency must be a whole number from 1"):
        toolbus.Worker("w", concurrency=0)
    with refused("@worker.tool(effect="):
        worker.tool(sound)
    worker.tool(effect="read")(sound)
    with refused("already has a tool named 'sound'"):
        worker.tool(effect="write")(sound)
    for types in [(), ("succeeded",), (sound,)]:
        with refused("needs event types", "call.succeeded"):
            worker.on(*types)
    with refused("cannot name a tool"):
        worker.on("call.failed", tool="a.b")
    worker.on("call.failed")(awaited)
    with refused("already has a handler named 'awaited'"):
        worker.on("call.denied")(awaited)
