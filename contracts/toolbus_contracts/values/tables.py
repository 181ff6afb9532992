"""The JSON forms of numpy and pandas values, and of database rows."""

import cmath
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

_NANOSECONDS = 10**9


def as_object(names: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    """A row may have two columns of one name, as after a join. `dict` would drop one."""
    names = list(names)
    built = dict(zip(names, values, strict=True))
    if len(built) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise ValueError(f"the column or key {str(name)[:80]!r} appears twice; give one another name")
    return built


def _nested(labels: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    """An object for each level of a pandas index. pandas pads a short label with empty texts."""
    flat: list[tuple[Any, Any]] = []
    groups: dict[Any, list[tuple[Any, Any]]] = {}
    for label, value in zip(labels, values, strict=True):
        first, *rest = label if isinstance(label, tuple) else (label,)
        if any(not isinstance(each, str) or each for each in rest):
            groups.setdefault(first, []).append((tuple(rest), value))
        else:
            flat.append((first, value))
    flat += [(first, _nested(*zip(*group, strict=True))) for first, group in groups.items()]
    return as_object([name for name, _ in flat], [value for _, value in flat])


def series_object(series: Any) -> dict[Any, Any]:
    return _nested(cells(series.index), cells(series))


def complex_text(number: complex) -> str:
    if not cmath.isfinite(number):
        raise ValueError(f"{number} is not a number")
    return str(complex(number)).strip("()")


def from_numpy(value: Any) -> Any:
    """An array or a scalar. `tolist` alone would drop the names of fields, and make some times plain integers."""
    dtype = value.dtype
    is_long = dtype.char in "gG"
    if not (dtype.names or dtype.kind in "Mm" or is_long):
        return value.tolist()
    if value.ndim:
        return list(value)
    if dtype.names:
        return {name: value[name] for name in dtype.names}
    if is_long:
        short = value.astype(complex if dtype.char == "G" else float)
        if short != value:
            raise ValueError(f"{value} does not fit a float")
        return short.item()
    if not isinstance(item := value.item(), int):
        return item
    if dtype.str.endswith(("m8[M]", "m8[Y]")):
        raise ValueError(f"{value} is no number of seconds")
    # It is too fine, or too far out, for Python's own types.
    if (coarse := value.astype(f"{dtype.kind}8[us]")) == value and not isinstance(coarse.item(), int):
        return coarse.item()
    if dtype.kind == "M":
        return str(value)
    if not dtype.str.endswith("[ns]"):
        raise ValueError(f"{value} is too long or too fine for a duration")
    return _duration(item)


def pandas_duration(value: Any) -> Any:
    return _duration(value.value) if value.nanoseconds else value.to_pytimedelta()


def _duration(nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), _NANOSECONDS)
    return f"{'-' * (nanoseconds < 0)}PT{seconds}.{fraction:09}S"


def cells(column: Any) -> list[Any]:
    """Outside a column of floats, NaN is only pandas's mark for a missing value."""
    values: list[Any] = column.tolist()
    if column.dtype.kind in "fc":
        return values
    return [None if isinstance(value, float) and value != value else value for value in values]


def frame_rows(frame: Any) -> list[dict[Any, Any]]:
    """The index becomes a column too, unless it only numbers the rows."""
    if frame.index.name is not None or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True) if len(frame) else frame
    labels, columns = cells(frame.columns), [cells(column) for _, column in frame.items()]
    build = _nested if frame.columns.nlevels > 1 else as_object
    return [build(labels, row) for row in zip(*columns, strict=True)]


def mapped_columns(instance: Any) -> dict[str, Any]:
    """An instance of an SQLAlchemy model, without its relationships."""
    mapper = sys.modules["sqlalchemy"].inspect(type(instance))
    return {column.key: getattr(instance, column.key) for column in mapper.column_attrs}
