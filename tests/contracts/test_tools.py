import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.tools import SESSION, ToolSpec, fill_template, lane_of, template_fields, version_of


def spec(**changes):
    plain = ToolSpec(name="t", description="Do.", effect="write", input_schema={"type": "object", "title": "T"})
    return msgspec.structs.replace(plain, **changes)


def test_a_version_does_not_depend_on_how_a_worker_spells_its_spec():
    sent = [msgspec.json.encode(spec(timeout=timeout)) for timeout in (30, 30.0)]
    assert sent[0] != sent[1]
    assert len({version_of(msgspec.json.decode(data, type=ToolSpec)) for data in sent}) == 1
    assert version_of(spec(input_schema={"title": "T", "type": "object"})) == version_of(spec())


def test_any_change_makes_a_new_version():
    changes = [{}, {"effect": "read"}, {"idempotent": True}, {"lane": "x"}, {"once": "x"}, {"output_schema": {}}]
    assert len({version_of(spec(**change)) for change in changes}) == len(changes)


def test_only_reads_and_idempotent_tools_are_repeatable():
    specs = [spec(effect="read"), spec(idempotent=True), spec(), spec(effect="destructive")]
    assert [each.repeatable for each in specs] == [True, True, False, False]


pairs = st.tuples(*[st.text(':",\\a', max_size=3)] * 2)


@settings(derandomize=True, deadline=None, database=None)
@given(pairs, pairs)
def test_no_value_can_pass_for_a_separator(one, other):
    first, second = (fill_template("{a}:{b}", {"a": a, "b": b}) for a, b in (one, other))
    assert (first == second) == (one == other)


def test_an_id_is_the_same_as_a_number_and_as_a_string():
    assert fill_template("o:{order.id}", {"order": {"id": 7}}) == fill_template("o:{order.id}", {"order": {"id": "7"}})


@pytest.mark.parametrize("order", [None, {}, {"id": None}, {"id": [1]}, {"id": "x" * 513}, "text"])
def test_a_template_field_that_is_missing_or_no_id_is_named(order):
    with pytest.raises(InputProblem, match=r"\$\.order\.id"):
        fill_template("o:{order.id}", {"order": order})


def test_template_fields_are_listed():
    assert template_fields("{{x}}{a}:{b.c}") == ["a", "b.c"]


def test_a_lane_is_none_the_session_or_filled_in():
    lanes = [lane_of(spec(lane=lane), {"id": "A"}) for lane in (None, SESSION, "o:{id}")]
    assert lanes == [None, SESSION, '["o:","A"]']
