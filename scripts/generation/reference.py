"""The reference pages for errors and settings."""

from collections.abc import Iterable
from typing import Any

from msgspec import inspect as types

import toolbus
from scripts.generation.schemas import description_of
from toolbus_contracts.errors import CODES
from toolbus_contracts.settings import Settings

_NOTICE = "<!-- Written by scripts/generate. -->"


def _table(head: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def errors() -> str:
    codes = [
        (f"`{code}`", row.state, row.ran, "yes" if row.retryable else "no", row.message) for code, row in CODES.items()
    ]
    public = [getattr(toolbus, name) for name in dir(toolbus) if name[0].isupper()]
    exceptions = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Exception)]
    raised = [
        (
            f"`{kind.__name__}`",
            f"`{kind.__mro__[1].__name__}`",
            f"`{kind.code}`" if hasattr(kind, "code") else "",
            description_of(kind),
        )
        for kind in exceptions
    ]
    return f"""{_NOTICE}
# Errors

## Codes in a result

A call that fails gives a result whose `error` has a `code`, a safe `message`, and:

- `ran`: `no` (the tool's code never started), `yes` (it returned or raised) or `maybe`.
- `retryable`: a new call, with a new key, is safe and may help.

The table has the usual values. Some depend on the tool and on how far the call got, so read them from the result;
[the outcomes](outcomes.md) has each case.
A tool that raises `ToolError` chooses its own code, which is
`tool-error` by default.

{_table(["Code", "State", "Ran", "Retryable", "Meaning"], codes)}

## Exceptions

Each is a name in `toolbus`. Where there is a code, the exception has it as `code`.

{_table(["Exception", "Kind of", "Code", "Meaning"], raised)}
"""


def settings() -> str:
    described: Any = types.type_info(Settings)
    rows = [
        (
            f"`{field.name}`",
            _amount(field.name, field.default),
            _bounds(field.name, field.type.type),
            field.type.extra_json_schema["description"],
        )
        for field in described.fields
    ]
    return f"""{_NOTICE}
# Settings

Each setting is read from an environment variable: `lease` from `TOOLBUS_LEASE`. `toolbus.local()` and `testbed.start()`
also take them as arguments, which win. Times are in seconds, and sizes are written as a plain number of bytes.

Each process reads its own, so give every copy of an actor the same values. Variables that stand for an option of a
command, such as `TOOLBUS_URL`, are in [the command line reference](cli.md).

{_table(["Setting", "Default", "Allowed", "Meaning"], rows)}
"""


def _amount(name: str, value: Any) -> str:
    if isinstance(value, str | bool) or value is None:
        return f"`{value}`" if value not in ("", None) else "none"
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if name.endswith("_bytes") and value and value % 2**power == 0:
            return f"{value >> power} {unit}"
    return f"{value:,.10g}"


def _bounds(name: str, kind: types.Type) -> str:
    words = {"gt": "above", "ge": "from", "le": "up to"}
    bounds = {word: getattr(kind, bound, None) for bound, word in words.items()}
    return " ".join(f"{word} {_amount(name, value)}" for word, value in bounds.items() if value is not None)
