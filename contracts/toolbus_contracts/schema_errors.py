"""Saying what is wrong with a value, so that a model can fix it. No text here repeats the value."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from toolbus_contracts.schema_graph import SchemaGraph

_MOST_LISTED = 20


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


def _wrong_types(error: ValidationError, depth: int) -> list[str]:
    return error.kind.types if isinstance(error.kind, Kind.Type) and len(error.instance_path) == depth else []


def _nearest(branches: list[list[ValidationError]], depth: int) -> ValidationError | None:
    """The first error of the alternative that the value came closest to; None if it has the type of none."""

    def distance(errors: list[ValidationError]) -> tuple[bool, int]:
        wrong_tag = any(
            len(error.instance_path) == depth + 1
            and (
                isinstance(error.kind, Kind.Constant)
                or (isinstance(error.kind, Kind.Enum) and len(error.kind.options) == 1)
            )
            for error in errors
        )
        return wrong_tag, len(errors)

    plausible = [errors for errors in branches if errors and not any(_wrong_types(error, depth) for error in errors)]
    return min(plausible, key=distance)[0] if plausible else None


def _rule(error: ValidationError, graph: SchemaGraph) -> str:
    owner = graph.root.at(*error.schema_path[:-1]).keywords
    match error.kind:
        case Kind.Required(name):
            given = error.instance if isinstance(error.instance, dict) else {}
            missing = [other for other in owner.get("required", []) if other not in given]
            missing = missing if name in missing else [name]
            return f"{_listed(missing)} {'is' if len(missing) == 1 else 'are'} required"
        case Kind.AdditionalProperties(names) | Kind.UnevaluatedProperties(names):
            known = list(owner.get("properties", ()))
            return f"unexpected {_listed(names)}" + (f"; the names allowed are {_listed(known)}" if known else "")
        case Kind.FalseSchema() if error.schema_path[-1:] == ["additionalProperties"]:
            return "no names are allowed here"
        case Kind.FalseSchema():
            return "no value is allowed here"
        case Kind.Type(types):
            return f"must be of type {' or '.join(types)}"
        case Kind.Enum(options):
            return f"must be one of {_listed(options)}"
        case Kind.Constant(expected):
            return f"must be {_shown(expected)}"
        case Kind.Pattern(pattern):
            example = f", such as {_shown(owner['examples'][0])}" if owner.get("examples") else ""
            return f"must match the pattern {clipped(pattern, 300)}{example}"
        case Kind.PropertyNames(inner):
            return f"a name is not allowed: {_rule(inner, graph)}"
        case Kind.UnevaluatedItems():
            return "has more items than are allowed"
        case Kind.AnyOf(branches) | Kind.OneOfNotValid(branches):
            depth = len(error.instance_path)
            wanted = {name: None for errors in branches for each in errors for name in _wrong_types(each, depth)}
            return f"must be of type {' or '.join(wanted)}"
    return clipped(error.message, 400)


def describe(error: ValidationError, graph: SchemaGraph) -> str:
    while isinstance(kind := error.kind, Kind.AnyOf | Kind.OneOfNotValid) and (
        nearest := _nearest(kind.context, len(error.instance_path))
    ):
        error = nearest
    return f"{json_path(error.instance_path)}: {clipped(_rule(error, graph), 1200)} ({error.kind.name})."
