"""Compiling a CEL expression, and evaluating it over plain JSON values."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from toolbus_contracts.effort import reading, spend

ARITHMETIC_HINT = "CEL does no arithmetic between an int and a double, so write 2.0 for 2, or use double()"

# Each of these can multiply the work by the size of the values.
_MULTIPLIES = re.compile(r"\b(?:all|exists|exists_one|filter|map|replace|join|split|indexOf|lastIndexOf|contains)\s*\(")
# A pattern or format that is not written out may come from the caller, and be costly however short it is.
_UNBOUNDED = re.compile(r"""\bmatches\b(?!\(r?(?:"[^"]*"|'[^']*')\))|\bformat\s*\(""")
_STEPS_PER_OPERATION = 4
_NUL = re.compile(rb"(?<!\\)(?:\\\\)*\\u0000")
_UNDECLARED = re.compile(r"undeclared reference to '(\w+)")
_MISSING_KEY = re.compile(r'Key not found in map : "?(.*?)"?$')


class ExpressionFailed(Exception):
    """An expression gave no value, or not one of the kind that is needed."""


class Expression:
    """A compiled CEL expression. `variables` has each name that it may use, with a CEL type such as "dyn".

    Raises ValueError, with the cause in one line, if it could never be evaluated.
    """

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        # Slow to import, and most processes have no expressions.
        from toolbus_contracts.expressions import library

        env = _environment(frozenset(variables.items()))
        for where, what in library.complaints(env, source):
            if not (unknown := _UNDECLARED.match(what)):
                raise ValueError(f"is not valid CEL ({where}: {what.partition(' expecting ')[0]})")
            if re.search(rf"\b{unknown[1]}\s*\(", source):
                raise ValueError(f"calls the unknown function {unknown[1]!r}")
            raise ValueError(f"names the unknown variable {unknown[1]!r}; it can use {', '.join(variables)}")
        self.source = source
        self.variables = variables
        self.names = frozenset(re.findall(r"\w+", source)).intersection(variables)
        self._program = env.compile(source, disable_check=True)
        self._error_type = library.Type.ERROR
        self._degree = min(1 + len(_MULTIPLIES.findall(source)), 20)
        self._steps = math.inf if _UNBOUNDED.search(source) else _STEPS_PER_OPERATION * (1 + len(source) / 100)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Its value as plain Python. Raises ExpressionFailed. Any part of `values` may be a `msgspec.Raw`."""
        data = msgspec.json.encode(values)
        spend(self._steps * reading(data) ** self._degree)
        if b"\\u0000" in data and _NUL.search(data):
            # The library would cut the text there, and so judge something other than what the tool gets.
            raise ExpressionFailed("a text that it reads holds the character U+0000")
        try:
            answer = self._program.eval(data=msgspec.json.decode(data))
            if answer.type() != self._error_type:
                return answer.plain_value()
            cause = str(answer.value())
        except Exception as error:
            cause = str(error)
        raise ExpressionFailed(_in_plain_words(cause))


@cache
def _environment(variables: frozenset[tuple[str, str]]) -> Any:
    from toolbus_contracts.expressions import library

    return library.environment({name: library.Type(kind) for name, kind in variables})


def _in_plain_words(cause: str) -> str:
    if missing := _MISSING_KEY.search(cause):
        return f"there is no field {missing[1][:100]!r}; test for it with has()"
    if "bad_alloc" in cause:
        return "it needs too much memory"
    if "Iteration budget exceeded" in cause:
        return "it takes more than 10,000 steps through lists"
    cause = re.sub(r"^[A-Z_]+: ", "", cause)[:500]
    if re.search(r"\((?:double, u?int64|u?int64, double)\)", cause):
        return f"{cause}; {ARITHMETIC_HINT}"
    return cause
