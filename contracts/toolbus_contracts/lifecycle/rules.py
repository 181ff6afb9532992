"""What happens to a call next. Each rule looks at a call and returns the records to add; none changes anything."""

import math
import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from toolbus_contracts.errors import CODES, Failure, Ran, failure
from toolbus_contracts.lifecycle import flow_rules
from toolbus_contracts.lifecycle.records import (
    AnyCallRecord,
    BackingOff,
    CancelRequested,
    Finished,
    LateResult,
    Produced,
    Rechecked,
    Released,
    Requeued,
    Tried,
)
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.models.specs import FINAL_FAILURES, MAX_REQUESTS, MISFITS, OUTAGES
from toolbus_contracts.policy import Verdict
from toolbus_contracts.settings import Settings
from toolbus_contracts.work import RunResult

Records = Sequence[AnyCallRecord]

_NOT_STARTED = "The call did not start in time, and now never will."
_TOO_SLOW = "The tool did not finish in time."
_NO_WORD = "The worker was lost."
_RESTORED = "The bus was restored from a backup in which this call was unfinished, so it may have run."


def end(call: Call, now: float, error: Failure, *, held: bool = False, detail: str | None = None) -> Finished:
    """The outcome for one of the bus's own error codes. With `held`, the tool may still be running."""
    # Unless the call may have acted, each run that was retried had raised ToolError.
    declined = error.ran == "no" and call.retries > 0 and not call.may_have_acted
    error = call.over_all_runs(replace(error, ran="yes") if declined else error, declined=declined)
    state = CODES[error.code].state
    ended = Finished(call_id=call.id, at=now, state=state, error=error, declined=declined, held=held, detail=detail)
    return _unless_in_doubt(call, ended)


def _decline(call: Call, now: float, error: Failure, detail: str | None) -> Finished:
    """The tool raised ToolError, with a code of its own."""
    error = call.over_all_runs(error, declined=True)
    ended = Finished(call_id=call.id, at=now, state="failed", error=error, declined=True, detail=detail)
    return _unless_in_doubt(call, ended)


def _is_write_of_flow(call: Call) -> bool:
    """A flow can undo its write only if it learns how that ended."""
    return call.accepted.parent is not None and call.accepted.effect != "read"


def _unless_in_doubt(call: Call, ended: Finished) -> Finished:
    """After a cancel, no further run will show whether a flow's idempotent write has had its effect."""
    assert ended.error is not None
    stopped = call.cancel_requested or ended.state == "cancelled"
    crashed = ended.error.code == "tool-failed" and not ended.declined
    in_doubt = call.may_have_acted or ended.error.ran == "maybe" or (crashed and call.accepted.retry is not None)
    if not (stopped and in_doubt and call.accepted.repeatable and _is_write_of_flow(call)):
        return ended
    return replace(ended, state="unknown", error=failure("outcome-unknown"), declined=False)


def _ran_while_waiting(call: Call) -> Ran:
    # The contract leaves room to start a read without a stored claim, so it never promises that one did not run.
    return "maybe" if call.accepted.effect == "read" else "no"


def due(call: Call, settings: Settings) -> float | None:
    """When `expire` next has something to do."""
    if flow := call.begun_flow:
        return flow_rules.due(call, flow, settings)
    if call.state == "running":
        # Its worker interrupts it at the deadline. A retry waits to hear that, so that two runs do not overlap.
        return call.deadline + (settings.overrun if call.accepted.repeatable and _may_retry(call) else 0)
    if call.backing_off and call.last_backoff:
        return call.last_backoff.until
    if call.outcome is None:
        return call.wait_ends
    return call.deadline + settings.overrun if call.held else None


def expire(call: Call, now: float, settings: Settings) -> Records:
    if flow := call.begun_flow:
        return flow_rules.expire(call, flow, now, settings)
    moment = due(call, settings)
    if moment is None or now < moment:
        return []
    if call.state == "awaiting-approval":
        return [end(call, now, failure("approval-expired"))]
    if call.backing_off:
        return [Requeued(call_id=call.id, at=now)]
    if call.state == "queued":
        return [_too_late_to_start(call, now)]
    if call.state != "running":
        return [Released(call_id=call.id, at=now, why="overrun")]
    return [_too_slow(call, now)]


def _too_late_to_start(call: Call, now: float) -> Finished:
    if last := call.last_backoff:
        # Why it had to run again says more than that it could not.
        return _decline(call, now, last.error, None) if last.declined else end(call, now, last.error)
    return end(call, now, call.model_error or failure("timeout", _NOT_STARTED, ran=_ran_while_waiting(call)))


def _too_slow(call: Call, now: float) -> Tried | BackingOff | Finished:
    if _may_fall_back(call):
        return Tried(call_id=call.id, at=now, error=failure("model-timeout"))
    if not call.accepted.repeatable:
        return end(call, now, failure("outcome-unknown"), held=True, detail="It was still running at its deadline.")
    error = failure("timeout", _TOO_SLOW, ran="maybe")
    return _retry(call, now, error) or end(call, now, error, held=True)


def _may_retry(call: Call) -> bool:
    retry = call.accepted.retry
    return retry is not None and call.attempts < retry.attempts and not call.cancel_requested


def _retry(
    call: Call, now: float, error: Failure, *, declined: bool = False, detail: str | None = None
) -> BackingOff | None:
    """None if the failure is final: no attempt is left, or the pause would be longer than the call may wait."""
    retry, longest = call.accepted.retry, call.accepted.start_within
    if retry is None or not _may_retry(call) or (error.retry_after or 0) > longest:
        return None
    # Call ids are random, so this spreads out calls that failed together, and the rule stays a pure function.
    jitter = zlib.crc32(call.run.encode()) / 2**32
    half = min(retry.backoff * 2**call.retries, retry.max_backoff, longest) / 2
    pause = max(half, error.retry_after or 0) + half * jitter
    return BackingOff(call_id=call.id, at=now, until=now + pause, error=error, declined=declined, detail=detail)


def _may_fall_back(call: Call) -> bool:
    choice = call.accepted.choice
    pinned = choice is not None and choice.model is not None
    return call.attempts < MAX_REQUESTS and not pinned and bool(call.offers_left - {call.offer})


def strand(call: Call, now: float) -> Records:
    """None of the models that could take this queued call is live any more."""
    if call.accepted.patient and (call.accepted.parent or not call.attempts):
        # An outage must not undo a flow's work, or waste an approval.
        return []
    gone = failure("no-model", "The models that could take this call are gone.", ran=_ran_while_waiting(call))
    return [end(call, now, call.model_error or gone)] if call.state == "queued" else []


def bar(call: Call, now: float, seconds: float) -> Records:
    """No provider takes this queued call for `seconds`. If that is too late, its caller is told now."""
    if call.state != "queued" or seconds <= max(call.wait_ends - now, 0):
        return []
    message = f"The model's provider takes no requests for another {math.ceil(seconds)} s."
    error = failure("model-rate-limited", message, ran="no")
    return [end(call, now, call.model_error or error)]


def shut_out(call: Call, now: float, error: Failure) -> Records:
    """A limit will never let this queued call start. One that has run before is not said to be denied."""
    if call.stage != "runnable":
        return []
    return [_too_late_to_start(call, now) if call.attempts else end(call, now, error)]


def restore(call: Call, now: float) -> Records:
    """The call comes from a backup. Left as it is, it would run again, or be reported as never having run."""
    if not call.active or call.accepted.effect == "read":
        return []
    if flow := call.begun_flow:
        return flow_rules.restore(call, flow, now)
    detail = f"It was {call.state} in the backup."
    if call.outcome is not None:
        # Its worker may have reported since and forgotten it, which the executor would take for "never started".
        return [Released(call_id=call.id, at=now, why="lost", detail=detail)]
    # Even an idempotent write is not run again: it could undo a later one, or have been cancelled.
    error = failure("worker-lost" if call.accepted.repeatable else "outcome-unknown", _RESTORED)
    return [end(call, now, error, detail=detail)]


def cancel(call: Call, now: float, by: str) -> Records:
    """Someone wants the call stopped. That is final for its key."""
    requested = CancelRequested(call_id=call.id, at=now, by=by)
    if flow := call.begun_flow:
        return flow_rules.cancel(call, flow, now, by)
    if call.outcome is not None or call.cancel_requested:
        return [requested] if call.frees_key else []
    if call.state == "running" and (_is_write_of_flow(call) or not call.accepted.repeatable):
        return [requested]
    return [requested, _cancelled(call, now)]


def leave(call: Call, now: float) -> Records:
    """The caller that made the call has gone away, as at a shutdown, and may come back with the same key.

    A read or an unstarted call is dropped, and frees its key. A write that has started goes on, and so does a call
    that someone else counts on: another caller, or the person who approved it.
    """
    started_write = call.accepted.effect != "read" and call.attempts > 0
    if call.outcome is not None or started_write or call.joined or call.decisions:
        return []
    if flow := call.begun_flow:
        return flow_rules.leave(call, flow, now)
    return [replace(_cancelled(call, now), left=True, detail="Its caller went away.")]


def _cancelled(call: Call, now: float) -> Finished:
    return end(call, now, failure("cancelled", ran="maybe" if call.held else _ran_while_waiting(call)), held=call.held)


def recheck(call: Call, now: float, verdict: Verdict, settings: Settings, window: float = 0) -> Records:
    """`window` is the longest that the verdict's limits may have the call sit out."""
    if not call.rechecking:
        return []
    assert call.decision is not None
    if verdict.decision in ("deny", "error"):
        return [end(call, now, refusal_of(verdict), detail=verdict.detail or verdict.rule)]
    rechecked = Rechecked(call_id=call.id, at=now, rule=verdict.rule)
    wants_operator = verdict.decision == "ask" and verdict.approver == "operator"
    if verdict.parked_by or (wants_operator and call.decision.authority != "operator"):
        rechecked = replace(rechecked, parked_by=verdict.parked_by)
        return [
            replace(
                rechecked,
                approver="operator",
                expires_at=now + settings.approval_wait,
                approval_message=verdict.message,
            )
        ]
    if window and call.accepted.patient and settings.start_within + window > call.accepted.start_within:
        rechecked = replace(rechecked, start_within=settings.start_within + window)
    return [replace(rechecked, shares=verdict.shares)]


def refusal_of(verdict: Verdict) -> Failure:
    """What a caller is told of the verdict `deny` or `error`."""
    if verdict.refusal:
        return verdict.refusal
    return failure("policy-denied", verdict.message) if verdict.decision == "deny" else failure("policy-error")


def lose(call: Call, now: float, settings: Settings, detail: str = _NO_WORD) -> Records:
    """The run is over, or out of reach, and nobody saw how it ended."""
    if not call.held:
        return []
    if flow := call.begun_flow:
        return flow_rules.lose(call, flow, now, settings, detail)
    if call.outcome is None:
        if not call.accepted.repeatable:
            return [end(call, now, failure("outcome-unknown"), detail=detail)]
        if call.cancel_requested:
            return [end(call, now, failure("cancelled", ran="maybe"), detail=detail)]
        # A run that failed, on a model or before a retry, is no lost worker.
        lost = call.attempts - len(call.failed_offers) - call.retries
        if lost >= settings.max_attempts or len(call.tried) >= MAX_REQUESTS:
            return [end(call, now, failure("worker-lost"), detail=detail)]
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
        real = outcome_of(call, now, result)
        if call.state == "unknown" and real.state != "unknown":
            return [real]
        if (outcome.by is not None or call.cleared) and not call.heard_late:
            return [_late_result(real, outcome)]
    return [Released(call_id=call.id, at=now, why="ended", detail=result.detail)] if call.held else []


def _report_in_time(call: Call, now: float, result: RunResult, settings: Settings) -> Records:
    if flow := call.begun_flow:
        return flow_rules.report(call, flow, now, result, outcome_of(call, now, result))
    if result.ended == "unstarted":
        if call.cancel_requested:
            return [end(call, now, failure("cancelled"))]
        return [Released(call_id=call.id, at=now, why="unstarted", detail=result.detail)]
    if result.ended == "interrupted":
        if now >= call.deadline:
            overdue = _too_slow(call, now)
            ended = Released(call_id=call.id, at=now, why="ended")
            return [overdue, ended] if isinstance(overdue, Finished) else [overdue]
        return lose(call, now, settings, result.detail or "The worker interrupted it.")
    if result.ended == "model-failed" and result.code in OUTAGES + MISFITS and _may_fall_back(call):
        return [Tried(call_id=call.id, at=now, error=failure(result.code, result.message), detail=result.detail)]
    return [_retry_after_failure(call, now, result) or outcome_of(call, now, result)]


def _retry_after_failure(call: Call, now: float, result: RunResult) -> BackingOff | None:
    """A tool that is not repeatable runs again only when it has itself said that nothing changed."""
    if result.ended == "error" and result.retryable and not result.may_have_acted:
        return _retry(call, now, tool_error(result), declined=True, detail=result.detail)
    if result.ended in ("raised", "unknown") and call.accepted.repeatable:
        error = outcome_of(call, now, result).error
        return _retry(call, now, error, detail=result.detail) if error else None
    return None


def tool_error(result: RunResult) -> Failure:
    """The ToolError that a run raised."""
    retry_after = result.retry_after if result.retryable else None
    return Failure(
        code=result.code, message=result.message, retryable=result.retryable, ran="yes", retry_after=retry_after
    )


def outcome_of(call: Call, now: float, result: RunResult) -> Finished:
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
        case "error" if result.may_have_acted:
            error = call.over_all_runs(tool_error(result), declined=False)
            return Finished(call_id=call.id, at=now, state="failed", error=error, detail=result.detail)
        case "error":
            return _decline(call, now, tool_error(result), result.detail)
        case "raised":
            error = failure("tool-failed", retryable=True)
        case "model-failed" if call.offer and result.code in OUTAGES + MISFITS + FINAL_FAILURES:
            error = failure(result.code, result.message)
        case "bad-input":
            error = failure("invalid-input", result.message)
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
    return end(call, now, error, detail=result.detail)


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
