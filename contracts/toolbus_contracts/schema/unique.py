"""`uniqueItems` in linear time. The validator's own compares each pair of large numbers that lie close together."""

from decimal import Decimal
from typing import Any


class UniqueItems:
    """A keyword, as jsonschema_rs calls it."""

    def __init__(self, _schema: Any, wanted: Any, _path: Any) -> None:
        self._wanted = wanted is True

    def validate(self, instance: Any) -> None:
        if self._wanted and isinstance(instance, list) and len(set(map(_spelled, instance))) < len(instance):
            raise ValueError("the value has non-unique elements")


def _spelled(value: Any) -> str:
    """The same text for equal JSON values. A sender could choose numbers with one hash, but not texts."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{name!r}:{_spelled(value[name])}' for name in sorted(value))}}}"
    if isinstance(value, float | Decimal):
        return str(int(value) if value == int(value) else float(value))
    return repr(value)
