"""Writing a tool's numbers as its output schema declares them.

A database gives a Decimal where the tool says `float` or `int`, and the sum of no Decimals is the int 0. JSON has a
Decimal as text, so either would break the schema after the tool has done its work.
"""

import re
from decimal import Decimal
from typing import Any

import msgspec

from toolbus_contracts.inputs import to_json
from toolbus_contracts.schema.graph import Place, SchemaGraph
from toolbus_contracts.values.forms import simplified
from toolbus_contracts.values.records import with_pydantic_dumped

# How an output schema says Decimal.
DECIMAL_PATTERN = r"^-?[0-9]"
_NUMBER_AS_TEXT = re.compile(rb'"-?[0-9][0-9.E+-]*"')
_MOST_DIGITS = 300


class DeclaredNumbers:
    def __init__(self, schema: dict[str, Any] | None) -> None:
        self._graph = SchemaGraph(schema or {})
        stated = to_json(schema)
        self._has_numbers = b'"number"' in stated or b'"integer"' in stated
        self._has_decimals = to_json(DECIMAL_PATTERN) in stated
        self._forms: dict[str, list[Place]] = {}

    def mended(self, value: Any, data: bytes) -> bytes:
        """`data` is the value as JSON. No number changes its value, and text stays text."""
        if not (self._has_decimals or (self._has_numbers and _NUMBER_AS_TEXT.search(data))):
            return data
        # An iterator inside the value has been used up. It now gives nothing or, if it is a cursor, may raise.
        try:
            plain = msgspec.to_builtins(
                with_pydantic_dumped(value, simplified), enc_hook=simplified, builtin_types=[Decimal, msgspec.Raw]
            )
        except Exception:
            return data
        return to_json(self._fitted(plain, [self._graph.root])) if to_json(plain) == data else data

    def _fitted(self, value: Any, places: list[Place]) -> Any:
        if not places or value is None or isinstance(value, str | bool):
            return value
        forms = [form for place in places for form in self._forms_of(place)]
        if isinstance(value, dict):
            return {name: self._fitted(item, _fields(forms, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._fitted(item, _items(forms, index)) for index, item in enumerate(value)]
        types = {name for form in forms for name in form.types}
        if isinstance(value, Decimal) and "string" not in types and value.adjusted() < _MOST_DIGITS:
            if "number" in types:
                # The bus refuses a fraction that a double would lose, as in Decimal(1) / 3 * 3.
                return float(value) if value != int(value) and float(value).is_integer() else msgspec.Raw(str(value))
            return int(value) if "integer" in types and value == int(value) else value
        declared_decimal = any(form.keywords.get("pattern") == DECIMAL_PATTERN for form in forms)
        if isinstance(value, int | float) and declared_decimal and types.isdisjoint(("number", "integer")):
            return str(value)
        return value

    def _forms_of(self, place: Place) -> list[Place]:
        if place.pointer not in self._forms:
            self._forms[place.pointer] = self._graph.along(place, "allOf", "anyOf", "oneOf")
        return self._forms[place.pointer]


def _fields(forms: list[Place], name: Any) -> list[Place]:
    return _distinct(
        [
            form.at("properties", name)
            if name in form.keywords.get("properties", ())
            else form.at("additionalProperties")
            for form in forms
        ]
    )


def _items(forms: list[Place], index: int) -> list[Place]:
    return _distinct([first[index] if index < len(first) else rest for first, rest in map(Place.items, forms)])


def _distinct(places: list[Place] | list[Place | None]) -> list[Place]:
    return list({place.pointer: place for place in places if place and place.keywords}.values())
