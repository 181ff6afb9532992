"""Looking into values that have fields, where msgspec would write or read them with no hook."""

import copy
import dataclasses
import marshal
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

import msgspec

SAME_KEY: Final = "two of its keys spell the same value"
_SCALARS = frozenset({str, int, float, bool, type(None)})


@lru_cache(maxsize=1024)
def json_names(kind: Any) -> dict[str, str]:
    """Each field's name in JSON, by its name in Python. Empty for a class with no fields."""
    if hasattr(kind, "__pydantic_fields__"):
        own = {name: field.serialization_alias for name, field in kind.__pydantic_fields__.items()}
        own |= {name: field.info.alias for name, field in kind.__pydantic_decorators__.computed_fields.items()}
        if dataclasses.is_dataclass(kind):
            own = dict.fromkeys(kind.__dataclass_fields__) | own
        return {name: alias or name for name, alias in own.items()}
    if issubclass(kind, msgspec.Struct):
        return dict(zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True))
    if dataclasses.is_dataclass(kind):
        return {field.name: field.name for field in dataclasses.fields(kind)}
    # msgspec leaves out the private fields of an attrs class.
    return {field.name: field.name for field in getattr(kind, "__attrs_attrs__", ()) if not field.name.startswith("_")}


def is_pydantic_dataclass(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__pydantic_serializer__") and dataclasses.is_dataclass(kind)


def only_built_ins(value: Any) -> bool:
    """Whether a value holds no instance of any other class. marshal takes no other, and is much faster than a walk."""
    try:
        marshal.dumps(value)
    except ValueError:
        return False
    return True


def may_hold_pydantic_dataclass(value: Any, data: bytes) -> bool:
    """A quick first look. `data` is its JSON, in which msgspec has written each one as an object."""
    holds_object = data.find(b"{", type(value) is dict) >= 0
    return holds_object and "pydantic.dataclasses" in sys.modules and not only_built_ins(value)


def with_pydantic_dumped(value: Any, dump: Callable[[Any], Any]) -> Any:
    """The value with `dump(part)` for each part that pydantic should write; the very same value if it has none.

    msgspec takes a pydantic dataclass for a plain one, and would pass over its serializers and excluded fields.
    """
    return _copied(value, dump) if "pydantic" in sys.modules and _holds_pydantic(value) else value


def _holds_pydantic(value: Any) -> bool:
    if type(value) is dict:
        parts: Any = value.values()
    elif type(value) is list:
        parts = value
    elif _is_pydantic(value.__class__):
        return True
    else:
        parts = _parts(value)
    for part in parts:  # noqa: SIM110 - faster than any()
        if type(part) not in _SCALARS and _holds_pydantic(part):
            return True
    return False


@lru_cache(maxsize=1024)
def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_serializer__")


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    return (
        value.values()
        if isinstance(value, dict)
        else [getattr(value, name, None) for name in json_names(value.__class__)]
    )


def _fields(value: Any) -> dict[str, Any]:
    found = {name: getattr(value, name, msgspec.UNSET) for name in json_names(value.__class__)}
    return {name: part for name, part in found.items() if part is not msgspec.UNSET}


def _copied(value: Any, dump: Callable[[Any], Any]) -> Any:
    if _is_pydantic(value.__class__):
        return dump(value)
    if isinstance(value, list | tuple | set | frozenset):
        return [_copied(part, dump) for part in value]
    if isinstance(value, dict):
        return {key: _copied(part, dump) for key, part in value.items()}
    fields = {name: _copied(part, dump) for name, part in _fields(value).items()}
    if not isinstance(value, msgspec.Struct):
        return fields or value
    value = copy.copy(value)
    for name, part in fields.items():
        msgspec.structs.force_setattr(value, name, part)
    return value


def _may_merge(sent: dict[str, Any], key_type: Any) -> bool:
    """If not, it was a `__post_init__` that took entries out."""
    try:
        return len(msgspec.convert(dict.fromkeys(sent), dict[key_type, None], str_keys=True)) < len(sent)
    except (TypeError, msgspec.ValidationError):
        return True


def lost_an_entry(value: Any, sent: Any) -> bool:
    """Whether two keys of an object in `sent` became one as msgspec decoded it, as "1.0" and "1" do for a Decimal."""
    if not isinstance(sent, dict | list):
        return False
    if isinstance(sent, dict) and isinstance(value, dict) and not all(type(key) is str for key in value):
        if len(value) < len(sent):
            return _may_merge(sent, type(next(iter(value))))
        return any(map(lost_an_entry, value.values(), sent.values()))
    if isinstance(sent, list):
        return any(map(lost_an_entry, _parts(value), sent))
    if not isinstance(value, dict):
        value = {json_names(value.__class__)[name]: part for name, part in _fields(value).items()}
    return any(lost_an_entry(value.get(key), part) for key, part in sent.items())
