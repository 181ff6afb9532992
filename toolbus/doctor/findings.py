"""What a check gives."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    # With a problem, the bus cannot serve calls, or cannot keep its promises.
    level: Literal["ok", "warning", "problem"]
    check: str
    found: str
    advice: str | None = None


def ok(check: str, found: str) -> Finding:
    return Finding("ok", check, found)


def warning(check: str, found: str, advice: str) -> Finding:
    return Finding("warning", check, found, advice)


def problem(check: str, found: str, advice: str) -> Finding:
    return Finding("problem", check, found, advice)


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
