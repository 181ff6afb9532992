"""Holding a policy file against the tools that a bus has, to find the rules that cannot work."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from toolbus.policy_review.typecheck import type_problems
from toolbus_actors.authorizer.rules import Rules
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.tools import ToolSpec


class Flaw(NamedTuple):
    """Why a rule or limit cannot work on a tool."""

    rule: str
    tool: str
    why: str


def flaws(rules: Rules, tools: Mapping[str, ToolSpec]) -> Iterator[Flaw]:
    """Each operation that a tool's types do not allow, and each field that none of a rule's tools has."""
    shapes = {name: Schema(spec.input_schema, lazy=True).shape for name, spec in tools.items()}
    for label, patterns, expression in rules.expressions:
        if "input" not in expression.names:
            continue
        names = [name for name in tools if any(fnmatchcase(name, pattern) for pattern in patterns)]
        found = {name: type_problems(expression, shapes[name]) for name in names}
        for name, (problems, missing) in found.items():
            yield from (Flaw(label, name, problem) for problem in problems)
            for field in sorted(missing):
                # `has()` is how one rule serves tools with different fields.
                if _tests_for(expression.source, field) and any(field not in each for _, each in found.values()):
                    continue
                hint = "".join(f"; did you mean {each!r}?" for each in get_close_matches(field, shapes[name].names, 1))
                yield Flaw(label, name, f"its input has no field {field!r}{hint}")


def _tests_for(source: str, field: str) -> bool:
    """Whether it asks for the field, or for the tool, before it reads the field."""
    return re.search(rf"""\bhas\s*\([^()]*\b{field}\b|["']{field}["']\s+in\b|\b(tool|effect)\b""", source) is not None
