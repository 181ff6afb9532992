"""A call's state, as a function of its records. transitions.py explains `state`, `runnable` and `held`."""

import msgspec
from msgspec.structs import replace

from toolbus_contracts.calls import Approver, CallResult
from toolbus_contracts.errors import Failure, State
from toolbus_contracts.lifecycle.records import (
    Accepted,
    Aliased,
    CallRecord,
    CancelRequested,
    Decided,
    Finished,
    LateResult,
    Produced,
    Progressed,
    Rechecked,
    Refused,
    Released,
    Started,
    Tried,
)
from toolbus_contracts.lifecycle.transitions import Stage, check
from toolbus_contracts.limits import Share
from toolbus_contracts.models.specs import ModelAttempt, offer_id
from toolbus_contracts.tools import SESSION
from toolbus_contracts.wire import NULL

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
    decision: Decided | None = None
    # The position at which it became runnable, which orders it in its lane. 0 until then.
    runnable: int = 0
    started: Started | None = None
    held: bool = False
    runs: int = 0
    attempts: int = 0
    cancel_requested: bool = False
    outcome: Finished | None = None
    heard_late: bool = False
    progress_bytes: int = 0
    # The other keys that met it through its business id.
    aliases: tuple[Aliased, ...] = ()
    # For a capability: each request to a provider, the offers that have failed it, and the first such failure.
    tried: tuple[ModelAttempt, ...] = ()
    failed_offers: frozenset[str] = frozenset()
    model_error: Failure | None = None
    # The limits that it is parked for, those that an operator has let it pass, and what it takes from each limit.
    parked_by: tuple[str, ...] = ()
    waived: tuple[str, ...] = ()
    shares: tuple[Share, ...] = ()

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
    def stage(self) -> Stage:
        """Its row in the table of transitions."""
        state = self.state
        if state == "queued":
            return "runnable" if self.runnable else "rechecking" if self.decision else "new"
        if state == "running" or state == "awaiting-approval" or state == "unknown":
            return state
        return "settled"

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
    def frees_business_id(self) -> bool:
        outcome = self.outcome
        return outcome is not None and outcome.error is not None and (outcome.error.ran == "no" or outcome.declined)

    def apply(self, position: int, record: CallRecord) -> tuple[str, ...]:
        """Take in the next record. Returns the types of the events that it causes.

        Raises `IllegalTransition`, and changes nothing, if the record cannot follow those before it.
        """
        check(self.stage, record)
        match record:
            case Started():
                self.state, self.started, self.held = "running", record, True
                self.runs += 1
                self.attempts += 1
                if record.model:
                    self.tried += (ModelAttempt(provider=record.model.provider, model=record.model.model),)
                return ("call.running",)
            case Finished():
                if self.tried and self.held and record.error:
                    self._end_attempt(record.error.code)
                self.state, self.outcome, self.held, self.approver = record.state, record, record.held, None
                return (f"call.{record.state}",)
            case Accepted():
                return ("call.accepted", self._queue_or_park(position, record))
            case Progressed():
                self.progress_bytes += len(record.data) + _PROGRESS_OVERHEAD
                return ("call.progress",)
            case Produced():
                return ("artifact.created",)
            case Decided():
                self.decision = record
                if record.approved and record.authority == "operator":
                    self.waived += self.parked_by
                if record.approved:
                    self.state, self.approver = "queued", None
                    self.wait_ends = record.at + self.accepted.start_within
            case Rechecked():
                return (self._queue_or_park(position, record),)
            case Aliased():
                self.aliases += (record,)
            case CancelRequested():
                self.cancel_requested = True
            case Released():
                return self._release(record)
            case Tried():
                self.failed_offers |= {self.offer or ""}
                self.model_error = self.model_error or record.error
                self._end_attempt(record.error.code)
                return self._release(Released(call_id=record.call_id, at=record.at, why="ended"))
            case LateResult():
                self.heard_late, self.held = True, False
                return ("call.contradicted",) if record.contradicts else ()
        return ()

    def _queue_or_park(self, position: int, record: Accepted | Rechecked) -> str:
        self.parked_by, self.shares = record.parked_by, record.shares
        if record.approver:
            self.state, self.approver, self.decision = "awaiting-approval", record.approver, None
            self.wait_ends = record.expires_at
        else:
            self.runnable = position
            self.wait_ends = record.at + self.accepted.start_within
        return f"call.{self.state}"

    def _release(self, record: Released) -> tuple[str, ...]:
        self.held = False
        if record.why == "unstarted":
            self.attempts -= 1
            self.tried = self.tried[:-1]
        else:
            if self.tried and record.why == "lost" and self.outcome is None:
                self._end_attempt("worker-lost")
            self.wait_ends = record.at + self.accepted.start_within
        if self.outcome is not None:
            return ()
        self.state = "queued"
        return ("call.queued",)

    def _end_attempt(self, code: str) -> None:
        self.tried = (*self.tried[:-1], replace(self.tried[-1], code=code))

    def result(self, *, replayed: bool = False, alias: Aliased | None = None) -> CallResult:
        """Whoever met the call through an `alias` may be another user, and learns nothing of the first one."""
        accepted, outcome = self.accepted, self.outcome
        return CallResult(
            call_id=accepted.call_id,
            tool=accepted.tool,
            key=(alias or accepted).key,
            state=self.state,
            output=outcome.output if outcome else NULL,
            projected=outcome.projected if outcome else False,
            model_output=outcome.model_output if outcome else NULL,
            error=outcome.error if outcome else None,
            replayed=replayed,
            repeatable=accepted.repeatable,
            attempts=self.attempts,
            approver=self.approver,
            parked_by=self.parked_by if self.approver else (),
            tried=list(self.tried),
            session=(alias or accepted).session,
            component=None if alias else accepted.component,
            provenance=None if alias else accepted.provenance,
        )


def refusal_result(refused: Refused, *, provisional: bool = False) -> CallResult:
    return CallResult(
        call_id=refused.call_id,
        tool=refused.tool,
        key=refused.key,
        state=refused.state,
        error=refused.error,
        session=refused.session,
        component=refused.component,
        provenance=refused.provenance,
        provisional=provisional,
    )
