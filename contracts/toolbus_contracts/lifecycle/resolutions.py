"""Settling a call whose effect nobody saw: by an operator's word, or by the tool's `reconcile` function."""

from msgspec.structs import replace

from toolbus_contracts.calls import Resolve
from toolbus_contracts.errors import AlreadyDecided, WrongState, failure
from toolbus_contracts.lifecycle.records import Cleared, Finished, Inconclusive
from toolbus_contracts.lifecycle.rules import Records, outcome_of, tool_error
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import NULL
from toolbus_contracts.work import RunResult

RECONCILE = "reconcile"
_MAX_INCONCLUSIVE = 5


def resolve(call: Call, now: float, request: Resolve, via: str, *, worker_alive: bool) -> Records:
    """Gives an `unknown` call its outcome. Of a failed or cancelled call it can only say that it had no effect."""
    outcome = call.outcome
    if outcome is None:
        raise WrongState(f"Only an unknown call can be resolved; this one is {call.state}.")
    succeeded = request.state == "succeeded"
    resolution = Finished(
        call_id=call.id,
        at=now,
        state=request.state,
        output=request.output if succeeded else NULL,
        error=None if succeeded else failure("resolved-failed", ran=request.ran, retryable=request.ran == "no"),
        detail=request.reason or None,
        held=call.held,
        by=request.by,
        via=via,
    )
    no_effect = not succeeded and request.ran == "no"
    if call.state != "unknown":
        if no_effect and call.contradicted:
            raise AlreadyDecided("Its worker has reported since the call was resolved: the tool did run.")
        if _repeats(call, outcome, resolution, no_effect=no_effect):
            return []
        if not no_effect or outcome.error is None or call.frees_business_id:
            raise AlreadyDecided(_what_happened(call, outcome))
        if call.unknown_at and not request.overrule:
            # This operator may have looked while it was still unknown.
            raise AlreadyDecided(f"{_what_happened(call, outcome)} If it had no effect all the same, overrule that.")
    if worker_alive and not request.force:
        raise WrongState("Its worker is alive and still running it. Wait for the result, or force the resolution.")
    if call.state == "unknown":
        return [resolution]
    return [Cleared(call_id=call.id, at=now, by=request.by, via=via, reason=request.reason)]


def _repeats(call: Call, outcome: Finished, resolution: Finished, *, no_effect: bool) -> bool:
    if cleared := call.cleared:
        return no_effect and (cleared.by, cleared.via) == (resolution.by, resolution.via)
    return replace(resolution, at=outcome.at, held=outcome.held, detail=outcome.detail) == outcome


def _what_happened(call: Call, outcome: Finished) -> str:
    if call.cleared:
        return f"{call.cleared.by} already recorded that this call had no effect."
    if outcome.by == RECONCILE:
        return f"The tool's reconcile function already settled this call as {call.state}."
    if outcome.by is not None:
        return f"{outcome.by} already resolved this call as {call.state}."
    if call.state == "cancelled" and call.cancelled_by is not None:
        return f"{call.cancelled_by} already cancelled this call."
    if outcome.error is None:
        return "Its worker has reported that this call succeeded, so there is nothing to resolve."
    return f"This call has already ended as {call.state}, with {outcome.error.code}, so there is nothing to resolve."


def says_it_did_not_happen(finding: RunResult) -> bool:
    """A retryable error is about the question: the outside system was too busy to answer."""
    unsure = finding.retryable or finding.retry_after is not None or finding.may_have_acted
    return finding.ended == "error" and not unsure


def reconcile(call: Call, now: float, finding: RunResult, via: str, *, quiet: bool) -> Records:
    """`finding` is how the tool's `reconcile` function ended.

    `quiet` says that when it began, no run could still have its effect, even on a worker that is out of reach.
    """
    if call.state != "unknown" or call.held:
        return []
    if finding.ended == "returned":
        return [replace(outcome_of(call, now, finding), by=RECONCILE, via=via)]
    if says_it_did_not_happen(finding):
        if not quiet:
            return []
        error = replace(tool_error(finding), ran="no", retryable=True)
        return [
            Finished(call_id=call.id, at=now, state="failed", error=error, detail=finding.detail, by=RECONCILE, via=via)
        ]
    detail = finding.detail or finding.message or finding.ended
    if detail in call.inconclusive or len(call.inconclusive) >= _MAX_INCONCLUSIVE:
        return []
    return [Inconclusive(call_id=call.id, at=now, detail=detail)]
