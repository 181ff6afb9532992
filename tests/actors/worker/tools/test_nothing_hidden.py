"""An output shows only what its classes say, and an input loses or gains nothing on its way to the tool."""

import collections
import dataclasses
import json
import math
import uuid
from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Final, Generic, TypeVar

import attrs
import msgspec
import pydantic
import pytest
import typing_extensions
from pydantic import AfterValidator, BeforeValidator, Field

import toolbus
from tests.actors.worker.tools.test_definition import as_routed, called, echo
from tests.actors.worker.tools.test_same_value import model, with_default
from tests.actors.worker.tools.test_values import delivered, returning
from toolbus_contracts.inputs import InputProblem, to_json

T = TypeVar("T")


def shown(annotation, value):
    tool = returning(annotation)
    return delivered(tool, msgspec.Raw(tool.fields.written(value)))


def holders(kind, value):
    """Annotations and values that hold one value, with the step to it in their JSON."""
    yield list[kind] | kind, [value], 0
    yield tuple[int, kind], (1, value), 1
    yield collections.deque[kind], collections.deque([value]), 0
    yield Iterable[kind], (each for each in [value]), 0
    yield dict[str, kind | None], {"field": value}, "field"
    for make in (dataclasses.make_dataclass, msgspec.defstruct):
        yield (holder := make("Holder", [("field", kind)])), holder(value), "field"


@pydantic.dataclasses.dataclass
class Card:
    number: Annotated[str, pydantic.PlainSerializer(lambda number: int(number[-4:]))]
    pin: Annotated[str, Field(exclude=True)]
    limit: int = Field(5, gt=0)


def test_a_pydantic_dataclass_is_written_by_its_own_rules_wherever_it_is():
    card, expected = Card("55551234", "0000"), {"number": 1234, "limit": 5}
    assert shown(Card, card) == expected
    for annotation, value, step in [*holders(Card, card), (Any, model(Any)(field=card), "field")]:
        assert shown(annotation, value)[step] == expected


def test_a_pydantic_dataclass_may_be_annotated_hold_a_struct_and_set_a_field_later():
    point = msgspec.defstruct("Point", ["x"])

    @pydantic.dataclasses.dataclass(config={"arbitrary_types_allowed": True})
    class Line:
        end: point
        length: int = dataclasses.field(init=False)
        pin: Annotated[str, Field(exclude=True)] = dataclasses.field(init=False)

        def __post_init__(self):
            self.length, self.pin = self.end.x, "0"

    for marker in ("A line.", msgspec.Meta(description="A line."), Field(description="A line.")):
        assert shown(Annotated[Line, marker], Line(point(2))) == {"end": {"x": 2}, "length": 2}


@dataclasses.dataclass
class Wallet:
    card: Card
    inside: "list[Wallet]"


def test_a_class_that_holds_itself_can_hold_one_too():
    assert shown(Wallet, Wallet(Card("1", "0"), [])) == {"card": {"number": 1, "limit": 5}, "inside": []}


def test_an_attrs_class_that_holds_one_still_hides_its_private_fields():
    holder = attrs.make_class("Holder", ["card", "_key"])
    assert json.loads(to_json(holder(Card("1", "0"), "k"))) == {"card": {"number": 1, "limit": 5}}


Hidden = Annotated[str, Field(exclude=True)]


@pytest.mark.parametrize("hidden", [Hidden, Hidden | None, Annotated[str, Field(exclude_if=lambda pin: pin == "0")]])
@pytest.mark.parametrize("make", [dataclasses.make_dataclass, msgspec.defstruct])
def test_any_class_hides_an_excluded_field_of_an_output_wherever_it_is(make, hidden):
    kind = make("Account", [("name", str), ("pin", hidden)])
    assert shown(kind, kind("a", "0")) == {"name": "a"}
    for declared in (kind, Any):
        for annotation, value, step in holders(declared, kind("a", "0")):
            assert shown(annotation, value)[step] == {"name": "a"}

    class Typed(typing_extensions.TypedDict):
        name: str
        pin: hidden

    assert shown(Typed, {"name": "a", "pin": "0"}) == {"name": "a"}
    # A caller can still send it.
    assert json.loads(to_json(kind("a", "0"))) == {"name": "a", "pin": "0"}


def test_a_field_is_excluded_by_its_default_too_and_where_its_class_names_unknown_types():
    by_default = dataclasses.make_dataclass("Account", [("name", str), ("pin", str, Field("", exclude=True))])
    quoted = dataclasses.make_dataclass("Account", [("name", "Name"), ("pin", "Annotated[str, Field(exclude=True)]")])
    assert shown(list, [by_default("a", "0"), quoted("a", "0")]) == [{"name": "a"}] * 2
    with pytest.raises(toolbus.ConfigError, match="write the field 'pin' as Annotated"):
        returning(by_default)


class User(pydantic.BaseModel):
    name: str


class Login(User, extra="allow"):
    password: str = Field(serialization_alias="pass")


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


def families():
    yield User, Login(name="a", password="b", token="c")
    for make in (dataclasses.make_dataclass, msgspec.defstruct):
        base = make("User", [("name", str)])
        yield base, make("Login", [("password", str)], bases=(base,))("a", "b")


@pytest.mark.parametrize(("base", "login"), list(families()))
def test_a_subclass_shows_only_the_declared_fields(base, login):
    assert shown(base, login) == {"name": "a"}
    for annotation, value, step in holders(base, login):
        assert shown(annotation, value)[step] == {"name": "a"}
    for annotation in (base | type(login), Any):
        assert "b" in shown(annotation, login).values()


def test_a_generic_model_shows_only_the_declared_fields_and_a_class_with_none_shows_all():
    login = Login(name="a", password="b")
    assert shown(Page[User], Page(items=[login])) == {"items": [{"name": "a"}]}
    assert shown(Page[User], {"items": [login]}) == {"items": [{"name": "a"}]}
    row = msgspec.defstruct("Row", ["name"], array_like=True)
    assert shown(row, msgspec.defstruct("Longer", ["password"], bases=(row,))("a", "b")) == ["a"]
    base = dataclasses.make_dataclass("Event", [])
    assert shown(base, dataclasses.make_dataclass("Paid", ["id"], bases=(base,))(1)) == {"id": 1}


@dataclasses.dataclass
class Box(Generic[T]):
    field: T


def test_a_class_counts_as_declared_however_the_annotation_names_it():
    login, expected = Login(name="a", password="b"), {"field": {"name": "a"}}
    for kind in (
        dataclasses.make_dataclass("Users", [], bases=(Box[User],)),
        dataclasses.make_dataclass("Fixed", [("field", Final[User])]),
        dataclasses.make_dataclass("Bound", [("field", TypeVar("Bound", bound=User))]),
        typing_extensions.TypedDict("Typed", {"field": User}),
    ):
        assert shown(kind, kind(field=login)) == expected
    assert shown(model(User), {"field": login}) == expected
    assert shown(pydantic.RootModel[list[User]], [login]) == [{"name": "a"}]


async def test_a_model_sees_no_more_of_an_instance_than_the_caller_unless_the_projection_declares_it(testbed):
    worker, login = toolbus.Worker("users"), Login(name="a", password="b")

    def in_full(page) -> list[Login]:
        return page.items

    def users() -> Page[User]:
        """List the users."""
        return Page[User](items=[login])

    worker.tool(effect="read", name="first", model_output=lambda page: {"first": page.items[:1]})(users)
    worker.tool(effect="read", name="full", model_output=in_full)(users)

    @worker.tool(effect="read")
    async def lazily() -> dict[str, Iterable[User]]:
        """List the users."""
        return {"items": iter([login])}

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["first", "full", "lazily"])
    assert (await session.call("first")).for_model() == {"first": [{"name": "a"}]}
    assert (await session.call("full")).for_model() == [{"name": "a", "pass": "b"}]
    assert (await session.call("lazily")).output == {"items": [{"name": "a"}]}


ID = "0a1b2c3d-0000-4000-8000-00000000000f"


@pytest.mark.parametrize(
    ("key", "one", "same"),
    [
        (uuid.UUID, ID, ID.upper()),
        (Decimal, "1.0", "1"),
        (float, "1.0", "1"),
        (timedelta, "PT60S", "PT1M"),
        (datetime, "2030-01-01T00:00:00Z", "2030-01-01T01:00:00+01:00"),
    ],
)
def test_two_spellings_of_one_key_are_refused(key, one, same):
    for holder in (
        model(list[dict[key, int]]),
        dataclasses.make_dataclass("Holder", [("field", list[dict[key, int]])]),
    ):
        tool = echo(holder)
        [entries] = called(tool, {"value": {"field": [{same: 1}]}}).field
        assert [(type(each), entries[each]) for each in entries] == [(key, 1)]
        with pytest.raises(InputProblem, match="spell the same"):
            called(tool, {"value": {"field": [{one: 1, same: 2}]}})


def test_a_class_may_still_drop_entries_of_its_own_accord():
    @dataclasses.dataclass
    class Counts:
        by_price: dict[Decimal, int]

        def __post_init__(self):
            self.by_price = {price: count for price, count in self.by_price.items() if count}

    assert called(echo(Counts), {"value": {"by_price": {"1": 0, "2": 3}}}).by_price == {2: 3}


@pytest.mark.parametrize(
    ("key", "sent", "seen"),
    [
        (uuid.UUID, [ID.upper()], [ID]),
        (Decimal, ["1e3", "01.50", "-0.0", "1E-7", "9" * 40], ["1000", "1.5", "0", "0.0000001", "9" * 40]),
        (Decimal | None, ["1e3"], ["1000"]),
        (float, ["1e3", "0.10000000000000001", "-0.0", "1e300"], ["1000", "0.1", "0", "1e+300"]),
    ],
)
def test_policy_sees_one_spelling_of_a_key(key, sent, seen):
    for kind in (dict[key, int], collections.OrderedDict[key, int], collections.Counter[key]):
        for holder in (model(kind), dataclasses.make_dataclass("Holder", [("field", kind)])):
            tool, input = echo(holder), {"value": {"field": dict.fromkeys(sent, 1)}}
            assert json.loads(as_routed(tool, input))["value"]["field"] == dict.fromkeys(seen, 1)
            entries = called(tool, input).field
            assert type(entries) is kind.__origin__
            assert set(entries) == set(map(Decimal if key == Decimal | None else key, sent))


@pytest.mark.parametrize(("key", "sent"), [(Decimal, "NaN"), (Decimal, "1e99"), (float, "1e999"), (bool, "no")])
def test_a_key_with_no_one_spelling_is_refused_before_policy(key, sent):
    with pytest.raises(InputProblem):
        as_routed(echo(model(dict[key, int])), {"value": {"field": {sent: 1}}})


@pytest.mark.parametrize(("change", "other"), [("to_lower", "A"), ("to_upper", "A"), ("strip_whitespace", "a ")])
def test_two_keys_that_a_constraint_makes_one_are_refused(change, other):
    key = Annotated[str, pydantic.StringConstraints(**{change: True})]
    by_config = model(dict[str, int], **{f"str_{change}": True})
    for holder in (by_config, model(dict[key, int]), model(collections.OrderedDict[key, int])):
        assert len(called(echo(holder), {"value": {"field": {other: 1, "b": 2}}}).field) == 2
        with pytest.raises(InputProblem, match="spell the same"):
            called(echo(holder), {"value": {"field": {other: 1, "a": 2}}})


def test_an_integer_too_large_for_a_float_is_refused_but_a_validator_may_give_an_infinity():
    tool = echo(model(Annotated[float, BeforeValidator(lambda number: number or math.inf)]))
    assert called(tool, {"value": {"field": 0}}).field == math.inf
    with pytest.raises(InputProblem, match="finite"):
        called(echo(model(float)), {"value": {"field": 10**400}})


class Price(pydantic.BaseModel):
    net: int

    @pydantic.computed_field
    def gross(self) -> int:
        return self.net * 2


def test_policy_sees_a_default_that_has_computed_fields():
    for tool, input in with_default(list[Price], [Price(net=3)]):
        assert b'[{"net":3}]' in as_routed(tool, input)
        assert called(tool, input) == [Price(net=3)]


def small(amount):
    if amount > 5:
        raise ValueError
    return amount


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (model(Annotated[int, AfterValidator(small)]), pydantic.create_model("Wire", field=int, fee=(int, 7))),
        (
            dataclasses.make_dataclass(
                "Tip", [("field", int)], namespace={"__post_init__": lambda it: small(it.field)}
            ),
            dataclasses.make_dataclass("Wire", [("field", int), ("fee", int, 7)]),
        ),
    ],
)
def test_no_member_of_a_union_brings_a_default_that_policy_did_not_see(first, second):
    tool = echo(first | second)
    assert called(tool, {"value": {"field": 1}}) == first(field=1)
    assert called(tool, {"value": {"field": 9, "fee": 1}}) == second(field=9, fee=1)
    with pytest.raises(InputProblem):
        called(tool, {"value": {"field": 9}})
    assert called(echo(list[second | first]), {"value": [{"field": 9}]}) == [second(field=9)]


class Cat(pydantic.BaseModel):
    name: str
    lives: int | None = 9

    @pydantic.model_validator(mode="before")
    @classmethod
    def without_nulls(cls, fields):
        return {name: value for name, value in fields.items() if value is not None}


class Dog(pydantic.BaseModel, strict=True):
    born: datetime
    legs: int = 4


def test_a_class_in_a_union_still_has_its_defaults_for_its_validators_and_outside_the_union():
    tool = echo(pydantic.create_model("Home", pet=Cat | Dog, stray=pydantic.Json[Cat]))
    for pet, expected in (
        ({"name": "a", "lives": None}, Cat(name="a")),
        ({"born": "2030-01-01T00:00:00"}, Dog(born=datetime(2030, 1, 1))),
    ):
        home = called(tool, {"value": {"pet": pet, "stray": '{"name": "b"}'}})
        assert (home.pet, home.stray) == (expected, Cat(name="b"))


class Named(pydantic.BaseModel):
    name: str


class Basket(pydantic.BaseModel):
    pet: Cat | Named


def test_a_union_inside_json_text_needs_no_defaults_since_the_bus_fills_in_none_there():
    fields = {"pet": pydantic.Json[Cat | Named], "basket": pydantic.Json[Basket], "any": pydantic.Json}
    home = pydantic.create_model("Home", other=Basket, **fields)
    sent = {"pet": '{"name": "a"}', "basket": '{"pet": {"name": "a"}}', "any": "1", "other": {"pet": {"name": "a"}}}
    assert called(echo(home | Dog), {"value": sent}) == home(**sent)
    assert called(echo(pydantic.Json[Cat | Dog]), {"value": '{"name": "a"}'}) == Cat(name="a")
