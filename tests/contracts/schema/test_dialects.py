"""Every valid schema of an object is served, in the drafts and pattern syntax that people bring."""

import pytest

from toolbus_contracts.effort import Costly, quickly
from toolbus_contracts.inputs import to_json
from toolbus_contracts.schema.checking import Schema, as_input_schema, check_spec, json_problem
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import ToolSpec

STRING, NUMBER = {"type": "string"}, {"type": "number"}


def served(schema):
    schema = as_input_schema(schema)
    assert schema["type"] == "object"
    check_spec(ToolSpec(name="t", description="Do.", effect="read", input_schema=schema), Settings())
    return Schema(schema)


def of(rule, **rest):
    return {"properties": {"a": rule}, **{f"${name}": value for name, value in rest.items()}}


def draft(number):
    return f"http://json-schema.org/draft-0{number}/schema#"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(STRING) | {"type": ["object", "null"]}, "", 1),
        (of({"$ref": "#"}) | {"maxLength": 1}, {"a": "x"}, {"a": "xx"}),
        (of({"properties": {"b": False, "c": True}}), {"c": 1}, {"b": 1}),
        (of(STRING | {"default": None, "format": "sku", "nullable": True, "x-order": 1}), "", None),
        (of(STRING, schema="https://shop.example/meta"), "", 1),
        (of({"items": [STRING], "additionalItems": False}), [""], ["", ""]),
        (of({"minimum": 1, "exclusiveMinimum": True, "exclusiveMaximum": False, "maximum": 2}), 2, 1),
        (of({"dependencies": {"b": ["c"], "d": {"required": ["e"]}}}), {"b": 1, "c": 1}, {"d": 1}),
        (of(STRING | {"$id": "#/properties/a"}, id="My tool"), "", 1),
        (of({"$ref": "#text"}, defs={"t": STRING | {"$id": "#text"}}), "", 1),
        (of({"$ref": "#/$defs/Page<Größe [1]>"}, defs={"Page<Größe [1]>": STRING}), "", 1),
        (of({"$ref": "#/components/T"}) | {"components": {"T": {"pattern": r"^[\w-.]$"}}}, "-", "!"),
        (of({"$ref": "t.json"}, id="https://shop.example/a.json", defs={"t": STRING | {"$id": "t.json"}}), "", 1),
        (of({"$ref": draft(7)}), STRING, {"type": 1}),
        (of({"properties": {"b": {"type": "any", "required": True}}}, schema=draft(3)), {"b": None}, {}),
        (of({"type": ["string", {"divisibleBy": 2}], "disallow": "null"}, schema=draft(3)), 4, 3),
        (of({"const": 1}, schema=draft(6).replace("schema#", "hyper-schema#")), 1, 2),
    ],
)
def test_a_schema_is_served_and_keeps_its_meaning(schema, good, bad):
    checked = served(schema)
    assert checked.problem({"a": good}) is None
    assert checked.problem({"a": bad}).startswith("$.a")


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^[+-\d]$", "-", ","),
        (r"^{{\w+}}$", "{{a}}", "{a}"),
        (r"^a{2}{$", "aa{", "a{"),
        (r"^\<\e\é\_\>$", "<eé_>", "eé_"),
        (r"^\p{Lu}\u{1F600}[^]$", "É😀\n", "é😀\n"),
        (r"^\ud83d\ude00$", "😀", "a"),
        (r"^(?<x>a)\k<x>(?<!b)$", "aa", "ab"),
        (r"\A\d{,2}\Z", "12", "123"),
    ],
)
def test_a_pattern_may_take_the_liberties_that_browsers_allow(pattern, good, bad):
    checked = served(of({"pattern": pattern}))
    assert (checked.problem({"a": good}), "pattern" in checked.problem({"a": bad})) == (None, True)
    assert served({"patternProperties": {pattern: False}}).problem({good: 1})


def test_a_default_that_does_not_fit_is_left_out_and_the_others_are_filled_in():
    rules = {"a": STRING | {"default": None}, "b": {"enum": [1], "default": 2}, "c": {"$ref": "#n"}}
    schema = served({"properties": rules, "$defs": {"n": {"$anchor": "n", "default": 3}}})
    assert schema.with_defaults({}) == {"c": 3}


def test_defaults_that_lead_back_to_their_object_are_filled_in_once():
    schema = served({"type": "object", "properties": {name: {"$ref": "#", "default": {}} for name in "abcdefghijkl"}})
    assert schema.with_defaults({}) == {name: {} for name in "abcdefghijkl"}


def test_a_number_is_a_double_wherever_the_schema_puts_it():
    rules = {
        "ref": {"$ref": "#n"},
        "optional": {"anyOf": [NUMBER, {"type": "null"}]},
        "pair": {"items": [{"type": "integer"}, NUMBER]},
        "table": {"patternProperties": {"^a": NUMBER}},
        "tree": {"$ref": "#"},
    }
    schema = served({"properties": rules, "$defs": {"n": NUMBER | {"$anchor": "n"}}})
    given = {"ref": 1, "optional": 1, "pair": [1, 1], "table": {"a": 1}, "tree": {"ref": 1}, "other": 1}
    wanted = {"ref": 1.0, "optional": 1.0, "pair": [1, 1.0], "table": {"a": 1.0}, "tree": {"ref": 1.0}, "other": 1}
    assert repr(schema.shape.with_doubles(given)) == repr(wanted)


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": STRING}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (of({"$ref": "#/$defs/d0"}, defs=DOUBLING), ""),
        (of({"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}), {}),
        (of({"pattern": "(?=.*c)a"}), "a"),
        (of({"pattern": "a.{1000}c"}), "ab" * 8000),
        (of({"pattern": "((a{99}){99}){99}"}), "a"),
        (of({"uniqueItems": True}), list(range(1000))),
        (of({"items": of({"default": "x" * 9000})}), [{}] * 500),
        (of({}), [0] * 10_000),
    ],
    ids=["doubling", "recursive", "look-ahead", "long", "nested counts", "unique", "defaults", "large"],
)
def test_a_check_that_may_be_slow_says_so_before_it_starts(schema, value):
    with pytest.raises(Costly):
        quickly(lambda: json_problem(Schema(schema, lazy=True), to_json({"a": value})))


def test_an_ordinary_order_is_checked_at_once():
    line = {"properties": {"sku": {"pattern": "^[A-Z]{2}-[0-9]{1,8}$"}, "count": {"minimum": 1, "default": 1}}}
    data = to_json({"a": [{"sku": "AB-12", "count": 2}] * 50})
    assert quickly(lambda: json_problem(Schema(of({"items": line}), lazy=True), data)) is None
