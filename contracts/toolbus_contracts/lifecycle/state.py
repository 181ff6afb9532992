"""A call's state, as a function of its records. transitions.py explains `state`, `runnable` and `held`."""

import math

import msgspec
from msgspec.structs import replace

from toolbus_contracts.calls import Approver
from toolbus_contracts.errors import Failure, State
from toolbus_contracts.lifecycle.flow_state import FlowState
from toolbus_contracts.lifecycle.records import (
    Accepted,
    Aliased,
    BackingOff,
    CallRecord,
    CancelRequested,
    Cleared,
    Decided,
    Ending,
    Finished,
    Inconclusive,
    Joined,
    LateResult,
    LogRecord,
    Paused,
    Produced,
    Progressed,
    Rechecked,
    Released,
    Requeued,
    Resumed,
    Signalled,
    Started,
    Suspended,
    Tried,
    Woken,
)
from toolbus_contracts.lifecycle.transitions import Stage, check
from toolbus_contracts.limits import Share
from toolbus_contracts.models.specs import ModelAttempt, offer_id
from toolbus_contracts.tools import SESSION

# What a progress record counts for beyond its data, so that tiny ones are bounded too.
_PROGRESS_OVERHEAD = 100


class Call(msgspec.Struct, eq=False):
    """What a call's records add up to. Make it from the first record, then `apply` each one, the first included."""

    accepted: Accepted
    position: int
    state: State = "queued"
    approver: Approver | None = None
    # When the present wait, for approval or for a start, runs out.
    wait_ends: float = 0
    # When the latest approval would have run out, if the call may wait that long to start.
    patient_until: float = 0
    approval_message: str = ""
    # The answer to the latest request for approval, and all answers so far.
    decision: Decided | None = None
    decisions: tuple[Decided, ...] = ()
    # What the tool gets, if an approver changed the input.
    edited_input: msgspec.Raw | None = None
    # The position at which it became runnable, which orders it in its lane. 0 until then.
    runnable: int = 0
    started: Started | None = None
    held: bool = False
    runs: int = 0
    attempts: int = 0
    # A run other than the one that gave the outcome may have had an effect.
    may_have_acted: bool = False
    # How often it has been set to run again after a failure, the latest such time, and whether that pause still lasts.
    retries: int = 0
    last_backoff: BackingOff | None = None
    backing_off: bool = False
    cancelled_by: str | None = None
    outcome: Finished | None = None
    cleared: Cleared | None = None
    # When it became `unknown`, if it ever did.
    unknown_at: float = 0
    # What `reconcile` has raised so far.
    inconclusive: tuple[str, ...] = ()
    # Its worker reported after it had been resolved, and whether that spoke against the resolution.
    heard_late: bool = False
    contradicted: bool = False
    progress_bytes: int = 0
    # The other keys that met it through its business id.
    aliases: tuple[Aliased, ...] = ()
    # A request besides the one that made it counts on it.
    joined: bool = False
    # For a capability: each request to a provider, the offers that have failed it, and the first such failure.
    tried: tuple[ModelAttempt, ...] = ()
    failed_offers: frozenset[str] = frozenset()
    model_error: Failure | None = None
    # The limits that it is parked for, those that an operator has let it pass, and what it takes from each limit.
    parked_by: tuple[str, ...] = ()
    waived: tuple[str, ...] = ()
    shares: tuple[Share, ...] = ()
    # When its first attempt started, which is when its amounts entered their windows.
    first_started_at: float = 0
    # Only a flow has this.
    flow: FlowState | None = None

    @property
    def id(self) -> str:
        return self.accepted.call_id

    @property
    def run(self) -> str:
        """The name of the latest run."""
        return f"{self.accepted.call_id}.{self.runs}"

    @property
    def active(self) -> bool:
        return self.outcome is None or self.held

    @property
    def settled(self) -> bool:
        """It has an outcome that no other will follow."""
        return self.outcome is not None and self.state != "unknown"

    @property
    def begun_flow(self) -> FlowState | None:
        """Set from a flow's first run to its outcome, which is when flow_rules.py applies to it."""
        return self.flow if self.runs and self.outcome is None else None

    @property
    def waits_long(self) -> bool:
        """It is a flow that waits only for things that may take long."""
        return self.flow is not None and self.state == "waiting" and self.flow.waits_long

    @property
    def stage(self) -> Stage:
        """Its row in the table of transitions."""
        state = self.state
        if state == "queued":
            if self.backing_off:
                return "backing-off"
            return "runnable" if self.runnable else "rechecking" if self.decision else "new"
        if (
            state == "running"
            or state == "awaiting-approval"
            or state == "unknown"
            or state == "waiting"
            or state == "paused"
        ):
            return state
        return "settled"

    @property
    def parking(self) -> int:
        """Which request for approval it waits on, counted from 1. 0 if it waits on none."""
        return len(self.decisions) + 1 if self.approver else 0

    @property
    def rechecking(self) -> bool:
        """Approved, and waiting for policy to be asked again."""
        return self.state == "queued" and not self.runnable

    @property
    def deadline(self) -> float:
        assert self.started is not None
        return self.started.at + self.accepted.timeout

    @property
    def done_at(self) -> float | None:
        """When retention starts to count. It never does for an unfinished or `unknown` call."""
        return None if self.outcome is None or self.held or self.state == "unknown" else self.outcome.at

    @property
    def lane(self) -> tuple[str, ...] | None:
        accepted = self.accepted
        if accepted.turn_of:
            return (accepted.turn_of,)
        if accepted.lane == SESSION:
            return (accepted.app, accepted.principal, accepted.session)
        return None if accepted.lane is None else (accepted.app, accepted.lane)

    @property
    def offer(self) -> str | None:
        """The model of the latest run."""
        started = self.started
        return offer_id(started.worker, started.model.name) if started and started.model else None

    @property
    def offers_left(self) -> frozenset[str]:
        return frozenset(self.accepted.models) - self.failed_offers

    @property
    def cancel_requested(self) -> bool:
        return self.cancelled_by is not None

    @property
    def changed_nothing(self) -> bool:
        """It has ended, and none of its runs can have had an effect."""
        outcome = self.outcome
        if outcome is None or outcome.error is None or self.may_have_acted:
            return False
        return outcome.error.ran == "no" or outcome.declined

    @property
    def frees_business_id(self) -> bool:
        return self.changed_nothing or (self.accepted.effect == "read" and self.state in ("failed", "cancelled"))

    @property
    def frees_key(self) -> bool:
        return self.outcome is not None and self.outcome.left and not self.cancel_requested

    def over_all_runs(self, error: Failure, *, declined: bool) -> Failure:
        """The error of one run or wait, made true of the whole call.

        A new call gets a new id, so even an idempotent tool would act again. Only a call that changed nothing, or a
        read, is retryable.
        """
        if self.may_have_acted and error.ran == "no":
            error = replace(error, ran="maybe")
        safe = self.accepted.effect == "read" or (not self.may_have_acted and (declined or error.ran == "no"))
        return error if safe or not error.retryable else replace(error, retryable=False, retry_after=None)

    def apply(self, position: int, record: CallRecord) -> tuple[str, ...]:
        """Take in the next record. Returns the types of the events that it causes.

        Raises `IllegalTransition`, and changes nothing, if the record cannot follow those before it.
        """
        check(self.stage, record, flow=self.flow is not None)
        if self.flow is not None and (events := self._apply_to_flow(self.flow, position, record)) is not None:
            return events
        match record:
            case Started():
                self.state, self.started, self.held = "running", record, True
                self.first_started_at = self.first_started_at or record.at
                self.runs += 1
                self.attempts += 1
                if record.model:
                    self.tried += (ModelAttempt(provider=record.model.provider, model=record.model.model),)
                return ("call.running",)
            case Finished():
                if self.tried and self.held and record.error:
                    self._end_attempt(record.error.code)
                self.state, self.outcome, self.held, self.approver = record.state, record, record.held, None
                self.backing_off = False
                if record.state == "unknown":
                    self.unknown_at = self.unknown_at or record.at
                if record.by is not None:
                    # Whoever resolves a call speaks of all its runs.
                    self.may_have_acted = False
                return (f"call.{record.state}",)
            case Accepted():
                self.flow = FlowState() if record.flow else None
                return ("call.accepted", self._queue_or_park(position, record))
            case Progressed():
                self.progress_bytes += len(record.data) + _PROGRESS_OVERHEAD
                return ("call.progress",)
            case Produced():
                return ("artifact.created",)
            case Decided():
                self._decide(record)
            case Rechecked():
                if record.start_within:
                    self.accepted = replace(self.accepted, start_within=record.start_within)
                return (self._queue_or_park(position, record),)
            case Aliased():
                self.aliases += (record,)
                self.joined = True
            case Joined():
                self.joined = True
            case CancelRequested():
                self.cancelled_by = record.by
            case Released():
                return self._release(record)
            case Tried():
                self.failed_offers |= {self.offer or ""}
                self.model_error = self.model_error or record.error
                self._end_attempt(record.error.code)
                return self._release(Released(call_id=record.call_id, at=record.at, why="ended"))
            case BackingOff():
                self.state, self.held, self.last_backoff, self.backing_off = "queued", False, record, True
                self.retries += 1
                self.may_have_acted |= not record.declined
                self._wait_to_start(record.until)
                return ("call.queued",)
            case Requeued():
                self.backing_off = False
                self._wait_to_start(record.at)
            case Cleared():
                assert self.outcome is not None and self.outcome.error is not None
                self.outcome = replace(self.outcome, error=replace(self.outcome.error, ran="no", retryable=True))
                self.cleared, self.may_have_acted = record, False
            case Inconclusive():
                self.inconclusive += (record.detail,)
            case LateResult():
                self.heard_late, self.contradicted, self.held = True, record.contradicts, False
                self.may_have_acted |= record.contradicts
                return ("call.contradicted",) if record.contradicts else ()
        return ()

    def _apply_to_flow(self, flow: FlowState, position: int, record: CallRecord) -> tuple[str, ...] | None:
        """None for a record that means the same as for any call."""
        if isinstance(record, LogRecord):
            flow.add_to_log(position, record)
            wakes = isinstance(record, Resumed) or (self.state == "waiting" and not flow.ending)
            return self._become("queued") if wakes else ()
        match record:
            case Started():
                self.state, self.started, self.held, self.attempts = "running", record, True, 1
                self.first_started_at = self.first_started_at or record.at
                # From now on it waits for a worker as long as it may run.
                self.runs, self.wait_ends = self.runs + 1, math.inf
                flow.ends_at, flow.asked, flow.resumed = flow.ends_at or record.at + self.accepted.timeout, set(), False
                return ("call.running",)
            case Suspended():
                return self._become("waiting" if record.cursor == flow.head else "queued")
            case Released() if self.outcome is None:
                flow.losses += record.why == "lost"
                return self._become("queued")
            case Woken():
                return self._become("queued")
            case Paused():
                flow.pause, flow.losses = record, 0
                # It may have written since the backup, whatever its records say.
                flow.wrote |= record.error.code == "flow-restored"
                return self._become("paused")
            case Ending():
                flow.ending, flow.pause = record, None
                return self._become("waiting")
            case Signalled():
                flow.add_signal(record)
                return ()
            case CancelRequested():
                self.cancelled_by = record.by
                flow.cancelled_at, flow.timed_out = flow.cancelled_at or record.at, flow.timed_out or record.timed_out
                flow.last_try, flow.pause = flow.last_try or flow.pause is not None, None
                return self._become("waiting") if self.state == "paused" else ()
            case Finished():
                flow.open, flow.asked, flow.pause, flow.ending, flow.signals = {}, None, None, None, ()
        return None

    def _become(self, state: State) -> tuple[str, ...]:
        """For a flow that no worker holds."""
        assert self.flow is not None
        changed, self.state, self.held, self.flow.asked = state != self.state, state, False, None
        return (f"call.{state}",) if changed else ()

    def _decide(self, record: Decided) -> None:
        self.decision = record
        self.decisions += (record,)
        if not record.approved:
            return
        if edit := record.edit:
            # Earlier approvers let another input pass.
            self.edited_input, self.waived = edit.input, ()
            self.accepted = replace(
                self.accepted, version=edit.version, models=edit.models, estimate=edit.estimate, extent=edit.extent
            )
        if record.authority == "operator":
            self.waived += self.parked_by
        self.state, self.approver = "queued", None
        self._wait_to_start(record.at)

    def _wait_to_start(self, since: float) -> None:
        self.wait_ends = max(since + self.accepted.start_within, self.patient_until)

    def _queue_or_park(self, position: int, record: Accepted | Rechecked) -> str:
        self.parked_by, self.shares = record.parked_by, record.shares
        if record.approver:
            self.state, self.approver, self.decision = "awaiting-approval", record.approver, None
            self.wait_ends, self.approval_message = record.expires_at, record.approval_message
            self.patient_until = record.expires_at if self.accepted.patient else 0
        else:
            self.runnable = position
            self._wait_to_start(record.at)
        return f"call.{self.state}"

    def _release(self, record: Released) -> tuple[str, ...]:
        self.held = False
        if record.why == "unstarted":
            self.attempts -= 1
            self.first_started_at = self.first_started_at if self.attempts else 0
            self.tried = self.tried[:-1]
        else:
            if self.tried and record.why == "lost" and self.outcome is None:
                self._end_attempt("worker-lost")
            self.may_have_acted |= self.outcome is None
            self._wait_to_start(record.at)
        if self.outcome is not None:
            return ()
        self.state = "queued"
        return ("call.queued",)

    def _end_attempt(self, code: str) -> None:
        self.tried = (*self.tried[:-1], replace(self.tried[-1], code=code))
