"""Which defaults may be written into a schema."""

import enum
from collections.abc import Callable
from decimal import Decimal
from types import CodeType, FunctionType
from typing import Any

import msgspec

from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.values.records import with_pydantic_dumped

# How pydantic writes a secret. As a default, the tool would get these stars in its place.
MASKED_SECRET = b'"**********"'

_EMPTY_VALUES = (list, dict, set, frozenset, tuple, str, bytes, bytearray, int, float, bool, Decimal)


def default_json(default: Any) -> bytes:
    """As a caller would send it, so without a model's computed fields."""
    return to_json(with_pydantic_dumped(default, _as_input))


def _as_input(model: Any) -> Any:
    from toolbus_contracts.values import pydantic_models

    try:
        return pydantic_models.dumped(model, as_input=True)
    except (TypeError, ValueError) as error:
        raise InputProblem(f"Not JSON: {error}.") from None


def holds_object(default: Any) -> bool:
    """Whether it holds an instance with fields, whose JSON need not say all about it."""
    data = to_json(default)
    return b"{" in data and not _equal(msgspec.json.decode(data), default)


def comes_back(default: Any, decode: Callable[[bytes], Any]) -> bool:
    """Whether the tool would get this very default, if the bus filled in its JSON.

    Python takes a default as it is, but what is filled in passes through validators and `__post_init__`.
    """
    try:
        got = decode(data := default_json(default))
        if holds_object(default):
            return _equal(got, default)
        # A dict that stands for a model gains that model's defaults.
        return b"{" in data or to_json(got) == data or _equal(got, default)
    except Exception:
        return False


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:
        # As from two numpy arrays.
        return False


def is_constant(factory: Any) -> bool:
    """True for `list`, or `lambda: ["a"]`. Judged without a call: `date.today` gives the same value twice, too."""
    if factory in _EMPTY_VALUES:
        return True
    if not isinstance(factory, FunctionType):
        return False
    code = factory.__code__
    if code.co_argcount or code.co_freevars or any(isinstance(constant, CodeType) for constant in code.co_consts):
        return False
    known = {name: factory.__globals__.get(name) for name in code.co_names}
    members = {name for value in known.values() if isinstance(value, enum.EnumType) for name in value.__members__}
    return all(value is Decimal or isinstance(value, enum.EnumType) or name in members for name, value in known.items())
