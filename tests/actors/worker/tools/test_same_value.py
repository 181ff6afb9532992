"""A tool gets the value that policy saw, and what its classes can hold is not refused on the way in or out."""

import dataclasses
import enum
import json
import math
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

import toolbus
from tests.actors.worker.tools.test_definition import Colour, Level, as_routed, called, echo, tool_of
from tests.actors.worker.tools.test_values import delivered, returning
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.schema.checking import Schema


def model(kind, default=..., **config):
    return pydantic.create_model("Holder", field=(kind, default), __config__=config)


def with_default(kind, default):
    """A tool and an input that leaves the default to it, as a parameter, a model's field and a dataclass's."""

    def direct(value=default):
        return value

    def held(value):
        return value.field

    direct.__annotations__ = {"value": kind}
    yield tool_of(direct), {}
    classes = [model(kind, default)]
    if isinstance(default, enum.Enum | int | str | Fee):
        classes.append(dataclasses.make_dataclass("Holder", [("field", kind, default)]))
    for holder in classes:
        held.__annotations__ = {"value": holder}
        yield tool_of(held), {"value": {}}


@dataclasses.dataclass(frozen=True)
class Fee:
    amount: int

    def __post_init__(self):
        object.__setattr__(self, "amount", self.amount * 100)


class Options(pydantic.BaseModel):
    account: str = Field("main", exclude=True)
    limit: int = Field(1, serialization_alias="most")


def not_empty(text):
    assert text
    return text


@pytest.mark.parametrize(
    ("kind", "default"),
    [
        (Annotated[int, AfterValidator(lambda euros: euros * 100)], 500),
        (Annotated[list[str], BeforeValidator(lambda text: text.split(","))], ["a"]),
        (Annotated[str, AfterValidator(not_empty)], ""),
        (Fee, Fee(5)),
        (Options, Options(account="savings", limit=3)),
        (dict[str, Any], {"until": date(2030, 1, 31)}),
    ],
)
def test_a_default_that_its_json_would_change_reaches_the_tool_as_it_is(kind, default):
    for tool, input in with_default(kind, default):
        assert called(tool, input) == default


@pytest.mark.parametrize(
    ("kind", "default", "seen"),
    [
        (Annotated[str, AfterValidator(str.upper)], "EUR", b'"EUR"'),
        (Annotated[Colour, AfterValidator(lambda colour: colour.value)], Colour.RED, b'"red"'),
        (Fee, Fee(0), b'{"amount":0}'),
    ],
)
def test_policy_still_sees_a_default_that_its_validator_keeps(kind, default, seen):
    for tool, input in with_default(kind, default):
        assert seen in as_routed(tool, input)


def test_policy_sees_a_default_whose_validator_reads_other_fields():
    class Range(pydantic.BaseModel):
        least: int
        most: Annotated[int, AfterValidator(lambda most, info: max(most, info.data["least"]))] = 5

    assert json.loads(as_routed(echo(Range), {"value": {"least": 1}})) == {"value": {"least": 1, "most": 5}}


def test_a_value_that_one_model_of_a_union_refuses_does_not_become_another_with_fewer_fields():
    class Payment(pydantic.BaseModel):
        amount: Decimal

    class Quote(pydantic.BaseModel):
        amount: Annotated[Decimal, Field(decimal_places=2)]
        dry_run: bool

    for kind in (Payment | Quote, Quote | Payment):
        tool = echo(list[kind])
        got = called(tool, {"value": [{"amount": 1, "dry_run": True}, {"amount": 1}]})
        assert got == [Quote(amount=1, dry_run=True), Payment(amount=1)]
        with pytest.raises(InputProblem, match="2 decimal places"):
            called(tool, {"value": [{"amount": 1.005, "dry_run": True}]})


visits = []


def counted(value):
    visits.append(value)
    assert value != "bad"
    return value


class Leaf(pydantic.BaseModel):
    name: Annotated[str, AfterValidator(counted)]


class And(pydantic.BaseModel):
    op: Literal["and"] = "and"
    parts: list["And | Or | Named | Leaf | str"]


class Or(And):
    op: Literal["or"]


class Named(pydantic.BaseModel):
    label: str = Field(alias="as")
    parts: list["And | Or | Named | Leaf | str"]


def test_a_tree_of_models_is_validated_once_and_not_once_for_each_member_on_each_level():
    def tree(name):
        value = {"name": name}
        for more in [{}, {"op": "or"}, {"as": "a"}] * 3:
            value = {"parts": [value, "text"]} | more
        return {"value": value}

    tool = echo(Named)
    visits.clear()
    got = called(tool, tree("good"))
    for kind in [Named, Or, And] * 3:
        assert (type(got), got.parts[1]) == (kind, "text")
        got = got.parts[0]
    assert (got.name, visits) == ("good", ["good"])
    with pytest.raises(InputProblem, match="does not accept"):
        called(tool, tree("bad"))
    assert visits == ["good", "bad"]


@pytest.mark.parametrize(
    ("holder", "sent"),
    [
        (model(int | None, Field(None, alias="cents"), extra="allow", populate_by_name=True), {"field": 900}),
        (model(int | None, Field(None, validation_alias=pydantic.AliasChoices("a", "b")), extra="allow"), {"b": 900}),
        (model(int, Field(900, validation_alias=pydantic.AliasPath("a", 0))), {"field": 1}),
        (model(dict[int, int]), {"field": {"07": 900}}),
    ],
)
def test_no_value_reaches_a_model_under_a_name_that_policy_would_not_look_for(holder, sent):
    with pytest.raises(InputProblem):
        as_routed(echo(holder), {"value": sent})


def test_policy_is_shown_no_value_for_a_field_that_a_models_dataclass_keeps_for_itself():
    user = dataclasses.make_dataclass("User", [("admin", bool, dataclasses.field(default=False, init=False))])
    tool = echo(model(user) | Leaf)
    assert called(tool, {"value": {"field": {}}}).field == user()
    with pytest.raises(InputProblem):
        as_routed(tool, {"value": {"field": {"admin": True}}})


def test_a_field_that_no_input_could_fill_is_refused_at_once():
    with pytest.raises(toolbus.ConfigError, match="AliasPath"):
        echo(model(int, Field(validation_alias=pydantic.AliasPath("a", 0))))


def test_policy_sees_a_decimal_as_a_number_under_keys_with_a_pattern():
    tool = echo(dict[Annotated[str, Field(pattern="^[A-Z]{3}$")], Decimal])
    assert as_routed(tool, {"value": {"EUR": "5000.0"}}) == b'{"value":{"EUR":5000}}'
    with pytest.raises(InputProblem):
        as_routed(tool, {"value": {"euro": 1}})


CENTS = Annotated[float, msgspec.Meta(multiple_of=0.01, ge=0)]


@pytest.mark.parametrize(
    ("kind", "sent", "wrong"),
    [
        (CENTS, 19.99, 19.995),
        (dataclasses.make_dataclass("Price", [("euros", CENTS)]), {"euros": 0.07}, {"euros": -1}),
        (pydantic.HttpUrl, "https://example.org/?filter[id]=1|2", "https://example.org\\@example.com"),
        (Annotated[str, Field(pattern=re.compile("^[a-z]+$", re.IGNORECASE))], "EUR", 1),
        (model(dict[Level, int]), {"field": {"3": 1}}, {"field": {"2": 1}}),
    ],
)
def test_what_a_type_allows_goes_in_and_comes_back(kind, sent, wrong):
    tool = echo(kind)
    assert delivered(tool, called(tool, {"value": sent})) == sent
    with pytest.raises(InputProblem):
        as_routed(tool, {"value": wrong})


class Receipt(pydantic.BaseModel):
    total: Decimal

    @pydantic.field_serializer("total")
    def as_number(self, total):
        return float(total)


class Envelope(pydantic.BaseModel):
    id: int

    @pydantic.model_serializer
    def wrapped(self):
        return {"data": self.id}


class Sparse(pydantic.BaseModel):
    note: str | None

    def model_dump(self, **options):
        return super().model_dump(**options, exclude_none=True)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings", "ignore:`json_encoders` is deprecated")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Receipt(total="1.5"), {"total": 1.5}),
        (lambda: Envelope(id=1), {"data": 1}),
        (lambda: Sparse(note=None), {}),
        (lambda: model(Decimal, json_encoders={Decimal: float})(field="1.5"), {"field": 1.5}),
        (lambda: model(Annotated[date, PlainSerializer(lambda day: day.year)])(field="2030-01-31"), {"field": 2030}),
        (lambda: model(Annotated[int, Field(le=9), AfterValidator(lambda n: n * 100)])(field=5), {"field": 500}),
        (lambda: model(Annotated[pydantic.SecretStr, Field(min_length=12)])(field="x" * 12), {"field": "*" * 10}),
        (lambda: model(Annotated[str, Field(pattern=r"^\w+$")])(field="Zoë"), {"field": "Zoë"}),
        (lambda: model(Annotated[str, Field(pattern=re.compile("^a$", re.IGNORECASE))])(field="A"), {"field": "A"}),
        (lambda: model(Decimal, 0)(), {"field": 0}),
        (lambda: model(str, None)(), {"field": None}),
        (lambda: model(float, math.inf)(field=1), {"field": 1}),
        (lambda: dataclasses.make_dataclass("Holder", [("field", str, None)])(), {"field": None}),
    ],
)
def test_an_instance_of_the_class_that_a_tool_declares_is_a_valid_output(make, expected):
    value = make()
    assert delivered(returning(type(value)), value) == expected


def test_an_output_of_the_wrong_type_is_still_refused():
    for holder in (model(str, None), dataclasses.make_dataclass("Holder", [("field", str, None)])):
        assert Schema(returning(holder).spec.output_schema).problem({"field": 1}).startswith("$.field")


def test_a_tool_can_return_any_json_value():
    assert delivered(returning(dict[str, pydantic.JsonValue]), {"a": [1]}) == {"a": [1]}


def test_a_decimal_that_is_nearly_whole_fits_a_float():
    tool, value = returning(float), Decimal(1) / 3 * 3
    assert delivered(tool, msgspec.Raw(tool.numbers.mended(value, to_json(value)))) == 1
