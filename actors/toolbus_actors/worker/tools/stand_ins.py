"""Types that msgspec cannot describe or decode, each expressed through types that it can.

A stand-in takes such a type's place in an annotation. Its `shapes` give the schema and decode the JSON, and its `build`
makes the value that the tool asked for. `deque[date]`, for one, has the shape `list[date]` and is built by `deque`.
"""

import collections
import dataclasses
import enum
import functools
import operator
import os
import re
import sys
from collections import abc
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    LiteralString,
    NotRequired,
    Required,
    TypedDict,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec

from toolbus_actors.worker.tools.text_schemas import COMPLEX_SCHEMA, FRACTION_SCHEMA
from toolbus_contracts.inputs import canonical, parse_json, to_json
from toolbus_contracts.values.forms import form_of, names_of
from toolbus_contracts.values.records import is_pydantic_dataclass

Build = Callable[[Any], Any]


class StandIn(type):
    """Each stand-in is a class of this class, since only a class can stand in an annotation."""

    # Several for a union.
    shapes: tuple[Any, ...]
    # None if a tool can return the type but not take it.
    build: Build | None
    # An output of this type need not fit the shapes.
    returns_any = False

    def __instancecheck__(cls, _: object) -> bool:
        """msgspec checks what a hook gives it."""
        return True


def _stand_in(name: str, build: Build | None, *shapes: Any) -> StandIn:
    made = StandIn(name, (), {})
    made.shapes, made.build = shapes, build
    return made


def _described(kind: Any, **keywords: Any) -> Any:
    return Annotated[kind, msgspec.Meta(extra_json_schema=keywords)]


def _time_fields(value: datetime | time) -> tuple[Any, ...]:
    return value.hour, value.minute, value.second, value.microsecond, value.tzinfo


def _call(kind: Any, value: Any) -> Any:
    return kind(value)


def _finite(kind: Any, value: Any) -> Any:
    """A number that is too large for its type would become an infinity."""
    to_json(made := kind(value))
    return made


# By the name of a class or of one of its bases: the shape, and how to build the class from a value of that shape.
_CLASSES: dict[str, tuple[Any, Callable[[Any, Any], Any]]] = {
    "builtins.str": (str, _call),
    "builtins.int": (int, _call),
    "builtins.float": (float, _call),
    "builtins.bytes": (bytes, _call),
    "builtins.complex": (_described(str, **COMPLEX_SCHEMA), _finite),
    "collections.UserString": (str, _call),
    "datetime.datetime": (datetime, lambda kind, at: kind(at.year, at.month, at.day, *_time_fields(at))),
    "datetime.date": (date, lambda kind, day: kind(day.year, day.month, day.day)),
    "datetime.time": (time, lambda kind, at: kind(*_time_fields(at))),
    "datetime.timedelta": (timedelta, lambda kind, span: kind(span.days, span.seconds, span.microseconds)),
    "decimal.Decimal": (Decimal, _call),
    "fractions.Fraction": (_described(Any, **FRACTION_SCHEMA), lambda kind, value: kind(str(value))),
    "ipaddress._IPAddressBase": (str, _call),
    "os.PathLike": (str, lambda kind, text: Path(text) if kind is os.PathLike else kind(text)),
    "pathlib.PurePath": (str, _call),
    "re.Pattern": (str, lambda _, text: re.compile(text)),
    "types.SimpleNamespace": (dict[str, Any], lambda _, fields: SimpleNamespace(**fields)),
    "zoneinfo.ZoneInfo": (_described(str, examples=["Europe/Oslo"]), _call),
    "numpy.bool": (bool, _call),
    "numpy.bool_": (bool, _call),
    "numpy.datetime64": (str, _call),
    "numpy.integer": (int, _call),
    "numpy.timedelta64": (timedelta, _call),
    "numpy.floating": (float, _finite),
    "pandas.DataFrame": (list[dict[str, Any]], _call),
    "pandas.Series": (dict[str, Any], _call),
    "pandas.Timedelta": (timedelta, _call),
    "pandas.Timestamp": (datetime, _call),
}
# Generic containers, with how to build each from a list or from a dict.
_LISTS: dict[Any, Build] = {
    collections.deque: collections.deque,
    abc.Iterable: list,
    abc.Iterator: iter,
    abc.Generator: lambda items: (item for item in items),
    abc.KeysView: lambda items: dict.fromkeys(items).keys(),
    abc.ValuesView: lambda items: dict(enumerate(items)).values(),
}
_DICTS = (collections.OrderedDict, collections.defaultdict, collections.Counter, collections.ChainMap)


def stand_in_for(kind: Any) -> StandIn | None:
    """For a class that msgspec has handed to a hook."""
    if isinstance(kind, StandIn):
        return kind
    if not isinstance(kind, type):
        return None
    for name in names_of(kind):
        if name == "numpy.ndarray":
            return _array(None)
        if name in _CLASSES:
            shape, build = _CLASSES[name]
            return _stand_in(kind.__name__, functools.partial(build, kind), shape)
    return _stand_in(kind.__name__, None, Any) if form_of(kind) else None


def with_stand_ins(annotation: Any) -> Any:
    """The annotation itself, unless a part of it needs a stand-in that no hook of msgspec's could supply."""
    return _Rewriter().rewrite(annotation)


class _Rewriter:
    def __init__(self) -> None:
        # The classes being looked into, and whether each has turned up inside itself.
        self._open: dict[Any, bool] = {}
        self._done: dict[Any, Any] = {}
        self._is_output = False

    def rewrite(self, annotation: Any) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        kind = origin or annotation
        if annotation is LiteralString:
            return str
        if origin is Literal:
            return annotation if _is_supported(annotation) else _choice("Literal", arguments)
        if origin is Annotated:
            return self._annotated(annotation, *arguments)
        if _is_left_to_pydantic(annotation):
            # Only in an output. An input that holds one is left to pydantic as a whole.
            self._is_output = True
            return _stand_in(kind.__name__, None, annotation)
        if isinstance(kind, enum.EnumType):
            return _enum(kind)
        if isinstance(kind, type) and (kind in _LISTS or kind in _DICTS):
            return _container(kind, tuple(map(self.rewrite, arguments)))
        if isinstance(kind, type) and "numpy.ndarray" in names_of(kind):
            return _array(arguments[-1] if arguments else None)
        if origin is None or (isinstance(origin, type) and _is_record(origin)):
            return self._named(annotation)
        inner = tuple(map(self.rewrite, arguments))
        changed = any(map(operator.is_not, inner, arguments))
        if origin in (Union, UnionType):
            union = Union[inner] if changed else annotation  # noqa: UP007
            return union if _is_supported(union) else _stand_in("Union", lambda value: value, *arguments)
        return origin[inner[0] if len(inner) == 1 else inner] if changed else annotation

    def _annotated(self, annotation: Any, base: Any, *markers: Any) -> Any:
        new = self.rewrite(base)
        if any(map(_has_fractional_step, markers)):
            markers = tuple(_step_left_to_the_bus(each) if _has_fractional_step(each) else each for each in markers)
            annotation = Annotated[(base, *markers)]
        if _is_custom(new) and not _is_supported(Annotated[(new, *markers)]):
            new = stand_in_for(new) or new
        if isinstance(new, StandIn) and len(new.shapes) == 1 and not _is_left_to_pydantic(new.shapes[0]):
            # Bounds and lengths hold for the shape.
            return _stand_in(new.__name__, new.build, Annotated[(*new.shapes, *markers)])
        return annotation if new is base else Annotated[(new, *markers)]

    def _named(self, kind: Any) -> Any:
        """A class with fields, a NewType or a type alias."""
        if hasattr(kind, "__supertype__"):
            parts = {"": kind.__supertype__}
        elif type(kind).__name__ == "TypeAliasType":
            if kind is getattr(sys.modules.get("pydantic.types"), "JsonValue", None):
                return Any
            parts = {"": kind.__value__}
        elif isinstance(get_origin(kind) or kind, type) and _is_record(get_origin(kind) or kind):
            parts = field_types(kind)
        else:
            return kind
        if kind in self._open:
            self._open[kind] = True
            return kind
        if kind not in self._done:
            self._open[kind] = False
            new = {name: self.rewrite(part) for name, part in parts.items()}
            recursive = self._open.pop(kind)
            changed = [name for name in parts if new[name] is not parts[name]]
            if changed and recursive:
                if self._is_output:
                    # It can be written, though not described.
                    return Any
                raise TypeError(f"{kind.__name__} holds itself, and so cannot also hold {parts[changed[0]]}")
            self._done[kind] = kind if not changed else new[""] if "" in new else _mirror(get_origin(kind) or kind, new)
        return self._done[kind]


def _is_left_to_pydantic(annotation: Any) -> bool:
    return is_pydantic_dataclass(get_origin(annotation) or annotation)


def _has_fractional_step(marker: Any) -> bool:
    return isinstance(marker, msgspec.Meta) and bool((marker.multiple_of or 0) % 1)


def _step_left_to_the_bus(meta: Any) -> msgspec.Meta:
    """msgspec divides in binary, where 19.99 is no multiple of 0.01. The schema's check is exact."""
    given = dict(meta.__rich_repr__())
    given["extra_json_schema"] = {"multipleOf": given.pop("multiple_of")} | given.get("extra_json_schema", {})
    return msgspec.Meta(**given)


def _is_supported(annotation: Any) -> bool:
    try:
        msgspec.inspect.type_info(annotation)
    except TypeError:
        return False
    return True


def _is_custom(kind: Any) -> bool:
    return isinstance(kind, type) and isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType)


def _is_record(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return dataclasses.is_dataclass(kind) or is_typeddict(kind) or issubclass(kind, msgspec.Struct) or is_named_tuple


def field_types(record: Any) -> dict[str, Any]:
    """With the arguments of a generic class, as in `Page[Order]`, put in for its type variables."""
    kind = get_origin(record) or record
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(record), strict=False))

    def filled(hint: Any) -> Any:
        if isinstance(hint, TypeVar):
            return given.get(hint, hint)
        variables = getattr(hint, "__parameters__", ()) if given and get_origin(hint) else ()
        return hint[tuple(map(filled, variables))] if variables else hint

    hints = get_type_hints(kind, include_extras=True)
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        # As in `class Orders(Page[Order])`.
        if isinstance(parent := get_origin(base) or base, type) and _is_record(parent):
            own = get_type_hints(parent, include_extras=True)
            hints |= {name: hint for name, hint in field_types(base).items() if hints.get(name) == own[name]}
    return {name: filled(hint) for name, hint in hints.items()}


def _spelling(value: Any) -> bytes:
    return canonical(parse_json(to_json(value), 100))


def _choice(name: str, values: abc.Iterable[Any]) -> StandIn:
    known = {_spelling(value): value for value in values}
    shape = _described(Any, enum=[msgspec.json.decode(text) for text in known])
    return _stand_in(name, lambda value: known[_spelling(value)], shape)


def _enum(kind: Any) -> Any:
    if issubclass(kind, enum.Flag):
        flags = ", ".join(f"{flag.value} ({flag.name})" for flag in kind)
        return _stand_in(kind.__name__, kind, Annotated[int, msgspec.Meta(ge=0, description=f"A sum of {flags}.")])
    return kind if _is_supported(kind) else _choice(kind.__name__, kind)


def _container(kind: Any, arguments: tuple[Any, ...]) -> StandIn:
    first, second, *_ = (*arguments, Any, Any)
    if kind in _LISTS:
        return _stand_in(kind.__name__, _LISTS[kind], list[first])  # type: ignore[valid-type]
    if kind is collections.defaultdict:
        value_type = get_origin(second) or second
        factory = value_type if value_type in (list, set, dict, int, float, str, bool) else None
        return _stand_in(kind.__name__, functools.partial(kind, factory), dict[first, second])  # type: ignore[valid-type]
    return _stand_in(kind.__name__, kind, dict[first, int if kind is collections.Counter else second])  # type: ignore[valid-type,misc]


def _array(dtype: Any) -> StandIn:
    """A numpy array, with the `dtype` of an annotation such as `NDArray[np.float32]`, if it has one."""
    numpy, (scalar, *_) = sys.modules["numpy"], (*get_args(dtype), None)

    def build(value: Any) -> Any:
        found = numpy.array(value)
        if scalar not in numpy.sctypeDict.values():
            return found
        cast = found.astype(scalar)
        to_json(cast)
        if found.size and not (found.dtype.kind in "iuf" if cast.dtype.kind == "f" else (cast == found).all()):
            raise ValueError(f"The values do not fit {cast.dtype}.")
        return cast

    made = _stand_in("ndarray", build, list[Any])
    # An array with no dimensions is a scalar.
    made.returns_any = True
    return made


def _mirror(kind: Any, types: dict[str, Any]) -> Any:
    """A class like `kind`, with other types for its fields. What is decoded into it is then moved to a `kind`."""
    name = kind.__name__
    make: Any
    if is_typeddict(kind):
        make = TypedDict
        marked = {key: each for key, each in types.items() if get_origin(each) in (Required, NotRequired)}
        optional = {key: NotRequired[types[key]] for key in kind.__optional_keys__}
        return make(name, types | optional | marked)
    if dataclasses.is_dataclass(kind):
        own = dataclasses.fields(kind)
        make = dataclasses.field
        fields = [
            (
                each.name,
                types[each.name],
                make(default=each.default, default_factory=each.default_factory, init=each.init),
            )
            for each in own
        ]
        mirror, names = dataclasses.make_dataclass(name, fields, kw_only=True), [each.name for each in own if each.init]
    elif issubclass(kind, msgspec.Struct):
        config, names, make = kind.__struct_config__, list(kind.__struct_fields__), msgspec.field
        fields = [
            (
                each.name,
                types[each.name],
                make(default=each.default, default_factory=each.default_factory, name=each.encode_name),
            )
            for each in msgspec.structs.fields(kind)
        ]
        mirror = msgspec.defstruct(
            name, fields, kw_only=True, tag=config.tag, tag_field=config.tag_field, array_like=config.array_like
        )
    else:
        names, make = list(kind._fields), collections.namedtuple
        mirror = make(name, names, defaults=kind._field_defaults.values())
        mirror.__annotations__ = types
    # Python makes up a docstring for a dataclass or a named tuple that has none.
    mirror.__doc__ = "" if (kind.__doc__ or "").startswith(f"{name}(") else kind.__doc__
    make = kind
    return _stand_in(name, lambda read: make(**{each: getattr(read, each) for each in names}), mirror)
