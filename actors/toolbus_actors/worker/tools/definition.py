"""Turning a function into a tool: its spec, and the way from an input to its arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import NoneType
from typing import Annotated, Any, NoReturn, get_args

import msgspec

from toolbus_actors.worker.context import Context
from toolbus_actors.worker.flows.flow import Flow
from toolbus_actors.worker.tools import retry, signatures
from toolbus_actors.worker.tools.annotations import (
    Decode,
    JsonSchema,
    SchemaBuilder,
    decoder_of,
    is_pydantic,
    json_default,
    without_markers,
)
from toolbus_actors.worker.tools.declared_fields import DeclaredFields
from toolbus_actors.worker.tools.options import ModelOutput, ToolOptions, check_names
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.schema.checking import Schema, allowing_defaults, as_input_schema, object_rooted
from toolbus_contracts.schema.numbers import DeclaredNumbers
from toolbus_contracts.tools import SESSION, Effect, ToolSpec

Bind = Callable[[bytes, Context], Callable[[], Any]]

_NEEDS_FLOW = "a flow needs a parameter of the type toolbus.Flow, through which it makes its steps."
_EMPTY = inspect.Parameter.empty
_split_input = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_input = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True)
class Tool:
    """`bind(input_json, ctx)` gives the call, ready to make. It raises InputProblem, and runs none of the tool."""

    spec: ToolSpec
    is_async: bool
    model_output: ModelOutput | None
    bind: Bind
    # If set, the worker starts without the tool when the bus refuses it, and this is told why.
    on_refused: Callable[[ConfigError], None] | None = field(default=None, kw_only=True)
    # The same tool, with its `reconcile` function in place of its own.
    reconcile: "Tool | None" = field(default=None, kw_only=True)
    fields: DeclaredFields = field(default=DeclaredFields(), kw_only=True)

    @functools.cached_property
    def numbers(self) -> DeclaredNumbers:
        return DeclaredNumbers(self.spec.output_schema)

    @functools.cached_property
    def fields_for_model(self) -> DeclaredFields:
        return self.fields.through(self.model_output) if self.model_output else self.fields


def tool_from_function(fn: Callable[..., Any], options: ToolOptions, *, flow: bool = False) -> Tool:
    """A tool whose schemas come from the function's annotations."""
    name = _name_of(fn, options)
    with _about(name):
        signature = _signature_of(fn)
        parameters = _Parameters(fn, signature, signatures.docstring_of(fn).arguments)
        if parameters.takes_flow != flow:
            raise ConfigError(_NEEDS_FLOW if flow else "it takes a toolbus.Flow, so use @worker.flow.")
        output_schema, fields = _output(fn, signature.return_annotation)
        return _tool(fn, name, options, parameters.schema, output_schema, parameters.bind, fields)


def tool_from_schema(
    fn: Callable[..., Any], input_schema: JsonSchema, output_schema: JsonSchema | None, options: ToolOptions
) -> Tool:
    """A tool with raw JSON Schemas, called as `fn(input, ctx)`."""
    name = _name_of(fn, options)
    with _about(name):
        bind = _raw_bind(fn, "with a raw schema, its function")
        return _tool(fn, name, options, input_schema, output_schema, bind, DeclaredFields())


def _raw_bind(fn: Callable[..., Any], what: str) -> Bind:
    """For a function that is called as `fn(input, ctx)`."""
    try:
        _signature_of(fn).bind("input", "ctx")
    except TypeError:
        raise ConfigError(f"{what} must take two arguments: (input, ctx).") from None

    def bind(input_json: bytes, ctx: Context) -> Callable[[], Any]:
        try:
            return functools.partial(fn, _decode_input(input_json), ctx)
        except msgspec.DecodeError as error:
            raise InputProblem("$: the input must be a JSON object.") from error

    return bind


def _tool(
    fn: Callable[..., Any],
    name: str,
    options: ToolOptions,
    input_schema: JsonSchema,
    output_schema: JsonSchema | None,
    bind: Bind,
    fields: DeclaredFields,
) -> Tool:
    """The one place where options are read, and get their defaults."""
    check_names(options)
    effect = _checked_effect(options.get("effect"))
    description = options.get("description")
    model_output = _checked_projection(options.get("model_output"))
    spec = ToolSpec(
        name=name,
        description=signatures.docstring_of(fn).description if description is None else description,
        effect=effect,
        input_schema=as_input_schema(_as_sent(input_schema)),
        output_schema=None if output_schema is None else _as_sent(output_schema),
        idempotent=options.get("idempotent", False),
        timeout=options.get("timeout"),
        lane=options.get("lane", None if effect == "read" else SESSION),
        once=options.get("once"),
        retry=retry.spec_of(options.get("retry")),
        projected=model_output is not None,
    )
    reconcile = None
    if (ask := options.get("reconcile")) is not None:
        if not callable(ask):
            raise ConfigError("reconcile= must be a function of (input, ctx).")
        reconcile = Tool(
            spec, signatures.is_async(ask), model_output, _raw_bind(ask, "its reconcile function"), fields=fields
        )
    return Tool(spec, signatures.is_async(fn), model_output, bind, reconcile=reconcile, fields=fields)


def _name_of(fn: Callable[..., Any], options: ToolOptions) -> str:
    if (name := options.get("name")) is not None:
        return name
    return signatures.name_of(fn) if callable(fn) else repr(fn)


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"Tool {name!r}: {error}") from None


@contextmanager
def _annotation_of(what: str) -> Iterator[None]:
    try:
        yield
    except NameError as error:
        raise ConfigError(f"the annotation of {what} cannot be read: {error}. Define it at module level.") from None
    except (TypeError, ValueError, AttributeError, SyntaxError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(f"the type of {what} is not supported: {cause}.") from None


def _signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):
        raise ConfigError("it must be a function, a method or a callable object.") from None
    if signatures.is_generator(fn):
        raise ConfigError("it is a generator. Return one value, and report steps with ctx.progress().")
    return signature


def _checked_effect(effect: Effect | None) -> Effect:
    if effect is None or effect not in get_args(Effect):
        wrong = "it states no effect" if effect is None else f"{effect!r} is not an effect"
        raise ConfigError(f'{wrong}. Write effect="read", effect="write" or effect="destructive".')
    return effect


def _checked_projection(model_output: ModelOutput | None) -> ModelOutput | None:
    if model_output is not None and (not callable(model_output) or signatures.is_async(model_output)):
        raise ConfigError("model_output= must be a plain function from the tool's output to what the model sees.")
    return model_output


def _as_sent(schema: Any) -> JsonSchema:
    """A copy that equals what the executor will decode, so that both compute the same version."""
    try:
        copy = msgspec.json.decode(to_json(schema))
    except InputProblem as error:
        raise ConfigError(f"its schema cannot be used. {error}") from None
    if isinstance(copy, bool):
        return {} if copy else {"not": {}}
    if not isinstance(copy, dict):
        raise ConfigError('a schema must be a dict, such as {"type": "object"}.')
    return object_rooted(copy)


def _output(fn: Callable[..., Any], annotation: Any) -> tuple[JsonSchema | None, DeclaredFields]:
    if annotation is _EMPTY:
        return None, DeclaredFields()
    with _annotation_of("its return value"):
        annotation = signatures.resolved(annotation, fn, {})
        if annotation in (Any, object, NoReturn) or repr(annotation).endswith(".Never"):
            return None, DeclaredFields()
        builder = SchemaBuilder(output=True)
        return allowing_defaults(builder.finish(builder.schema_of(annotation))), DeclaredFields(annotation)


class _Parameters:
    """A function's parameters, as a schema and as decoders."""

    def __init__(self, fn: Callable[..., Any], signature: inspect.Signature, descriptions: dict[str, str]) -> None:
        self._fn = fn
        self._builder = SchemaBuilder(output=False)
        self._decoders: dict[str, Decode] = {}
        self._properties: dict[str, JsonSchema] = {}
        self._required: list[str] = []
        self._contexts: list[str] = []
        self.takes_flow = False
        # Defaults that the function cannot supply by itself.
        self._fallbacks: dict[str, Callable[[], Any]] = {}
        self._positional: list[str] = []
        fixed = signatures.fixed_keywords(fn)
        for parameter in signature.parameters.values():
            if parameter.name not in fixed:
                with _annotation_of(f"parameter {parameter.name!r}"):
                    self._add(parameter, descriptions.get(parameter.name))
        self._needed = frozenset(self._required)
        root = {"type": "object", "properties": self._properties, "required": self._required}
        self.schema = self._builder.finish(root | {"additionalProperties": False})
        # An invalid schema is reported later, with its place.
        with suppress(ValueError):
            # The function would get this default, and policy would not see it.
            if misfit := Schema(self.schema, lazy=True).misfit_default():
                raise ConfigError(misfit)

    def _add(self, parameter: inspect.Parameter, description: str | None) -> None:
        name, default = parameter.name, parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            stars = "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
            raise ConfigError(f"{stars}{name} has no schema. Name each parameter, or use add_tool with a raw schema.")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self._positional.append(name)
        if parameter.annotation is _EMPTY and name != "ctx":
            raise ConfigError(f"parameter {name!r} has no annotation. Give it a type, as in `{name}: str`.")
        annotation = Context if parameter.annotation is _EMPTY else self._resolved(parameter.annotation)
        if without_markers(annotation) in (Context, Context | NoneType, Flow):
            self.takes_flow |= without_markers(annotation) is Flow
            self._contexts.append(name)
            return
        if is_pydantic(default) and hasattr(default, "is_required"):
            # As in `amount: int = Field(gt=0)`.
            annotation, field, default = Annotated[annotation, default], default, _EMPTY
            if not field.is_required():
                self._fallbacks[name] = functools.partial(field.get_default, call_default_factory=True)
                default = _EMPTY if field.default_factory else field.default
        elif default is not _EMPTY and name in self._positional:
            self._fallbacks[name] = lambda: default

        schema = self._properties[name] = self._builder.schema_of(annotation)
        self._decoders[name] = decoder_of(annotation, name, closed=True)
        if description:
            schema.setdefault("description", description)
        if default is _EMPTY and name not in self._fallbacks:
            self._required.append(name)
        elif default is not _EMPTY and (stated := json_default(default, annotation)) is not msgspec.NODEFAULT:
            schema["default"] = stated

    def _resolved(self, annotation: Any) -> Any:
        # These are often imported for type checkers only.
        if annotation in ("toolbus.Context", "toolbus.Context | None"):
            return Context
        if annotation == "toolbus.Flow":
            return Flow
        return signatures.resolved(annotation, self._fn, {"Context": Context, "Flow": Flow})

    def bind(self, input_json: bytes, ctx: Context) -> Callable[[], Any]:
        decoders = self._decoders
        try:
            given = _split_input(input_json)
            if not self._needed <= given.keys() <= decoders.keys():
                missing = [name for name in self._required if name not in given]
                unexpected = next((name[:64] for name in given if name not in decoders), "")
                raise InputProblem(f"$: {missing[0]!r} is required." if missing else f"$: unexpected {unexpected!r}.")
            arguments = {name: decoders[name](data) for name, data in given.items()}
            for name, fallback in self._fallbacks.items():
                if name not in arguments:
                    arguments[name] = fallback()
        except InputProblem:
            raise
        except Exception as error:
            # Validators and `__post_init__` may raise anything, and its text is for operators only.
            raise InputProblem("$: the tool does not accept this input.") from error
        for name in self._contexts:
            arguments[name] = ctx
        positional = [arguments.pop(name) for name in self._positional]
        return functools.partial(self._fn, *positional, **arguments)
