"""Finding one's way in a JSON Schema: its subschemas, its local `$ref`s, and the validators that run them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

import jsonschema_rs

from toolbus_contracts.schema.unique import UniqueItems

_HOLDS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_HOLDS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)

_OPTIONS: dict[str, Any] = {
    "offline": True,
    "validate_formats": True,
    "mask": "the value",
    "keywords": {"uniqueItems": UniqueItems},
    # Only a pattern with look-around or a back reference backtracks at all.
    "pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
}
_URI = "json-schema:///toolbus"
# For a document with no `$id`. Python joins relative references only to a scheme that it knows.
_BASE = "file:///toolbus/schema"


def _joined(base: str, address: str) -> str:
    return urljoin(base, address) if address else base


class Place(NamedTuple):
    """A subschema and its JSON Pointer. The schemas `true` and `false` read as having no keywords."""

    pointer: str
    keywords: dict[str, Any]

    def at(self, *steps: str | int) -> "Place":
        pointer = self.pointer
        value: Any = self.keywords
        for step in steps:
            pointer += "/" + str(step).replace("~", "~0").replace("/", "~1")
            if isinstance(value, list):
                value = value[int(step)] if str(step).isdecimal() and int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, dict) else None
        return Place(pointer, value if isinstance(value, dict) else {})

    def each(self, keyword: str) -> list["Place"]:
        """The subschemas that a keyword holds, be it one, a list or a table of them."""
        held = self.keywords.get(keyword)
        if isinstance(held, list):
            return [self.at(keyword, index) for index in range(len(held))]
        if not isinstance(held, dict):
            return []
        return [self.at(keyword, name) for name in held] if keyword in _HOLDS_BY_NAME else [self.at(keyword)]

    def children(self) -> list["Place"]:
        holders = (keyword for keyword in self.keywords if keyword in _HOLDS or keyword in _HOLDS_BY_NAME)
        return [child for keyword in holders for child in self.each(keyword)]

    def items(self) -> tuple[list["Place"], "Place | None"]:
        """The subschemas of an array's first items, and that of the rest."""
        before_2020 = isinstance(self.keywords.get("items"), list)
        first, rest = ("items", "additionalItems") if before_2020 else ("prefixItems", "items")
        return self.each(first), self.at(rest) if rest in self.keywords else None

    @property
    def types(self) -> list[str]:
        stated = self.keywords.get("type", [])
        return stated if isinstance(stated, list) else [stated]


class SchemaGraph:
    """One schema document."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.root = Place("", schema)
        self._validators: dict[str, jsonschema_rs.Validator] = {}
        self._own_rules: dict[str, jsonschema_rs.Validator] = {}

    def target(self, place: Place) -> Place | None:
        """Where a subschema's `$ref` leads, if it has one that leads into this document."""
        reference = place.keywords.get("$ref")
        if not isinstance(reference, str):
            return None
        bases, named = self._names
        address, _, fragment = reference.partition("#")
        base = _joined(bases.get(place.pointer, bases[""]), address)
        if fragment and not fragment.startswith("/"):
            return named.get(f"{base}#{fragment}")
        if base not in named:
            return None
        steps = unquote(fragment).split("/")[1:]
        found = named[base].at(*(step.replace("~1", "/").replace("~0", "~") for step in steps))
        return found if found.keywords else None

    @cached_property
    def _names(self) -> tuple[dict[str, str], dict[str, Place]]:
        """The base URI at each pointer, and the subschemas that an `$id` or an anchor names."""
        id_keyword = "id" if "draft-04" in str(self.root.keywords.get("$schema")) else "$id"
        bases, named = {}, {_BASE: self.root}
        pending = [(self.root, _BASE)]
        while pending:
            place, base = pending.pop()
            stated = place.keywords.get(id_keyword)
            address, _, old_anchor = stated.partition("#") if isinstance(stated, str) else ("", "", "")
            if address:
                base = _joined(base, address)
                named.setdefault(base, place)
            for anchor in filter(None, (old_anchor, *map(place.keywords.get, ("$anchor", "$dynamicAnchor")))):
                named[f"{base}#{anchor}"] = place
            bases[place.pointer] = base
            pending += [(child, base) for child in place.children()]
        return bases, named

    def along(self, place: Place, *keywords: str) -> list[Place]:
        """A subschema, and all that it leads to through `$ref` and these keywords."""
        found: dict[str, Place] = {}
        pending = [place]
        while pending:
            current = pending.pop()
            if current.pointer not in found:
                found[current.pointer] = current
                pending.extend(child for keyword in keywords for child in reversed(current.each(keyword)))
                if target := self.target(current):
                    pending.append(target)
        return list(found.values())

    def types(self, place: Place) -> list[str]:
        """The types that a subschema allows; empty if it does not say."""
        return next((each.types for each in self.along(place, "allOf") if each.types), [])

    def places(self) -> Iterator[Place]:
        seen: set[str] = set()
        pending = [self.root]
        while pending:
            place = pending.pop()
            if place.pointer not in seen:
                seen.add(place.pointer)
                yield place
                pending.extend(place.children())
                if target := self.target(place):
                    pending.append(target)

    def validator(self, pointer: str = "") -> jsonschema_rs.Validator:
        """Raises ValueError if the schema is invalid."""
        if pointer not in self._validators:
            self._validators[pointer] = (
                jsonschema_rs.validator_at(_URI, pointer, registry=self._registry, **_OPTIONS)
                if pointer
                else jsonschema_rs.validator_for(self.root.keywords, **_OPTIONS)
            )
        return self._validators[pointer]

    def allows(self, place: Place, value: Any) -> bool:
        return self.validator(place.pointer).is_valid(value)

    def own_rules(self, place: Place) -> jsonschema_rs.Validator:
        """Checks what a subschema says by itself, leaving out the subschemas that it holds or refers to."""
        if place.pointer not in self._own_rules:
            keywords = place.keywords
            own = {name: rule for name, rule in keywords.items() if name not in _HOLDS and not name.startswith("$")}
            own |= {name: {key: {} for key in keywords[name]} for name in _HOLDS_BY_NAME if name in own}
            own.pop("dependencies", None)
            if keywords.get("additionalProperties") is False:
                own["additionalProperties"] = False
            if "$schema" in self.root.keywords:
                own["$schema"] = self.root.keywords["$schema"]
            self._own_rules[place.pointer] = jsonschema_rs.validator_for(own, **_OPTIONS)
        return self._own_rules[place.pointer]

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        # A registry fetches what a schema refers to. Compiling offline first proves that there is nothing to fetch.
        self.validator()
        return jsonschema_rs.Registry([(_URI, self.root.keywords)])
