"""Making pydantic read and write JSON as the rest of toolbus does. Imported only for a user who has imported pydantic.

By itself, pydantic takes bytes for UTF-8 text, writes 400 days as a year and 35 days, and turns some NaNs into null.
A model's own validators, serializers and JSON settings are kept.
"""

import base64
import dataclasses
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
import pydantic
from pydantic_core import (
    PydanticCustomError,
    PydanticSerializationUnexpectedValue,
    SchemaSerializer,
    SchemaValidator,
    core_schema,
)

from toolbus_contracts.inputs import check_finite, to_json
from toolbus_contracts.values.pydantic_unions import ANY_MEMBER, narrowed
from toolbus_contracts.values.records import SAME_KEY, is_pydantic_dataclass

T = TypeVar("T")
Node = dict[str, Any]

# In the metadata of a default that the input schema states, with its field's name there.
FILLED_IN = "toolbus_filled_in"
# Ends the name of a definition's copy, for use inside a union.
_AS_MEMBER = " as a member"
# The same, for use inside the text of a `pydantic.Json`.
_IN_TEXT = " in a text"
# The kinds of node that toolbus writes, with the type of each and the settings that leave it to pydantic.
_WRITTEN_HERE: dict[str, tuple[type, tuple[str, ...]]] = {
    "any": (object, ("ser_json_bytes", "ser_json_timedelta", "ser_json_temporal")),
    "is-instance": (object, ()),
    "bytes": (bytes, ("ser_json_bytes",)),
    "datetime": (datetime, ("ser_json_temporal",)),
    "decimal": (Decimal, ()),
    "timedelta": (timedelta, ("ser_json_timedelta", "ser_json_temporal")),
}
# Keys of a node that hold the user's own values, or no schema of a value.
_OPAQUE = {"config", "default", "expected", "function", "members", "metadata", "serialization"}
_ONE_SPELLING = {"any", "int", "enum", "literal"}
_CHANGES_TEXT = ("to_lower", "to_upper", "strip_whitespace")
_HAS_FIELDS = {"model-fields", "dataclass-args", "typed-dict"}


def dumped(value: Any, *, as_input: bool = False) -> Any:
    """Plain values. `as_input` leaves out computed fields, which no input may hold."""
    kind: Any = type(value)
    if not dumps_itself(kind):
        plain = _serializer_of(kind).to_python(value, mode="json", by_alias=True, round_trip=as_input, fallback=_plain)
        later = {name: getattr(value, name) for name in _set_later(kind) if hasattr(value, name) and not as_input}
        return plain | _plain(later) if later else plain
    check_finite(msgspec.to_builtins(value.model_dump(), enc_hook=lambda _: None, builtin_types=[Decimal]))
    options = {"round_trip": True} if as_input else {}
    return value.model_dump(mode="json", by_alias=True, fallback=_plain, **options)


@lru_cache(maxsize=1024)
def _set_later(kind: Any) -> list[str]:
    """The fields of a pydantic dataclass with `init=False` and no default, which pydantic knows nothing of."""
    if not is_pydantic_dataclass(kind) or kind.__pydantic_decorators__.model_serializers:
        return []
    unknown = [each for each in dataclasses.fields(kind) if each.name not in kind.__pydantic_fields__]
    # One with markers, such as `Field(exclude=True)`, may be meant to stay hidden.
    return [each.name for each in unknown if not each.name.startswith("_") and "Annotated[" not in str(each.type)]


def dumps_itself(kind: type) -> bool:
    """Whether the class has its own idea of what to show."""
    return getattr(kind, "model_dump", pydantic.BaseModel.model_dump) is not pydantic.BaseModel.model_dump


def validator_of(schema: Any, *, closed: bool = False, finite: bool = False) -> SchemaValidator:
    """For a core schema. `closed` says that the bus has refused any field that the value's class lacks.

    pydantic passes over such fields. So where one member of a union refuses a value, it would take another, and drop
    what that one has no place for. Nor may it take a member that lacks a default marked FILLED_IN: the bus chose
    another, and policy has not seen that default. `finite` refuses a number that is too large for a float.
    """
    if finite:
        schema = _changed(schema, {}, _finite)
    if closed and any(map(is_union_of_classes, nodes_in(schema))):
        schema = _changed(schema, {}, _without_extras)
        # Only a class that is defined apart can hold itself.
        if defined := {each["ref"]: each for each in schema.get("definitions", ())}:
            schema["definitions"] = _changed(schema["definitions"], {}, partial(narrowed, defined))
        if any(node["type"] == "json" for node in nodes_in(schema)):
            schema = _changed(schema, {}, _texts_as_sent)
        schema = _changed(schema, {}, _members_as_filled)
    return _built(SchemaValidator, schema, _for_reading)


def nodes_in(schema: Any) -> list[Node]:
    """All the nodes of a core schema. References are not followed."""
    found: list[Node] = []

    def note(node: Node, _: Node) -> Node:
        found.append(node)
        return node

    _changed(schema, {}, note)
    return found


def is_union_of_classes(node: Node) -> bool:
    def holds_class(choice: Any) -> bool:
        return any(each["type"] in _HAS_FIELDS or each["type"] == "definition-ref" for each in nodes_in(choice))

    return node["type"] == "union" and sum(map(holds_class, node["choices"])) > 1


def _without_extras(node: Node, config: Node) -> Node:
    if node["type"] in _HAS_FIELDS and (node.get("extra_behavior") or config.get("extra_fields_behavior")) != "allow":
        node["extra_behavior"] = "forbid"
    return node


def _texts_as_sent(node: Node, config: Node) -> Node:
    """To the bus and to policy a `pydantic.Json` is a text, so no default is filled in there."""
    if node["type"] == "definitions":
        copies = _changed(node["definitions"], config, _unfilled)
        node["definitions"] += [each | {"ref": each["ref"] + _IN_TEXT} for each in copies]
    elif node["type"] == "json" and "schema" in node:
        node["schema"] = _changed(node["schema"], config, _unfilled)
    return node


def _unfilled(node: Node, _config: Node) -> Node:
    if node["type"] == "definition-ref":
        node["schema_ref"] = node["schema_ref"].removesuffix(_IN_TEXT) + _IN_TEXT
    elif FILLED_IN in node.get("metadata", ()):
        node["metadata"] = {key: each for key, each in node["metadata"].items() if key != FILLED_IN}
    return node


def _members_as_filled(node: Node, config: Node) -> Node:
    if node["type"] == "definitions":
        copies = _changed(node["definitions"], config, _as_filled)
        node["definitions"] += [each | {"ref": each["ref"] + _AS_MEMBER} for each in copies]
    elif is_union_of_classes(node):
        node["choices"] = _changed(node["choices"], config, _as_filled)
    return node


def _as_filled(node: Node, _config: Node) -> Node:
    """The check comes before a class's own validators, which may drop a field so that it gets its default."""
    if node["type"] == "definition-ref":
        node["schema_ref"] = node["schema_ref"].removesuffix(_AS_MEMBER) + _AS_MEMBER
    elif node["type"] in ("model", "dataclass"):
        node["schema"] = _needing_filled(node["schema"])
    elif node["type"] == "typed-dict":
        return _needing_filled(node)
    return node


def _needing_filled(node: Node) -> Node:
    inner = node
    while inner["type"] in ("function-before", "function-after", "function-wrap"):
        inner = inner["schema"]
    fields = inner["fields"] if inner["type"] in _HAS_FIELDS else ()
    marks = [each["schema"].get("metadata", {}) for each in (fields.values() if isinstance(fields, dict) else fields)]
    if not (names := {each[FILLED_IN] for each in marks if FILLED_IN in each}):
        return node

    def choose(value: Any) -> str | None:
        return None if isinstance(value, dict) and not names <= value.keys() else ANY_MEMBER

    # Unlike a validator, this hands the value on as JSON, which a strict model needs.
    return dict(
        core_schema.tagged_union_schema(
            {ANY_MEMBER: node},
            choose,
            ref=node.pop("ref", None),
            custom_error_type="unseen_default",
            custom_error_message=f"It needs the fields {', '.join(sorted(names))}",
        )
    )


def _finite(node: Node, _config: Node) -> Node:
    return node | {"allow_inf_nan": False} if node["type"] == "float" else node


def _is_encoded_bytes(node: Any) -> bool:
    """Such as `Base64UrlBytes`, which decodes itself."""
    function = node.get("function", {}).get("function")
    return isinstance(getattr(function, "__self__", None), pydantic.EncodedBytes)


@lru_cache(maxsize=1024)
def _serializer_of(kind: type) -> SchemaSerializer:
    return _built(SchemaSerializer, pydantic.TypeAdapter(kind).core_schema, _for_writing)


def _built(make: Callable[..., T], schema: Any, change: Callable[[Node, Node], Node]) -> T:
    schema = _changed(schema, {}, change)
    # Otherwise it would reuse what each model's class has built, without the changes.
    afresh = {"_use_prebuilt": False} if "_use_prebuilt" in (getattr(make, "__text_signature__", "") or "") else {}
    return make(schema, {"ser_json_inf_nan": "constants"}, **afresh)


def _changed(part: Any, config: Node, change: Callable[[Node, Node], Node]) -> Any:
    """A copy of a core schema, with `change(node, config)` applied to each of its nodes."""
    if type(part) in (list, tuple):
        return type(part)(_changed(each, config, change) for each in part)
    if not isinstance(part, dict):
        return part
    if not isinstance(part.get("type"), str):
        return {key: _changed(each, config, change) for key, each in part.items()}
    if _is_encoded_bytes(part):
        return part
    config = part.get("config", config)
    return change(
        {key: each if key in _OPAQUE else _changed(each, config, change) for key, each in part.items()}, config
    )


def _for_reading(node: Node, config: Node) -> Node:
    after = core_schema.no_info_after_validator_function
    if "keys_schema" in node and _may_merge(node["keys_schema"], config):
        # Each key is kept apart until all are read, since "1.0" and "1" would become one entry.
        ref, node["keys_schema"] = node.pop("ref", None), after(_Key, _finite(node["keys_schema"], config))
        return dict(after(_with_distinct_keys, node, ref=ref))
    if node["type"] != "bytes" or "val_json_bytes" in config:
        return node
    ref = node.pop("ref", None)
    return dict(core_schema.no_info_before_validator_function(_from_base64, node, ref=ref))


def _may_merge(key: Node, config: Node) -> bool:
    if key["type"] == "str":
        return any(key.get(change, config.get(f"str_{change}")) for change in _CHANGES_TEXT)
    return key["type"] not in _ONE_SPELLING


class _Key:
    def __init__(self, value: Any) -> None:
        self.value = value


def _with_distinct_keys(entries: dict[_Key, Any]) -> dict[Any, Any]:
    if len(built := {key.value: part for key, part in entries.items()}) < len(entries):
        raise PydanticCustomError("same_key", SAME_KEY)
    return type(entries)(built)


def _from_base64(value: Any) -> Any:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


def _for_writing(node: Node, config: Node) -> Node:
    if "config" in node:
        node["config"] = config | {"ser_json_inf_nan": "constants"}
    if node["type"] == "model-fields" and config.get("extra_fields_behavior") == "allow":
        node.setdefault("extras_schema", _for_writing({"type": "any"}, config))
    if node["type"] in _WRITTEN_HERE and "serialization" not in node:
        kind, settings = _WRITTEN_HERE[node["type"]]
        if config.keys().isdisjoint(settings):
            write = partial(_plain_if, node.get("cls", kind))
            node["serialization"] = core_schema.plain_serializer_function_ser_schema(write, when_used="json")
    return node


def _plain_if(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        # In a union, this passes the value on to the next member.
        raise PydanticSerializationUnexpectedValue(f"Expected {kind.__name__}.")
    return _plain(value)


def _plain(value: Any) -> Any:
    return value if value is None or type(value) in (str, int, bool) else msgspec.json.decode(to_json(value))
