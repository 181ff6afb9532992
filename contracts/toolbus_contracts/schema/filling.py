"""Making an input what its tool will get: defaults filled in, and each decimal, UUID and key in one spelling."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import msgspec

from toolbus_contracts.inputs import InputProblem, parse_json, to_json
from toolbus_contracts.schema.errors import Path, json_path
from toolbus_contracts.schema.graph import Place, SchemaGraph
from toolbus_contracts.values.records import SAME_KEY
from toolbus_contracts.wire import MAX_MESSAGE_BYTES

DECIMAL_PATTERN = r"^-?[0-9]{1,40}(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,2})?$"
# Models write an amount as a number, and Python callers send a Decimal as a string.
DECIMAL_SCHEMA = {"type": ["number", "string"], "format": "decimal", "pattern": DECIMAL_PATTERN}
# The tool gets one UUID for either letter case, so policy, lanes and business ids must see one too.
UUID_SCHEMA = {"type": "string", "format": "uuid", "pattern": "^[0-9a-fA-F-]{36}$"}
# Likewise for "1e3" and "1000" as the keys of an object.
DECIMAL_KEY_SCHEMA = {"format": "decimal", "pattern": DECIMAL_PATTERN}
FLOAT_KEY_SCHEMA = {"format": "double", "pattern": r"^-?[0-9]{1,40}(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,3})?$"}
# Any decimal of this many digits comes back from a double as it went in.
_EXACT_DIGITS = 15
_DECIMAL = re.compile(DECIMAL_PATTERN)
_JSON_TYPES = {dict: "object", list: "array", str: "string", float: "number"}


def _is_decimal(place: Place) -> bool:
    return place.keywords.get("format") == "decimal" and {"number", "string"} <= set(place.types)


def _states(place: Place, schema: dict[str, str]) -> bool:
    return all(place.keywords.get(keyword) == rule for keyword, rule in schema.items())


def _decimal_key(text: str) -> str:
    whole, _, fraction = f"{Decimal(text) or 0:f}".partition(".")
    if not _DECIMAL.fullmatch(plain := f"{whole}.{fraction.rstrip('0')}".rstrip(".")):
        raise ValueError
    return plain


def _float_key(text: str) -> str:
    if math.isinf(number := float(text)):
        raise ValueError
    return repr(number or 0.0).removesuffix(".0")


def _key_spelling(place: Place) -> Callable[[str], str] | None:
    """How to spell the keys of an object. It raises ValueError for one that has too many digits."""
    if "propertyNames" not in place.keywords:
        return None
    spellings = ((UUID_SCHEMA, str.lower), (DECIMAL_KEY_SCHEMA, _decimal_key), (FLOAT_KEY_SCHEMA, _float_key))
    return next((spell for schema, spell in spellings if _states(place.at("propertyNames"), schema)), None)


def _fits_a_double(number: Decimal) -> bool:
    return len("".join(map(str, number.as_tuple().digits)).strip("0")) <= _EXACT_DIGITS


@dataclass(slots=True)
class _Step:
    """What one subschema does to a value. Subschemas that do nothing are left out."""

    decimal: bool = False
    uuid: bool = False
    spell_key: Callable[[str], str] | None = None
    defaults: dict[str, bytes] = field(default_factory=dict)
    also: list[str] = field(default_factory=list)
    # For each anyOf and oneOf: its alternatives, with the types that each allows.
    choices: list[list[tuple[str, set[str]]]] = field(default_factory=list)
    properties: dict[str, str] = field(default_factory=dict)
    declared: frozenset[str] = frozenset()
    other_properties: str | None = None
    first_items: list[str] = field(default_factory=list)
    other_items: str | None = None


class Filler:
    """The plan for one schema. Values must be valid under it, and are never changed in place."""

    def __init__(self, graph: SchemaGraph) -> None:
        self.graph = graph
        places = list(graph.places())
        self.has_decimals = any(map(_is_decimal, places))
        self._fitting: dict[str, bool] = {}
        busy = self._leading_to_work(places)
        self.steps = {place.pointer: self._plan(place, busy) for place in places if place.pointer in busy}

    def _leading_to_work(self, places: list[Place]) -> set[str]:
        pending = [
            each.pointer
            for each in places
            if "default" in each.keywords or _is_decimal(each) or _states(each, UUID_SCHEMA) or _key_spelling(each)
        ]
        if not pending:
            return set()
        parents = defaultdict(list)
        for place in places:
            for child in filter(None, [*place.children(), self.graph.target(place)]):
                parents[child.pointer].append(place.pointer)
        busy: set[str] = set()
        while pending:
            if (pointer := pending.pop()) not in busy:
                busy.add(pointer)
                pending.extend(parents[pointer])
        return busy

    def _plan(self, place: Place, busy: set[str]) -> _Step:
        def if_busy(child: Place | None) -> str | None:
            return child.pointer if child and child.pointer in busy else None

        names = place.keywords.get("properties", {})
        step = _Step(decimal=_is_decimal(place), uuid=_states(place, UUID_SCHEMA), declared=frozenset(names))
        step.spell_key = _key_spelling(place)
        for name in names:
            child = place.at("properties", name)
            if child.pointer not in busy:
                continue
            stated = self.graph.along(child, "allOf")
            if defaults := [each.keywords["default"] for each in stated if "default" in each.keywords]:
                step.defaults[name] = to_json(parse_json(to_json(defaults[0]), 100))
            step.properties[name] = child.pointer
        step.also = [
            each.pointer for each in [self.graph.target(place), *place.each("allOf")] if each and each.pointer in busy
        ]
        for branches in (place.each("anyOf"), place.each("oneOf")):
            if any(branch.pointer in busy for branch in branches):
                step.choices.append([(branch.pointer, self._types(branch)) for branch in branches])
        if "patternProperties" not in place.keywords:
            step.other_properties = if_busy(place.at("additionalProperties"))
        first, rest = place.items()
        step.first_items = [each.pointer for each in first]
        step.other_items = if_busy(rest)
        return step

    def _types(self, place: Place) -> set[str]:
        return set(self.graph.types(place) or _JSON_TYPES.values())

    def fits(self, pointer: str, default: bytes) -> bool:
        """JSON Schema lets a default break its own subschema, as `null` for a string often does."""
        if pointer not in self._fitting:
            self._fitting[pointer] = self.graph.validator(pointer).is_valid(msgspec.json.decode(default))
        return self._fitting[pointer]

    def filled(self, value: Any, *, defaults: bool = True, pointer: str = "") -> Any:
        return _Walk(self, defaults=defaults, exact=False).visit(pointer, value, ())

    def with_exact_decimals(self, value: Any) -> Any:
        """Decimal strings as Decimals, so that bounds hold for them too. Refuses a number that lost digits."""
        return _Walk(self, defaults=False, exact=True).visit("", value, ())


class _Walk:
    def __init__(self, filler: Filler, *, defaults: bool, exact: bool) -> None:
        self._steps = filler.steps
        self._graph = filler.graph
        self._fits = filler.fits
        self._defaults = defaults
        self._exact = exact
        self._room = MAX_MESSAGE_BYTES
        # The objects whose defaults are being filled in. Inside one of those, the same would go on without end.
        self._open: set[int] = set()

    def visit(self, pointer: str | None, value: Any, path: Path, applied: set[str] | None = None) -> Any:
        """`applied` holds the subschemas that this value has met, since `$ref`s may run in a circle."""
        if type(value) not in _JSON_TYPES or pointer is None or (step := self._steps.get(pointer)) is None:
            return value
        if step.also or step.choices:
            applied = applied or {pointer}
            for other in step.also + [self._choose(branches, value) for branches in step.choices]:
                if other not in applied:
                    applied.add(other)
                    value = self.visit(other, value, path, applied)
        if isinstance(value, dict):
            return self._object(step, value, path)
        if isinstance(value, list):
            return self._array(step, value, path)
        if step.uuid and isinstance(value, str) and value != value.lower():
            return value.lower()
        return self._decimal(value, path) if step.decimal else value

    def _choose(self, branches: list[tuple[str, set[str]]], value: Any) -> str:
        kind = _JSON_TYPES[type(value)]
        *rivals, last = [pointer for pointer, types in branches if kind in types] or [branches[0][0]]
        return next((pointer for pointer in rivals if self._graph.validator(pointer).is_valid(value)), last)

    def _object(self, step: _Step, value: dict[str, Any], path: Path) -> dict[str, Any]:
        if step.spell_key:
            try:
                spelled = {step.spell_key(name): part for name, part in value.items()}
            except ValueError:
                raise InputProblem(f"{json_path(path)}: one of its keys has too many digits.") from None
            if len(spelled) < len(value):
                raise InputProblem(f"{json_path(path)}: {SAME_KEY}.")
            value = value if spelled.keys() == value.keys() else spelled
        changes = {}
        if step.properties or step.other_properties:
            for name, old in value.items():
                pointer = step.properties.get(name) if name in step.declared else step.other_properties
                if pointer and (new := self.visit(pointer, old, (*path, name))) is not old:
                    changes[name] = new
        if self._defaults and id(step) not in self._open:
            self._open.add(id(step))
            for name, default in step.defaults.items():
                if name not in value and self._fits(owner := step.properties[name], default):
                    self._room -= len(name) + len(default) + 4
                    if self._room < 0:
                        raise InputProblem("The input is too large once its defaults are added.", "input-too-large")
                    changes[name] = self.visit(owner, msgspec.json.decode(default), (*path, name))
            self._open.remove(id(step))
        return value | changes if changes else value

    def _array(self, step: _Step, value: list[Any], path: Path) -> list[Any]:
        first = step.first_items
        if not (first or step.other_items):
            return value
        items = [
            self.visit(first[index] if index < len(first) else step.other_items, item, (*path, index))
            for index, item in enumerate(value)
        ]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items

    def _decimal(self, value: Any, path: Path) -> Any:
        if isinstance(value, float) and self._exact and not _fits_a_double(Decimal(repr(value))):
            rule = f"a number keeps only {_EXACT_DIGITS} digits; round it, or send it as a string"
            raise InputProblem(f"{json_path(path)}: {rule} (format).")
        if not isinstance(value, str) or not _DECIMAL.fullmatch(value):
            return value
        number = Decimal(value)
        if self._exact:
            return number
        if number == int(number):
            return int(number)
        # A longer one stays a string, which a policy cannot order against a number: it errs rather than passes.
        return float(number) if _fits_a_double(number) else value
