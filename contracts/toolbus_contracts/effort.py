"""Telling, before each part of a check, whether it is sure to be quick.

A check is first tried on the event loop, with `quickly`. Each part of it says beforehand what it costs at worst, with
`reading` and `spend`. Once that is more than a few milliseconds they raise Costly, and the check is made again in a
process that can be stopped. Outside `quickly` they do nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import msgspec

T = TypeVar("T")

# A step is about 50 ns.
QUICK_STEPS = 200_000
# Parsing a value, copying it and walking it in Python, for each unit of its size.
_STEPS_TO_READ = 16


class Costly(BaseException):
    """This check may take long. It is no Exception, so that no check mistakes it for a fault in its input."""


class _Allowance(msgspec.Struct, gc=False):
    steps: float
    size: int = 1


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


def quickly(check: Callable[[], T], steps: int = QUICK_STEPS) -> T:
    """Make a check, or raise Costly."""
    token = _allowance.set(_Allowance(steps))
    try:
        return check()
    finally:
        _allowance.reset(token)


def reading(data: bytes) -> int:
    """Say that this JSON is about to be parsed and checked.

    Returns its size: at least the number of its values, and one more for each 32 bytes.
    """
    size = 1 + len(data) // 32
    if size * _STEPS_TO_READ <= QUICK_STEPS:
        size += len(data) - len(data.translate(None, b",[{"))
    if allowance := _allowance.get():
        if size > allowance.size:
            allowance.size = size
        allowance.steps -= size * _STEPS_TO_READ
        if allowance.steps < 0:
            raise Costly
    return size


def spend(steps: float = 0, *, per_value: float = 0) -> None:
    """Say what the next part may cost. `per_value` counts for each unit of the largest JSON that has been read."""
    if allowance := _allowance.get():
        allowance.steps -= steps + per_value * allowance.size
        if allowance.steps < 0:
            raise Costly
