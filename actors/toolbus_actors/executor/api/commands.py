"""What apps and operators do with one call: wait for it, read it, approve, cancel, resolve, signal or resume it."""

from functools import partial

from toolbus_actors.executor.api.admission import Admission
from toolbus_actors.executor.api.edits import check_edit
from toolbus_actors.executor.api.replies import Replies
from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.calls.outputs import check_output
from toolbus_actors.executor.flows import signals
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers import Workers
from toolbus_actors.runtime.checks import Requester, Unfinished
from toolbus_contracts.calls import (
    Abandon,
    AboutCall,
    Approver,
    CallInput,
    Cancel,
    Decide,
    Done,
    ReadInput,
    Resolve,
    Resume,
    Retry,
    Signal,
    Wait,
)
from toolbus_contracts.errors import CallNotFound, Forbidden, RequestRejected
from toolbus_contracts.lifecycle import decisions, flow_rules, resolutions, rules
from toolbus_contracts.lifecycle.records import Accepted, Opening
from toolbus_contracts.lifecycle.results import refusal_result, result_of
from toolbus_contracts.subjects import Peer
from toolbus_contracts.work import RunResult

Change = Decide | Cancel | Resolve | Signal | Resume
Action = Wait | ReadInput | Abandon | Change


def _may_see(peer: Peer, request: AboutCall, first: Opening) -> bool:
    if peer.only_approves and not (isinstance(first, Accepted) and first.approver):
        return False
    return (peer.role == "operator" or first.app == peer.app) and request.principal in (None, first.principal)


def _via(peer: Peer) -> str:
    return f"{peer.role} {peer.name}"


def _authority(peer: Peer, request: Decide) -> Approver:
    return "principal" if peer.role == "app" or request.principal is not None else "operator"


def require_operator(peer: Peer, principal: str | None = None) -> None:
    if peer.role != "operator" or principal is not None:
        raise Forbidden("This needs an operator's credentials.")


class Commands:
    def __init__(self, term: Term, calls: Calls, workers: Workers, admission: Admission) -> None:
        self._ledger, self._writer, self._settings = term.ledger, term.writer, term.settings
        self._waiters, self._fleet, self._admission = calls.waiters, workers.fleet, admission
        self._term, self._roster, self._replies = term, workers.roster, Replies(term)

    def act(self, peer: Peer, request: Action, reply: str) -> None:
        if isinstance(request, Abandon):
            self._admission.abandon(peer.name, request)
            self._writer.send(reply, Done())
            return
        call = self._ledger.find(request.call_id)
        if call is None or not _may_see(peer, request, call.accepted):
            refused = None if call else self._ledger.find_refusal(request.call_id)
            if refused is None or not _may_see(peer, request, refused):
                raise CallNotFound(f"No call has the id {request.call_id!r}.")
            if isinstance(request, ReadInput):
                raise CallNotFound("That call was refused, so its input was not kept.")
            if isinstance(request, Decide | Resolve | Signal | Resume):
                raise RequestRejected(
                    f"That call was refused with {refused.error.code}, so there is nothing to decide."
                )
            self._writer.send(reply, refusal_result(refused))
            return
        if isinstance(request, Wait):
            plain = not (request.progress or peer.only_approves)
            if plain and self._ledger.has_succeeded_for_good(call):
                self._writer.send_final(reply, result_of(call))
            else:
                self._waiters.add(call, reply, request.until, progress=request.progress, outputs=not peer.only_approves)
            return
        if isinstance(request, ReadInput):
            self._writer.send(reply, CallInput(input=self._ledger.input_of(call)))
            return
        if isinstance(request, Decide):
            if request.message if request.approve else request.has_input:
                raise RequestRejected("An input goes only with an approval, and a message only with a denial.")
            if request.has_input and decisions.counts(
                call, self._ledger.now(), request, _authority(peer, request), _via(peer)
            ):
                self._replies.later(peer, reply, partial(self._approve_with_input, peer, request, call.accepted, reply))
                return
        if isinstance(request, Signal) and (check := signals.check_of(call, request)):
            whose = Requester(call.accepted.app, call.accepted.principal)
            self._term.checks.make(
                whose, lambda: (reply, request.key), check, partial(self._signal, peer, request, reply)
            )
            return
        # An operator may know that it worked without knowing what it returned.
        if isinstance(request, Resolve) and request.state == "succeeded" and bytes(request.output) != b"null":
            require_operator(peer, request.principal)
            if call.state == "unknown":
                given = RunResult(run=call.run, ended="returned", output=request.output)
                check_output(self._term, given, call, partial(self._resolve_with_output, peer, request, reply))
                return
        self._record(peer, call, self._records(peer, request, call), reply)

    def _signal(self, peer: Peer, request: Signal, reply: str, problem: str | Unfinished | None) -> None:
        try:
            if problem is not None:
                cause = f"Its check {problem.why}." if isinstance(problem, Unfinished) else problem
                raise RequestRejected(
                    f"The flow waits for another type of {request.name!r}. {cause}", code="invalid-input"
                )
            if call := self._ledger.find(request.call_id):
                self._record(peer, call, self._records(peer, request, call), reply)
        except RequestRejected as error:
            self._replies.reject(reply, error)

    def _resolve_with_output(self, peer: Peer, request: Resolve, reply: str, checked: RunResult) -> None:
        try:
            # A slow check leaves time for another answer, which `resolve` then reports.
            if (call := self._ledger.find(request.call_id)) is None:
                raise CallNotFound(f"No call has the id {request.call_id!r}.")
            if checked.detail:
                raise RequestRejected(f"That is not an output of {call.accepted.tool}: {checked.detail}")
            self._record(peer, call, self._records(peer, request, call), reply)
        except RequestRejected as error:
            self._replies.reject(reply, error)

    async def _approve_with_input(self, peer: Peer, request: Decide, accepted: Accepted, reply: str) -> Retry | None:
        edit = await check_edit(self._term, self._roster, accepted, request.input)
        # Another answer may have come meanwhile, which `decide` then reports.
        if edit is None or (call := self._ledger.find(request.call_id)) is None:
            return Retry()
        changed = edit if edit.input != self._ledger.input_of(call) else None
        records = decisions.decide(call, self._ledger.now(), request, _authority(peer, request), _via(peer), changed)
        self._record(peer, call, records, reply)
        return None

    def _record(self, peer: Peer, call: LedgerCall, records: rules.Records, reply: str) -> None:
        if not self._admission.has_room_for(records):
            raise RequestRejected("The store is too full to record this. Raise TOOLBUS_STORE_BYTES on the executor.")
        self._writer.add_all(records)
        # Whoever approves hears what policy then said, unless they have had to ask twice.
        self._waiters.add(
            call, reply, "rechecked" if records else "accepted", quiet=True, outputs=not peer.only_approves
        )

    def _records(self, peer: Peer, request: Change, call: LedgerCall) -> rules.Records:
        now, via = self._ledger.now(), _via(peer)
        if isinstance(request, Cancel) and request.leaving:
            return rules.leave(call, now)
        if isinstance(request, Cancel):
            by = request.by or request.principal or via
            if request.force:
                require_operator(peer, request.principal)
            flow = call.begun_flow if request.force else None
            return flow_rules.abort(call, flow, now, by) if flow else rules.cancel(call, now, by)
        if isinstance(request, Decide):
            return decisions.decide(call, now, request, _authority(peer, request), via)
        if isinstance(request, Signal):
            return flow_rules.signal(call, now, request, request.principal or via, self._settings)
        require_operator(peer, request.principal)
        if isinstance(request, Resume):
            return flow_rules.resume(call, now, request, via)
        return resolutions.resolve(call, now, request, via, worker_alive=self._fleet.holder(call) is not None)
