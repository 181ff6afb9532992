"""The form that a question's schema gives, and the answer that a filled form gives."""

from decimal import Decimal

import pytest

from toolbus.console.questions import Question
from toolbus_actors.worker.flows.values import signal_type
from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.inputs import InputProblem

MAYBE_NUMBER = {"anyOf": [{"type": "number"}, {"type": "null"}]}
CIRCLE = {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}}


def question(schema):
    return Question(WaitingFor(kind="signal", call_id="1", schema=schema))


@pytest.mark.parametrize(
    ("schema", "kind", "typed", "answer"),
    [
        ({"type": "string"}, "text", " 12 ", " 12 "),
        ({"type": "integer"}, "integer", "9007199254740993", 9007199254740993),
        (signal_type(Decimal)[0], "text", "1.123456789012345670", "1.123456789012345670"),
        (signal_type(Decimal | None)[0], "text", "10.10", "10.10"),
        ({"type": "boolean"}, "choice", "false", False),
        ({"enum": [1, "1"]}, "choice", '"1"', "1"),
        (MAYBE_NUMBER, "number", "", None),
        ({"type": "array"}, "json", '\ufeff["a",\r\n "b"]', ["a", "b"]),
        (None, "json", "null", None),
        (CIRCLE, "json", "1", 1),
        ({"properties": {"a": MAYBE_NUMBER, "b": True}, "required": ["a"]}, "number", "", {"a": None}),
    ],
)
def test_each_type_gets_its_control_and_keeps_its_value(schema, kind, typed, answer):
    asked = question(schema)
    assert (asked.fields[0].kind, asked.read({"field-0": typed} if typed else {})) == (kind, answer)


@pytest.mark.parametrize("typed", ["12,50", "1,200", "NaN", "$5"])
def test_a_number_is_never_guessed(typed):
    with pytest.raises(InputProblem, match="Answer: write a number"):
        question({"type": "number"}).read({"field-0": typed})
