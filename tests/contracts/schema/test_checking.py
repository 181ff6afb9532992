import copy
import time

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_contracts.errors import MAX_MESSAGE_CHARS, ConfigError
from toolbus_contracts.inputs import InputProblem, parse_input
from toolbus_contracts.schema.checking import Schema, check_spec, object_rooted
from toolbus_contracts.schema.filling import DECIMAL_SCHEMA
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import SESSION, ToolSpec

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def nested(levels, value):
    for _ in range(levels):
        value = {"next": value}
    return value


names = st.sampled_from("abc")
scalars = st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from([0.5, "", "a", "abc"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3), max_leaves=6
)
objects = st.dictionaries(names, values)
leaves = st.sampled_from(
    [True, False, {}, STRING, INTEGER, NULL, {"minimum": 1}, {"maxLength": 1}, {"enum": ["a", 1]}, {"type": "object"}]
)


def compounds(inner):
    several = st.lists(inner, min_size=1, max_size=2)
    with_default = st.builds(lambda schema, default: {"allOf": [schema], "default": default}, inner, values)
    return st.one_of(
        st.fixed_dictionaries(
            {"properties": st.dictionaries(names, inner | with_default | st.just({"$ref": "#"}))},
            optional={
                "required": st.lists(names, unique=True),
                "additionalProperties": inner,
                "patternProperties": st.fixed_dictionaries({"^b": inner}),
                "maxProperties": st.just(2),
                "propertyNames": inner,
            },
        ),
        st.fixed_dictionaries({"items": inner}, optional={"prefixItems": several, "contains": inner}),
        st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), several, min_size=1),
        st.fixed_dictionaries({"not": inner}),
        st.fixed_dictionaries({"if": inner, "then": inner}, optional={"else": inner}),
    )


schemas = compounds(st.recursive(leaves, compounds, max_leaves=5))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(schemas, st.lists(objects | values, min_size=4, max_size=4))
def test_validation_and_defaults_agree_with_jsonschema(schema, candidates):
    ours, oracle = Schema(schema), jsonschema.Draft202012Validator(schema)
    for value in candidates:
        problem = ours.problem(value)
        assert (problem is None) == oracle.is_valid(value)
        if problem is not None:
            assert problem.startswith("$")
        elif isinstance(value, dict):
            before = copy.deepcopy(value)
            filled = ours.with_defaults(value)
            assert oracle.is_valid(filled)
            assert value == before
            assert (filled is value) == (filled == value)


PET = {"anyOf": [obj(["kind"], kind={"const": kind}, **{field: INTEGER}) for kind, field in [("a", "x"), ("b", "y")]]}


@pytest.mark.parametrize(
    ("schema", "value", "text"),
    [
        (obj(["a", "b"], a=STRING, b=STRING), {}, '$: "a", "b" are missing (required).'),
        (obj(a=STRING), {"z": 1}, '$: unexpected "z"; the names allowed are "a" (additionalProperties).'),
        (obj(a={"items": obj(n=INTEGER)}), {"a": [{}, {"n": "1"}]}, "$.a[1].n: must be of type integer (type)."),
        (obj(a={"anyOf": [obj(n=INTEGER), NULL]}), {"a": {"n": 0.5}}, "$.a.n: must be of type integer (type)."),
        (obj(a={"anyOf": [STRING, NULL]}), {"a": 1}, "$.a: must be of type string or null (anyOf)."),
        (obj(a={"enum": list("wxyz")}), {"a": "q"}, '$.a: must be one of "w", "x", "y", "z" (enum).'),
        (PET, {"kind": "b", "y": "1"}, "$.y: must be of type integer (type)."),
        ({"additionalProperties": STRING}, {"a\nb": 1}, '$["a\\nb"]: must be of type string (type).'),
        (obj(**{"a/b %": STRING}), {"a/b %": 1}, '$["a/b %"]: must be of type string (type).'),
        ({"maximum": 100}, 10**30, "$: the value is greater than the maximum of 100 (maximum)."),
    ],
)
def test_a_problem_names_the_path_and_the_rule(schema, value, text):
    assert Schema(schema).problem(value) == text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "yesterday"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^\p{L}+$"}, "Zoë", "Zoë\n"),
        ({"pattern": r"^(?=.*\d)\w+$"}, "a1", "ab"),
        ({"$ref": "#a", "$defs": {"x": {"$anchor": "a", **STRING}}}, "a", 1),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [STRING]}, ["a", 1], [1]),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"$id": "urn:x", "$ref": "#/$defs/y", "$defs": {"y": STRING}}}}, "a", 1),
    ],
)
def test_formats_patterns_and_older_drafts_are_checked(schema, good, bad):
    assert Schema(schema).problem(good) is None
    assert Schema(schema).problem(bad).startswith("$")


@pytest.mark.parametrize(
    "rule", [INTEGER, {"maxLength": 3}, {"enum": [1]}, {"const": 1}, {"pattern": "^x"}, {"format": "date"}, {"not": {}}]
)
def test_a_problem_never_repeats_the_value(rule):
    assert "hunter2" not in Schema(obj(a=rule)).problem({"a": "hunter2" * 10_000})


def test_a_problem_is_short_however_many_and_long_the_names():
    assert len(Schema(obj()).problem({f"{n}" * 500: 1 for n in range(300)})) < MAX_MESSAGE_CHARS


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [obj(next={"$ref": "#"}, tag={"const": tag}) for tag in "ab"]}, nested(60, 5)),
        ({"anyOf": [{"type": "array", "items": STRING}, NULL]}, [1] * 250_000),
        ({"pattern": "^(a+)+$"}, "a" * 5000 + "!"),
        ({"pattern": r"^(a+)+\1$"}, "a" * 5000 + "!"),
        ({"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"allOf": [{"$ref": "#"}], **STRING}}}, 1),
    ],
    ids=["recursive union", "many errors", "nested repeats", "back reference", "circle of refs"],
)
def test_a_refusal_is_quick(schema, value):
    started = time.process_time()
    assert Schema(schema).problem(value)
    assert time.process_time() - started < 1


def test_an_empty_input_fits_no_parameters_and_names_a_required_one():
    assert Schema(obj()).problem({}) is None
    assert "order_id" in Schema(obj(["order_id"], order_id=STRING)).problem({})


def test_defaults_reach_nested_objects_arrays_refs_and_optionals():
    line = {"$ref": "#/$defs/Line"}
    schema = obj(
        lines={"type": "array", "items": line},
        extra={"anyOf": [line, NULL], "default": None},
        first=line | {"default": {}},
        by_name={"additionalProperties": line},
        pair={"prefixItems": [STRING, line]},
    ) | {"$defs": {"Line": obj(count={"type": "number", "default": 1.0})}}
    one = {"count": 1}
    given = {"lines": [{}, {"count": 5}], "extra": {}, "by_name": {"k": {}}, "pair": ["a", {}]}
    filled = Schema(schema).with_defaults(given)
    assert filled == {
        "lines": [one, {"count": 5}],
        "extra": one,
        "first": one,
        "by_name": {"k": one},
        "pair": ["a", one],
    }
    assert type(filled["first"]["count"]) is int
    assert Schema(schema).with_defaults({}) == {"extra": None, "first": one}
    assert Schema(schema).with_defaults(filled) is filled


def test_defaults_come_from_the_alternative_that_fits():
    schema = Schema({"oneOf": [obj(["k"], k={"const": k}, n={"default": k * 2}) for k in "abc"]})
    assert [schema.with_defaults({"k": k})["n"] for k in "abc"] == ["aa", "bb", "cc"]


def test_a_default_that_holds_itself_ends():
    assert Schema(obj(next={"$ref": "#", "default": {}})).with_defaults({}) == {"next": {}}


def test_defaults_cannot_blow_an_input_up():
    schema = Schema(obj(items={"items": obj(text={"default": "x" * 30_000})}))
    with pytest.raises(InputProblem) as raised:
        schema.with_defaults({"items": [{} for _ in range(100_000)]})
    assert raised.value.failure.code == "input-too-large"


MONEY = Schema(obj(amount=DECIMAL_SCHEMA | {"maximum": 10**6}))


@pytest.mark.parametrize(
    ("text", "seen"),
    [("19.99", 19.99), ('"19.99"', 19.99), ('"19.990"', 19.99), ('"20000"', 20000), ('"2E+4"', 20000), ("2e4", 20000)],
)
def test_a_decimal_has_one_spelling_once_filled(text, seen):
    value = parse_input(f'{{"amount": {text}}}'.encode(), 100, 2)
    assert MONEY.problem(value) is None
    assert repr(MONEY.with_defaults(value)["amount"]) == repr(seen)


def test_a_decimal_string_too_long_for_a_double_keeps_every_digit():
    value = {"amount": "0.123456789012345678"}
    assert MONEY.problem(value) is None
    assert MONEY.with_defaults(value) is value


@pytest.mark.parametrize(
    "amount",
    ["NaN", "Infinity", "1_0", " 1", "1,5", "٣", "1\n", "1e999999", "1000001", "1000000.0000000000000001", 0.1 + 0.2],
)
def test_a_decimal_that_is_odd_rounded_or_out_of_bounds_is_refused(amount):
    assert MONEY.problem({"amount": amount}).startswith("$.amount: ")


NODE = obj(["name"], name=STRING, next={"$ref": "#/$defs/Node"})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Node", "$defs": {"Node": obj(["name"], name=STRING)}},
        {"$ref": "#/$defs/Node", "$defs": {"Node": NODE}},
        {"$ref": "#/$defs/Alias", "$defs": {"Alias": {"$ref": "#/$defs/Node"}, "Node": NODE}},
        {"$ref": "#/$defs/Node", "required": ["next"], "$defs": {"Node": NODE}},
        {"$ref": "#/definitions/N", "definitions": {"N": obj(name=STRING, next={"$ref": "#"})}},
    ],
)
def test_a_schema_with_ref_at_its_root_is_published_as_an_object_and_validates_the_same(schema):
    rooted = object_rooted(copy.deepcopy(schema))
    assert rooted["type"] == "object"
    check_spec(spec(input_schema=rooted), Settings())
    for value in [{}, [], {"name": "a"}, {"name": 1}, {"name": "a", "next": {"name": "b"}}, {"name": "a", "next": {}}]:
        assert (Schema(rooted).problem(value) is None) == jsonschema.Draft202012Validator(schema).is_valid(value)


def test_a_ref_to_something_else_is_not_made_an_object():
    schema = {"$ref": "#/$defs/Colour", "$defs": {"Colour": {"enum": ["red"]}}}
    assert object_rooted(schema) == schema


def spec(**changes):
    schema = obj(id=STRING, order={"anyOf": [obj(id=INTEGER), NULL]}, tags={"type": "array"}, extra={"type": "object"})
    return msgspec.structs.replace(
        ToolSpec(name="t", description="Do.", effect="write", input_schema=schema), **changes
    )


@pytest.mark.parametrize("lane", [None, SESSION, "printer", "o:{id}", "{order.id}/{id}", "{extra.anything}", "{{x}}"])
def test_a_sound_tool_is_accepted(lane):
    assert check_spec(spec(lane=lane, once="r:{id}", timeout=30, output_schema=STRING), Settings()) is None


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"name": "a.b"}, "1 to 63 letters"),
        ({"name": "a\n"}, "1 to 63 letters"),
        ({"description": " \n"}, "no description"),
        ({"description": "x" * 4001}, "shorten it to 4,000"),
        ({"timeout": 0}, "timeout="),
        ({"timeout": float("nan")}, "timeout="),
        ({"timeout": "30"}, "timeout="),
        ({"idempotent": "no"}, "idempotent="),
        ({"input_schema": obj(a={"description": "x" * 70_000})}, "cut it to 65,536"),
        ({"input_schema": obj(a={"type": "strin"})}, "at $.properties.a.type"),
        ({"input_schema": obj(a={"required": True})}, "at $.properties.a.required"),
        ({"input_schema": obj() | {"$defs": {"unused": {"minimum": "1"}}}}, "unused"),
        ({"input_schema": obj(a={"pattern": "("})}, "regex"),
        ({"input_schema": obj(a={"$ref": "#/$defs/Gone"})}, "Gone"),
        ({"input_schema": obj() | {"$schema": 7}}, "not valid"),
        ({"input_schema": obj(a={"maximum": float("inf")})}, "cannot be used"),
        ({"input_schema": {"type": "array"}}, '"type": "object"'),
        ({"output_schema": {"type": 5}}, "output schema"),
        ({"lane": "o:{id"}, "malformed"),
        ({"lane": "o:{}"}, "malformed"),
        ({"lane": "o:{id!r}"}, "malformed"),
        ({"lane": ""}, "lane="),
        ({"lane": "o:{order_id}"}, "'order_id'"),
        ({"lane": "o:{order.number}"}, "'order.number'"),
        ({"lane": "o:{id.more}"}, "'id.more'"),
        ({"once": "o:{tags}"}, "'tags'"),
        ({"once": "refund"}, "names no input field"),
    ],
)
def test_a_tool_that_cannot_be_served_is_refused_in_one_line(changes, says):
    with pytest.raises(ConfigError) as raised:
        check_spec(spec(**changes), Settings())
    assert says in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_ref_is_never_fetched(tmp_path):
    (file := tmp_path / "other.json").write_text('{"type": "string"}')
    with pytest.raises(ConfigError, match="nothing is fetched"):
        check_spec(spec(input_schema=obj(a={"$ref": file.as_uri(), "default": "a"})), Settings())
