"""OpenAI's strict mode takes a subset of JSON Schema. This puts a schema into it, where that loses no input."""

import re
from collections.abc import Iterator
from typing import Any

from toolbus.adapters.provider import NOT_AT_THE_ROOT, offered_schema, with_note
from toolbus_contracts.inputs import to_json

_KEPT = {"type", "description", "enum", "const", "required", "pattern", "format", "minItems", "maxItems", "$ref"}
_KEPT |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "additionalProperties"}
_NESTED = {"properties", "items", "anyOf", "$defs"}
_DROPPED = {"title", "$schema", "$comment", "default", "examples", "discriminator"}
_FORMATS = {None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_REFERENCE = re.compile(r"#(/\$defs/[^/]+)?")
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9k]")
_NOT_IN_A_LITERAL = re.compile(r'["\\\x00-\x1f]')
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_MAX_DEPTH = 10
# The limits on properties (5,000) and on names and values (120,000 characters) lie beyond the size of a schema.
_MAX_ENUM_VALUES = 1000
_LONG_ENUM = 250
_MAX_LONG_ENUM_CHARS = 15_000


class _NotStrict(Exception):
    pass


def strict_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """None if it cannot be done. A parameter with a default becomes required, and its description gives the default."""
    try:
        tight = _tightened(offered_schema(schema), 0)
    except _NotStrict:
        return None
    too_many = sum(len(part.get("enum", ())) for part in _parts(tight)) > _MAX_ENUM_VALUES
    # Such rules are about which parameters are present, and in strict mode all are.
    return None if too_many or schema.keys() & NOT_AT_THE_ROOT else tight


def _parts(tight: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield tight
    inner = [*tight.get("properties", {}).values(), *tight.get("$defs", {}).values(), *tight.get("anyOf", ())]
    for part in inner + ([tight["items"]] if "items" in tight else []):
        yield from _parts(part)


def _values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _tightened(schema: Any, depth: int) -> dict[str, Any]:
    if not isinstance(schema, dict) or depth >= _MAX_DEPTH or not _allowed(schema):
        raise _NotStrict
    tight = {keyword: rule for keyword, rule in schema.items() if keyword in _KEPT}
    for keyword in schema.keys() & {"properties", "$defs"}:
        tight[keyword] = {name: _tightened(inner, depth + 1) for name, inner in schema[keyword].items()}
    if "anyOf" in schema:
        tight["anyOf"] = [_tightened(inner, depth) for inner in schema["anyOf"]]
    types = schema.get("type", ())
    if "array" in types:
        tight["items"] = _tightened(schema.get("items"), depth)
    if "object" in types:
        tight |= {"properties": tight.get("properties", {}), "required": _all_required(schema)}
        tight["additionalProperties"] = False
    if not types and (found := sorted({_TYPES[type(value)] for value in _values(schema)})):
        tight["type"] = found if len(found) > 1 else found[0]
    if not tight.keys() & {"type", "anyOf", "$ref"}:
        raise _NotStrict
    if "default" in schema:
        tight = with_note(tight, f"Default: {to_json(schema['default']).decode()}.")
    if "$ref" in tight and len(tight) > 1:
        # Nothing may stand beside a reference.
        tight["anyOf"] = [{"$ref": tight.pop("$ref")}]
    return tight


def _allowed(schema: dict[str, Any]) -> bool:
    values = _values(schema)
    texts = [value for value in values if isinstance(value, str)]
    return (
        schema.keys() <= _KEPT | _NESTED | _DROPPED
        and schema.get("format") in _FORMATS
        and all(type(value) in _TYPES for value in values)
        and (len(values) <= _LONG_ENUM or sum(map(len, texts)) <= _MAX_LONG_ENUM_CHARS)
        and not any(_NOT_IN_A_LITERAL.search(text) for text in (*texts, *schema.get("properties", ())))
        and not _LOOKAROUND_OR_BACKREFERENCE.search(schema.get("pattern", ""))
        and _REFERENCE.fullmatch(schema.get("$ref", "#")) is not None
        and not ("$ref" in schema and schema.keys() & {"type", "anyOf"})
    )


def _all_required(schema: dict[str, Any]) -> list[str]:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_open = schema.get("additionalProperties", not properties) is not False
    # Without a default, leaving a parameter out says something that no value can.
    if is_open or any(name not in required and "default" not in rule for name, rule in properties.items()):
        raise _NotStrict
    if not set(required) <= properties.keys():
        raise _NotStrict
    return list(properties)
