"""pydantic's `Field(exclude=True)` and `exclude_if` in classes that msgspec writes, and so would show in full."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from operator import methodcaller
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Final, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from toolbus_contracts.values.forms import as_written, form_of, listed
from toolbus_contracts.values.records import json_names, only_built_ins

_SCALARS = frozenset({str, int, float, bool, type(None)})


def always(_: Any) -> bool:
    return True


def is_field_info(marker: Any) -> bool:
    return isinstance(marker, getattr(sys.modules.get("pydantic.fields"), "FieldInfo", ()))


@lru_cache(maxsize=1024)
def excluded_fields(kind: Any) -> dict[str, Callable[[Any], bool]]:
    """By a field's name in Python, the test of whether its value is left out."""
    if "pydantic.fields" not in sys.modules or hasattr(kind, "__pydantic_serializer__"):
        return {}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    try:
        hints = get_type_hints(kind, include_extras=True)
    except (NameError, TypeError, AttributeError):
        # One of its types is known only to a type checker.
        hints = {field.name: field.type for field in fields}
    found: dict[str, Callable[[Any], bool]] = {}
    markers = [(name, marker) for name, hint in hints.items() for marker in _markers(hint)]
    for name, marker in markers + [(field.name, field.default) for field in fields]:
        if is_field_info(marker) and (test := always if marker.exclude else getattr(marker, "exclude_if", None)):
            found[name] = test
    return found | {name: always for name, hint in hints.items() if isinstance(hint, str) and "exclude=True" in hint}


def _markers(hint: Any) -> list[Any]:
    if get_origin(hint) in (Annotated, Union, UnionType, Required, NotRequired, Final):
        return [marker for each in get_args(hint) for marker in _markers(each)]
    return _markers(hint.__value__) if type(hint).__name__ == "TypeAliasType" else [hint]


def holds_excluded_field(value: Any) -> bool:
    """For a value with no declared type to say so."""
    return "pydantic.fields" in sys.modules and not only_built_ins(value) and _holds(value)


def _holds(value: Any) -> bool:
    """A level at a time, so that each class is judged once and not for each instance."""
    level = [value]
    while kinds := set(map(type, level)) - _SCALARS:
        if any(excluded_fields(kind) for kind in kinds if json_names(kind)):
            return True
        readers = {kind: read for kind in kinds if (read := _reader_of(kind))}
        level = [part for each in level if type(each) in readers for part in readers[type(each)](each)]
    return False


@lru_cache(maxsize=1024)
def _reader_of(kind: Any) -> Callable[[Any], Iterable[Any]] | None:
    """How to get at the parts of a value. pydantic writes those of its own classes."""
    if hasattr(kind, "__pydantic_serializer__"):
        return None
    if names := json_names(kind):
        return lambda value: [getattr(value, name, None) for name in names]
    if issubclass(kind, Mapping) and form_of(kind) is dict:
        return methodcaller("values")
    if issubclass(kind, Iterator | SimpleNamespace):
        return lambda value: [] if (written := as_written(value)) is value else [written]
    return iter if form_of(kind) is listed and not issubclass(kind, memoryview) else None
