"""CEL expressions over a call: a rule's `when`, and those that give other values."""

import re
from typing import Any

import msgspec

from toolbus_contracts.effort import reading, spend
from toolbus_contracts.expressions.expression import Expression, ExpressionFailed
from toolbus_contracts.policy import Question
from toolbus_contracts.schema.checking import Schema

# Fields of a Question, each with its CEL type. `dyn` is for those that may be null.
VARIABLES = {
    **dict.fromkeys(("app", "principal", "session", "tool", "effect"), "string"),
    **dict.fromkeys(("input", "claims"), "map<string,dyn>"),
    **dict.fromkeys(("provenance", "component", "parent", "estimate"), "dyn"),
    "needs_approval": "bool",
}
_USE_OF_INPUT = re.compile(r"\binput\b(?:\.(\w+)\b(?!\s*(?:\(|//)))?")

_split_input = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Variables:
    """A question as expressions see it.

    `schema` is the tool's input schema. The bus keeps `90.0` as `90`, and only the schema says that it is a double.
    """

    def __init__(self, question: Question, schema: Schema | None = None) -> None:
        self._question = question
        self._schema = schema
        self._fields: dict[str, msgspec.Raw] = {}
        self._typed: dict[str, Any] = {}

    def input(self, fields: frozenset[str] | None) -> dict[str, Any]:
        """These fields of the input, or all. The input may be large, so the others are not decoded."""
        if fields is None:
            reading(bytes(self._question.input))
        if not self._fields:
            spend(len(self._question.input))
            self._fields = _split_input(self._question.input)
        return {
            name: self._field(name) for name in (self._fields if fields is None else fields) if name in self._fields
        }

    def get(self, name: str) -> Any:
        """Any other variable."""
        value = getattr(self._question, name)
        return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value

    def _field(self, name: str) -> Any:
        if self._schema is None:
            return self._fields[name]
        if name not in self._typed:
            reading(data := bytes(self._fields[name]))
            try:
                self._typed[name] = self._schema.shape.field(name).with_doubles(msgspec.json.decode(data))
            except OverflowError:
                raise ExpressionFailed(f"a number in {name[:100]!r} is too large for a double") from None
        return self._typed[name]


class CallExpression(Expression):
    """An expression over a call, with a value of any type. Raises ValueError if it could never be evaluated."""

    def __init__(self, source: str) -> None:
        super().__init__(source, VARIABLES)
        # Any use but `input.field` needs the whole input.
        fields = frozenset(_USE_OF_INPUT.findall(source))
        self._input_fields = None if "" in fields else fields

    def value(self, variables: Variables) -> Any:
        """Raises ExpressionFailed."""
        values = {
            name: variables.input(self._input_fields) if name == "input" else variables.get(name) for name in self.names
        }
        return self.evaluate(values)


class Condition(CallExpression):
    """An expression over a call that gives true or false."""

    def holds(self, variables: Variables) -> bool:
        """Raises ExpressionFailed."""
        answer = self.value(variables)
        if not isinstance(answer, bool):
            raise ExpressionFailed(f"it gave a value of type {type(answer).__name__}, not true or false")
        return answer
