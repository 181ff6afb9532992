"""What happens next to a flow that has begun. Until then, the rules for any call apply.

A flow's own code changes nothing: only its children do. So it may lose its worker, and be run again, at any moment.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from toolbus_contracts.calls import Resume, Signal
from toolbus_contracts.errors import CODES, AlreadyDecided, Failure, RequestRejected, WrongState, failure
from toolbus_contracts.lifecycle.flow_state import FlowState
from toolbus_contracts.lifecycle.records import (
    AnyCallRecord,
    CancelRequested,
    Ending,
    Finished,
    Interrupted,
    Paused,
    Released,
    Resumed,
    Signalled,
    StepBegun,
    StepEnded,
    Suspended,
)
from toolbus_contracts.lifecycle.results import result_of
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.settings import KIB, Settings
from toolbus_contracts.steps import is_wait_id, takes_signal
from toolbus_contracts.work import RunResult

Records = Sequence[AnyCallRecord]

_MAX_KEPT_SIGNALS = 1000
_MAX_KEPT_SIGNAL_BYTES = 1024 * KIB
# A flow that has lost this many times `max_attempts` workers without making a step is probably what kills them.
_PATIENCE_WITH_LOSSES = 3
_TIMED_OUT = "The flow did not finish in time."
_FAILED = "The flow failed unexpectedly."


def _stop_at(call: Call, flow: FlowState, settings: Settings) -> float | None:
    """When it is cancelled for its timeout or, once cancelled, when its time to undo is over."""
    if flow.pause and flow.pause.error.code == "flow-restored":
        return None
    if not call.cancel_requested:
        return flow.ends_at
    return None if flow.ending else flow.cancelled_at + max(call.accepted.timeout, settings.approval_wait)


def due(call: Call, flow: FlowState, settings: Settings) -> float | None:
    moments = [step.until for step in flow.open.values() if step.until]
    if (stop_at := _stop_at(call, flow, settings)) is not None:
        moments.append(stop_at)
    return min(moments, default=None)


def expire(call: Call, flow: FlowState, now: float, settings: Settings) -> Records:
    stop_at = _stop_at(call, flow, settings) or float("inf")
    passed = sorted(
        (each for each in flow.open.values() if 0 < each.until <= min(now, stop_at)), key=lambda each: each.until
    )
    if passed or now < stop_at:
        return [StepEnded(call_id=call.id, at=now, step=each.step) for each in passed]
    if call.cancel_requested:
        return _give_up(call, flow, now, "Its time to undo ran out.")
    return [CancelRequested(call_id=call.id, at=now, by="its timeout", timed_out=True)]


def cancel(call: Call, flow: FlowState, now: float, by: str) -> Records:
    """Its children are then cancelled, and once they have all ended, `advance` tells its code."""
    requested = CancelRequested(call_id=call.id, at=now, by=by)
    # Running it again could not get further or, after a restore, could undo an order twice.
    if flow.pause and (flow.interrupted or flow.pause.error.code == "flow-restored"):
        return [requested, *_give_up(call, flow, now, "It was cancelled while it was paused.")]
    return [] if call.cancel_requested and not flow.pause else [requested]


def abort(call: Call, flow: FlowState, now: float, by: str) -> Records:
    """End it without waiting for its code, whose worker may be gone for good, or which may ignore a cancel."""
    requested = [] if call.cancel_requested else [CancelRequested(call_id=call.id, at=now, by=by)]
    if flow.ending:
        return [] if flow.ending.cancels_children else [replace(flow.ending, at=now, cancels_children=True)]
    return [*requested, *_give_up(call, flow, now, f"It was cancelled by force, by {by}.")]


def leave(call: Call, flow: FlowState, now: float) -> Records:
    """The only caller of a flow that just reads has gone away."""
    left = Finished(call_id=call.id, at=now, state="cancelled", error=failure("cancelled"), left=True)
    return [] if flow.ending else _end(call, flow, now, left, cancels_children=True)


def advance(call: Call, flow: FlowState, now: float) -> Records:
    """What follows once a signal has come, or the last child has ended."""
    if flow.ending:
        return [] if flow.children else [_outcome(flow, flow.ending.outcome, now)]
    if call.cancel_requested and not flow.interrupted:
        if not flow.children:
            return [Interrupted(call_id=call.id, at=now, timed_out=flow.timed_out)]
        # What it asks for now gets no answer, so its worker might never report that it waits.
        return [Suspended(call_id=call.id, at=now, cursor=flow.head)] if call.held and flow.waits_long else []
    signals, records = list(flow.signals), []
    for step in flow.open.values() if signals else ():
        if signal := next((each for each in signals if takes_signal(step.step, each.name, each.key)), None):
            signals.remove(signal)
            records.append(StepEnded(call_id=call.id, at=now, step=step.step, value=signal.value, signal=signal.key))
    return records


def end_child(call: Call, flow: FlowState, step: StepBegun, child: Call, now: float) -> StepEnded:
    """The child has its final outcome, or it is not the flow's own and the flow no longer waits for it."""
    own = child.accepted.parent == call.id
    result = result_of(child, replayed=not own)
    return StepEnded(
        call_id=call.id,
        at=now,
        step=step.step,
        # The output of its own child is kept as long as the flow is, and so need not be stored twice.
        child=child.id if own and child.state == "succeeded" else None,
        result=None if own and child.state == "succeeded" else replace(result, component=None, provenance=None),
        wrote=step.writes and not child.changed_nothing,
        cut_short=not child.settled or (call.cancel_requested and not flow.interrupted and child.state == "cancelled"),
    )


def signal(call: Call, now: float, request: Signal, by: str, settings: Settings) -> Records:
    flow = call.flow
    if flow is None:
        raise WrongState(f"{call.accepted.tool} is not a flow, so it takes no signals.")
    if request.key in (flow.signal_keys or ()):
        return []
    if call.outcome is not None or flow.ending:
        raise WrongState("This flow has ended, so the signal was not delivered.")
    if is_wait_id(request.key) and not any(takes_signal(step, request.name, request.key) for step in flow.open):
        raise AlreadyDecided("The flow no longer waits for this answer.")
    if len(flow.signal_keys or ()) >= settings.max_flow_steps:
        raise RequestRejected(f"A flow takes at most {settings.max_flow_steps:,} signals.")
    kept_bytes = len(request.value) + sum(len(each.value) for each in flow.signals)
    if len(flow.signals) >= _MAX_KEPT_SIGNALS or kept_bytes > _MAX_KEPT_SIGNAL_BYTES:
        raise RequestRejected(
            f"A flow keeps at most {_MAX_KEPT_SIGNALS:,} signals, and 1 MiB of them, that it has not waited for yet."
        )
    return [Signalled(call_id=call.id, at=now, name=request.name, value=request.value.copy(), key=request.key, by=by)]


def resume(call: Call, now: float, request: Resume, via: str) -> Records:
    flow = call.flow
    if flow and flow.resumed_by_request == request.request_id:
        return []
    if flow is None or flow.pause is None:
        raise WrongState(f"Only a paused flow can be resumed; this call is {call.state}.")
    if request.paused_at not in (None, flow.pause.at):
        raise AlreadyDecided("The flow has been resumed and has paused again since. Read why before you resume it.")
    skipped = flow.pause.missing if request.skip else []
    return [Resumed(call_id=call.id, at=now, by=request.by, via=via, request_id=request.request_id, skipped=skipped)]


def try_again(call: Call, flow: FlowState, now: float) -> Records:
    """Its worker has a new copy, which may have the fix. Only an operator can know what happened after a backup."""
    if flow.pause is None or flow.pause.error.code == "flow-restored":
        return []
    return [Resumed(call_id=call.id, at=now, by="a new copy of its worker")]


def restore(call: Call, flow: FlowState, now: float) -> Records:
    """It may have gone on after the backup was made, and would then make those writes again."""
    if flow.ending or (flow.pause and flow.pause.error.code == "flow-restored"):
        return []
    return [
        Paused(call_id=call.id, at=now, error=failure("flow-restored"), detail=f"It was {call.state} in the backup.")
    ]


def lose(call: Call, flow: FlowState, now: float, settings: Settings, detail: str) -> Records:
    if flow.losses + 1 < settings.max_attempts * _PATIENCE_WITH_LOSSES:
        return [Released(call_id=call.id, at=now, why="lost", detail=detail)]
    return _fault(
        call, flow, now, failure("worker-lost"), f"Its worker was lost {flow.losses + 1} times in a row. {detail}"
    )


def report(call: Call, flow: FlowState, now: float, result: RunResult, outcome: Finished) -> Records:
    """`outcome` is what the result would be for any other tool."""
    match result.ended:
        case "suspended":
            return [Suspended(call_id=call.id, at=now, cursor=result.cursor)]
        case "unstarted" | "interrupted":
            return [Released(call_id=call.id, at=now, why="ended", detail=result.detail)]
        case "returned" | "error":
            return _end(call, flow, now, outcome)
        case "cancelled":
            return _give_up(call, flow, now, result.detail)
        case "diverged":
            paused = Paused(call_id=call.id, at=now, error=failure("flow-diverged"), detail=result.detail)
            return _pause(call, flow, now, replace(paused, missing=result.missing, wanted=result.wanted))
    if flow.interrupted and 0 < result.cursor < flow.head:
        # The news of the cancel may have crossed this report.
        return [Suspended(call_id=call.id, at=now, cursor=result.cursor)]
    assert outcome.error is not None
    return _fault(call, flow, now, outcome.error, result.detail)


def _fault(call: Call, flow: FlowState, now: float, error: Failure, detail: str | None) -> Records:
    """Its code went wrong. After a write it waits for a fix, so that its work is not left half done."""
    if flow.may_have_written:
        return _pause(call, flow, now, Paused(call_id=call.id, at=now, error=failure("flow-error"), detail=detail))
    if error.code in ("tool-failed", "outcome-unknown"):
        error = failure("flow-error", _FAILED, ran="yes")
    failed = Finished(call_id=call.id, at=now, state="failed", error=error, detail=detail)
    return _end(call, flow, now, failed, cancels_children=True)


def _pause(call: Call, flow: FlowState, now: float, paused: Paused) -> Records:
    if call.cancel_requested and not flow.interrupted:
        # Its writes have yet to end, and only a run that knows of the cancel undoes them all.
        return [Suspended(call_id=call.id, at=now, cursor=flow.head)]
    return _give_up(call, flow, now, paused.detail) if flow.last_try else [paused]


def _give_up(call: Call, flow: FlowState, now: float, detail: str | None) -> Records:
    error = failure("timeout", _TIMED_OUT) if flow.timed_out else failure("cancelled")
    outcome = Finished(call_id=call.id, at=now, state=CODES[error.code].state, error=error, detail=detail)
    return _end(call, flow, now, outcome, cancels_children=True)


def _end(call: Call, flow: FlowState, now: float, outcome: Finished, *, cancels_children: bool = False) -> Records:
    if flow.children:
        return [Ending(call_id=call.id, at=now, outcome=outcome, cancels_children=cancels_children)]
    return [_outcome(flow, outcome, now)]


def _outcome(flow: FlowState, outcome: Finished, now: float) -> Finished:
    """Whether a failed flow changed anything is known from its children, not from what its code raised."""
    if outcome.error is None:
        return replace(outcome, at=now)
    if flow.wrote:
        return replace(outcome, at=now, error=replace(outcome.error, ran="maybe", retryable=False), declined=False)
    ran = "yes" if outcome.error.ran == "maybe" else outcome.error.ran
    return replace(outcome, at=now, error=replace(outcome.error, ran=ran), declined=True)
