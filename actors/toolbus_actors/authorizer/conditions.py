"""A rule's `when`: a CEL expression over a call."""

import re
from functools import cached_property
from typing import Any

import msgspec

from toolbus_contracts.policy import Question

VARIABLES = (
    *("app", "principal", "claims", "session", "tool", "effect"),
    *("provenance", "needs_approval", "component", "input"),
)
_TYPE_NAMES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}
_STANDARD_FUNCTIONS = {
    *("size", "contains", "startsWith", "endsWith", "matches"),
    *("bytes", "double", "dyn", "duration", "int", "string", "timestamp", "type", "uint"),
    *("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"),
    *("getHours", "getMinutes", "getSeconds", "getMilliseconds"),
}
_ADDED_FUNCTIONS = {"lowerAscii", "upperAscii", "trim", "split", "replace", "substring", "min", "max", "sum"}
_BOUND_BY_MACRO = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|filter|map)\s*\(\s*(\w+)")
_USE_OF_INPUT = re.compile(r"\binput\b(?:\.(\w+)\b(?!\s*(?:\(|//)))?")

_split_input = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Variables:
    """A question as conditions see it. The input may be large, so each field is decoded only when it is used."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self._decoded: dict[str, Any] = {}

    @cached_property
    def _fields(self) -> dict[str, msgspec.Raw]:
        return _split_input(self._question.input)

    def input(self, fields: frozenset[str] | None) -> dict[str, Any]:
        names = self._fields.keys() if fields is None else self._fields.keys() & fields
        for name in names - self._decoded.keys():
            self._decoded[name] = msgspec.json.decode(self._fields[name])
        return {name: self._decoded[name] for name in names}

    def get(self, name: str) -> Any:
        value = getattr(self._question, name)
        return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value


class ConditionFailed(Exception):
    """The condition gave neither true nor false."""


class Condition:
    """Raises ValueError, with the cause in one line, for an expression that could never be evaluated."""

    def __init__(self, source: str) -> None:
        # Slow to import, and most processes have no conditions.
        import cel

        self.source = source
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            found = re.search(r"ERROR: <input>:(\d+):(\d+): (.*)", str(error))
            cause = f"line {found[1]}, column {found[2]}: {found[3].partition(' expecting ')[0]}" if found else error
            raise ValueError(f"is not valid CEL ({cause})") from None
        names = set(self._program.variables())
        if unknown := names - {*VARIABLES, *_TYPE_NAMES, *_BOUND_BY_MACRO.findall(source)}:
            raise ValueError(f"names the unknown variable {min(unknown)!r}; it can use {', '.join(VARIABLES)}")
        functions = {name for name in self._program.functions() if name.isidentifier()}
        if unknown := functions - _STANDARD_FUNCTIONS - _ADDED_FUNCTIONS:
            raise ValueError(f"calls the unknown function {min(unknown)!r}")
        self._functions = {name: cel.stdlib.STDLIB_FUNCTIONS[name] for name in functions & _ADDED_FUNCTIONS}
        self._names = names.intersection(VARIABLES) - {"input"}
        self._uses_input = "input" in names
        # Any use but `input.field` needs the whole input.
        fields = frozenset(_USE_OF_INPUT.findall(source))
        self._input_fields = None if "" in fields else fields

    def holds(self, variables: Variables) -> bool:
        try:
            context = {name: variables.get(name) for name in self._names} | self._functions
            if self._uses_input:
                context["input"] = variables.input(self._input_fields)
            answer = self._program.execute(context)
        except KeyError as error:
            raise ConditionFailed(f"there is no field {error}; test for it with has()") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # A panic in the library's Rust is no Exception.
            raise ConditionFailed(f"{type(error).__name__}: {error}") from None
        if not isinstance(answer, bool):
            raise ConditionFailed(f"it gave a value of type {type(answer).__name__}, not true or false")
        return answer
