import json
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from types import MappingProxyType
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_contracts.inputs import InputProblem, canonical, fingerprint, parse_input, parse_json, to_json

seeded = settings(derandomize=True, deadline=None, database=None)
NAN = float("nan")
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
objects = st.dictionaries(st.text(), values, max_size=4)


def parsed(text):
    return parse_input(text if isinstance(text, bytes) else text.encode(), 512 * 1024, 64)


def print_of(text):
    return fingerprint(canonical(parsed(text)))


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


@seeded
@given(objects)
def test_key_order_white_space_and_escapes_do_not_change_a_fingerprint(value):
    assert print_of(json.dumps(value)) == print_of(json.dumps(reversed_keys(value), indent=3, ensure_ascii=False))


@seeded
@given(objects)
def test_the_canonical_form_is_its_own_canonical_form(value):
    once = canonical(parsed(json.dumps(value)))
    assert canonical(parsed(once)) == once


@seeded
@given(st.integers(-(10**40), 10**40))
def test_a_whole_number_is_exact_however_it_is_spelled(n):
    spellings = [f"{n}", f"{n}.0", f"{n}e0", f"{n * 100}E-2"]
    assert {canonical(parsed(f'{{"n": {text}}}')) for text in spellings} == {b'{"n":%d}' % n}
    assert print_of(f'{{"n": {n}.0}}') != print_of(f'{{"n": {n + 1}.0}}')


@seeded
@given(objects)
def test_the_canonical_form_loses_nothing_so_other_input_has_another_fingerprint(value):
    text = json.dumps(value)
    assert json.loads(canonical(parsed(text)), parse_float=Decimal) == json.loads(text, parse_float=Decimal)


def test_values_that_python_finds_equal_have_different_fingerprints():
    assert len({print_of(f'{{"n": {text}}}') for text in ["1", "true", '"1"', "[1]", "0", "false", "null"]}) == 7


def test_stored_fingerprints_stay_valid():
    text = '{"b": [1.0, 0.1, 1e-7, -0.0, 1e22, null], "é": "\\u00e9\\n\\"\\u001f😀", "a": {"z": true, "Z": 19.99}}'
    spelled = '{"a":{"Z":19.99,"z":true},"b":[1,0.1,1e-7,0,10000000000000000000000,null],"é":"é\\n\\"\\u001f😀"}'
    assert canonical(parsed(text)) == spelled.encode()
    assert print_of(text) == "b4ffb49f6165a5d5e5a405860dde7377ecdd48e0eeb6602f4940447a83d9827b"


@pytest.mark.parametrize(
    ("text", "code", "says"),
    [
        ('{"amount":1,"amount":1000}', "invalid-input", "'amount' appears twice"),
        ('{"a":[{"amount":1,"\\u0061mount":1000}]}', "invalid-input", "'amount' appears twice"),
        ('{"n": NaN}', "invalid-input", "NaN"),
        ('{"n": -Infinity}', "invalid-input", "Infinity"),
        ('{"n": 1e999}', "invalid-input", "too large"),
        ('{"n": ' + "9" * 5000 + "}", "invalid-input", "digits"),
        ('{"s": "\\ud800"}', "invalid-input", "surrogate"),
        ('{"\\ud800": 1, "a": 2}', "invalid-input", "surrogate"),
        ('{"a": 1,}', "invalid-input", "line 1"),
        (b'{"a": "\xff"}', "invalid-input", "UTF-8"),
        ("[]", "invalid-input", "object"),
        ('{"a":' * 65 + "1" + "}" * 65, "input-too-large", "64 levels"),
        ("[" * 200_000, "input-too-large", "64 levels"),
        (" " * 600_000, "input-too-large", "524,288"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_json_that_readers_disagree_on_is_refused(text, code, says):
    with pytest.raises(InputProblem, match=says) as raised:
        canonical(parsed(text))
    assert raised.value.failure.code == code


def test_nesting_up_to_the_limit_is_accepted_and_brackets_in_strings_do_not_count():
    assert parsed('{"a":' * 64 + '"[[[["' + "}" * 64)


@seeded
@given(st.binary() | st.text('{}[]":,0123456789.eE-\\ud8a ').map(lambda text: f'{{"a":{text}}}'.encode()))
def test_any_bytes_give_an_object_or_a_problem_that_can_be_sent(data):
    try:
        assert canonical(parsed(data)).startswith(b"{")
    except InputProblem as problem:
        assert msgspec.json.encode(problem.failure)


class Loose(pydantic.BaseModel):
    value: Any = pydantic.Field(serialization_alias="Value")


@dataclass
class Holder:
    value: Any


class Metres(float):
    pass


class Name(str):
    pass


@pytest.mark.parametrize("number", [NAN, float("inf"), Decimal("NaN"), Decimal("-Infinity"), Metres("nan")])
@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: {"a": [n]}, Holder, lambda n: Loose(value={"a": n})])
def test_nan_is_refused_and_never_becomes_null(number, wrap):
    with pytest.raises(InputProblem):
        to_json(wrap(number))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Holder([None, Decimal("1.50"), date(2030, 1, 2), "NaN"]), b'{"value":[null,"1.50","2030-01-02","NaN"]}'),
        ([Loose(value=None), msgspec.Raw(b"null")], b'[{"Value":null},null]'),
        (MappingProxyType({"a": None}), b'{"a":null}'),
        ([Metres(1.5), Name("n"), None], b'[1.5,"n",null]'),
        ({Decimal("1.5"): None}, b'{"1.5":null}'),
    ],
)
def test_python_values_are_encoded(value, text):
    assert to_json(value) == text


def test_what_is_not_json_is_a_problem():
    circle = []
    circle.append(circle)
    for value in (object(), circle, {(1, 2): 3}):
        with pytest.raises(InputProblem):
            to_json(value)


@pytest.mark.parametrize("text", ["1234567890123456.01", "12345678901234567.89", "0.99999999999999999999", "1e-400"])
def test_a_number_is_refused_rather_than_made_whole(text):
    with pytest.raises(InputProblem, match="fraction"):
        parse_input(b'{"a":%b}' % text.encode(), 100, 1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (r'{"a": 1, "\u0061": "\u003a"}', "appears twice"),
        (r'{"": ":", "": "\\"}', "appears twice"),
        (r'{"a": "\"]]]]", "b": [[[1]]]}', "nested more than 3"),
        (r'{"a": "[[[[\\", "b:": [[":"]], "c": "\u003a"}', None),
        (r'{"a": "\\u003a", "b": "\u003A", "c": "\\\u003a"}', None),
        (r'{"a": 1, "a": "\u003A"}', "appears twice"),
        (r'["\ud800"]', "half of a Unicode"),
    ],
)
def test_what_stands_in_a_string_neither_hides_nor_feigns_a_fault(text, problem):
    if problem is None:
        assert parse_json(text.encode(), 3) == json.loads(text)
    else:
        with pytest.raises(InputProblem, match=problem):
            parse_json(text.encode(), 3)


@pytest.mark.parametrize("beside", [None, range(2)])
def test_a_time_whose_offset_has_seconds_keeps_its_instant(beside):
    odd, usual = (datetime(year, 5, 1, 12, tzinfo=ZoneInfo("Africa/Monrovia")) for year in (1960, 1975))
    paris = datetime(1960, 5, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))
    written, keys, _ = json.loads(to_json([[odd, usual, paris], {odd: 1}, beside]))
    assert written == ["1960-05-01T12:44:30Z", "1975-05-01T12:00:00Z", "1960-05-01T12:00:00+01:00"]
    assert list(keys) == written[:1]


@pytest.mark.parametrize("beside", [None, range(2)])
def test_a_nan_under_a_datetime_is_refused(beside):
    with pytest.raises(InputProblem, match="NaN"):
        to_json([{datetime(2020, 1, 1): float("nan")}, beside])


def test_the_earliest_local_time_can_be_sent():
    assert to_json(datetime.min.replace(tzinfo=ZoneInfo("Europe/Berlin"))).startswith(b'"0001-01-01T00:00:00+00:5')
