"""Leaving out of an output the fields that a subclass adds to the class that the tool says it returns."""

from collections.abc import Collection, Mapping
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, TypeVar, Union, get_args, get_origin, is_typeddict

import msgspec

from toolbus_actors.worker.tools.annotations import parts_of
from toolbus_actors.worker.tools.stand_ins import field_types
from toolbus_contracts.values.records import json_names

# Numbers keep their digits.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


class DeclaredFields:
    def __init__(self, annotation: Any = Any) -> None:
        self._annotation = annotation
        classes = {_class_of(part) for part in parts_of(annotation, set())}
        self._classes = [kind for kind in classes if json_names(kind)]
        self._field_types: dict[int, tuple[Any, dict[str, Any]]] = {}

    def trimmed(self, value: Any, data: bytes) -> bytes:
        """`data` is the value as JSON. Its own class has written it, so what that class masks stays masked."""
        if not any(map(type.__subclasses__, self._classes)) or _is_exact_model(value, self._annotation):
            return data
        self._trim(value, plain := _decode(data), [self._annotation])
        return msgspec.json.encode(plain)

    def _trim(self, value: Any, plain: Any, annotations: list[Any]) -> None:
        if not isinstance(plain, dict | list):
            return
        members = [member for annotation in annotations for member in _members(annotation)]
        if Any in members or any(_is_exact_model(value, member) for member in members):
            return
        if own := json_names(value.__class__):
            self._trim_record(value, plain, own, members)
            return
        if not isinstance(value, Collection):
            return
        members = [each for each in members if _holds(each, value)]
        if isinstance(value, Mapping) and isinstance(plain, dict):
            for (key, part), written in zip(value.items(), plain.values(), strict=False):
                self._trim(part, written, [self._part_type(each, key) for each in members])
        elif isinstance(plain, list):
            for index, (part, written) in enumerate(zip(value, plain, strict=False)):
                self._trim(part, written, [self._part_type(each, index) for each in members])

    def _trim_record(self, value: Any, plain: Any, own: dict[str, str], members: list[Any]) -> None:
        bases = [each for each in members if _class_of(each) in type(value).__mro__]
        shown = {name for each in bases for name in json_names(_class_of(each))}
        # A class with no fields, such as BaseModel itself, says nothing of what to show.
        if not shown or getattr(value, "__pydantic_root_model__", False):
            return
        if isinstance(plain, list):
            if isinstance(value, msgspec.Struct):
                start = int(value.__struct_config__.tag is not None)
                self._trim_record(value, named := dict(zip(own.values(), plain[start:], strict=False)), own, members)
                plain[start:] = named.values()
            return
        if all(getattr(each, "model_config", {}).get("extra") != "allow" for each in bases):
            kept = {own.get(name) for name in shown}
            for key in {*own.values(), *(getattr(value, "__pydantic_extra__", None) or ())} - kept:
                plain.pop(key, None)
        for name, key in own.items():
            if isinstance(plain.get(key), dict | list):
                types = [self._types_of(each)[name] for each in bases if name in self._types_of(each)]
                self._trim(getattr(value, name), plain[key], types)

    def _part_type(self, container: Any, key: Any) -> Any:
        kind, arguments = _class_of(container), get_args(container)
        if is_typeddict(kind) or json_names(kind):
            return self._types_of(container).get(key)
        if issubclass(kind, tuple) and ... not in arguments:
            listed = arguments if kind is tuple else list(self._types_of(container).values())
            return listed[key] if key < len(listed) else Any
        return arguments[-1 if issubclass(kind, Mapping) else 0] if arguments else Any

    def _types_of(self, record: Any) -> dict[str, Any]:
        # An annotation may have no hash.
        if id(record) not in self._field_types:
            if hasattr(record, "model_fields"):
                types = {name: field.rebuild_annotation() for name, field in record.model_fields.items()}
            else:
                types = field_types(record)
            self._field_types[id(record)] = record, types
        return self._field_types[id(record)][1]


def _class_of(annotation: Any) -> type:
    """`Page` for `Page[Order]`."""
    kind = get_origin(annotation) or annotation
    if not isinstance(kind, type):
        return object
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def _holds(container: Any, value: Any) -> bool:
    kind = _class_of(container)
    if json_names(kind):
        return isinstance(value, Mapping)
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
    if origin in (Annotated, Required, NotRequired):
        as_any = any(type(marker).__name__ == "SerializeAsAny" for marker in arguments[1:])
        return [Any] if as_any else _members(arguments[0])
    if type(annotation).__name__ == "TypeAliasType":
        return _members(annotation.__value__)
    if hasattr(annotation, "__supertype__"):
        return _members(annotation.__supertype__)
    return [Any] if annotation is object or isinstance(annotation, TypeVar) else [annotation]
