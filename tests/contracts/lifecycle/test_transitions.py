"""`Call.apply` turns away a record that cannot follow. test_call_machine.py shows that it takes all that can."""

import msgspec
import pytest

from toolbus_contracts.lifecycle.records import Accepted, Decided, Finished, Rechecked, Started
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.lifecycle.transitions import IllegalTransition
from toolbus_contracts.wire import NULL

QUEUED = Accepted(
    **dict.fromkeys(["call_id", "app", "principal", "session", "tool", "key"], "x"),
    **dict.fromkeys(["request_id", "fingerprint", "version"], "x"),
    **dict.fromkeys(["at", "timeout", "start_within", "max_output_bytes"], 1),
    input=NULL,
    effect="write",
    repeatable=False,
)
PARKED = msgspec.structs.replace(QUEUED, approver="operator")
APPROVED = Decided(call_id="x", at=1, approved=True, by="ann", via="", authority="operator")
STARTED = Started(call_id="x", at=1, worker="w", instance="i", version="x")


def ended(state):
    return Finished(call_id="x", at=1, state=state)


@pytest.mark.parametrize(
    "history",
    [
        pytest.param([QUEUED, QUEUED], id="accepted twice"),
        pytest.param([PARKED, STARTED], id="started without approval"),
        pytest.param([PARKED, APPROVED, STARTED], id="started before policy was asked again"),
        pytest.param([PARKED, Rechecked(call_id="x", at=1, rule="")], id="cleared without approval"),
        pytest.param([PARKED, APPROVED, APPROVED], id="decided twice"),
        pytest.param([QUEUED, STARTED, STARTED], id="started twice"),
        pytest.param([QUEUED, ended("succeeded")], id="succeeded without a run"),
        pytest.param([QUEUED, STARTED, ended("unknown"), STARTED], id="started after unknown"),
        pytest.param([QUEUED, STARTED, ended("succeeded"), ended("failed")], id="two outcomes"),
    ],
)
def test_a_record_that_cannot_follow_is_turned_away_and_changes_nothing(history):
    call = Call(history[0], 1)
    for position, record in enumerate(history[:-1], 1):
        call.apply(position, record)
    before = msgspec.structs.astuple(call)
    with pytest.raises(IllegalTransition, match="cannot follow in call x"):
        call.apply(len(history), history[-1])
    assert msgspec.structs.astuple(call) == before
