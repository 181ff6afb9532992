"""What a schema says of the types at each place in a value, whichever of its alternatives the value fits."""

from functools import cached_property
from typing import Any

from toolbus_contracts.effort import spend
from toolbus_contracts.schema.graph import Place, SchemaGraph

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else", "dependentSchemas", "dependencies")


class Shape:
    """All the subschemas that may apply to one place in a value."""

    def __init__(self, graph: SchemaGraph, places: list[Place], known: dict[frozenset[str], "Shape"]) -> None:
        self._graph, self._known = graph, known
        self.forms = list({form.pointer: form for each in places for form in graph.along(each, *_SAME_VALUE)}.values())
        spend(100 * len(self.forms))
        self.types = {name for form in self.forms for name in form.types}
        self.names = {name: None for form in self.forms for name in form.keywords.get("properties", ())}
        self._parts: dict[str | int | None, Shape] = {}

    @cached_property
    def tuple_length(self) -> int:
        """How many of a list's first items have a subschema of their own."""
        return max((len(form.items()[0]) for form in self.forms), default=0)

    def field(self, name: str | None) -> "Shape":
        """The shape of an object's field. None stands for any that is not declared."""
        key = name if name in self.names else None
        if key not in self._parts:
            places = []
            for form in self.forms:
                if key is not None and key in form.keywords.get("properties", ()):
                    places.append(form.at("properties", key))
                else:
                    for others in ("additionalProperties", "patternProperties", "unevaluatedProperties"):
                        places += form.each(others)
            self._parts[key] = self._of(places)
        return self._parts[key]

    def item(self, index: int) -> "Shape":
        """The shape of a list's item."""
        key = min(index, self.tuple_length)
        if key not in self._parts:
            places = []
            for form in self.forms:
                first, rest = form.items()
                places += [first[key]] if key < len(first) else [rest] if rest else form.each("unevaluatedItems")
            self._parts[key] = self._of(places)
        return self._parts[key]

    def _of(self, places: list[Place]) -> "Shape":
        key = frozenset(place.pointer for place in places)
        if key not in self._known:
            self._known[key] = Shape(self._graph, places, self._known)
        return self._known[key]

    def with_doubles(self, value: Any) -> Any:
        """The value with a float wherever the schema says `number`. Raises OverflowError for one that is too large."""
        kind = type(value)
        if kind is int:
            return float(value) if "number" in self.types else value
        if kind is dict and self.forms:
            return {name: self.field(name).with_doubles(part) for name, part in value.items()}
        if kind is list and self.forms:
            return [self.item(index).with_doubles(part) for index, part in enumerate(value)]
        return value
