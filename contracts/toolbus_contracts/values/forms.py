"""Which types have a JSON form, and what it is.

A form turns a value into something simpler, which may in turn need a form. It raises TypeError or ValueError rather
than lose anything. Classes are known by name, so that no package is imported for a user who lacks it.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Set, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any

from toolbus_contracts.values import tables
from toolbus_contracts.values.records import with_pydantic_dumped

Form = Callable[[Any], Any]

# More than fit any message. An iterator may have no end.
MAX_ITERATED = 1_000_000
# By its id: each iterator, so that the id stays its own, and the items that it gave.
_iterated: ContextVar[dict[int, tuple[Any, list[Any]]] | None] = ContextVar("iterated", default=None)


def listed(items: Iterable[Any]) -> list[Any]:
    found = list(islice(items, MAX_ITERATED + 1))
    if len(found) > MAX_ITERATED:
        raise ValueError(f"a {type(items).__name__} has more than {MAX_ITERATED:,} items")
    if (iterated := _iterated.get()) is not None:
        iterated.setdefault(id(items), (items, found))
    return found


@contextmanager
def keeping_items() -> Iterator[None]:
    """Within this, `as_written` knows the items of each iterator that encoding has used up."""
    token = _iterated.set({})
    try:
        yield
    finally:
        _iterated.reset(token)


def as_written(value: Any) -> Any:
    """The list or dict that was encoded for an iterator or a namespace, and any other value itself."""
    if (iterated := _iterated.get()) and id(value) in iterated:
        return iterated[id(value)][1]
    return vars(value) if isinstance(value, SimpleNamespace) else value


def _pydantic(value: Any) -> Any:
    from toolbus_contracts.values import pydantic_models

    return pydantic_models.dumped(value)


def _datetime(value: datetime) -> datetime:
    return datetime.combine(date(value.year, value.month, value.day), datetime.timetz(value))


def _row_object(row: Any) -> dict[Any, Any]:
    return tables.as_object(row.keys(), row)


# A row is both a mapping and a tuple.
_ROWS = {"sqlalchemy.Row", "sqlite3.Row", "asyncpg.Record"}
_to_list = methodcaller("tolist")

_BY_NAME: dict[str, Form] = {
    # Subclasses of these. A subclass's own `__str__` or `__int__` may be meant for display.
    "builtins.str": str.__str__,
    "builtins.int": int.__int__,
    "builtins.float": float.__float__,
    "builtins.bytes": bytes,
    "builtins.bytearray": bytes,
    "decimal.Decimal": Decimal,
    "datetime.datetime": _datetime,
    "datetime.date": lambda value: date(value.year, value.month, value.day),
    "datetime.time": lambda value: datetime.combine(date.min, value).timetz(),
    "datetime.timedelta": lambda value: timedelta.__add__(timedelta(), value),
    # The rest of the standard library.
    "array.array": _to_list,
    "builtins.complex": tables.complex_text,
    "collections.UserString": str,
    "fractions.Fraction": str,
    "ipaddress._IPAddressBase": str,
    "os.PathLike": os.fspath,
    "pathlib.PurePath": str,
    "re.Pattern": attrgetter("pattern"),
    "types.SimpleNamespace": vars,
    "zoneinfo.ZoneInfo": attrgetter("key"),
    # Other packages.
    "numpy.dtype": str,
    "numpy.generic": tables.from_numpy,
    "numpy.ndarray": tables.from_numpy,
    "pandas.DataFrame": tables.frame_rows,
    "pandas.ExtensionArray": tables.cells,
    "pandas.ExtensionDtype": str,
    "pandas.Index": tables.cells,
    "pandas.Interval": str,
    "pandas.NAType": lambda _: None,
    "pandas.NaTType": lambda _: None,
    "pandas.Period": str,
    "pandas.Series": tables.series_object,
    "pandas.Timedelta": tables.pandas_duration,
    "pandas.Timestamp": lambda value: value.isoformat() if value.nanosecond else value.to_pydatetime(),
    "pydantic_core.MultiHostUrl": str,
    "pydantic_core.Url": str,
    "sqlalchemy.Row": lambda row: tables.as_object(row._fields, row),
    "sqlalchemy.RowMapping": lambda row: tables.as_object(row.keys(), row.values()),
    "sqlite3.Row": _row_object,
    "asyncpg.Record": _row_object,
}


def names_of(kind: type) -> list[str]:
    """A class and its bases, each as `package.Class`."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]


@lru_cache(maxsize=1024)
def form_of(kind: type) -> Form | None:
    if hasattr(kind, "__pydantic_serializer__"):
        return _pydantic
    if hasattr(kind, "model_dump"):
        return methodcaller("model_dump", mode="json", by_alias=True)
    if known := next((_BY_NAME[name] for name in names_of(kind) if name in _BY_NAME), None):
        return known
    if hasattr(kind, "__get_pydantic_core_schema__"):
        return _pydantic
    if hasattr(kind, "__mapper__"):
        return tables.mapped_columns
    if hasattr(kind, "tolist"):
        return _to_list
    # A query's result has `keys` too, for the names of its columns.
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        return dict
    if issubclass(kind, Sequence | Set | ValuesView | Iterator) and not issubclass(kind, io.IOBase):
        return listed
    return None


def simplified(value: Any) -> Any:
    """msgspec's `enc_hook`."""
    if (form := form_of(value.__class__)) is None:
        raise TypeError(f"a value of type {type(value).__name__} is not JSON")
    return form(value) if form is _pydantic else with_pydantic_dumped(form(value), simplified)


def read_out(value: Any) -> Any:
    """A cursor or generator as a list. It must be read in the thread that made it, and may block."""
    return listed(value) if isinstance(value, Iterator) and form_of(type(value)) is listed else value


@lru_cache(maxsize=1024)
def _is_row(kind: type) -> bool:
    return not _ROWS.isdisjoint(names_of(kind))


def rows_as_declared(value: Any, schema: Any) -> Any:
    """A database row is an object, but an array where the tool says that it returns a tuple or a list of them."""
    if not isinstance(schema, dict):
        return value
    shapes = [each for each in schema.get("anyOf", [schema]) if isinstance(each, dict) and each.get("type") != "null"]
    if len(shapes) != 1 or shapes[0].get("type") != "array":
        return value
    if _is_row(value.__class__):
        return tuple(value)
    if isinstance(value := read_out(value), list) and value and _is_row(value[0].__class__):
        return [rows_as_declared(row, shapes[0].get("items")) for row in value]
    return value
