"""OpenAI's strict mode takes a subset of JSON Schema. This puts a schema into it, where that loses no input."""

import re
from typing import Any

from toolbus.adapters.provider import with_note
from toolbus_contracts.inputs import to_json

_KEPT = {"type", "description", "enum", "const", "required", "pattern", "format", "minItems", "maxItems", "$ref"}
_KEPT |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "additionalProperties"}
_NESTED = {"properties", "items", "anyOf", "$defs"}
_DROPPED = {"title", "$schema", "$comment", "default", "examples", "discriminator"}
_FORMATS = {None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_REFERENCE = re.compile(r"#(/\$defs/[^/]+)?")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_MAX_DEPTH = 10
_MAX_ENUM_VALUES = 250


class _NotStrict(Exception):
    pass


def strict_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """None if it cannot be done. A parameter with a default becomes required, and its description gives the default."""
    try:
        return None if "anyOf" in schema else _tightened(schema, 0)
    except _NotStrict:
        return None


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
    if "enum" in schema and not types and all(isinstance(value, str) for value in schema["enum"]):
        tight["type"] = "string"
    if not tight.keys() & {"type", "anyOf", "$ref"}:
        raise _NotStrict
    if "default" in schema:
        tight = with_note(tight, f"Default: {to_json(schema['default']).decode()}.")
    if "$ref" in tight and len(tight) > 1:
        # Nothing may stand beside a reference.
        tight["anyOf"] = [{"$ref": tight.pop("$ref")}]
    return tight


def _allowed(schema: dict[str, Any]) -> bool:
    return (
        schema.keys() <= _KEPT | _NESTED | _DROPPED
        and schema.get("format") in _FORMATS
        and len(schema.get("enum", ())) <= _MAX_ENUM_VALUES
        and not _LOOKAROUND.search(schema.get("pattern", ""))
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
