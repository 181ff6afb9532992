"""Putting text that others wrote on a terminal, so that it stays text."""

import json
import sys
from typing import Any


def one_line(text: object) -> str:
    """Control codes, line breaks, and invisible or direction-changing characters are shown as escapes."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def block(text: str, indent: str = "    ") -> str:
    """Keeps line breaks. Later lines are indented, so that none can pass for a line of our own."""
    return f"\n{indent}".join(map(one_line, text.rstrip("\n").split("\n")))


def as_json(value: Any, indent: int | None = None) -> str:
    """Valid JSON for the same value, with every unprintable character escaped."""
    return printable_json(json.dumps(value, ensure_ascii=False, indent=indent))


def printable_json(text: str) -> str:
    """`text` is JSON whose only white space outside strings is spaces and line feeds."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c == "\n" or c.isprintable() else json.dumps(c)[1:-1] for c in text)


def note(text: str) -> None:
    """A line for the person at the terminal, kept out of what a pipe reads."""
    print(one_line(text), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    note("toolbus: " + " ".join(text.split("\n")))
