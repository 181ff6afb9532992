"""A model's input as an app's own functions get it, without letting its check stall the app's event loop."""

import pickle
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import anyio
import msgspec

from toolbus_actors.runtime.checks import Unfinished, check_alone
from toolbus_contracts.effort import reading
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.tools import ToolSpec


class Arguments(NamedTuple):
    """The input of one call. `may_be_valid` is false only if the bus is sure to refuse it."""

    spec: ToolSpec
    pickled: bytes
    may_be_valid: Callable[[], Awaitable[bool]]

    def copy(self) -> dict[str, Any]:
        """Each function gets its own, which it may change."""
        input: dict[str, Any] = pickle.loads(self.pickled)
        return input


class ArgumentChecks:
    """Checks inputs against their tools' schemas, one at a time, each within `seconds` of processor time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._schemas: dict[str, Schema] = {}
        self._turn = anyio.Lock(fast_acquire=True)

    async def with_defaults(self, spec: ToolSpec, input: dict[str, Any]) -> Arguments | Unfinished:
        """The input as the tool will get it. An invalid one stays as it is."""
        # With nothing to fill in, a check is needed only if a function raises.
        checked = await self._check(spec, input) if self._schema(spec).changes_input else None
        if isinstance(checked, Unfinished):
            return checked

        async def may_be_valid() -> bool:
            return checked is not None or await self._check(spec, input) is not None

        return Arguments(spec, pickle.dumps(input if checked is None else checked), may_be_valid)

    def _schema(self, spec: ToolSpec) -> Schema:
        if spec.name not in self._schemas:
            self._schemas[spec.name] = Schema(spec.input_schema, lazy=True)
        return self._schemas[spec.name]

    async def _check(self, spec: ToolSpec, arguments: dict[str, Any]) -> dict[str, Any] | Unfinished | None:
        async with self._turn:
            return await check_alone(partial(_filled_if_valid, self._schema(spec), to_json(arguments)), self._seconds)


def _filled_if_valid(schema: Schema, data: bytes) -> dict[str, Any] | None:
    reading(data)
    value = msgspec.json.decode(data)
    try:
        return None if schema.problem(value) else schema.with_defaults(value)
    except InputProblem:
        return None
