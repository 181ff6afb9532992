"""Which defaults may be written into a schema."""

import enum
from decimal import Decimal
from types import CodeType, FunctionType
from typing import Any

# How pydantic writes a secret. As a default, the tool would get these stars in its place.
MASKED_SECRET = b'"**********"'

_EMPTY_VALUES = (list, dict, set, frozenset, tuple, str, bytes, bytearray, int, float, bool, Decimal)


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
