"""Schemas and decoders for pydantic's types. Imported only once a tool's own code has imported pydantic."""

import enum
import json
from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault
from pydantic_core import core_schema

from toolbus_actors.worker.tools import text_schemas
from toolbus_actors.worker.tools.defaults import MASKED_SECRET, is_constant
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.schema.errors import clipped, json_path
from toolbus_contracts.schema.filling import DECIMAL_SCHEMA, UUID_SCHEMA
from toolbus_contracts.values.forms import form_of
from toolbus_contracts.values.pydantic_models import validator_of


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

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        is_flag = issubclass(schema["cls"], enum.Flag)
        return {"type": "integer", "minimum": 0} if is_flag else super().enum_schema(schema)


class _OutputSchema(_Schema):
    unkept_formats = ("date-time", "time", "duration", "regex")

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        return {"type": "string"}

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> JsonSchemaValue:
        return {} if form_of(schema["cls"]) else super().is_instance_schema(schema)


class _InputSchema(_Schema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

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
        return default if default is not None and _can_be_stated(default) else NoDefault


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


def decoder_of(annotation: Any, parameter: str) -> Callable[[Any], Any]:
    validate = validator_of(annotation).validate_json

    def decode(data: Any) -> Any:
        try:
            return validate(bytes(data))
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            # These two carry the text of an exception, which only operators may see.
            raised = first["type"] in ("value_error", "assertion_error")
            rule = "the tool does not accept this value" if raised else clipped(first["msg"], 300)
            raise InputProblem(f"{json_path([parameter, *first['loc']])}: {rule}.") from error

    return decode
