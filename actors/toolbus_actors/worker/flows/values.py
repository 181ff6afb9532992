"""The values of steps and signals: running a step's function, and the way of its value to JSON and back."""

import asyncio
import datetime
import decimal
import functools
import inspect
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread
import msgspec

from toolbus_actors.worker.tools import signatures
from toolbus_actors.worker.tools.annotations import Decode, SchemaBuilder, decoder_of
from toolbus_actors.worker.tools.declared_fields import DeclaredFields
from toolbus_contracts.inputs import InputProblem, parse_json
from toolbus_contracts.settings import Settings

T = TypeVar("T")

# What `uuid.uuid4`, `datetime.now` and their like return, with no annotation to say so.
_KNOWN_TYPES: dict[str, type] = {
    kind.__name__: kind
    for kind in (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, decimal.Decimal, bytes)
}

# The name of the step whose function is running.
inside_step: ContextVar[str | None] = ContextVar("inside_step", default=None)


class StepRunner:
    """A flow takes no slot once it has begun to wait, so this is what bounds the work of its steps."""

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.threads = anyio.CapacityLimiter(concurrency)
        self._slots = asyncio.Semaphore(concurrency)

    async def run(self, name: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        token = inside_step.set(name)
        try:
            async with self._slots:
                if signatures.is_async(fn):
                    return await fn(*args)
                value = await anyio.to_thread.run_sync(fn, *args, abandon_on_cancel=True, limiter=self.threads)
                return await value if inspect.isawaitable(value) else value
        finally:
            inside_step.reset(token)


def to_record(name: str, fn: Callable[..., Any], value: Any, settings: Settings) -> tuple[msgspec.Raw, str | None]:
    """The value's JSON, and the name of its type if that is a known one. Raises ValueError if it cannot be recorded."""
    value_type = type(value).__name__ if type(value) in _KNOWN_TYPES.values() else None
    try:
        data = _declared(fn, _fields, _UNDECLARED).written(value)
        if len(data) > settings.max_output_bytes:
            raise InputProblem(
                f"It has {len(data):,} bytes, and the limit is {settings.max_output_bytes:,}. Store it as an artifact."
            )
        parse_json(data, settings.max_depth)
        from_record(fn, msgspec.Raw(data), value_type)
    except InputProblem as problem:
        raise ValueError(f"The value of the step {name!r} cannot be recorded. {problem}") from None
    return msgspec.Raw(data), value_type


def from_record(fn: Callable[..., Any], data: msgspec.Raw, value_type: str | None) -> Any:
    if value_type in _KNOWN_TYPES:
        return msgspec.json.decode(data, type=_KNOWN_TYPES[value_type])
    plain: Decode = msgspec.json.decode
    return _declared(fn, _decoder, plain)(bytes(data))


def _declared(fn: Callable[..., Any], make: Callable[[Any], T], otherwise: T) -> T:
    """What `make` gives for the function's return type."""
    try:
        return otherwise if (returns := signatures.return_type(fn)) is Any else make(returns)
    except (NameError, TypeError):
        # A type that only a type checker knows, or that has no JSON form of its own.
        return otherwise


def _cached(make: Callable[[Any], T]) -> Callable[[Any], T]:
    """By annotation. One may have no hash, as `Annotated` with a dict has none."""
    remembering = functools.lru_cache(maxsize=1024)(make)

    def get(annotation: Any) -> T:
        try:
            hash(annotation)
        except TypeError:
            return make(annotation)
        return remembering(annotation)

    return get


@_cached
def _decoder(annotation: Any) -> Decode:
    return decoder_of(annotation, "value")


_fields = _cached(DeclaredFields)
_UNDECLARED = DeclaredFields()


class SignalType(NamedTuple):
    schema: dict[str, Any] | None
    decode: Decode


@_cached
def signal_type(annotation: Any) -> SignalType:
    if annotation is Any:
        return SignalType(None, msgspec.json.decode)
    builder = SchemaBuilder(output=False)
    return SignalType(builder.finish(builder.schema_of(annotation)), _decoder(annotation))
