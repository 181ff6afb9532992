"""Arguments that an MCP client sent as JSON text, where the tool wants an object or a list."""

from contextlib import suppress
from typing import Any

from toolbus_contracts.inputs import InputProblem, parse_json, whole_json_text
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.schema.shapes import Shape
from toolbus_contracts.tools import ToolSpec

_MAX_DEPTH = 99
_TYPE_BY_FIRST_CHARACTER = {"{": "object", "[": "array"}
_NARROWING = frozenset({"$ref", "allOf", "anyOf", "oneOf"})


def decoded_arguments(arguments: dict[str, Any], spec: ToolSpec) -> dict[str, Any]:
    """Text stays text wherever the schema allows text."""
    wanted = {
        name: kind
        for name, value in arguments.items()
        if isinstance(value, str) and (kind := _TYPE_BY_FIRST_CHARACTER.get(value.lstrip()[:1]))
    }
    if not wanted:
        return arguments
    schema, decoded = Schema(spec.input_schema, lazy=True), {}
    for name, kind in wanted.items():
        field = schema.shape.field(name)
        if kind in field.types and "string" not in field.types and not _has_untyped_choice(field):
            with suppress(InputProblem):
                decoded[name] = parse_json(whole_json_text(arguments[name]), _MAX_DEPTH)
    return arguments | decoded


def _has_untyped_choice(field: Shape) -> bool:
    """As in `"anyOf": [{"type": "object"}, {}]`, which allows text without naming it."""
    return any(
        not choice.types and _NARROWING.isdisjoint(choice.keywords)
        for form in field.forms
        if not form.types
        for choice in (*form.each("anyOf"), *form.each("oneOf"))
    )
