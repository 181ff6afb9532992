"""What a schema can cost at worst, in the steps of `effort`. It is worked out without compiling anything."""

import math
import re
from typing import Any

from toolbus_contracts.inputs import to_json
from toolbus_contracts.schema.graph import Place, SchemaGraph

# Look-around and back references need backtracking, whose time no size bounds.
_BACKTRACKS = re.compile(r"\(\?(?!:|P?<[^=!]|[a-z]+[:)])|\\[1-9kg]|[*+?}]\+")
_COUNTED = re.compile(r"(\)?)\{\s*(\d{0,9})\s*,?\s*(\d{0,9})\s*\}")
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_ONE_OF_THE_PARTS = ("properties", "additionalProperties", "items", "prefixItems", "additionalItems")
_ANY_PART = ("patternProperties", "propertyNames", "contains", "unevaluatedProperties", "unevaluatedItems")
_WEIGHTS = {"uniqueItems": 200, "multipleOf": 200, "format": 20, "contentMediaType": 40}
_DEEPEST = 60


def walking_cost(schema: bytes) -> float:
    """The steps to walk a schema in Python, as the other functions here do."""
    return 400 * schema.count(b"{") + 3 * len(schema)


def compiling_cost(graph: SchemaGraph) -> float:
    """The steps to compile a schema."""
    return sum(50 + sum(map(_compiling_cost, _patterns(place))) for place in graph.places())


def checking_cost(graph: SchemaGraph) -> float:
    """The steps to check a value and fill in its defaults, for each unit of its size. Infinite if it has no bound."""
    known: dict[str, float] = {}

    def cost(place: Place, depth: int) -> float:
        if place.pointer not in known:
            # Met again on the way down, it is recursive, and each level may double the work.
            known[place.pointer] = math.inf
            if depth < _DEEPEST:
                known[place.pointer] = worked_out(place, depth + 1)
        return known[place.pointer]

    def worked_out(place: Place, depth: int) -> float:
        keywords = place.keywords
        target = graph.target(place)
        if "$dynamicRef" in keywords or "$recursiveRef" in keywords or ("$ref" in keywords and target is None):
            return math.inf

        def costs(holders: tuple[str, ...]) -> list[float]:
            return [cost(child, depth) for holder in holders if holder in keywords for child in place.each(holder)]

        same = sum(costs(_SAME_VALUE)) + (cost(target, depth) if target else 0)
        if "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords:
            same *= 4
        defaults = sum(
            (1 + len(to_json(form.keywords["default"])) / 4) * cost(child, depth)
            for child in place.each("properties")
            for form in graph.along(child, "allOf")
            if "default" in form.keywords
        )
        return _own_cost(place) + same + max(costs(_ONE_OF_THE_PARTS), default=0) + sum(costs(_ANY_PART)) + defaults

    return cost(graph.root, 0)


def _own_cost(place: Place) -> float:
    keywords = place.keywords
    listed = sum(len(each) for each in map(keywords.get, ("enum", "required")) if isinstance(each, list))
    patterns = sum(math.inf if _BACKTRACKS.search(each) else 4 * _states(each) for each in _patterns(place))
    return 2 + listed / 4 + patterns + sum(_WEIGHTS.get(keyword, 0) for keyword in keywords)


def _patterns(place: Place) -> list[str]:
    by_name: Any = place.keywords.get("patternProperties")
    stated = [place.keywords.get("pattern"), *(by_name if isinstance(by_name, dict) else ())]
    return [each for each in stated if isinstance(each, str)]


def _states(pattern: str) -> float:
    """At least the number of states of a pattern's automaton."""
    states, repeats = float(len(pattern)), 1.0
    for of_group, least, most in _COUNTED.findall(pattern):
        count = max(int(least or 1), int(most or 1), 1)
        if of_group:
            repeats *= count
        else:
            states += count
    return states * repeats


def _compiling_cost(pattern: str) -> float:
    # A Unicode class is hundreds of ranges.
    return 2000 + _states(pattern) * (2000 if "\\p" in pattern.lower() else 100)
