"""What is stored about a call. Its state is a function of these records, and they are its audit trail.

Changing anything here changes the stored format: raise FORMAT and keep reading the older one.
"""

from typing import Any, Literal

import msgspec

from toolbus_contracts.calls import Approver, CallResult, Component, Provenance
from toolbus_contracts.errors import Failure, State
from toolbus_contracts.limits import Share
from toolbus_contracts.models.conversations import Extent
from toolbus_contracts.models.estimates import Estimate
from toolbus_contracts.models.specs import ModelChoice, ModelName
from toolbus_contracts.steps import WantedCall
from toolbus_contracts.tools import Effect, RetrySpec
from toolbus_contracts.wire import NULL, AnswerPart

FORMAT = 2


class Record(AnswerPart, frozen=True, kw_only=True, tag=True, tag_field="type"):
    at: float


class CallRecord(Record, frozen=True, kw_only=True):
    call_id: str


class Opening(CallRecord, frozen=True, kw_only=True):
    """The first record of a call."""

    app: str
    principal: str
    session: str
    tool: str
    key: str
    provenance: Provenance | None = None
    component: Component | None = None
    rule: str | None = None
    # The flow that made this call. A child is kept as long as its parent.
    parent: str | None = None


class Accepted(Opening, frozen=True, kw_only=True):
    """The call exists. With an `approver` it is parked until `expires_at`; otherwise it is queued."""

    request_id: str
    fingerprint: str
    input: msgspec.Raw
    version: str
    effect: Effect
    repeatable: bool
    timeout: float
    start_within: float
    max_output_bytes: int
    lane: str | None = None
    once: str | None = None
    retry: RetrySpec | None = None
    claims: dict[str, Any] = {}
    needs_approval: bool = False
    approver: Approver | None = None
    expires_at: float = 0
    approval_message: str = ""
    # Its caller set no limit on the wait. Once approved, it may wait to start until the approval would have run out.
    patient: bool = False
    # If it is parked, the limits that it would pass. If it is queued, what it takes from each limit.
    parked_by: tuple[str, ...] = ()
    shares: tuple[Share, ...] = ()
    # Whose turn it uses in a queue, if not its principal's.
    group: str | None = None
    traceparent: str | None = None
    flow: bool = False
    # The id of a flow above it that holds its lane. It then lines up only with the other calls under that flow.
    turn_of: str | None = None
    # For a capability: the ids of the offers that may get it, and what the host asked for.
    models: list[str] = []
    choice: ModelChoice | None = None
    # Only if it is parked: for the limits that judge it after its approval.
    estimate: Estimate | None = None
    # The earlier call of a conversation, which is kept as long as this one.
    after: str | None = None
    extent: Extent | None = None


class Refused(Opening, frozen=True, kw_only=True):
    """A call that was never accepted. Its input is not kept, and its key stays free."""

    state: State
    error: Failure
    detail: str | None = None


class Aliased(CallRecord, frozen=True, kw_only=True):
    """Another key met this call through its business id, and now stands for it too."""

    principal: str
    session: str
    key: str


class Joined(CallRecord, frozen=True, kw_only=True):
    """Its key was sent again before it had ended. So the request that made it is not the only one to count on it."""


class Edit(AnswerPart, frozen=True, kw_only=True):
    """The input that an approver put in place of the caller's, and what follows from it, as in `Accepted`."""

    input: msgspec.Raw
    version: str
    models: list[str] = []
    estimate: Estimate | None = None
    extent: Extent | None = None


class Decided(CallRecord, frozen=True, kw_only=True):
    """An approver answered. `via` is the NATS identity that the answer came through."""

    approved: bool
    by: str
    via: str
    authority: Approver
    reason: str = ""
    edit: Edit | None = None
    request_id: str | None = None


class Rechecked(CallRecord, frozen=True, kw_only=True):
    """Policy was asked again after an approval. With an `approver`, it now wants a higher one."""

    rule: str
    approver: Approver | None = None
    expires_at: float = 0
    approval_message: str = ""
    # As in `Accepted`.
    parked_by: tuple[str, ...] = ()
    shares: tuple[Share, ...] = ()
    # In place of the accepted one, if the call now has a longer window to sit out.
    start_within: float | None = None


class Started(CallRecord, frozen=True, kw_only=True):
    """One copy of a worker got the right to run the call. It is on disk before the worker hears of it."""

    worker: str
    instance: str
    version: str
    model: ModelName | None = None


class Progressed(CallRecord, frozen=True, kw_only=True):
    data: msgspec.Raw


class Produced(CallRecord, frozen=True, kw_only=True):
    """The run stored a file, in the artifact store or in its host's own."""

    artifact: str


class Tried(CallRecord, frozen=True, kw_only=True):
    """The latest run's model failed. The worker no longer holds the call, which is queued for another model."""

    error: Failure
    detail: str | None = None


class BackingOff(CallRecord, frozen=True, kw_only=True):
    """The latest run failed, and the tool's `retry` applies. The call keeps its lane, and pauses until `until`."""

    until: float
    error: Failure
    # As in `Finished`.
    declined: bool = False
    detail: str | None = None


class Requeued(CallRecord, frozen=True, kw_only=True):
    """The pause before a retry is over."""


class CancelRequested(CallRecord, frozen=True, kw_only=True):
    by: str
    # A flow is cancelled when its timeout runs out.
    timed_out: bool = False


class Released(CallRecord, frozen=True, kw_only=True):
    """The worker no longer holds the call. If it had no outcome yet, it is queued again."""

    why: Literal["unstarted", "lost", "ended", "overrun"]
    detail: str | None = None


class Finished(CallRecord, frozen=True, kw_only=True):
    """The outcome. Only `unknown` is ever followed by another. `by` is set when that was resolved."""

    state: State
    output: msgspec.Raw = NULL
    projected: bool = False
    model_output: msgspec.Raw = NULL
    error: Failure | None = None
    detail: str | None = None
    # The tool may still be running, so its worker keeps the call and its lane.
    held: bool = False
    # The tool itself raised ToolError, which says that nothing changed.
    declined: bool = False
    # What the model needs back in later turns of its conversation. No caller sees it.
    provider_state: str = ""
    # It was cancelled only because its caller went away, so its key is free.
    left: bool = False
    # An operator's name, or "reconcile".
    by: str | None = None
    via: str | None = None


class Cleared(CallRecord, frozen=True, kw_only=True):
    """An operator found that a failed or cancelled call had no effect after all. That frees its business id."""

    by: str
    via: str
    reason: str = ""


class Inconclusive(CallRecord, frozen=True, kw_only=True):
    """The tool's `reconcile` could not tell how an `unknown` call ended. It will be asked again."""

    detail: str


class LateResult(CallRecord, frozen=True, kw_only=True):
    """What the worker reported after an operator had resolved the call. It changes nothing."""

    state: State
    contradicts: bool
    output: msgspec.Raw = NULL
    error: Failure | None = None
    detail: str | None = None


class Remark(CallRecord, frozen=True, kw_only=True):
    """Kept with a call or a refusal, but no part of its state."""


class Delivery(Remark, frozen=True, kw_only=True):
    """What has become of one of this call's events that a handler has failed on. The latest of these counts."""

    worker: str
    handler: str
    event: str
    # Format 1 did not store it.
    event_id: int = 0
    # The bus's age, for `Retrying`.
    since: float = 0


class Retrying(Delivery, frozen=True, kw_only=True):
    """The handler is given the event again and again, at growing intervals. `via` is the operator who asked for it."""

    detail: str = ""
    via: str | None = None


class SetAside(Delivery, frozen=True, kw_only=True):
    """The handler is not given the event again, unless an operator asks for it."""

    detail: str


class Delivered(Delivery, frozen=True, kw_only=True):
    """The handler has dealt with the event after all, or no longer wants it."""


class EraseRequested(Remark, frozen=True, kw_only=True):
    """The call's principal is being erased. The call goes as soon as it is done, with its children."""

    by: str
    via: str


class StepBegun(CallRecord, frozen=True, kw_only=True):
    """A flow has made a call, or begun to sleep or to wait for a signal. steps.py says how `step` is made."""

    step: str
    # The position of the latest result that its code had been given when it asked.
    seen: int = 0
    child: str | None = None
    # The child is no read, so a replay must ask for it again.
    writes: bool = False
    # A read that a replay asked for before it had reached its recorded writes.
    guarded: bool = False
    # The flow wants to hear the child's progress.
    progress: bool = False
    # When the sleep or the wait ends; 0 if it need not.
    until: float = 0
    prompt: str | None = None
    schema: dict[str, Any] | None = None


class StepEnded(CallRecord, frozen=True, kw_only=True):
    """A step has its result. With `seen` it is the step's only record, as for `flow.step` and for a refused call."""

    step: str
    seen: int | None = None
    # For a call: its result, or the id of the child that holds it.
    result: CallResult | None = None
    child: str | None = None
    # The call may have had an effect.
    wrote: bool = False
    # A cancel of the flow ended the call, so its code gets FlowCancelled in place of this result.
    cut_short: bool = False
    # Of `flow.step`, or of the signal whose key is `signal`. A wait that ends with no signal has timed out.
    value: msgspec.Raw = NULL
    value_type: str | None = None
    signal: str | None = None


class StepDropped(CallRecord, frozen=True, kw_only=True):
    """The flow no longer waits for the step. If that had taken a signal, the signal is free for the next wait."""

    step: str
    signal: str | None = None
    value: msgspec.Raw = NULL


class Interrupted(CallRecord, frozen=True, kw_only=True):
    """The children of a cancelled flow have all ended. Its code now gets FlowCancelled, and may undo."""

    timed_out: bool = False


class Resumed(CallRecord, frozen=True, kw_only=True):
    """A paused flow may try again, and need not ask for the `skipped` steps. `via` is set if an operator said so."""

    by: str
    via: str | None = None
    request_id: str = ""
    skipped: list[str] = []


# What a worker reads to replay a flow.
LogRecord = StepBegun | StepEnded | StepDropped | Interrupted | Resumed


class Signalled(CallRecord, frozen=True, kw_only=True):
    """A signal has come for a flow. It is kept until a wait takes it."""

    name: str
    value: msgspec.Raw = NULL
    key: str
    by: str = ""


class Suspended(CallRecord, frozen=True, kw_only=True):
    """The flow's worker has let it go, having read its log up to `cursor`. The next record there wakes it."""

    cursor: int


class Woken(CallRecord, frozen=True, kw_only=True):
    """The code of a suspended flow has gone on by itself, and has something to ask."""


class Paused(CallRecord, frozen=True, kw_only=True):
    """The flow cannot go on safely. Its code asked for `wanted`, and not for the recorded writes in `missing`."""

    error: Failure
    detail: str | None = None
    missing: list[str] = []
    wanted: list[WantedCall] = []


class Ending(CallRecord, frozen=True, kw_only=True):
    """The flow's code is done. It gets this outcome when its last child has one."""

    outcome: Finished
    cancels_children: bool = False


AnyCallRecord = (
    LogRecord
    | Signalled
    | Suspended
    | Woken
    | Paused
    | Ending
    | Accepted
    | Refused
    | Aliased
    | Joined
    | Decided
    | Rechecked
    | Started
    | Progressed
    | Produced
    | Tried
    | BackingOff
    | Requeued
    | CancelRequested
    | Released
    | Finished
    | Cleared
    | Inconclusive
    | LateResult
    | Retrying
    | SetAside
    | Delivered
    | EraseRequested
)
