"""Leaving out of an output its excluded fields, and those that a subclass adds to the class that is declared."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Final, NotRequired, Required, TypeVar, Union, get_args, get_origin

import msgspec

from toolbus_actors.worker.tools import signatures
from toolbus_actors.worker.tools.annotations import parts_of
from toolbus_actors.worker.tools.excluded_fields import excluded_fields, holds_excluded_field
from toolbus_actors.worker.tools.stand_ins import field_types
from toolbus_contracts.inputs import to_json
from toolbus_contracts.values.forms import as_written, keeping_items
from toolbus_contracts.values.records import json_names

# Numbers keep their digits.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class DeclaredFields:
    def __init__(self, annotation: Any = Any, elsewhere: Collection[type] = ()) -> None:
        """`elsewhere` are classes that count as declared wherever the annotation says nothing."""
        self._annotation, self._elsewhere = annotation, list(elsewhere)
        parts = _all_parts(annotation, set())
        classes = {_class_of(part) for part in parts}
        self._classes = [kind for kind in classes if json_names(kind)] + self._elsewhere
        self._excludes = any(excluded_fields(kind) for kind in classes if _has_fields(kind))
        self._is_open = any(map(_says_nothing, parts))
        self._field_types: dict[int, tuple[Any, dict[str, Any]]] = {}

    def through(self, project: Callable[..., Any]) -> "DeclaredFields":
        """For what a function makes of the output. It may hand on parts of it, as `users[:3]` does."""
        try:
            return DeclaredFields(signatures.return_type(project), self._classes)
        except (NameError, TypeError):
            return DeclaredFields(Any, self._classes)

    def written(self, value: Any, encode: Callable[[Any], bytes | msgspec.Raw] = to_json) -> bytes:
        with keeping_items():
            return self.trimmed(value, bytes(encode(value)))

    def trimmed(self, value: Any, data: bytes) -> bytes:
        """`data` is the value as JSON, written within `keeping_items`. What its own class masks stays masked."""
        if _is_exact_model(value, self._annotation) or not (
            self._excludes
            or any(map(type.__subclasses__, self._classes))
            or (self._is_open and holds_excluded_field(value))
        ):
            return data
        self._trim(value, plain := _decode(data), [self._annotation])
        return msgspec.json.encode(plain)

    def _trim(self, value: Any, plain: Any, annotations: list[Any]) -> None:
        if not isinstance(plain, dict | list):
            return
        members = [member for annotation in annotations for member in _members(annotation)]
        if Any in members:
            members = []
        if own := json_names(value.__class__):
            bases = _bases_among(members, value) or _bases_among(self._elsewhere, value)
            if not any(_is_exact_model(value, base) for base in bases):
                self._trim_record(value, plain, own, bases)
            return
        if not isinstance(value := as_written(value), Collection):
            return
        members = [each for each in members if _holds(each, value)]
        if isinstance(value, Mapping) and isinstance(plain, dict):
            for (key, part), written in zip(value.items(), plain.values(), strict=False):
                if isinstance(written, dict | list):
                    self._trim(part, written, [self._part_type(each, key) for each in members])
            for key in {key for each in members for key in excluded_fields(_class_of(each))} & plain.keys():
                # Unless another member of a union shows a field of this name.
                owners = [excluded_fields(_class_of(each)) for each in members if self._part_type(each, key)]
                if all(key in excluded and excluded[key](value[key]) for excluded in owners):
                    del plain[key]
        elif isinstance(plain, list):
            for index, (part, written) in enumerate(zip(value, plain, strict=False)):
                if isinstance(written, dict | list):
                    self._trim(part, written, [self._part_type(each, index) for each in members])

    def _trim_record(self, value: Any, plain: Any, own: dict[str, str], bases: list[Any]) -> None:
        if getattr(value, "__pydantic_root_model__", False):
            return
        if isinstance(plain, list):
            if isinstance(value, msgspec.Struct):
                start = int(value.__struct_config__.tag is not None)
                named = dict(zip(own.values(), plain[start:], strict=False))
                self._trim_record(value, named, own, bases)
                plain[start:] = named.values()
            return
        shown = {name for each in bases for name in json_names(_class_of(each))}
        # A class with no fields, such as BaseModel itself, says nothing of what to show.
        if shown and all(getattr(each, "model_config", {}).get("extra") != "allow" for each in bases):
            kept = {own.get(name) for name in shown}
            for key in {*own.values(), *(getattr(value, "__pydantic_extra__", None) or ())} - kept:
                plain.pop(key, None)
        for name, leaves_out in excluded_fields(value.__class__).items():
            if own.get(name) in plain and leaves_out(getattr(value, name)):
                del plain[own[name]]
        if not shown and hasattr(value, "__pydantic_serializer__"):
            return
        for name, key in own.items():
            if isinstance(plain.get(key), dict | list):
                types = [self._types_of(each)[name] for each in bases if name in self._types_of(each)]
                self._trim(getattr(value, name), plain[key], types)

    def _part_type(self, container: Any, key: Any) -> Any:
        kind, arguments = _class_of(container), get_args(container)
        if _has_fields(kind):
            return self._types_of(container).get(key)
        if issubclass(kind, tuple) and ... not in arguments:
            listed = arguments if kind is tuple else list(self._types_of(container).values())
            return listed[key] if key < len(listed) else Any
        return arguments[-1 if issubclass(kind, Mapping) else 0] if arguments else Any

    def _types_of(self, record: Any) -> dict[str, Any]:
        # An annotation may have no hash.
        if id(record) not in self._field_types:
            try:
                types = _model_types(record) if hasattr(record, "model_fields") else field_types(record)
            except NameError:
                # pydantic finds names that are local to a function, too.
                types = _model_types(record) if hasattr(record, "__pydantic_fields__") else {}
            self._field_types[id(record)] = record, types
        return self._field_types[id(record)][1]


def _model_types(model: Any) -> dict[str, Any]:
    return {name: field.rebuild_annotation() for name, field in model.__pydantic_fields__.items()}


def _all_parts(annotation: Any, seen: set[Any]) -> list[Any]:
    """Also those in pydantic's classes, for which a tool may return a dict, in generic bases and in bounds."""
    found = list(parts_of(annotation, seen))
    for part in list(found):
        if isinstance(kind := get_origin(part) or part, type | TypeVar) and kind not in seen:
            seen.add(kind)
            inner = [field.annotation for field in getattr(kind, "__pydantic_fields__", {}).values()]
            inner += [each for base in getattr(kind, "__orig_bases__", ()) for each in get_args(base)]
            for each in [*inner, getattr(kind, "__bound__", None)]:
                with suppress(NameError):
                    found += _all_parts(each, seen)
    return found


def _has_fields(kind: type) -> bool:
    """`is_typeddict` does not know that of `typing_extensions`."""
    return bool(json_names(kind)) or hasattr(kind, "__required_keys__")


def _bases_among(members: list[Any], value: Any) -> list[Any]:
    return [each for each in members if _class_of(each) in type(value).__mro__]


def _says_nothing(part: Any) -> bool:
    """True for `Any`, and for a plain `list` or `dict`."""
    kind = _class_of(part)
    is_bare = hasattr(kind, "__iter__") and kind not in (str, bytes) and not (get_args(part) or _has_fields(kind))
    return is_bare or part is Any or part is object or isinstance(part, TypeVar)


def _class_of(annotation: Any) -> type:
    """`Page` for `Page[Order]`."""
    kind = get_origin(annotation) or annotation
    if not isinstance(kind, type):
        return object
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def _holds(container: Any, value: Any) -> bool:
    kind = _class_of(container)
    if json_names(kind):
        return isinstance(value, Mapping) and not getattr(kind, "__pydantic_root_model__", False)
    # A list and a tuple have the same JSON.
    return (
        hasattr(kind, "__iter__")
        and kind not in (str, bytes)
        and issubclass(kind, Mapping) == isinstance(value, Mapping)
    )


def _is_exact_model(value: Any, annotation: Any) -> bool:
    """pydantic writes the parts of such a value as they are declared."""
    return type(value) is annotation and hasattr(annotation, "__pydantic_serializer__")


def _members(annotation: Any) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return [member for each in arguments for member in _members(each)]
    if origin in (Annotated, Required, NotRequired, Final):
        as_any = any(type(marker).__name__ == "SerializeAsAny" for marker in arguments[1:])
        return [Any] if as_any else _members(arguments[0])
    if type(annotation).__name__ == "TypeAliasType":
        return _members(annotation.__value__)
    if hasattr(annotation, "__supertype__"):
        return _members(annotation.__supertype__)
    if isinstance(annotation, TypeVar):
        return _members(annotation.__bound__ or Any)
    if getattr(annotation, "__pydantic_root_model__", False):
        return [annotation, *_members(_model_types(annotation)["root"])]
    return [Any] if annotation is object else [annotation]
