import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.tools import (
    SESSION,
    Sender,
    ToolSpec,
    fill_template,
    lane_and_business_id,
    template_fields,
    version_of,
)

ANN = Sender("ann", "chat", {"tenant": 7})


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
    first, second = (fill_template("{a}:{b}", {"a": a, "b": b}, ANN) for a, b in (one, other))
    assert (first == second) == (one == other)


def test_an_id_is_the_same_as_a_number_and_as_a_string():
    assert fill_template("o:{order.id}", {"order": {"id": 7}}, ANN) == fill_template(
        "o:{order.id}", {"order": {"id": "7"}}, ANN
    )


@pytest.mark.parametrize("order", [None, {}, {"id": None}, {"id": [1]}, {"id": "x" * 513}, "text"])
def test_a_template_field_that_is_missing_or_no_id_is_named(order):
    with pytest.raises(InputProblem, match=r"\$\.order\.id"):
        fill_template("o:{order.id}", {"order": order}, ANN)


def test_template_fields_are_listed():
    assert template_fields("{{x}}{a}:{b.c}") == ["a", "b.c"]


def test_a_lane_is_none_the_session_or_filled_in():
    lanes = [lane_and_business_id(spec(lane=lane), {"id": "A"}, ANN)[0] for lane in (None, SESSION, "o:{id}")]
    assert lanes == [None, SESSION, '["o:","A"]']


@pytest.mark.parametrize(
    ("field", "same", "other"),
    [
        ("ctx.principal", ANN._replace(session="other"), ANN._replace(principal="bob")),
        ("ctx.session", ANN._replace(claims={}), ANN._replace(session="other")),
        ("ctx.session", ANN, ANN._replace(principal="bob")),
        ("ctx.claims.tenant", Sender("bob", "other", {"tenant": 7.0}), ANN._replace(claims={"tenant": 8})),
    ],
)
def test_a_template_names_the_sender_whatever_the_input_says(field, same, other):
    arguments = {"ctx": {"principal": "eve", "session": "hers", "claims": {"tenant": 1}}}
    filled = [fill_template(f"{{{field}}}", arguments, sender) for sender in (ANN, same, other)]
    assert filled[0] == filled[1] != filled[2]


def test_a_claim_that_a_template_needs_is_named_when_it_is_missing():
    with pytest.raises(InputProblem, match="claim 'region' must be"):
        fill_template("{ctx.claims.region}", {}, ANN)
