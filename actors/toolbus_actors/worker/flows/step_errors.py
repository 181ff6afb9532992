"""Recording what the function of a step raised, so that a replay takes the same way through the flow's code."""

import functools
import sys
from typing import Any

import msgspec

_MAX_BYTES = 16 * 1024
_PLAIN = (str, int, float, bool, type(None))


class _Error(msgspec.Struct):
    module: str
    name: str
    args: list[Any]
    attributes: dict[str, Any]


def to_record(error: Exception) -> msgspec.Raw | None:
    """None if the error would not come back as it is, as when it holds a response. Its step then runs again."""
    attributes = {name: value for name, value in vars(error).items() if type(value) in _PLAIN}
    lost = [name for name in vars(error) if name not in attributes and not name.startswith("_")]
    if lost or any(type(each) not in _PLAIN for each in error.args):
        return None
    kind = type(error)
    try:
        data = msgspec.Raw(msgspec.json.encode(_Error(kind.__module__, kind.__qualname__, [*error.args], attributes)))
        again = from_record(data)
        return data if type(again) is kind and str(again) == str(error) and len(data) <= _MAX_BYTES else None
    except Exception:
        # Its class is anyone's code.
        return None


def from_record(data: msgspec.Raw) -> Exception:
    """If a deploy has removed the error's class, a `RuntimeError` stands in for it."""
    found = msgspec.json.decode(data, type=_Error)
    kind = functools.reduce(
        lambda outer, name: getattr(outer, name, None), found.name.split("."), sys.modules.get(found.module)
    )
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        return RuntimeError(*found.args)
    # Not through `__init__`, whose parameters are often not its `args`.
    error = kind.__new__(kind, *found.args)
    error.args = tuple(found.args)
    vars(error).update(found.attributes)
    return error
