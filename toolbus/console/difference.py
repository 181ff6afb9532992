"""Two JSON values as one text, with the lines that differ marked."""

from difflib import SequenceMatcher
from itertools import takewhile
from typing import Literal, NamedTuple

import msgspec
from markupsafe import Markup

from toolbus.console.exact import ExactJson
from toolbus_contracts.settings import KIB

# Matching lines up takes time with the square of their number, or worse. A longer stretch is marked as a whole.
_MAX_MATCHED_LINES = 300
_MAX_INDENTED_BYTES = 16 * KIB


class Line(NamedTuple):
    """`change` is the HTML element that marks the line."""

    change: Literal["span", "del", "ins"]
    html: Markup


class Difference:
    """`lines` has every line of both values. Nothing is left out, so that an approver reads the whole input."""

    def __init__(self, before: bytes, after: bytes) -> None:
        shown_before, shown_after = ExactJson(before), ExactJson(after)
        old, new = str(shown_before.html).split("\n"), str(shown_after.html).split("\n")
        self.warnings = sorted({*shown_before.warnings, *shown_after.warnings})
        self.changed = old != new
        self.lines: list[Line] = []
        head = _in_common(old, new)
        tail = _in_common(old[head:][::-1], new[head:][::-1])
        self._add("span", old[:head])
        self._match(old[head : len(old) - tail], new[head : len(new) - tail])
        self._add("span", old[len(old) - tail :])

    def _match(self, old: list[str], new: list[str]) -> None:
        if max(len(old), len(new)) > _MAX_MATCHED_LINES:
            self._add("del", old)
            self._add("ins", new)
            return
        for kind, old_from, old_to, new_from, new_to in SequenceMatcher(None, old, new).get_opcodes():
            self._add("span" if kind == "equal" else "del", old[old_from:old_to])
            self._add("ins", [] if kind == "equal" else new[new_from:new_to])

    def _add(self, change: Literal["span", "del", "ins"], lines: list[str]) -> None:
        self.lines += [Line(change, Markup(each)) for each in lines]


def _in_common(old: list[str], new: list[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))


def indented(data: bytes) -> str:
    """JSON to edit, with every digit kept. A large value stays on one line, so that it still fits a form."""
    return (msgspec.json.format(data, indent=2) if len(data) <= _MAX_INDENTED_BYTES else data).decode()
