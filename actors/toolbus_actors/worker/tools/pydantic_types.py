"""Schemas and decoders for pydantic's types. Imported only once a tool's own code has imported pydantic."""

from collections.abc import Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault
from pydantic_core import core_schema, to_json

from toolbus_actors.worker.tools.defaults import MASKED_SECRET, is_constant
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.schema.errors import clipped, json_path
from toolbus_contracts.schema.filling import DECIMAL_SCHEMA, UUID_SCHEMA


class _InputSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        as_number: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        return as_number | DECIMAL_SCHEMA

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
        return NoDefault if default is None or MASKED_SECRET in to_json(default, serialize_unknown=True) else default


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def schema_of(annotation: Any, *, output: bool) -> dict[str, Any]:
    try:
        adapter = pydantic.TypeAdapter(annotation)
        if output:
            return adapter.json_schema(mode="serialization")
        return adapter.json_schema(schema_generator=_InputSchema)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise TypeError(str(error).partition("\n")[0]) from None


def decoder_of(annotation: Any, parameter: str) -> Callable[[Any], Any]:
    validate = pydantic.TypeAdapter(annotation).validate_json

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
