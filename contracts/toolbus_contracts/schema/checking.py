"""JSON Schemas: checking a value against one, and checking a tool's definition."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, TypeVar, get_args

import jsonschema_rs
import msgspec

from toolbus_contracts.effort import reading, spend
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.inputs import InputProblem, parse_json, to_json
from toolbus_contracts.schema.cost import checking_cost, compiling_cost, walking_cost
from toolbus_contracts.schema.dialects import runnable
from toolbus_contracts.schema.errors import clipped, describe, json_path
from toolbus_contracts.schema.filling import Filler
from toolbus_contracts.schema.graph import Place, SchemaGraph
from toolbus_contracts.schema.shapes import Shape
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import NAME, NAME_RULE
from toolbus_contracts.tools import SESSION, Effect, ToolSpec, names_sender, template_fields
from toolbus_contracts.wire import Seconds

T = TypeVar("T")

_MAX_SCHEMA_DEPTH = 100
_MAX_TEMPLATE_CHARS = 512
_NO_CONSTRAINTS = {"$ref", "$schema", "$defs", "definitions", "$comment", "title", "description", "examples"}
_NOTES = {"default", "title", "description", "$defs"}
_OF_THE_DOCUMENT = {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$defs", "definitions"}
_REFERS_DYNAMICALLY = re.compile(rb'"\$(dynamicRef|recursiveRef)":')
_TIED_TO_A_PLACE = re.compile(rb'"\$(id|anchor|dynamicAnchor|recursiveAnchor)":')


class Schema:
    """A compiled schema. Build it once and keep it. Raises ValueError if the schema is invalid.

    With `lazy`, for a schema that is known to be valid, it is compiled by the first check that needs it. All its work
    is reported to `effort`.
    """

    def __init__(self, schema: dict[str, Any], *, lazy: bool = False) -> None:
        self._json = to_json(schema)
        if not lazy:
            self._validator  # noqa: B018

    def __reduce__(self) -> tuple[Callable[[bytes], "Schema"], tuple[bytes]]:
        return _schema_from, (self._json,)

    @cached_property
    def _graph(self) -> SchemaGraph:
        spend(walking_cost(self._json))
        return SchemaGraph(runnable(msgspec.json.decode(self._json)))

    @cached_property
    def _costs(self) -> tuple[float, float]:
        return compiling_cost(self._graph), checking_cost(self._graph)

    @cached_property
    def _validator(self) -> jsonschema_rs.Validator:
        spend(self._costs[0])
        return self._graph.validator()

    @cached_property
    def _filler(self) -> Filler:
        return Filler(self._graph)

    @cached_property
    def shape(self) -> Shape:
        """The types that it gives the parts of a value."""
        return Shape(self._graph, [self._graph.root], {})

    @property
    def changes_input(self) -> bool:
        """Whether `with_defaults` can give anything but the input itself."""
        return bool(self._filler.steps)

    def problem(self, value: Any) -> str | None:
        """The path and the rule that a value from `parse_json` breaks, or None if it is valid."""
        spend(per_value=self._costs[1])
        try:
            if not self._validator.is_valid(value):
                return describe(self._graph, self._graph.root, value)
            exact = self._filler.with_exact_decimals(value) if self._filler.has_decimals else value
            if exact is not value and not self._validator.is_valid(exact):
                return describe(self._graph, self._graph.root, exact)
        except InputProblem as error:
            return str(error)
        except UnicodeEncodeError:
            return "A string holds half of a Unicode surrogate pair."
        return None

    def misfit_default(self) -> str | None:
        """Says which default other than null breaks its own subschema, if any does. Such a one is never filled in."""
        for place in self._graph.places():
            if (default := place.keywords.get("default")) is not None and not self._graph.allows(place, default):
                return (
                    f"the default {clipped(to_json(default).decode(), 60)} at #{clipped(place.pointer, 200)} "
                    f"breaks its own schema: {describe(self._graph, place, default).removeprefix('$: ')}"
                )
        return None

    def with_defaults(self, value: T) -> T:
        """A valid input as its tool will get it; the very same object if that changes nothing.

        Defaults are filled in, decimal strings become numbers and UUIDs lower case. Raises InputProblem if the
        defaults would fit no message.
        """
        if not self.changes_input:
            return value
        filled: T = self._filler.filled(value)
        if filled is not value and not self._validator.is_valid(filled):
            # Defaults can clash with a rule such as `oneOf`. The tool is promised valid input, so they give way.
            filled = self._filler.filled(value, defaults=False)
        return filled


def json_problem(schema: Schema, data: bytes) -> str | None:
    """`Schema.problem` for a value as JSON, which also reports its size to `effort`."""
    reading(data)
    return schema.problem(msgspec.json.decode(data))


@lru_cache(maxsize=256)
def _schema_from(data: bytes) -> Schema:
    """A process that is sent the same schema again need not compile it again."""
    return Schema(msgspec.json.decode(data), lazy=True)


def allowing_defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """The same output schema, where each field may also hold its default.

    No library checks a default, so a class with `total: Decimal = 0` or `note: str = None` has such instances.
    """
    if b'"default":' not in (data := to_json(schema)):
        return schema
    graph, widened = SchemaGraph(runnable(msgspec.json.decode(data))), SchemaGraph(msgspec.json.decode(data))
    stating = [place for place in widened.places() if "default" in place.keywords]
    # An invalid schema is reported later, with its place.
    with suppress(ValueError, jsonschema_rs.ReferencingError):
        for keywords in [place.keywords for place in stating if not graph.allows(place, place.keywords["default"])]:
            rules = {name: keywords.pop(name) for name in list(keywords) if name not in _NOTES}
            keywords["anyOf"] = [rules, {"const": keywords["default"]}]
    return widened.root.keywords


def as_input_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema with `"type": "object"` at its root, where providers look for it, unless it allows no object.

    An input is always an object, so it takes the same inputs.
    """
    schema = object_rooted(schema)
    if schema.get("type") == "object" or not _may_be_an_object(SchemaGraph(schema)):
        return schema
    if _REFERS_DYNAMICALLY.search(data := to_json(schema)):
        # A type at the root would also bind the parts that end up there.
        return schema
    graph = SchemaGraph(msgspec.json.decode(data))
    rooted = graph.root.keywords
    # A part that refers to the root need not be an object, so it gets the root as it was.
    if inner := [place for place in graph.places() if (target := graph.target(place)) and not target.pointer]:
        name = next(name for count in range(1, 10**6) if (name := "Root" * count) not in rooted.get("$defs", ()))
        for place in inner:
            place.keywords["$ref"] = f"{place.keywords['$ref'].partition('#')[0]}#/$defs/{name}"
        former = {key: rule for key, rule in rooted.items() if key not in _OF_THE_DOCUMENT}
        rooted["$defs"] = rooted.get("$defs", {}) | {name: former}
    return rooted | {"type": "object"}


def _may_be_an_object(graph: SchemaGraph) -> bool:
    return all(not place.types or "object" in place.types for place in graph.along(graph.root, "allOf"))


def object_rooted(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema with `"type": "object"` at its root, if its root is a `$ref` to an object."""
    graph = SchemaGraph(schema)
    target = graph.target(graph.root)
    if target is None or "type" in schema:
        return schema
    if not any(place.types == ["object"] for place in graph.along(target, "allOf")):
        return schema
    if not schema.keys() <= _NO_CONSTRAINTS or _TIED_TO_A_PLACE.search(to_json(schema)):
        return {"type": "object", **schema}
    # Providers also want to find the parameters at the root.
    rooted = {"type": "object", **target.keywords, **{key: schema[key] for key in schema if key != "$ref"}}
    _, holder, *name = target.pointer.split("/") if target.pointer else ("", "")
    if holder in ("$defs", "definitions") and len(name) == 1 and to_json(target.pointer)[1:-1] not in to_json(rooted):
        rooted[holder] = {key: value for key, value in rooted[holder].items() if key != name[0]}
        if not rooted[holder]:
            del rooted[holder]
    return rooted


def check_spec(spec: ToolSpec, settings: Settings) -> None:
    """Raises ConfigError, saying what to change, unless the bus can serve this tool."""
    if not isinstance(spec.name, str) or not NAME.fullmatch(spec.name):
        raise ConfigError(f"The tool name {clipped(repr(spec.name), 100)} is not valid: use {NAME_RULE}.")
    try:
        _check_options(spec, settings)
        graph = _checked_graph("input", spec.input_schema, settings)
        if not _may_be_an_object(graph):
            raise ConfigError('its input schema allows no object. Give it "type": "object" at its root.')
        if spec.output_schema is not None:
            _checked_graph("output", spec.output_schema, settings)
        if spec.lane is not None and spec.lane != SESSION:
            _check_template("lane", spec.lane, graph)
        if spec.once is not None:
            _check_template("once", spec.once, graph)
    except ConfigError as error:
        raise ConfigError(f"Tool {spec.name!r}: {error}") from None


def _check_options(spec: ToolSpec, settings: Settings) -> None:
    if not isinstance(spec.description, str) or not spec.description.strip():
        raise ConfigError("it has no description. Give it a docstring or description=; models choose tools by it.")
    if len(spec.description) > settings.max_description_chars:
        size, most = len(spec.description), settings.max_description_chars
        raise ConfigError(f"its description has {size:,} characters; shorten it to {most:,}.")
    if spec.effect not in get_args(Effect):
        raise ConfigError('write effect="read", "write" or "destructive".')
    if not isinstance(spec.idempotent, bool):
        raise ConfigError("idempotent= must be True or False.")
    try:
        msgspec.convert(spec.timeout, Seconds | None)
    except msgspec.ValidationError:
        raise ConfigError("timeout= must be a number of seconds above 0, and at most a year.") from None


def _checked_graph(which: str, schema: Any, settings: Settings) -> SchemaGraph:
    if not isinstance(schema, dict):
        raise ConfigError(f"its {which} schema must be a dict.")
    try:
        data = to_json(schema)
        if len(data) > settings.max_schema_bytes:
            raise ConfigError(f"its {which} schema has {len(data):,} bytes; cut it to {settings.max_schema_bytes:,}.")
        spend(walking_cost(data))
        graph = SchemaGraph(parse_json(data, _MAX_SCHEMA_DEPTH))
        graph = SchemaGraph(runnable(graph.root.keywords))
        spend(compiling_cost(graph))
        graph.validator()
    except InputProblem as error:
        raise ConfigError(f"its {which} schema cannot be used. {error}") from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ConfigError(f"its {which} schema is not valid: {_why_invalid(graph, error)}") from None
    return graph


def _why_invalid(graph: SchemaGraph, error: Exception) -> str:
    # Compiling checks a schema against its draft too, fifty times as fast. jsonschema is asked only to say why.
    spend(math.inf)
    import jsonschema

    schema = graph.root.keywords
    draft = jsonschema.Draft202012Validator
    known = jsonschema.validators.validator_for(schema, draft) if isinstance(schema.get("$schema"), str) else draft
    if found := jsonschema.exceptions.best_match(known(known.META_SCHEMA).iter_errors(schema)):
        return f"at {json_path(found.absolute_path)}, {clipped(found.message, 300)}."
    cause = clipped(str(error).partition("\n")[0], 300).rstrip(".")
    if isinstance(error, jsonschema_rs.ValidationError) and error.instance_path:
        return f"at {json_path(error.instance_path)}, {cause}."
    return f"{cause}. A $ref must point into the schema itself; nothing is fetched."


def _check_template(option: str, template: Any, graph: SchemaGraph) -> None:
    example = f'{option}="order:{{order_id}}"'
    if not isinstance(template, str) or not 1 <= len(template) <= _MAX_TEMPLATE_CHARS:
        raise ConfigError(f"{option}= must be a text of 1 to {_MAX_TEMPLATE_CHARS} characters, such as {example}.")
    try:
        fields = template_fields(template)
    except ValueError as error:
        raise ConfigError(f"{option}={template!r} is malformed ({error}). Write it like {example}.") from None
    if option == "once" and not fields:
        raise ConfigError(f"once={template!r} names no input field, so only one call could ever run. Write {example}.")
    for field in fields:
        if not names_sender(field) and not _may_hold_text_or_number(graph, graph.root, field.split(".")):
            names = clipped(", ".join(graph.root.keywords.get("properties", ())) or "none", 300)
            raise ConfigError(
                f"{option}={template!r} names {field!r}, which is not a text or number field of its input "
                f"(parameters: {names}), nor ctx.principal, ctx.session or ctx.claims.NAME."
            )


def _may_hold_text_or_number(graph: SchemaGraph, place: Place, steps: list[str]) -> bool:
    forms = graph.along(place, "allOf", "anyOf", "oneOf")
    spend(200 * len(forms))
    types = {name for form in forms for name in form.types}
    if not steps:
        return not types or not types <= {"object", "array", "null"}
    if types and "object" not in types:
        return False
    step, *rest = steps
    if declaring := [form for form in forms if step in form.keywords.get("properties", ())]:
        return any(_may_hold_text_or_number(graph, form.at("properties", step), rest) for form in declaring)
    closed = any(form.keywords.get("additionalProperties") is False for form in forms)
    return not closed or any("patternProperties" in form.keywords for form in forms)
