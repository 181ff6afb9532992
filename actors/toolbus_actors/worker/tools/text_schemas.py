"""The schemas of values that are written as text, the same through msgspec and pydantic.

JSON Schema's own formats for times do not fit. `date-time` and `time` demand an offset, and `duration` has no
sign and no fractions of a second, but allows months.
"""

from typing import Any

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?"
_OFFSET = r"([Zz]|[-+][0-9]{2}:[0-9]{2})?"

# With a short exponent, since Python would work out every digit of 1e999999999.
FRACTION_SCHEMA = {
    "type": ["string", "number"],
    "pattern": r"^[-+]?[0-9]+(/[0-9]+|(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?)$",
    "examples": ["1/3"],
}
COMPLEX_SCHEMA = {"type": "string", "pattern": "^[-+0-9.eEj]+$", "examples": ["1+2j"]}

# The one spelling of an integer as a key. With "07" beside "7", policy would see two entries and the tool one.
INTEGER_KEY_SCHEMA = {"pattern": "^(0|-?[1-9][0-9]*)$"}
# The format `uri` refuses what browsers take, such as `?filter[id]=1` or a letter with an accent.
URL_PATTERN = r"^[A-Za-z][-+.A-Za-z0-9]*:[^\s\\]*$"


def datetime_schema(*, naive: bool) -> dict[str, Any]:
    """For a datetime with no offset if `naive`, and else with or without one."""
    offset, zone = ("", "") if naive else (_OFFSET, "Z")
    return {"pattern": f"^{_DATE}[Tt ]{_TIME}{offset}$", "examples": [f"2030-01-31T09:30:00{zone}"]}


def time_schema(*, naive: bool) -> dict[str, Any]:
    return {"pattern": f"^{_TIME}{'' if naive else _OFFSET}$", "examples": ["09:30:00"]}


def duration_schema() -> dict[str, Any]:
    return {"pattern": r"^[-+]?P([0-9.]+D)?(T([0-9.]+H)?([0-9.]+M)?([0-9.]+S)?)?$", "examples": ["PT1H30M"]}
