"""Schemas and decoders for pydantic's types. Imported only once a tool's own code has imported pydantic."""

import enum
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault
from pydantic_core import core_schema

from toolbus_actors.worker.tools import text_schemas
from toolbus_actors.worker.tools.defaults import MASKED_SECRET, comes_back, default_json, holds_object, is_constant
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.schema.errors import clipped, json_path
from toolbus_contracts.schema.filling import DECIMAL_KEY_SCHEMA, DECIMAL_SCHEMA, FLOAT_KEY_SCHEMA, UUID_SCHEMA
from toolbus_contracts.values.forms import form_of
from toolbus_contracts.values.pydantic_models import (
    FILLED_IN,
    dumps_itself,
    is_union_of_classes,
    nodes_in,
    validator_of,
)
from toolbus_contracts.values.pydantic_unions import ANY_MEMBER
from toolbus_contracts.values.records import json_names

_VALIDATORS = {"function-before", "function-after", "function-wrap", "function-plain"}
_NO_SUCH_FIELD = {"extra_forbidden", "unexpected_keyword_argument"}
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# The fewest digits of an integer that no float can hold.
_LONG_NUMBER = b"0" * 309
# So that policy sees one spelling of each key.
_KEY_SCHEMAS: dict[str, Any] = {
    "uuid": UUID_SCHEMA,
    "decimal": DECIMAL_KEY_SCHEMA,
    "float": FLOAT_KEY_SCHEMA,
    "int": text_schemas.INTEGER_KEY_SCHEMA,
    "bool": {"enum": ["true", "false"]},
}
_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems"),
)


def _is_users(function: Any) -> bool:
    """pydantic builds some of its own types from validators and serializers too."""
    function = getattr(function, "func", function)
    return not (getattr(function, "__module__", None) or "").startswith(("pydantic.", "pydantic_core"))


def _is_validator(node: Any) -> bool:
    return node["type"] in _VALIDATORS and _is_users(node["function"]["function"])


class _Schema(GenerateJsonSchema):
    """What holds for inputs and outputs alike."""

    # Formats that the bus would check, and that Python's values do not keep to.
    unkept_formats: tuple[str, ...] = ("regex",)

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        made = super().generate_inner(schema)
        if made.get("format") in self.unkept_formats:
            del made["format"]
        return made

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        if self._config.val_json_bytes != "utf8" or self._config.ser_json_bytes != "utf8":
            return super().bytes_schema(schema)
        # Without its bounds, which count bytes and not the characters that spell them.
        return {"type": "string", "contentEncoding": "base64"}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        made = super().str_schema(schema)
        # A schema cannot state the flags of a compiled pattern, so pydantic alone checks it.
        if getattr(schema.get("pattern"), "flags", 0) & ~re.UNICODE & ~re.ASCII:
            del made["pattern"]
        return made

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        is_flag = issubclass(schema["cls"], enum.Flag)
        return {"type": "integer", "minimum": 0} if is_flag else super().enum_schema(schema)

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """With a rule for the keys that holds for them as text, and one rule for all the values."""
        made = super().dict_schema(schema)
        for pattern, values in made.pop("patternProperties", {}).items():
            made["propertyNames"] = made.get("propertyNames", {}) | {"pattern": pattern}
            made["additionalProperties"] = values
        if "keys_schema" in schema and schema["keys_schema"]["type"] == "int":
            made["propertyNames"] = dict(text_schemas.INTEGER_KEY_SCHEMA)
        elif "$ref" in made.get("propertyNames", ()):
            members = self.resolve_ref_schema(made["propertyNames"]).get("enum", ())
            if not all(isinstance(member, str) for member in members):
                made["propertyNames"] = {"enum": list(map(str, members))}
        return made


class _OutputSchema(_Schema):
    """Says only what is sure of a value that pydantic has accepted. An output is checked when the tool has acted."""

    unkept_formats = ("date-time", "time", "duration", "regex", "uri", "email")

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        made = super().generate_inner(schema)
        # Bounds hold for what went into a validator, and for a secret but not its stars.
        if _is_validator(schema) or made.get("format") == "password":
            return {keyword: rule for keyword, rule in made.items() if keyword not in _BOUNDS}
        return made

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        made = super().str_schema(schema)
        # To pydantic, `\w` is a letter of any script.
        if "\\w" in made.get("pattern", "") or schema.get("to_upper") or schema.get("to_lower"):
            made.pop("pattern", None)
        return made

    def ser_schema(self, schema: Any) -> JsonSchemaValue | None:
        # With no return annotation, pydantic would describe what goes into the serializer.
        if "function" in schema and "return_schema" not in schema and _is_users(schema["function"]):
            return {}
        return super().ser_schema(schema)

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        default = super().get_default_value(schema)
        return NoDefault if isinstance(default, float) and not math.isfinite(default) else default

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        if dumps_itself(schema["cls"]):
            made.pop("required", None)
        return made

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        return {"type": "string"}

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> JsonSchemaValue:
        return {} if form_of(schema["cls"]) or json_names(schema["cls"]) else super().is_instance_schema(schema)


class _InputSchema(_Schema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def generate(self, schema: Any, mode: Any = "validation") -> JsonSchemaValue:
        self._shared = schema.get("definitions", [])
        return super().generate(schema, mode)

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        made = super().generate_inner(schema)
        if made.get("format") == "uri":
            del made["format"]
            return {"pattern": text_schemas.URL_PATTERN, "examples": ["https://example.org/"]} | made
        return made

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        made = super().dict_schema(schema)
        key: Any = schema.get("keys_schema", {})
        while key.get("type") in ("nullable", "function-after"):
            key = key["schema"]
        if key.get("type") in _KEY_SCHEMAS:
            made["propertyNames"] = dict(_KEY_SCHEMAS[key["type"]])
        return made

    def ordered_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return self.dict_schema(schema)

    def counter_schema(self, schema: Any) -> JsonSchemaValue:
        return self.dict_schema(schema)

    def encode_default(self, dft: Any) -> Any:
        return json.loads(default_json(dft)) if holds_object(dft) else super().encode_default(dft)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        as_number: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        return as_number | DECIMAL_SCHEMA

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        if (zone := schema.get("tz_constraint")) not in (None, "naive"):
            return {"type": "string", "format": "date-time"}
        return {"type": "string"} | text_schemas.datetime_schema(naive=zone == "naive")

    def time_schema(self, schema: core_schema.TimeSchema) -> JsonSchemaValue:
        if (zone := schema.get("tz_constraint")) not in (None, "naive"):
            return {"type": "string", "format": "time"}
        return {"type": "string"} | text_schemas.time_schema(naive=zone == "naive")

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        own = super().timedelta_schema(schema)
        return {"type": "string"} | text_schemas.duration_schema() if own["type"] == "string" else own

    def fraction_schema(self, schema: Any) -> JsonSchemaValue:
        return dict(text_schemas.FRACTION_SCHEMA)

    def complex_schema(self, schema: core_schema.ComplexSchema) -> JsonSchemaValue:
        return dict(text_schemas.COMPLEX_SCHEMA)

    def uuid_schema(self, schema: core_schema.UuidSchema) -> JsonSchemaValue:
        return dict(UUID_SCHEMA)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> JsonSchemaValue:
        made = super().model_fields_schema(schema)
        other_names: set[Any] = set()
        for name, field in schema["fields"].items():
            paths = self._paths_to(name, field.get("validation_alias", name))
            if [stated := self._get_alias_name(field, name)] not in paths:
                if stated in made.get("required", ()):
                    raise TypeError(f"the field {name!r} is read through an AliasPath, which a schema cannot state")
                made["properties"].pop(stated, None)
            other_names.update(path[0] for path in paths if path[0] not in made["properties"])
        if other_names and self._config.extra == "allow":
            # Under one of these, a field's value would pass the schema and the policy as a mere extra.
            made["propertyNames"] = {"not": {"enum": sorted(other_names)}}
        return made

    def _paths_to(self, name: str, alias: Any) -> list[list[Any]]:
        """Where pydantic looks for a field's value."""
        config = self._config.config_dict
        paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        if not config.get("validate_by_alias", True):
            return [[name]]
        return [*paths, [name]] if config.get("validate_by_name") or config.get("populate_by_name") else paths

    def dataclass_args_schema(self, schema: core_schema.DataclassArgsSchema) -> JsonSchemaValue:
        # pydantic would list a field that the class keeps for itself, and then pass over its value.
        given = schema.copy()
        given["fields"] = [field for field in schema["fields"] if field.get("init", True)]
        return super().dataclass_args_schema(given)

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        factory: Any = schema.get("default_factory")
        if isinstance(factory, type) and issubclass(factory, pydantic.BaseModel):
            inner, own = schema["schema"], factory.__pydantic_core_schema__
            same_model = inner.get("cls") is factory or inner.get("schema_ref", "") == own.get("ref")
            return {} if same_model else NoDefault
        default = factory() if is_constant(factory) else schema.get("default")
        # A filled-in None would count as set, and `exclude_unset` would then erase data.
        if default is None or not _can_be_stated(default):
            return NoDefault
        return default if self._comes_back(default, schema) else NoDefault

    def _comes_back(self, default: Any, schema: Any) -> bool:
        validators = [node["function"] for node in nodes_in(schema["schema"]) if _is_validator(node)]
        if schema.get("validate_default", self._config.validate_default) or not (validators or holds_object(default)):
            return True
        validate = validator_of(
            core_schema.definitions_schema(schema["schema"], self._shared), closed=True
        ).validate_json

        def decode(data: bytes) -> Any:
            try:
                return validate(data)
            except (TypeError, AttributeError, KeyError):
                # One that reads the other fields cannot be tried alone.
                if any(each["type"] == "with-info" for each in validators):
                    return default
                raise

        return comes_back(default, decode)


class _Marking(_InputSchema):
    """Marks the defaults that the bus fills in, in the core schema that it is given."""

    def _named_required_fields_schema(self, named_required_fields: Any) -> JsonSchemaValue:
        made = super()._named_required_fields_schema(named_required_fields)
        for name, _, field in named_required_fields:
            stated = self._get_alias_name(field, name)
            can_be_sent = [stated] in self._paths_to(name, field.get("validation_alias", name))
            if can_be_sent and "default" in made["properties"].get(stated, ()) and field["schema"]["type"] == "default":
                field["schema"]["metadata"] = field["schema"].get("metadata", {}) | {FILLED_IN: stated}
        return made


def _can_be_stated(default: Any) -> bool:
    """pydantic writes the default into the schema, and the bus sends that text back to be read in toolbus's way."""
    try:
        written = pydantic_core.to_json(default, by_alias=True)
        return MASKED_SECRET not in written and json.loads(written) == json.loads(to_json(default))
    except ValueError:
        return False


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def schema_of(annotation: Any, *, output: bool) -> dict[str, Any]:
    try:
        adapter = pydantic.TypeAdapter(annotation)
        if output:
            return adapter.json_schema(mode="serialization", schema_generator=_OutputSchema)
        return adapter.json_schema(schema_generator=_InputSchema)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise TypeError(str(error).partition("\n")[0]) from None


def has_validators(annotation: Any) -> bool:
    return any(map(_is_validator, nodes_in(pydantic.TypeAdapter(annotation).core_schema)))


def decoder_of(annotation: Any, parameter: str, *, closed: bool) -> Callable[[Any], Any]:
    # The last node is a copy of the whole.
    nodes = nodes_in(own := pydantic.TypeAdapter(annotation).core_schema)
    schema = nodes[-1] if nodes else own
    if closed and any(map(is_union_of_classes, nodes)):
        _Marking().generate(schema)
    validate = validator_of(schema, closed=closed).validate_json
    has_floats = any(node["type"] == "float" for node in nodes)
    # Not for every input, since a validator or a default may give an infinity on purpose.
    finite = functools.cache(lambda: validator_of(schema, closed=closed, finite=True))

    def decode(data: Any) -> Any:
        try:
            data = bytes(data)
            if has_floats and len(data) >= len(_LONG_NUMBER) and _LONG_NUMBER in data.translate(_DIGITS_TO_ZEROS):
                return finite().validate_json(data)
            return validate(data)
        except pydantic.ValidationError as error:
            errors = error.errors(include_input=False, include_url=False)
            # In a union, these are from the members that the value was not meant for.
            others = {each["loc"][:-1] for each in errors if each["type"] in _NO_SUCH_FIELD}
            first = next((each for each in errors if each["loc"][:-1] not in others), errors[0])
            # These two carry the text of an exception, which only operators may see.
            raised = first["type"] in ("value_error", "assertion_error")
            rule = "the tool does not accept this value" if raised else clipped(first["msg"], 300)
            steps = [step for step in first["loc"] if step != ANY_MEMBER]
            raise InputProblem(f"{json_path([parameter, *steps])}: {rule}.") from error

    return decode
