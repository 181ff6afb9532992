"""The CEL library, set up with the functions that a policy file may use."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from cel_expr_python import cel  # type: ignore[import-untyped]
from cel_expr_python.ext import ext_strings  # type: ignore[import-untyped]

Type = cel.Type

_ERROR = re.compile(r"ERROR: <input>:(-?\d+):(-?\d+): (.*?)(?: \[INVALID_ARGUMENT\])?$", re.MULTILINE)
# The spec lets any two numbers be compared, and so does the library when it evaluates. Only its checker objects.
_NUMBER = r"(?:wrapper\()?(?:int|uint|double)\)?"
_COMPARES_NUMBERS = re.compile(rf"'(?:_[<>]=?_|_[=!]=_|@in)' applied to '\({_NUMBER}, (?:list\()?{_NUMBER}\)?\)'")
_MOST_ARGUMENTS = 8


def _sum(items: list[Any]) -> Any:
    kinds = set(map(type, items))
    if not kinds <= {int, float}:
        raise TypeError("sum() takes numbers")
    return math.fsum(items) if float in kinds else sum(items)


def _over_items(name: str, function: Callable[[list[Any]], Any]) -> cel.FunctionDecl:
    """Declares `name(list)`, `list.name()` and `name(a, b, ...)`."""

    def call(*arguments: Any) -> Any:
        return function(arguments[0] if len(arguments) == 1 else list(arguments))

    overloads = [cel.Overload(f"{name}_list_{member}", Type.DYN, [Type.LIST], member, call) for member in (False, True)]
    for count in range(2, _MOST_ARGUMENTS + 1):
        overloads.append(cel.Overload(f"{name}_{count}", Type.DYN, [Type("any")] * count, False, call))
    return cel.FunctionDecl(name, overloads)


def environment(variables: Mapping[str, cel.Type], descriptor_pool: Any = None) -> cel.Env:
    """Where expressions over these variables are compiled."""
    functions = [_over_items("min", min), _over_items("max", max), _over_items("sum", _sum)]
    return cel.NewEnv(descriptor_pool, variables=variables, extensions=[ext_strings.ExtStrings()], functions=functions)


def complaints(env: cel.Env, source: str) -> list[tuple[str, str]]:
    """What the parser and the type checker find wrong with an expression, each as (where, what)."""
    try:
        env.compile(source)
    except RuntimeError as error:
        found = _ERROR.findall(str(error)) or [("1", "1", str(error).partition("\n")[0])]
        return [(f"line {line}, column {at}", what) for line, at, what in found if not _COMPARES_NUMBERS.search(what)]
    return []
