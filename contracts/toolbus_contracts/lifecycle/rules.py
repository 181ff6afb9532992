"""What happens to a call next. Each rule looks at a call and returns the records to add; none changes anything."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from toolbus_contracts.calls import Approver, Decide, Resolve
from toolbus_contracts.errors import CODES, AlreadyDecided, Failure, Forbidden, Ran, WrongState, failure
from toolbus_contracts.lifecycle.records import (
    AnyCallRecord,
    CancelRequested,
    Decided,
    Finished,
    LateResult,
    Produced,
    Rechecked,
    Released,
    Tried,
)
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.models.specs import FINAL_FAILURES, MAX_REQUESTS, MISFITS, OUTAGES
from toolbus_contracts.policy import Verdict
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import NULL
from toolbus_contracts.work import RunResult

Records = Sequence[AnyCallRecord]

_NOT_STARTED = "The call did not start in time, and now never will."
_TOO_SLOW = "The tool did not finish in time."
_NO_WORD = "The worker was lost."
_RESTORED = "The bus was restored from a backup in which this call was unfinished, so it may have run."


def _end(call: Call, now: float, error: Failure, *, held: bool = False, detail: str | None = None) -> Finished:
    return Finished(call_id=call.id, at=now, state=CODES[error.code].state, error=error, held=held, detail=detail)


def _ran_while_waiting(call: Call) -> Ran:
    # The contract leaves room to start a read without a stored claim, so it never promises that one did not run.
    return "maybe" if call.attempts or call.accepted.effect == "read" else "no"


def due(call: Call, settings: Settings) -> float | None:
    """When `expire` next has something to do."""
    if call.state == "running":
        return call.deadline
    if call.outcome is None:
        return call.wait_ends
    return call.deadline + settings.overrun if call.held else None


def expire(call: Call, now: float, settings: Settings) -> Records:
    moment = due(call, settings)
    if moment is None or now < moment:
        return []
    if call.state == "awaiting-approval":
        return [_end(call, now, failure("approval-expired"))]
    if call.state == "queued":
        return [_end(call, now, call.model_error or failure("timeout", _NOT_STARTED, ran=_ran_while_waiting(call)))]
    if call.state != "running":
        return [Released(call_id=call.id, at=now, why="overrun")]
    if _may_fall_back(call):
        return [Tried(call_id=call.id, at=now, error=failure("model-timeout"))]
    if call.accepted.repeatable:
        return [_end(call, now, failure("timeout", _TOO_SLOW, ran="maybe"), held=True)]
    return [_end(call, now, failure("outcome-unknown"), held=True, detail="It was still running at its deadline.")]


def _may_fall_back(call: Call) -> bool:
    choice = call.accepted.choice
    pinned = choice is not None and choice.model is not None
    return call.attempts < MAX_REQUESTS and not pinned and bool(call.offers_left - {call.offer})


def strand(call: Call, now: float) -> Records:
    """None of the models that could take this queued call is live any more."""
    gone = failure("no-model", "The models that could take this call are gone.", ran=_ran_while_waiting(call))
    return [_end(call, now, call.model_error or gone)] if call.state == "queued" else []


def bar(call: Call, now: float, seconds: float) -> Records:
    """No provider takes this queued call for `seconds`. If that is too late, its caller is told now."""
    if call.state != "queued" or seconds <= max(call.wait_ends - now, 0):
        return []
    message = f"The model's provider takes no requests for another {math.ceil(seconds)} s."
    error = failure("model-rate-limited", message, ran="maybe" if call.attempts else "no")
    return [_end(call, now, call.model_error or error)]


def restore(call: Call, now: float) -> Records:
    """The call comes from a backup. Left as it is, it would run again, or be reported as never having run."""
    if not call.active or call.accepted.effect == "read":
        return []
    detail = f"It was {call.state} in the backup."
    if call.outcome is not None:
        # Its worker may have reported since and forgotten it, which the executor would take for "never started".
        return [Released(call_id=call.id, at=now, why="lost", detail=detail)]
    # Even an idempotent write is not run again: it could undo a later one, or have been cancelled.
    error = failure("worker-lost" if call.accepted.repeatable else "outcome-unknown", _RESTORED)
    return [_end(call, now, error, detail=detail)]


def cancel(call: Call, now: float, by: str) -> Records:
    if call.outcome is not None or call.cancel_requested:
        return []
    requested = CancelRequested(call_id=call.id, at=now, by=by)
    if call.state != "running":
        return [requested, _end(call, now, failure("cancelled", ran=_ran_while_waiting(call)))]
    if call.accepted.repeatable:
        return [requested, _end(call, now, failure("cancelled", ran="maybe"), held=True)]
    return [requested]


def decide(call: Call, now: float, request: Decide, authority: Approver, via: str) -> Records:
    if call.state == "awaiting-approval" and now >= call.wait_ends:
        # Its timer has yet to fire, as after a restart.
        if request.approve:
            raise AlreadyDecided("The time to approve this call has run out.")
        return [_end(call, now, failure("approval-expired"))]
    if call.state != "awaiting-approval":
        allowed = call.decision.approved if call.decision else bool(call.runnable)
        if allowed == request.approve:
            return []
        if call.decision:
            raise AlreadyDecided(f"{call.decision.by} already {'approved' if allowed else 'denied'} this call.")
        raise AlreadyDecided(f"This call is not waiting for approval: its state is {call.state}.")
    if call.approver == "operator" and authority != "operator":
        raise Forbidden("Only an operator may answer for this call.")
    decided = Decided(
        call_id=call.id,
        at=now,
        approved=request.approve,
        by=request.by,
        via=via,
        authority=authority,
        reason=request.reason,
    )
    return [decided] if request.approve else [decided, _end(call, now, failure("approval-denied"))]


def recheck(call: Call, now: float, verdict: Verdict, settings: Settings) -> Records:
    if not call.rechecking:
        return []
    assert call.decision is not None
    if verdict.decision in ("deny", "error"):
        code = "policy-denied" if verdict.decision == "deny" else "policy-error"
        return [_end(call, now, failure(code), detail=verdict.detail or verdict.rule)]
    rechecked = Rechecked(call_id=call.id, at=now, rule=verdict.rule)
    if verdict.decision == "ask" and verdict.approver == "operator" and call.decision.authority != "operator":
        return [replace(rechecked, approver="operator", expires_at=now + settings.approval_wait)]
    return [rechecked]


def lose(call: Call, now: float, settings: Settings, detail: str = _NO_WORD) -> Records:
    """The run is over, or out of reach, and nobody saw how it ended."""
    if not call.held:
        return []
    if call.outcome is None:
        if not call.accepted.repeatable:
            return [_end(call, now, failure("outcome-unknown"), detail=detail)]
        # A model that failed the call is no lost worker.
        if call.attempts - len(call.failed_offers) >= settings.max_attempts or len(call.tried) >= MAX_REQUESTS:
            return [_end(call, now, failure("worker-lost"), detail=detail)]
    return [Released(call_id=call.id, at=now, why="lost", detail=detail)]


def report(call: Call, now: float, result: RunResult, settings: Settings) -> Records:
    """The worker of the latest run says how it ended. Hearing the same again adds nothing."""
    records = _report(call, now, result, settings)
    if records and result.produced:
        return [*(Produced(call_id=call.id, at=now, artifact=each) for each in result.produced), *records]
    return records


def _report(call: Call, now: float, result: RunResult, settings: Settings) -> Records:
    outcome = call.outcome
    if outcome is None:
        return _report_in_time(call, now, result, settings) if call.held else []
    if result.ended not in ("interrupted", "unknown"):
        real = _outcome_of(call, now, result)
        if call.state == "unknown":
            return [real]
        if outcome.by is not None and not call.heard_late:
            return [_late_result(real, outcome)]
    return [Released(call_id=call.id, at=now, why="ended", detail=result.detail)] if call.held else []


def _report_in_time(call: Call, now: float, result: RunResult, settings: Settings) -> Records:
    if result.ended == "unstarted":
        if call.cancel_requested:
            return [_end(call, now, failure("cancelled"))]
        return [Released(call_id=call.id, at=now, why="unstarted", detail=result.detail)]
    if result.ended == "interrupted":
        if overdue := expire(call, now, settings):
            ended = Released(call_id=call.id, at=now, why="ended")
            return overdue if isinstance(overdue[0], Tried) else [*overdue, ended]
        return lose(call, now, settings, result.detail or "The worker interrupted it.")
    if result.ended == "model-failed" and result.code in OUTAGES + MISFITS and _may_fall_back(call):
        return [Tried(call_id=call.id, at=now, error=failure(result.code, result.message), detail=result.detail)]
    return [_outcome_of(call, now, result)]


def _outcome_of(call: Call, now: float, result: RunResult) -> Finished:
    match result.ended:
        case "returned":
            return Finished(
                call_id=call.id,
                at=now,
                state="succeeded",
                output=result.output,
                projected=result.projected,
                model_output=result.model_output,
                provider_state=result.provider_state,
            )
        case "error":
            error = Failure(code=result.code, message=result.message, retryable=result.retryable, ran="yes")
            return Finished(call_id=call.id, at=now, state="failed", error=error, declined=True, detail=result.detail)
        case "raised":
            error = failure("tool-failed", retryable=call.accepted.repeatable)
        case "model-failed" if call.offer and result.code in OUTAGES + MISFITS + FINAL_FAILURES:
            error = failure(result.code, result.message)
        case "bad-input":
            error = failure("invalid-input", result.message, ran="maybe" if call.attempts > 1 else "no")
        case "invalid-output":
            error = failure("invalid-output")
        case "too-large":
            message = f"The tool ran, but its output is over the budget of {call.accepted.max_output_bytes:,} bytes."
            if result.kept:
                message += f" It is kept as the artifact {result.kept}."
            error = replace(failure("output-too-large", message), artifact=result.kept)
        case "unstarted":
            error = failure("timeout", _NOT_STARTED)
        case _:
            error = failure("outcome-unknown")
    return _end(call, now, error, detail=result.detail)


def _late_result(real: Finished, resolution: Finished) -> LateResult:
    ran = real.error is None or (real.error.ran != "no" and not real.declined)
    said_not_run = resolution.error is not None and resolution.error.ran == "no"
    return LateResult(
        call_id=real.call_id,
        at=real.at,
        state=real.state,
        contradicts=real.state != resolution.state or (ran and said_not_run),
        output=real.output,
        error=real.error,
        detail=real.detail,
    )


def resolve(call: Call, now: float, request: Resolve, via: str, *, worker_alive: bool) -> Records:
    succeeded = request.state == "succeeded"
    output = request.output if succeeded else NULL
    error = None if succeeded else failure("resolved-failed", ran=request.ran, retryable=request.ran == "no")
    outcome = call.outcome
    if outcome is None:
        raise WrongState(f"Only an unknown call can be resolved; this one is {call.state}.")
    if call.state != "unknown":
        if call.state == request.state and (outcome.by is None or (outcome.output, outcome.error) == (output, error)):
            return []
        raise AlreadyDecided(f"This call has already ended as {call.state}, with another result.")
    if worker_alive and not request.force:
        raise WrongState("Its worker is alive and still running it. Wait for the result, or force the resolution.")
    return [
        Finished(
            call_id=call.id,
            at=now,
            state=request.state,
            output=output,
            error=error,
            detail=request.reason or None,
            held=call.held,
            by=request.by,
            via=via,
        )
    ]
