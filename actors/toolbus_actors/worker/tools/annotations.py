"""From annotations to JSON Schemas and decoders. A type that cannot be used raises TypeError or NameError."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import msgspec
from msgspec import inspect as types

from toolbus_actors.worker.tools import text_schemas
from toolbus_actors.worker.tools.defaults import MASKED_SECRET, comes_back, default_json, holds_object, is_constant
from toolbus_actors.worker.tools.excluded_fields import always, excluded_fields, is_field_info
from toolbus_actors.worker.tools.stand_ins import StandIn, field_types, stand_in_for, with_stand_ins
from toolbus_contracts.inputs import InputProblem, parse_json, to_json
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.schema.errors import clipped
from toolbus_contracts.schema.filling import DECIMAL_KEY_SCHEMA, DECIMAL_SCHEMA, FLOAT_KEY_SCHEMA, UUID_SCHEMA
from toolbus_contracts.schema.numbers import DECIMAL_PATTERN
from toolbus_contracts.values.records import SAME_KEY, is_pydantic_dataclass, lost_an_entry

JsonSchema = dict[str, Any]
Decode = Callable[[Any], Any]

_DEFS = "#/$defs/"
# msgspec's own references, until they have their final names.
_UNNAMED = "#/unnamed/"
_Record = types.StructType | types.DataclassType | types.TypedDictType | types.NamedTupleType


def is_pydantic(thing: Any) -> bool:
    """A model, or another type or marker that only pydantic understands."""
    kind = thing if isinstance(thing, type) else type(thing)
    return hasattr(kind, "__get_pydantic_core_schema__") or _package(kind) in ("pydantic", "annotated_types")


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def parts_of(annotation: Any, seen: set[int]) -> Iterator[Any]:
    """Every type and marker in an annotation, down through the fields of its classes."""
    yield annotation
    origin = get_origin(annotation)
    inner = [] if origin is Literal else list(get_args(annotation))
    kind = origin or annotation
    if id(kind) not in seen:
        seen.add(id(kind))
        if type(kind).__name__ == "TypeAliasType":
            inner.append(kind.__value__)
        elif hasattr(kind, "__supertype__"):
            inner.append(kind.__supertype__)
        elif isinstance(kind, type) and not is_pydantic(kind) and _has_fields(kind):
            inner.extend(get_type_hints(kind, include_extras=True).values())
    for part in inner:
        yield from parts_of(part, seen)


def _has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or is_typeddict(kind) or issubclass(kind, msgspec.Struct | tuple | dict)


def _needs_pydantic(annotation: Any) -> bool:
    """msgspec would ignore pydantic's constraints, and cannot choose between two models."""
    parts = list(parts_of(annotation, set()))
    foreign = [part for part in parts if is_pydantic(part) or hasattr(part, "__pydantic_fields__")]
    if not foreign:
        return False
    if "pydantic" not in sys.modules:
        raise TypeError(f"{foreign[0]!r} would not be enforced; use msgspec.Meta")
    constrained = any(not isinstance(part, type) or dataclasses.is_dataclass(part) for part in foreign)
    if any(isinstance(part, msgspec.Meta | msgspec.StructMeta) for part in parts):
        if constrained:
            raise TypeError("it mixes pydantic's constraints with msgspec's; use one kind")
        return False
    # Before Python 3.12, pydantic refuses the standard TypedDict.
    return constrained or not any(map(is_typeddict, parts))


def decoder_of(annotation: Any, parameter: str, *, closed: bool = False) -> Decode:
    """Decodes one argument from its JSON, or raises InputProblem. `closed` says that it has passed its input schema."""
    if _needs_pydantic(annotation):
        from toolbus_actors.worker.tools import pydantic_types

        return pydantic_types.decoder_of(annotation, parameter, closed=closed)

    @functools.cache
    def other_decoder(kind: type) -> Decode:
        stand_in = None if is_pydantic(kind) else stand_in_for(kind)
        return (
            _stand_in_decoder(stand_in, parameter, closed) if stand_in else decoder_of(kind, parameter, closed=closed)
        )

    def other_type(kind: Any, value: Any) -> Any:
        return value if kind is object else other_decoder(kind)(to_json(value))

    decode_json = msgspec.json.Decoder(with_stand_ins(annotation), dec_hook=other_type).decode

    def decode(data: Any) -> Any:
        try:
            return decode_json(data)
        except msgspec.ValidationError as error:
            rule, found, path = str(error).rpartition(" - at `$")
            rule, path = (rule, path.rstrip("`")) if found else (path, "")
            # msgspec repeats the text of an exception from `__post_init__`, which only operators may see.
            rule = "the tool does not accept this value" if error.__cause__ else clipped(rule, 300)
            raise InputProblem(f"$.{parameter}{clipped(path, 300)}: {rule}.") from error

    def decode_every_entry(data: Any) -> Any:
        if lost_an_entry(value := decode(data), msgspec.json.decode(data)):
            raise InputProblem(f"$.{parameter}: {SAME_KEY}.")
        return value

    return decode_every_entry if any(map(_has_keys_with_spellings, parts_of(annotation, set()))) else decode


def _has_keys_with_spellings(part: Any) -> bool:
    origin, (key, *_) = get_origin(part), (*get_args(part), str)
    key = without_markers(key)
    one_spelling = key in (str, int, Any) or get_origin(key) is Literal or isinstance(key, enum.EnumType)
    return isinstance(origin, type) and issubclass(origin, Mapping) and not one_spelling


def _stand_in_decoder(stand_in: StandIn, parameter: str, closed: bool) -> Decode:
    build, shapes = stand_in.build, stand_in.shapes
    assert build, "A type that cannot be built gets no input schema."
    decoders = [decoder_of(shape, parameter, closed=closed) for shape in shapes]
    if len(shapes) == 1:
        return lambda data: build(decoders[0](data))
    # A decoder passes over fields that it does not know, so only its schema can tell one dataclass from another.
    builders = [SchemaBuilder(output=False) for _ in shapes]
    schemas = [Schema(each.finish(each.schema_of(shape))) for each, shape in zip(builders, shapes, strict=True)]

    def first_that_fits(data: bytes) -> Any:
        value = msgspec.json.decode(data)
        for schema, decode in zip(schemas, decoders, strict=True):
            if schema.problem(value) is None:
                # The bus filled in the defaults of another member, so policy has not seen this one's.
                if closed and isinstance(value, dict | list) and schema.with_defaults(value) is not value:
                    continue
                with suppress(InputProblem):
                    return decode(data)
        raise InputProblem("No member of the union accepts the value.")

    return first_that_fits


def json_default(value: Any, annotation: Any) -> Any:
    """A default as the schema states it, or NODEFAULT if no JSON would give the tool this value."""
    if isinstance(value, Iterator):
        return msgspec.NODEFAULT
    try:
        data = default_json(sorted(value, key=to_json) if isinstance(value, set | frozenset) else value)
    except InputProblem:
        return msgspec.NODEFAULT
    if MASKED_SECRET in data:
        return msgspec.NODEFAULT
    if (holds_object(value) or _has_validators(annotation)) and not comes_back(value, decoder_of(annotation, "")):
        return msgspec.NODEFAULT
    return parse_json(data, 100)


def _has_validators(annotation: Any) -> bool:
    if not _needs_pydantic(annotation):
        return False
    from toolbus_actors.worker.tools import pydantic_types

    return pydantic_types.has_validators(annotation)


class SchemaBuilder:
    """Builds the parts of one schema, which share their `$defs`."""

    def __init__(self, *, output: bool) -> None:
        self._output = output
        self._definitions: dict[str, JsonSchema] = {}

    def finish(self, root: JsonSchema) -> JsonSchema:
        return root | {"$defs": self._definitions} if self._definitions else root

    def schema_of(self, annotation: Any) -> JsonSchema:
        if self._output:
            if is_pydantic_dataclass(get_origin(annotation) or annotation):
                return self._from_pydantic(annotation)
            # Encoding needs no way to tell a union's members apart, and never goes through a pydantic adapter.
            if get_origin(annotation) in (Union, UnionType):
                return {"anyOf": [self.schema_of(member) for member in get_args(annotation)]}
            if get_origin(annotation) is list and get_args(annotation):
                return {"type": "array", "items": self.schema_of(get_args(annotation)[0])}
            if get_origin(annotation) is dict and get_args(annotation)[:1] == (str,):
                return {"type": "object", "additionalProperties": self.schema_of(get_args(annotation)[1])}
            return self._from_msgspec(annotation)
        return self._from_pydantic(annotation) if _needs_pydantic(annotation) else self._from_msgspec(annotation)

    def _from_pydantic(self, annotation: Any) -> JsonSchema:
        from toolbus_actors.worker.tools import pydantic_types

        schema = pydantic_types.schema_of(annotation, output=self._output)
        return self._adopt(schema, schema.pop("$defs", {}), _DEFS)

    def _other_type(self, kind: Any) -> JsonSchema:
        if kind is object:
            return {"title": "Any"}
        if is_pydantic(kind):
            return self._from_pydantic(kind) or {"title": "Any"}
        if (stand_in := stand_in_for(kind)) is None:
            raise TypeError(f"{getattr(kind, '__name__', kind)} has no JSON form")
        if stand_in.build is None and not self._output:
            raise TypeError(f"a tool can return a {kind.__name__}, but not take one")
        shapes = (Any,) if self._output and stand_in.returns_any else stand_in.shapes
        schemas = [self.schema_of(shape) for shape in shapes]
        # msgspec takes an empty schema for none.
        return {"anyOf": schemas} if len(schemas) > 1 else schemas[0] or {"title": "Any"}

    def _from_msgspec(self, annotation: Any) -> JsonSchema:
        annotation = with_stand_ins(annotation)
        try:
            info = types.type_info(annotation)
        except TypeError as error:
            if "numeric type" in str(error) and "Decimal" in str(error):
                raise TypeError('bound a Decimal with Meta(extra_json_schema={"minimum": 0})') from None
            raise
        records: dict[Any, _Record] = {}
        _collect_records(info, records)
        for field in (field for record in records.values() for field in record.fields):
            if is_field_info(field.default):
                raise TypeError(f"write the field {field.name!r} as Annotated[..., Field(...)], with a plain default")
        (schema, *references), definitions = msgspec.json.schema_components(
            [annotation, *records], schema_hook=self._other_type, ref_template=_UNNAMED + "{name}"
        )
        self._refine(info, schema)
        for record, reference in zip(records.values(), references, strict=True):
            self._refine_record(record, definitions[reference["$ref"].removeprefix(_UNNAMED)])
        return self._adopt(schema, definitions, _UNNAMED)

    def _adopt(self, schema: JsonSchema, definitions: dict[str, JsonSchema], prefix: str) -> JsonSchema:
        """Take over a part's definitions, under other names if two different classes share one."""
        suffix, tries = "", 1
        while True:
            references = {prefix + name: _DEFS + name + suffix for name in definitions}
            renamed = {name + suffix: _replaced(body, references) for name, body in definitions.items()}
            if all(self._definitions.get(name, body) == body for name, body in renamed.items()):
                self._definitions |= renamed
                return dict(_replaced(schema, references))
            tries += 1
            suffix = f"_{tries}"

    def _refine(self, info: types.Type, schema: JsonSchema) -> None:
        """Make the schema refuse what the decoder would, so that the refusal comes before the call is accepted."""
        match _bare(info):
            case types.DecimalType() if self._output:
                schema["pattern"] = DECIMAL_PATTERN
            case types.DecimalType():
                schema.update(DECIMAL_SCHEMA)
            case types.BytesType() | types.ByteArrayType() if not self._output:
                # `contentEncoding` is only a note to readers.
                schema["pattern"] = "^[A-Za-z0-9+/]*={0,2}$"
            case types.UUIDType() if not self._output:
                schema.update(UUID_SCHEMA)
            case types.DateTimeType(tz=tz) if not tz and not self._output:
                schema.update(text_schemas.datetime_schema(naive=tz is False) | schema)
            case types.TimeType(tz=tz) if not tz and not self._output:
                schema.update(text_schemas.time_schema(naive=tz is False) | schema)
            case types.TimeDeltaType():
                del schema["format"]
                schema.update(text_schemas.duration_schema() | schema)
            case types.CollectionType(item_type=item) if "items" in schema:
                self._refine(item, schema["items"])
            case types.TupleType(item_types=items):
                for item, part in zip(items, schema.get("prefixItems", ()), strict=True):
                    self._refine(item, part)
            case types.DictType(key_type=key, value_type=value):
                if isinstance(_bare(key), types.IntType):
                    schema["propertyNames"] = dict(text_schemas.INTEGER_KEY_SCHEMA)
                elif not self._output and (rule := _key_schema(key)):
                    schema["propertyNames"] = dict(rule)
                self._refine(value, schema.get("additionalProperties", {}))
            case types.UnionType(types=members):
                # msgspec lists these first, and then the Structs and None.
                plain = [member for member in members if not _is_listed_last(_bare(member))]
                for member, part in zip(plain, schema["anyOf"], strict=False):
                    self._refine(member, part)

    def _refine_record(self, record: _Record, schema: JsonSchema) -> None:
        if schema["type"] == "array":
            listed = schema.get("prefixItems", [])
            parts = listed[len(listed) - len(record.fields) :]
        else:
            parts = [schema["properties"][field.encode_name] for field in record.fields]
        annotations = {} if self._output else field_types(record.cls)
        for field, part in zip(record.fields, parts, strict=True):
            self._refine(field.type, part)
            part.pop("default", None)
            if self._output:
                # As in `note: str = None`.
                if field.default is None and "anyOf" not in part:
                    part["default"] = None
            elif (default := _default_of(field, annotations.get(field.name, Any))) is not msgspec.NODEFAULT:
                part["default"] = default
        if self._output:
            if schema["type"] == "object":
                _leave_out_excluded(record, schema)
            return
        if schema["type"] == "array":
            schema["maxItems"] = len(schema.get("prefixItems", ()))
        else:
            schema["additionalProperties"] = False
        # msgspec would let the model set a field that the class keeps for itself.
        for own in dataclasses.fields(record.cls) if dataclasses.is_dataclass(record.cls) else ():
            if not own.init:
                if own.name in schema["required"]:
                    raise TypeError(f"give the field {own.name!r} a default, since it has init=False")
                del schema["properties"][own.name]


def _key_schema(key: types.Type) -> JsonSchema | None:
    if isinstance(key := _bare(key), types.UnionType):
        # No key is null.
        first, *others = (each for each in key.types if not isinstance(each, types.NoneType))
        return None if others else _key_schema(first)
    known = {types.UUIDType: UUID_SCHEMA, types.DecimalType: DECIMAL_KEY_SCHEMA, types.FloatType: FLOAT_KEY_SCHEMA}
    return known.get(type(key))


def _leave_out_excluded(record: _Record, schema: JsonSchema) -> None:
    excluded = excluded_fields(get_origin(record.cls) or record.cls)
    for field in record.fields:
        if field.name in excluded:
            schema["required"] = [name for name in schema["required"] if name != field.encode_name]
            if excluded[field.name] is always:
                del schema["properties"][field.encode_name]


def _default_of(field: types.Field, annotation: Any) -> Any:
    factory = field.default_factory
    if factory is msgspec.NODEFAULT:
        return json_default(field.default, annotation)
    if isinstance(kind := _bare(field.type), types.StructType | types.DataclassType) and kind.cls is factory:
        # Its own defaults are filled in next.
        return msgspec.NODEFAULT if getattr(kind, "tag", None) or getattr(kind, "array_like", False) else {}
    return json_default(factory(), annotation) if is_constant(factory) else msgspec.NODEFAULT


def _bare(info: types.Type) -> types.Type:
    return _bare(info.type) if isinstance(info, types.Metadata) else info


def _is_listed_last(info: types.Type) -> bool:
    return isinstance(info, types.NoneType) or (isinstance(info, types.StructType) and not info.array_like)


def _collect_records(info: types.Type, found: dict[Any, _Record]) -> None:
    inner: tuple[types.Type, ...] = ()
    match info := _bare(info):
        case types.CollectionType(item_type=item) | types.DictType(value_type=item):
            inner = (item,)
        case types.TupleType(item_types=members) | types.UnionType(types=members):
            inner = members
        case _ if isinstance(info, _Record) and info.cls not in found:
            found[info.cls] = info
            inner = tuple(field.type for field in info.fields)
    for each in inner:
        _collect_records(each, found)


def _replaced(value: Any, texts: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, texts) for item in value]
    return texts.get(value, value) if isinstance(value, str) else value


def without_markers(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
