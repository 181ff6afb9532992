"""What a caller is told about a call or a refusal."""

from itertools import accumulate

from toolbus_contracts.calls import CallResult, WaitingFor
from toolbus_contracts.keys import position_of
from toolbus_contracts.lifecycle.records import Aliased, Refused
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import NULL, encode

_MAX_WAITING_FOR = 100
_WAITING_FOR_BYTES = 160 * 1024


def result_of(call: Call, *, replayed: bool = False, alias: Aliased | None = None) -> CallResult:
    """Whoever met the call through an `alias` gets their own key and session back, and not those of its maker."""
    accepted, outcome = call.accepted, call.outcome
    error = call.over_all_runs(outcome.error, declined=outcome.declined) if outcome and outcome.error else None
    return CallResult(
        call_id=accepted.call_id,
        order=call.position,
        tool=accepted.tool,
        key=(alias or accepted).key,
        state=call.state,
        output=outcome.output if outcome else NULL,
        projected=outcome.projected if outcome else False,
        model_output=outcome.model_output if outcome else NULL,
        error=call.flow.pause.error if call.flow and call.flow.pause else error,
        waiting_for=waiting_for(call),
        replayed=replayed,
        repeatable=accepted.repeatable,
        effect_possible=error is not None and accepted.effect != "read" and not call.changed_nothing,
        edited_input=NULL if call.edited_input is None else call.edited_input,
        attempts=call.attempts,
        approver=call.approver,
        approval_message=call.approval_message if call.approver else "",
        parked_by=call.parked_by if call.approver else (),
        parking=call.parking,
        tried=list(call.tried),
        session=(alias or accepted).session,
        component=None if alias else accepted.component,
        provenance=None if alias else accepted.provenance,
    )


def refusal_result(refused: Refused, *, provisional: bool = False) -> CallResult:
    return CallResult(
        call_id=refused.call_id,
        order=position_of(refused.call_id) or 0,
        tool=refused.tool,
        key=refused.key,
        state=refused.state,
        error=refused.error,
        effect_possible=refused.error.ran != "no",
        session=refused.session,
        component=refused.component,
        provenance=refused.provenance,
        provisional=provisional,
    )


def waiting_for(call: Call) -> list[WaitingFor]:
    """As many as can go along with a result."""
    if call.flow is None or call.state != "waiting":
        return []
    found = call.flow.waiting_for()[:_MAX_WAITING_FOR]
    sizes = accumulate(len(encode(each)) for each in found)
    return [each for each, size in zip(found, sizes, strict=True) if size <= _WAITING_FOR_BYTES]
