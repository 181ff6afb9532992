"""Saying what is wrong with a value, so that a model can fix it. No text here repeats the value.

jsonschema-rs says yes or no quickly, but to say why it collects every error under every alternative of an `anyOf`:
seconds for a long list, and exponential time for a recursive union. So this module follows yes and no down to one
subschema, and asks the library why only about that subschema's own rules.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from toolbus_contracts.schema.graph import Place, SchemaGraph

_MOST_LISTED = 20
# Rules that fail as a whole, with no one part to blame.
_WHOLE_RULES = ("not", "contains", "oneOf", "unevaluatedProperties", "unevaluatedItems", "patternProperties")
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", type(None): "null"}

Path = tuple[str | int, ...]


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def json_path(steps: Iterable[str | int]) -> str:
    def spell(step: str | int) -> str:
        if isinstance(step, str) and step.isidentifier():
            return "." + clipped(step, 64)
        return f"[{_shown(step)}]"

    return clipped("$" + "".join(map(spell, steps)), 300)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return clipped(text if text.isprintable() else json.dumps(value, default=str), 66)


def _listed(values: Sequence[Any]) -> str:
    shown = ", ".join(map(_shown, islice(values, _MOST_LISTED)))
    return shown if len(values) <= _MOST_LISTED else f"{shown} and {len(values) - _MOST_LISTED:,} more"


def describe(graph: SchemaGraph, place: Place, value: Any) -> str:
    """Why a value is not valid under a subschema."""
    path: Path = ()
    # A `$ref` may lead in a circle without going deeper into the value.
    tried: set[tuple[str, int]] = set()

    def first_broken(parts: Iterable[tuple[Place, Any, Path]]) -> tuple[Place, Any, Path] | None:
        for part, inner, steps in parts:
            if (part.pointer, len(path) + len(steps)) not in tried and not graph.allows(part, inner):
                return part, inner, steps
        return None

    while True:
        tried.add((place.pointer, len(path)))
        target = graph.target(place)
        broken = first_broken([(target, value, ())] if target else [])
        if not broken and (rule := _own_rule(graph, place, value)):
            break
        broken = broken or first_broken(_parts(graph, place, value))
        if not broken:
            rule = _remaining_rule(graph, place)
            break
        place, value, steps = broken
        path += steps
    return f"{json_path(path)}: {clipped(rule, 1500)}."


def _parts(graph: SchemaGraph, place: Place, value: Any) -> Iterator[tuple[Place, Any, Path]]:
    """Subschemas that must hold, each with the part of the value that it is about and the steps to that part."""
    keywords = place.keywords
    for part in place.each("allOf"):
        yield part, value, ()
    if isinstance(value, dict):
        others = place.at("additionalProperties")
        for name, inner in value.items():
            if name in keywords.get("properties", ()):
                yield place.at("properties", name), inner, (name,)
            elif others.keywords and "patternProperties" not in keywords:
                yield others, inner, (name,)
        for name in value.keys() & keywords.get("dependentSchemas", {}).keys():
            yield place.at("dependentSchemas", name), value, ()
    elif isinstance(value, list):
        first, rest = place.items()
        for index, inner in enumerate(value if rest else value[: len(first)]):
            yield first[index] if index < len(first) or not rest else rest, inner, (index,)
    if "if" in keywords and (outcome := "then" if graph.allows(place.at("if"), value) else "else") in keywords:
        yield place.at(outcome), value, ()
    for branches in (place.each("anyOf"), place.each("oneOf")):
        if not any(graph.allows(branch, value) for branch in branches):
            fitting = [branch for branch in branches if _has_type_for(graph, branch, value)]
            if fitting:
                yield min(fitting, key=lambda branch: _distance(graph, branch, value)), value, ()


def _has_type_for(graph: SchemaGraph, place: Place, value: Any) -> bool:
    kind = _JSON_TYPES.get(type(value), "number")
    types = graph.types(place)
    return not types or kind in types or (kind == "integer" and "number" in types)


def _distance(graph: SchemaGraph, branch: Place, value: Any) -> tuple[int, int]:
    """How far a value is from an alternative: first by its tags, then by the names that it lacks or adds."""
    wrong_tags = wrong_names = 0
    for form in graph.along(branch, "allOf") if isinstance(value, dict) else ():
        names = form.keywords.get("properties", {})
        for name in value.keys() & names.keys():
            field = form.at("properties", name)
            is_tag = "const" in field.keywords or len(field.keywords.get("enum", ())) == 1
            wrong_tags += is_tag and not graph.allows(field, value[name])
        wrong_names += sum(name not in value for name in form.keywords.get("required", ()))
        wrong_names += len(value.keys() - names.keys()) if names else 0
    return wrong_tags, wrong_names


def _own_rule(graph: SchemaGraph, place: Place, value: Any) -> str | None:
    try:
        graph.own_rules(place).validate(value)
    except ValidationError as error:
        keyword = error.schema_path[-1] if isinstance(error.kind, Kind.Custom) else error.kind.name
        return f"{_worded(error, place.keywords, value)} ({keyword})"
    if isinstance(value, dict) and "propertyNames" in place.keywords:
        names = place.at("propertyNames")
        for name in value:
            if not graph.allows(names, name):
                return f"the name {_shown(name)} is not allowed:{describe(graph, names, name)[2:-1]}"
    return None


def _worded(error: ValidationError, keywords: dict[str, Any], value: Any) -> str:
    match error.kind:
        case Kind.Required(name):
            missing = [other for other in keywords.get("required", []) if other not in value] or [name]
            return f"{_listed(missing)} {'is' if len(missing) == 1 else 'are'} missing"
        case Kind.AdditionalProperties(names):
            known = list(keywords.get("properties", ()))
            return f"unexpected {_listed(names)}" + (f"; the names allowed are {_listed(known)}" if known else "")
        case Kind.Type(types):
            return f"must be of type {' or '.join(types)}"
        case Kind.Enum(options):
            return f"must be one of {_listed(options)}"
        case Kind.Constant(expected):
            return f"must be {_shown(expected)}"
        case Kind.Pattern(pattern):
            example = f", such as {_shown(keywords['examples'][0])}" if keywords.get("examples") else ""
            return f"must match the pattern {clipped(pattern, 300)}{example}"
    return clipped(error.message, 400)


def _remaining_rule(graph: SchemaGraph, place: Place) -> str:
    if not place.keywords:
        return "no value is allowed here"
    rules = [rule for rule in _WHOLE_RULES if rule in place.keywords]
    if "anyOf" in place.keywords and not rules:
        types = {name: None for branch in place.each("anyOf") for name in graph.types(branch)}
        return f"must be of type {' or '.join(types)} (anyOf)" if types else "fits no alternative (anyOf)"
    if rules == ["oneOf"]:
        return "must fit exactly one of the alternatives (oneOf)"
    stated = clipped(json.dumps({rule: place.keywords[rule] for rule in rules or place.keywords}), 400)
    return f"breaks the rule {stated}"
