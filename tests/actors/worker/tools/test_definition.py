"""From a function to a tool: schemas, descriptions, and the arguments that the function then gets."""

import dataclasses
import enum
import functools
import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest

import toolbus
from toolbus_contracts.inputs import InputProblem, canonical, parse_json, to_json
from toolbus_contracts.schema.checking import Schema

CTX = object()
UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
OrderId = NewType("OrderId", str)


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


@dataclasses.dataclass
class Line:
    sku: str
    count: int = 1
    tags: list[str] = dataclasses.field(default_factory=list)


class Address(TypedDict):
    city: str
    floor: NotRequired[int]


class Point(NamedTuple):
    x: int
    y: int = 0


class Card(msgspec.Struct, tag="card", rename="camel"):
    last_four: str


class Cash(msgspec.Struct, tag="cash"):
    pass


@dataclasses.dataclass
class Tree:
    children: list["Tree"]


class Price(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(gt=0)
    currency: str = pydantic.Field("EUR", alias="unit")


class Basket(pydantic.BaseModel):
    prices: list[Price]
    inner: "Basket | None" = None


@dataclasses.dataclass
class Offer:
    price: Price


def tool_of(function, **options):
    worker = toolbus.Worker("w")
    worker.tool(**{"effect": "read", "description": "Do."} | options)(function)
    (tool,) = worker.tools.values()
    return tool


def echo(annotation):
    def same(value):
        return value

    same.__annotations__ = {"value": annotation, "return": annotation}
    return tool_of(same)


def as_routed(tool, arguments):
    """The input that a worker would get. Raises InputProblem where the router would refuse."""
    schema, parsed = Schema(tool.spec.input_schema), parse_json(json.dumps(arguments).encode(), 64)
    if problem := schema.problem(parsed):
        raise InputProblem(problem)
    return canonical(schema.with_defaults(parsed))


def called(tool, arguments):
    return tool.bind(as_routed(tool, arguments), CTX)()


# The annotation, a JSON value, what the function gets for it, and values that must be refused.
KINDS = [
    (str, "é", "é", [1, None]),
    (int, 1.0, 1, [1.5, "1", True]),
    (int, 2**53 + 1, 2**53 + 1, []),
    (float, 1, 1.0, ["1.0", True]),
    (bool, True, True, [1, "true"]),
    (bytes, "aGk=", b"hi", [1, "not base64!"]),
    (str | None, None, None, [0]),
    (int | str, "1", "1", [1.5]),
    (Any, {"a": [1]}, {"a": [1]}, []),
    (OrderId, "A", "A", [1]),
    (Literal["a", "b"], "a", "a", ["c"]),
    (Colour, "red", Colour.RED, ["RED"]),
    (Level, 3, Level.HIGH, [2]),
    (date, "2030-01-31", date(2030, 1, 31), ["2030-02-30", "31/01/2030"]),
    (datetime, "2030-01-31T09:30:00Z", datetime(2030, 1, 31, 9, 30, tzinfo=UTC), ["2030-01-31", "tomorrow"]),
    (datetime, "2030-01-31T09:30:00", datetime(2030, 1, 31, 9, 30), [0]),
    (Annotated[datetime, msgspec.Meta(tz=True)], "2030-01-31T09:30:00Z", ..., ["2030-01-31T09:30:00"]),
    (time, "09:30:00", time(9, 30), ["25:00:00"]),
    (timedelta, "PT1.5S", timedelta(seconds=1.5), ["P1M", "1h"]),
    (uuid.UUID, UUID.upper(), uuid.UUID(UUID), ["0f8f"]),
    (Decimal, "19.99", Decimal("19.99"), ["NaN", "1,5", True]),
    (Decimal, 19.99, Decimal("19.99"), []),
    (list[date], ["2030-01-31"], [date(2030, 1, 31)], [["x"], "2030-01-31"]),
    (set[int], [1, 2], {1, 2}, [["1"]]),
    (tuple[int, str], [1, "a"], (1, "a"), [[1], [1, "a", 2]]),
    (tuple[int, ...], [1, 2], (1, 2), [[None]]),
    (dict[str, Decimal], {"a": "1.5"}, {"a": Decimal("1.5")}, [{"a": "x"}]),
    (dict[int, str], {"7": "a"}, {7: "a"}, [{"x": "a"}]),
    (Annotated[int, msgspec.Meta(ge=1, le=5)], 5, 5, [0, 6]),
    (Annotated[str, msgspec.Meta(pattern="^A-")], "A-1", "A-1", ["B-1"]),
    (Line, {"sku": "a"}, Line("a"), [{}, {"sku": "a", "cost": 1}]),
    (Line | None, {"sku": "a", "count": 2}, Line("a", 2), [{"sku": 1}]),
    (Address, {"city": "Oslo"}, {"city": "Oslo"}, [{"floor": 1}, {"city": "Oslo", "zip": 1}]),
    (Point, [1], Point(1, 0), [[], [1, 2, 3]]),
    (Card | Cash, {"type": "card", "lastFour": "1"}, Card("1"), [{"type": "cheque"}, {"lastFour": "1"}]),
    (Tree, {"children": [{"children": []}]}, Tree([Tree([])]), [{"children": [{}]}]),
    (Price, {"amount": "1.5"}, Price(amount=Decimal("1.5")), [{"amount": 0}, {"amount": "-1"}, {"amount": 1, "x": 1}]),
    (list[Price], [{"amount": 1, "unit": "NOK"}], [Price(amount=1, unit="NOK")], [[{"amount": 1, "currency": "N"}]]),
    (Basket, {"prices": [], "inner": {"prices": []}}, Basket(prices=[], inner=Basket(prices=[])), [{"inner": {}}]),
    (Offer, {"price": {"amount": 2}}, Offer(Price(amount=2)), [{"price": {"amount": 0}}]),
    (Annotated[int, pydantic.Field(gt=0)], 1, 1, [0]),
    (pydantic.PositiveInt, 1, 1, [0]),
    (pydantic.AwareDatetime, "2030-01-31T09:30:00Z", ..., ["soon"]),
    (pydantic.HttpUrl, "https://example.org/", pydantic.HttpUrl("https://example.org/"), ["no url"]),
]


@pytest.mark.parametrize(
    ("annotation", "sent", "expected", "refused"), KINDS, ids=[str(kind[0])[:50] for kind in KINDS]
)
def test_a_type_arrives_as_itself_is_refused_before_acceptance_and_fits_its_output_schema(
    annotation, sent, expected, refused
):
    tool = echo(annotation)
    value = called(tool, {"value": sent})
    assert expected is ... or (value, type(value)) == (expected, type(expected))
    for wrong in refused:
        with pytest.raises(InputProblem, match=r"^\$\.value"):
            as_routed(tool, {"value": wrong})
    assert tool.spec.input_schema["type"] == "object"
    jsonschema.validate({"value": sent}, tool.spec.input_schema)
    if tool.spec.output_schema:
        assert Schema(tool.spec.output_schema).problem(parse_json(to_json(value), 64)) is None


def test_defaults_are_filled_in_unless_they_depend_on_the_moment():
    @dataclasses.dataclass
    class Options:
        day: date = dataclasses.field(default_factory=date.today)
        colour: Colour = Colour.RED

    def order(line: Line, options: Options, note: str | None = None, count: int = pydantic.Field(2, gt=0), /):
        return line, options.day, note, count

    tool = tool_of(order)
    arguments = {"line": {"sku": "a"}, "options": {}}
    assert json.loads(as_routed(tool, arguments)) == {
        "line": {"sku": "a", "count": 1, "tags": []},
        "options": {"colour": "red"},
        "note": None,
        "count": 2,
    }
    assert called(tool, arguments)[2:] == (None, 2)
    assert tool.spec.input_schema["required"] == ["line", "options"]


def test_two_classes_of_one_name_keep_their_own_schemas():
    other = dataclasses.make_dataclass("Line", [("length", float)])

    def both(a: Line, b: other):
        return a, b

    assert called(tool_of(both), {"a": {"sku": "x"}, "b": {"length": 1}}) == (Line("x"), other(1.0))


def test_a_model_cannot_set_the_context_what_a_partial_fixed_or_a_field_that_the_class_keeps():
    @dataclasses.dataclass
    class User:
        name: str
        admin: bool = dataclasses.field(default=False, init=False)

    def add(user: User, tenant: str, context: "toolbus.Context"):
        return user.admin, tenant, context

    tool = tool_of(functools.partial(add, tenant="ours"))
    assert (tool.spec.name, called(tool, {"user": {"name": "a"}})) == ("add", (False, "ours", CTX))
    for extra in ({"tenant": "theirs"}, {"context": {}}, {"user": {"name": "a", "admin": True}}):
        with pytest.raises(InputProblem):
            as_routed(tool, {"user": {"name": "a"}} | extra)


def test_the_text_of_a_validators_exception_is_kept_from_the_model():
    @dataclasses.dataclass
    class Checked:
        a: int

        def __post_init__(self):
            raise ValueError("secret")

    class Validated(pydantic.BaseModel):
        a: int

        @pydantic.field_validator("a")
        @classmethod
        def check(cls, _):
            raise ValueError("secret")

    for kind in (Checked, Validated):
        with pytest.raises(InputProblem, match="does not accept") as raised:
            called(echo(kind), {"value": {"a": 1}})
        assert "secret" not in str(raised.value)


def test_a_secret_default_is_not_published():
    def send(token: pydantic.SecretStr = pydantic.SecretStr("hunter2")):  # noqa: B008
        return token.get_secret_value()

    tool = tool_of(send)
    assert "default" not in tool.spec.input_schema["properties"]["token"]
    assert called(tool, {}) == "hunter2"


def test_methods_callable_objects_and_decorated_functions_are_tools():
    class Till:
        """How to build one."""

        def total(self, count: "int") -> "Line":
            """Add up."""
            return count

        async def __call__(self, ctx):
            """Ring up."""

    @functools.wraps(Till().total)
    def logged(*args, **kwargs):
        return Till().total(*args, **kwargs)

    tools = [tool_of(function, description=None) for function in (Till().total, logged, Till())]
    assert [(tool.spec.name, tool.spec.description, tool.is_async) for tool in tools] == [
        ("total", "Add up.", False),
        ("total", "Add up.", False),
        ("Till", "Ring up.", True),
    ]
    assert called(tools[1], {"count": 3}) == 3
    assert tools[0].spec.output_schema["type"] == "object"


@pytest.mark.parametrize(
    "arguments",
    [
        "Args:\n    order_id: The order,\n        as printed.\n    cents (int): How much.",
        ":param order_id: The order,\n    as printed.\n:param int cents: How much.",
        "Parameters\n----------\norder_id : str\n    The order,\n    as printed.\ncents : int\n    How much.",
    ],
    ids=["google", "sphinx", "numpy"],
)
def test_a_docstring_describes_the_tool_and_each_argument(arguments):
    def refund(order_id: str, cents: int): ...

    refund.__doc__ = f"Refund an order.\n\nAsk first.\n\n{arguments}\n"
    spec = tool_of(refund, description=None).spec
    assert spec.description == "Refund an order.\n\nAsk first."
    described = {name: schema["description"] for name, schema in spec.input_schema["properties"].items()}
    assert described == {"order_id": "The order, as printed.", "cents": "How much."}


def test_a_warning_after_the_arguments_stays_in_the_description():
    def erase(path: str):
        """Erase a file.

        Args:
            path: Which.

        This cannot be undone.
        """

    assert tool_of(erase, description=None).spec.description == "Erase a file.\n\nThis cannot be undone."


def test_only_tools_that_change_something_share_the_sessions_lane_by_default():
    options = [{}, {"effect": "write"}, {"effect": "destructive"}, {"effect": "write", "lane": None}]
    lanes = [tool_of(lambda: None, name="t", **each).spec.lane for each in options]
    assert lanes == [None, toolbus.SESSION, toolbus.SESSION, None]


async def test_raw_schemas_with_a_ref_at_the_root_are_published_as_objects_and_validate_the_same(testbed):
    worker = toolbus.Worker("raw")
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "n": {"type": "integer"}}}
    flat = {"type": "object", "properties": {"next": {"type": "object"}, "n": {"type": "integer"}}}
    for name, definition in {"recursive": node, "flat": flat}.items():
        schema = {"$ref": "#/$defs/Node", "$defs": {"Node": definition}}
        worker.add_tool(
            lambda input, ctx: [input, ctx.principal],
            name=name,
            description="Echo.",
            effect="read",
            input_schema=schema,
        )
    session = (await testbed.start(worker)).session("chat", principal="ann", tools=list(worker.tools))
    for spec in await session.definitions():
        assert (spec.input_schema["type"], "n" in spec.input_schema["properties"]) == ("object", True)
        assert (await session.call(spec.name, {"next": {"n": 1}})).output == [{"next": {"n": 1}}, "ann"]
        assert (await session.call(spec.name, {"n": "1"})).error.code == "invalid-input"
    assert "$.next.next.n" in (await session.call("recursive", {"next": {"next": {"n": "1"}}})).error.message
