"""Checks that every command's arguments get."""

import re
from typing import Any

import typer
from typer.core import TyperGroup

# A limit's `per` may well be an empty text.
_MAY_BE_EMPTY = ("per",)
# How the bus refuses a field of a request that is too long or too large.
_PAST_A_BOUND = re.compile(
    r"Expected `(?P<type>\w+)`(?: of length)? <= (?P<most>[\d.e+]+) - at `\$\S*\.(?P<field>\w+)\S*`"
)


def refuse_empty_values(command: Any) -> None:
    """A variable that is not set leaves an empty argument, which must not pass for the default or for this folder."""
    for parameter in command.params:
        if parameter.default != "" and parameter.name not in _MAY_BE_EMPTY:
            _refuse_empty(parameter)
    for each in command.commands.values() if isinstance(command, TyperGroup) else ():
        refuse_empty_values(each)


def _refuse_empty(parameter: Any) -> None:
    # A callback would come too late: by then an empty path is ".".
    process = parameter.process_value

    def process_value(context: Any, value: Any) -> Any:
        if "" in (value if isinstance(value, list | tuple) else [value]):
            raise typer.BadParameter("it is empty")
        return process(context, value)

    parameter.process_value = process_value


def past_a_bound(refusal: str) -> str | None:
    """In plain words, if that is why the bus refused a request."""
    if (found := _PAST_A_BOUND.fullmatch(refusal)) is None:
        return None
    unit = {"str": " characters", "array": " values"}.get(found["type"], "")
    return f"Too much for {found['field'].replace('_', '-')}: it takes at most {float(found['most']):,.0f}{unit}."
