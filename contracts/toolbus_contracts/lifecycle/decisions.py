"""An approver's answer to a parked call. The first one wins, and whoever comes later is told what happened."""

from toolbus_contracts.calls import Approver, Decide
from toolbus_contracts.errors import AlreadyDecided, Forbidden, WrongState, failure
from toolbus_contracts.lifecycle.records import Decided, Edit
from toolbus_contracts.lifecycle.rules import Records, end
from toolbus_contracts.lifecycle.state import Call


def counts(call: Call, now: float, request: Decide, authority: Approver, via: str) -> bool:
    """True if the answer is to be recorded, and False if it only repeats what is. Raises if it may not be given."""
    if request.request_id and any(request.request_id == each.request_id for each in call.decisions):
        return False
    # The timer may have yet to fire, as after a restart.
    if call.state != "awaiting-approval" or now >= call.wait_ends:
        if _repeats(call, request, via):
            return False
        raise AlreadyDecided(_what_happened(call, request))
    if call.approver == "operator" and authority != "operator":
        raise Forbidden(_why_operator(call, request))
    if request.parking and request.parking > call.parking:
        raise WrongState(f"This call waits in parking {call.parking}, and has had no parking {request.parking}.")
    if request.approve and not _has_seen(call, request):
        raise AlreadyDecided(_why_parked_again(call, request))
    return True


def _has_seen(call: Call, request: Decide) -> bool:
    """An approver who names no parking may have read only the first: its input, and the limits that it named."""
    if request.parking:
        return request.parking == call.parking
    return (call.edited_input is None or request.has_input) and set(call.parked_by) <= set(call.accepted.parked_by)


def _why_operator(call: Call, request: Decide) -> str:
    if not call.decisions:
        return "Only an operator may answer for this call."
    return f"{_name(call.decisions[-1].by, request)} already approved this call, and it now waits for an operator."


def _why_parked_again(call: Call, request: Decide) -> str:
    changed = " with a changed input" if call.edited_input is not None else ""
    over = f", over the limit {', '.join(call.parked_by)}" if call.parked_by else ""
    return (
        f"{_name(call.decisions[-1].by, request)} already approved this call{changed}, and it was parked again{over}. "
        f"Read it again, and then approve parking {call.parking}."
    )


def decide(call: Call, now: float, request: Decide, authority: Approver, via: str, edit: Edit | None = None) -> Records:
    """`edit` is the request's input once it has been checked, unless that is what the call has already."""
    if not counts(call, now, request, authority, via):
        return []
    decided = Decided(
        call_id=call.id,
        at=now,
        approved=request.approve,
        by=request.by,
        via=via,
        authority=authority,
        reason=request.reason,
        edit=edit,
        request_id=request.request_id,
    )
    return [decided] if request.approve else [decided, end(call, now, failure("approval-denied", request.message))]


def _repeats(call: Call, request: Decide, via: str) -> bool:
    decision = call.decision
    if call.state == "awaiting-approval":
        return False
    if request.has_input or (request.approve and call.edited_input is not None):
        return False
    if request.principal is not None:
        # An end user needs only what they asked for to be so, whoever brought it about.
        return request.approve == (decision.approved if decision else bool(call.runnable))
    return decision is not None and (decision.by, decision.via, decision.approved) == (request.by, via, request.approve)


def _what_happened(call: Call, request: Decide) -> str:
    outcome = call.outcome
    if decision := call.decision:
        did = "approved" if decision.approved else "denied"
        how = ", with a changed input" if decision.edit else ""
        return f"{_name(decision.by, request)} already {did} this call{how}. Its state is {call.state}."
    if call.cancelled_by is not None:
        return f"{_name(call.cancelled_by, request)} already cancelled this call."
    if call.accepted.approver is None:
        return f"This call never needed approval. Its state is {call.state}."
    if outcome is None or (outcome.error and outcome.error.code == "approval-expired"):
        return "The time to approve this call has run out."
    return "This call was cancelled when its caller went away." if outcome.left else f"This call is {call.state}."


def _name(by: str, request: Decide) -> str:
    """An end user is not told the names of staff."""
    return by if request.principal in (None, by) else "Someone else"
