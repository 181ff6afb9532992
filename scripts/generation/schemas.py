"""A JSON Schema for each message in the contracts. They use draft 7, which AsyncAPI's tools read."""

import importlib
import inspect
import pkgutil
import re
from functools import partial
from typing import Any
from unittest.mock import patch

import msgspec

import toolbus_contracts
from toolbus_contracts.models.specs import ModelSpec
from toolbus_contracts.wire import Message

_COMMENTED_FIELD = re.compile(r"^((?:    # .*\n)+)    (\w+):", re.MULTILINE)

CLASSES: list[type] = [
    value
    for module in pkgutil.walk_packages(toolbus_contracts.__path__, "toolbus_contracts.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, type) and value.__module__ == module.name
]
_STRUCTS = {kind.__name__: kind for kind in CLASSES if issubclass(kind, msgspec.Struct)}

# By the value of `type`. A message that others derive from is never sent itself.
MESSAGES: dict[str, type[Message]] = {
    str(kind.__struct_config__.tag): kind
    for kind in _STRUCTS.values()
    if issubclass(kind, Message) and not kind.__subclasses__()
}
# What a message holds as a plain object, because its version must be read first.
ENVELOPES: dict[str, type[msgspec.Struct]] = {"ModelSpec": ModelSpec}


def description_of(kind: type) -> str:
    return " ".join((kind.__doc__ or "").partition("Args:")[0].split())


def schema_of(struct: type[msgspec.Struct]) -> dict[str, Any]:
    # msgspec has no hook for a default that is a Raw, and fails on one.
    with patch("msgspec._json_schema.to_builtins", partial(msgspec.to_builtins, enc_hook=msgspec.json.decode)):
        _, definitions = msgspec.json.schema_components([struct], ref_template="#/definitions/{name}")
    for name, definition in definitions.items():
        for field, comment in _field_comments(_STRUCTS[name]).items():
            definition["properties"][field].setdefault("description", comment)
    root = {"$schema": "http://json-schema.org/draft-07/schema#", **definitions.pop(struct.__name__)}
    return dict(_as_draft_7(root | {"definitions": definitions} if definitions else root))


def _field_comments(struct: type) -> dict[str, str]:
    sources = [inspect.getsource(base) for base in reversed(struct.__mro__) if base in _STRUCTS.values()]
    found = _COMMENTED_FIELD.findall("".join(sources))
    return {field: " ".join(line.strip("# ") for line in comment.splitlines()) for comment, field in found}


def _as_draft_7(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_draft_7(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {"prefixItems": "items", "items": "additionalItems"} if "prefixItems" in value else {}
    # `discriminator` is OpenAPI's, and means something else in AsyncAPI.
    return {renamed.get(key, key): _as_draft_7(item) for key, item in value.items() if key != "discriminator"}
