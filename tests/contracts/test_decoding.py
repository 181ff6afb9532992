import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolbus_contracts.calls import CallRequest, Provenance, Wait
from toolbus_contracts.queries import Request
from toolbus_contracts.wire import BadMessage, Decoder, Message, encode
from toolbus_contracts.work import Report, RunResult

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
decode = Decoder(CallRequest | Report | Request)
CALL = CallRequest(
    request_id="r", principal="p", session="s", scope=["t"], tool="t", key="k", provenance=Provenance(model="m")
)
SAMPLES = [CALL, Wait(call_id="c"), Report(instance="i", clock=1.5, results=[RunResult(run="r", ended="returned")])]


@st.composite
def damaged(draw):
    data = encode(draw(st.sampled_from(SAMPLES)))
    start = draw(st.integers(0, len(data)))
    patch = draw(st.binary(max_size=4) | st.sampled_from([b"\\ud800", b"\xff", b"1e999", b"9" * 5000, b"[" * 5000]))
    return data[:start] + patch + data[start + draw(st.integers(0, 4)) :]


@seeded
@given(st.binary() | damaged())
def test_any_bytes_give_a_message_or_a_refusal_that_can_be_sent(data):
    try:
        assert isinstance(decode(data), Message)
    except BadMessage as error:
        assert len(str(error)) <= 300
        assert encode(str(error))


@pytest.mark.parametrize("message", SAMPLES)
def test_a_message_comes_back_as_it_was_sent(message):
    assert decode(encode(message)) == message


@pytest.mark.parametrize("message", SAMPLES)
@pytest.mark.parametrize("change", [{"v": 2}, {"v": 0}, {"v": "1"}, {"v": None}, {"app": "other"}, {"type": "Done"}])
def test_an_unknown_version_field_or_type_is_refused(message, change):
    with pytest.raises(BadMessage):
        decode(json.dumps(json.loads(encode(message)) | change).encode())


def test_an_unknown_field_inside_a_part_is_refused():
    with pytest.raises(BadMessage, match="vendor"):
        decode(encode(CALL).replace(b'"model"', b'"vendor"'))


@pytest.mark.parametrize("field", [b'"input":', b'"claims":{"a":'])
def test_endless_nesting_is_refused(field):
    with pytest.raises(BadMessage):
        decode(b'{"type":"CallRequest",' + field + b"[" * 500_000)
