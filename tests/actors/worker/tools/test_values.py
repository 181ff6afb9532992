"""What tools take and return: the same JSON and the same values through dataclasses, msgspec and pydantic."""

import array
import dataclasses
import enum
import functools
import io
import ipaddress
import itertools
import json
import math
import re
import sqlite3
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd
import pydantic
import pytest
import sqlalchemy
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import orm

import toolbus
from tests.actors.worker.tools.test_definition import as_routed, called, echo, tool_of
from toolbus_contracts.inputs import InputProblem, parse_json, to_json, whole_json_text
from toolbus_contracts.schema.checking import Schema


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


class Vat(enum.Enum):
    NONE = 0.0
    FULL = 0.25


@dataclasses.dataclass
class Card:
    number: str


@dataclasses.dataclass
class Bank:
    number: str
    branch: str


class Sku(str):
    pass


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    day: orm.Mapped[date]


@functools.cache
def holders(annotation):
    """A class with one field of this type, made in each of the three ways."""
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return (
        dataclasses.make_dataclass("Holder", [("field", annotation)]),
        msgspec.defstruct("Holder", [("field", annotation)]),
        pydantic.create_model("Holder", field=(annotation, ...), __config__=config),
    )


echoing = functools.cache(echo)


def returning(annotation):
    def give(): ...

    give.__annotations__ = {"return": annotation}
    return tool_of(give)


def delivered(tool, value):
    """What the caller would get. Fails where the executor would say `invalid-output`."""
    output = parse_json(to_json(value), 64)
    assert Schema(tool.spec.output_schema or {}).problem(output) is None
    return output


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30)), timezone(-timedelta(hours=8))])
PATHS = st.text("ab./é ", max_size=6)
SCALARS = {
    str: st.text(max_size=5),
    int: st.integers(),
    float: st.floats(allow_nan=False, allow_infinity=False),
    bool: st.booleans(),
    bytes: st.binary(max_size=8),
    Decimal: st.decimals(-(10**20), 10**20, places=4) | st.just(Decimal("1E+3")),
    date: st.dates(),
    datetime: st.datetimes(timezones=ZONES),
    time: st.times(timezones=ZONES),
    timedelta: st.timedeltas(-timedelta(100_000), timedelta(100_000)),
    UUID: st.uuids(),
    Path: PATHS.map(Path),
    PurePosixPath: PATHS.map(PurePosixPath),
    Fraction: st.fractions(),
    complex: st.builds(complex, st.integers(1, 9), st.integers(-9, 9)),
    ipaddress.IPv4Address: st.ip_addresses(v=4),
    ipaddress.IPv6Network: st.ip_addresses(v=6).map(ipaddress.IPv6Network),
    ZoneInfo: st.sampled_from(["UTC", "Europe/Oslo"]).map(ZoneInfo),
    re.Pattern: st.sampled_from(["a+", "(?P<n>b)"]).map(re.compile),
    Rights: st.integers(0, 3).map(Rights),
    Vat: st.sampled_from(Vat),
    Card | Bank: st.builds(Card) | st.builds(Bank),
}
KEYS = st.text("ab", max_size=2)
CONTAINERS = [
    lambda kind, values: (kind, values),
    lambda kind, values: (kind | None, values | st.none()),
    lambda kind, values: (list[kind], st.lists(values, max_size=2)),
    lambda kind, values: (tuple[kind, int], st.tuples(values, st.integers())),
    lambda kind, values: (dict[int, kind], st.dictionaries(st.integers(), values, max_size=2)),
    lambda kind, values: (deque[kind], st.lists(values, max_size=2).map(deque)),
    lambda kind, values: (OrderedDict[str, kind], st.dictionaries(KEYS, values, max_size=2).map(OrderedDict)),
]


@pytest.mark.parametrize("scalar", SCALARS, ids=str)
@settings(max_examples=15, derandomize=True, database=None, deadline=None)
@given(data=st.data())
def test_a_value_has_one_json_form_and_comes_back_unchanged_in_all_three_ways(scalar, data):
    annotation, values = data.draw(st.sampled_from(CONTAINERS))(scalar, SCALARS[scalar])
    value = data.draw(values)
    sent = parse_json(to_json({"field": value}), 64)
    for holder in holders(annotation):
        tool = echoing(holder)
        got = called(tool, {"value": sent})
        assert type(got) is holder and isinstance(got.field, type(value))
        # The bus sorts an input's keys.
        assert (dict(got.field) if isinstance(value, dict) else got.field) == value
        output = delivered(tool, got)
        assert output == parse_json(to_json({"field": got.field}), 64)
        # The bus gives each decimal one spelling, so that policy and business ids see one.
        assert output == sent or scalar is Decimal


def rows_of(query):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(query)


def alchemy(query):
    # The garbage collector closes the connection, in whichever thread it runs.
    engine = sqlalchemy.create_engine("sqlite://", connect_args={"check_same_thread": False})
    return engine.connect().execute(sqlalchemy.text(query))


SALES = pd.DataFrame({"city": ["Oslo", "Oslo", None], "count": [1, 2, 4]})
# Each makes a value afresh, and has the JSON that it must arrive as.
RESULTS = [
    (lambda: np.int64(2**60 + 1), 2**60 + 1),
    (lambda: np.bool(True), True),
    (lambda: np.float32(1.5), 1.5),
    (lambda: np.longdouble(0.25), 0.25),
    (lambda: np.str_("a"), "a"),
    (lambda: np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
    (lambda: np.array(7), 7),
    (lambda: np.ma.masked_invalid([1.5, math.nan]), [1.5, None]),
    (lambda: np.array([(1, "a")], [("id", "i4"), ("name", "U1")]), [{"id": 1, "name": "a"}]),
    (lambda: np.array(["2030-01-31T09:30", "NaT"], "M8[ns]"), ["2030-01-31T09:30:00", None]),
    (lambda: np.datetime64("2030-01-31T09:30:00.000000001"), "2030-01-31T09:30:00.000000001"),
    (lambda: np.timedelta64(1500, "ns"), "PT0.000001500S"),
    (lambda: {np.int64(1): np.uint8(2), np.bool(False): 3}, {"1": 2, "false": 3}),
    (lambda: SALES[SALES["count"] > 1], [{"city": "Oslo", "count": 2}, {"city": None, "count": 4}]),
    (lambda: SALES.groupby("city").sum(), [{"city": "Oslo", "count": 3}]),
    (lambda: SALES.groupby("city")["count"].sum(), {"Oslo": 3}),
    (lambda: SALES["city"].unique(), ["Oslo", None]),
    (lambda: SALES.groupby(["city", "count"]).size(), {"Oslo": {"1": 1, "2": 1}}),
    (lambda: SALES.groupby("city").agg({"count": ["sum", "max"]}), [{"city": "Oslo", "count": {"sum": 3, "max": 2}}]),
    (lambda: SALES.dtypes, {"city": "str", "count": "int64"}),
    (lambda: SALES.columns, ["city", "count"]),
    (lambda: SALES[:0], []),
    (
        lambda: pd.Series([1, None], pd.to_datetime(["2030-01-31", "2030-02-01"]), "Int64").head(1),
        {"2030-01-31T00:00:00": 1},
    ),
    (lambda: [pd.NA, pd.NaT, pd.Period("2030-01"), pd.Timedelta("90s")], [None, None, "2030-01", "PT90S"]),
    (lambda: pd.Timestamp("2030-01-31T09:30Z"), "2030-01-31T09:30:00Z"),
    (lambda: pd.Timestamp(1), "1970-01-01T00:00:00.000000001"),
    (lambda: rows_of("select 1 id, x'ff' data").fetchone(), {"id": 1, "data": "/w=="}),
    (lambda: rows_of("select 1 id, null note"), [{"id": 1, "note": None}]),
    (lambda: alchemy("select 1 id").one(), {"id": 1}),
    (lambda: alchemy("select 1 id").mappings(), [{"id": 1}]),
    (lambda: alchemy("select 1 id").scalars(), [1]),
    (lambda: alchemy("select 1 id"), [{"id": 1}]),
    (lambda: Order(id=1, day=date(2030, 1, 31)), {"id": 1, "day": "2030-01-31"}),
    (lambda: range(2), [0, 1]),
    (lambda: array.array("i", [1]), [1]),
    (lambda: [{"a": 1}.keys(), {"a": 1}.values(), {"a": 1}.items()], [["a"], [1], [["a", 1]]]),
    (lambda: (text for text in ("\ud83d", None)), ["\ufffd", None]),
    (lambda: SimpleNamespace(a=Sku("b")), {"a": "b"}),
    (lambda: {None: 1, True: 2}, {"null": 1, "true": 2}),
    (lambda: type("Frozen", (datetime,), {})(2030, 1, 31, tzinfo=UTC), "2030-01-31T00:00:00Z"),
    (lambda: pydantic.HttpUrl("https://example.org/"), "https://example.org/"),
    (lambda: "Thanks \ud83d", "Thanks \ufffd"),
    (lambda: "\ud83d" + "\ude00", "😀"),
]


@pytest.mark.parametrize(("make", "expected"), RESULTS)
def test_an_everyday_result_arrives_wherever_it_stands(make, expected):
    for holder in holders(Any):
        assert to_json(holder(field=make())) == to_json({"field": expected})
    assert delivered(returning(type(make())), make()) == expected


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: np.float32("nan"), "NaN"),
        (lambda: np.array([1, np.inf]), "NaN"),
        (lambda: pd.DataFrame({"price": [1.5, None]}), "NaN"),
        (lambda: iter([math.nan]), "NaN"),
        (lambda: deque([Decimal("NaN")]), "NaN"),
        (lambda: complex("nan"), "not a number"),
        (lambda: rows_of("select 1 id, 2 id").fetchone(), "'id' appears twice"),
        (lambda: alchemy("select 1 id, 2 id").one(), "'id' appears twice"),
        (lambda: pd.Series([1, 2], ["a", "a"]), "'a' appears twice"),
        (lambda: dict.fromkeys(["\ud83d", "\ud83e"]), "appears twice"),
        (lambda: np.timedelta64(1, "M"), "no number of seconds"),
        (itertools.count, "more than 1,000,000"),
        (io.StringIO, "not JSON"),
    ],
)
def test_what_json_cannot_hold_is_refused_rather_than_changed(make, says):
    for holder in holders(Any):
        with pytest.raises(InputProblem, match=says):
            to_json(holder(field=make()))


class Stop(NamedTuple):
    rights: Rights = Rights.READ


T = TypeVar("T")


@dataclasses.dataclass
class Page(Generic[T]):
    items: deque[T]


class Route(TypedDict):
    stops: deque[Stop]
    vat: NotRequired[Vat]


@pytest.mark.parametrize(
    ("annotation", "sent", "expected", "wrong"),
    [
        (Sku, "a", Sku("a"), 1),
        (Counter[str], {"a": 2}, Counter("aa"), {"a": "b"}),
        (defaultdict[str, list[date]], {"a": ["2030-01-31"]}, defaultdict(list, a=[date(2030, 1, 31)]), {"a": [1]}),
        (Iterable[Path], ["a"], [Path("a")], [1]),
        (dict[Path, int], {"a": 1}, {Path("a"): 1}, []),
        (Annotated[deque[int], msgspec.Meta(max_length=1)], [1], deque([1]), [1, 2]),
        (date | str, "2030-01-31", date(2030, 1, 31), 1),
        (date | str, "soon", "soon", 1),
        (Path | int, 1, 1, None),
        (Literal[0.5, 1.5], 0.5, 0.5, 1),
        (Route, {"stops": [[3], []]}, {"stops": deque([Stop(Rights(3)), Stop()])}, {"stops": [], "vat": 1}),
        (Page[date], {"items": ["2030-01-31"]}, Page(deque([date(2030, 1, 31)])), {"items": [1]}),
        (Annotated[Path, msgspec.Meta(max_length=3)], "a", Path("a"), "long"),
        (Fraction, 0.1, Fraction(1, 10), "1e999999999"),
        (complex, "1+2j", 1 + 2j, "nan"),
        (np.int64, 1, np.int64(1), 1.5),
        (npt.NDArray[np.float32], [1, 2], np.array([1, 2], "f4"), 1),
        (pd.Timestamp, "2030-01-31T09:30:00", pd.Timestamp(2030, 1, 31, 9, 30), "soon"),
        (pd.DataFrame, [{"a": 1}], pd.DataFrame({"a": [1]}), [1]),
        (pydantic.NaiveDatetime, "2030-01-31T09:30:00", datetime(2030, 1, 31, 9, 30), "2030-01-31T09:30:00Z"),
    ],
)
def test_a_parameter_arrives_as_the_type_that_it_names(annotation, sent, expected, wrong):
    tool = echo(annotation)
    got = called(tool, {"value": sent})
    assert repr(got) == repr(expected) and type(got) is type(expected)
    delivered(tool, got)
    with pytest.raises(InputProblem):
        as_routed(tool, {"value": wrong})


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("annotation", "sent"), [(npt.NDArray[np.int8], [1.5]), (npt.NDArray[np.float32], [1e300]), (np.float32, 1e300)]
)
def test_a_number_is_not_changed_to_fit_a_numpy_type(annotation, sent):
    with pytest.raises(InputProblem, match="does not accept"):
        called(echo(annotation), {"value": sent})


def test_a_pydantic_model_keeps_its_own_serializers_settings_and_defaults():
    class Public(pydantic.BaseModel):
        name: str

    class Private(Public):
        password: str

    class Own(pydantic.BaseModel, ser_json_timedelta="float", extra="allow", arbitrary_types_allowed=True):
        wait: timedelta
        day: Annotated[datetime, pydantic.PlainSerializer(lambda at: at.year, int)]
        user: Decimal | Public
        scores: np.ndarray

    class Upload(pydantic.BaseModel):
        token: pydantic.Base64UrlBytes
        head: bytes = b"GIF8"
        body: bytes = pydantic.Field(max_length=2)

    user = Private(name="ann", password="hunter2")
    own = Own(wait=timedelta(seconds=90), day=datetime(2030, 1, 1), user=user, scores=np.ones(1), more=np.int8(1))
    assert delivered(returning(Own), own) == {
        "wait": 90,
        "day": 2030,
        "user": {"name": "ann"},
        "scores": [1],
        "more": 1,
    }
    tool = echo(Upload)
    upload = called(tool, {"value": {"token": "_w==", "body": "//8="}})
    assert (upload.token, upload.head, upload.body) == (b"\xff", b"GIF8", b"\xff\xff")
    assert delivered(tool, upload) == {"token": "_w==", "head": "R0lGOA==", "body": "//8="}


@settings(max_examples=100, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "u", "d83d", '"', "é"])).map("".join), st.booleans())
def test_half_an_emoji_is_replaced_alike_in_a_value_and_in_json_text(text, escaped):
    assert msgspec.json.decode(whole_json_text(json.dumps(text, ensure_ascii=escaped))) == json.loads(to_json(text))


def test_no_package_is_imported_for_a_tool_that_does_not_use_it():
    program = """
import collections, pathlib, sys, toolbus
from toolbus_contracts.inputs import to_json

@toolbus.Worker("w").tool(effect="read", description="List.")
def files(folder: pathlib.Path) -> collections.deque[pathlib.Path]: ...

to_json([pathlib.Path(), range(2)])
print({"numpy", "pandas", "pydantic", "sqlalchemy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


async def test_a_write_keeps_its_result_and_a_caller_may_send_the_same_values(testbed):
    worker = toolbus.Worker("shop")

    class Booking(pydantic.BaseModel):
        at: datetime
        until: time = time(11)
        seats: list[int]
        note: str

    @worker.tool(effect="write")
    def book(booking: Booking) -> dict[str, Any]:
        """Book."""
        return {"booking": booking, "total": np.sum(booking.seats), "cut": "\ud83d"}

    @worker.tool(effect="read")
    def orders() -> Iterator[sqlite3.Row]:
        """Return a cursor, which only this thread may read."""
        return rows_of("select 1 id")

    @worker.tool(effect="read")
    async def pairs() -> list[tuple[int, str]] | None:
        """Return rows as the tuples that they also are."""
        return alchemy("select 1 id, 'a' id").all()

    @worker.tool(effect="read")
    def last_booking() -> Booking:
        """Return a subclass."""
        paid = pydantic.create_model("Paid", __base__=Booking, card=str)
        return paid(at="2030-01-31T09:30:00", seats=[], note="", card="5555")

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=list(worker.tools))
    assert list((await session.call("last_booking")).unwrap()) == ["at", "until", "seats", "note"]
    assert (await session.call("pairs")).unwrap() == [[1, "a"]]
    booked = {"at": "2030-01-31T09:30:00", "until": "11:00:00", "seats": [1, 2], "note": "\ufffd"}
    for input in (
        {"booking": {"at": pd.Timestamp(2030, 1, 31, 9, 30), "seats": np.array([1, 2]), "note": "\ud83d"}},
        json.dumps({"booking": booked | {"note": "\ud83d"}}),
    ):
        assert (await session.call("book", input)).unwrap() == {"booking": booked, "total": 3, "cut": "\ufffd"}
    assert (await session.call("orders")).unwrap() == [{"id": 1}]
