"""Deciding what a call that arrives is: a resend, a replay of an earlier call, a refusal or a new call."""

import logging

from msgspec.structs import replace

from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.calls.rechecks import ask_policy
from toolbus_actors.executor.flows.children import Children
from toolbus_actors.executor.store.budget import ENDING_BYTES
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts import keys, subjects
from toolbus_contracts.calls import Abandon, Done, Retry
from toolbus_contracts.core import CatalogChanged, Route, Routed
from toolbus_contracts.errors import CODES, Failure, failure
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.bus_records import Withdrawn
from toolbus_contracts.lifecycle.records import Accepted, Aliased, Joined, Refused
from toolbus_contracts.lifecycle.results import refusal_result, result_of
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.policy import NO_POLICY, POLICY_MISSING, Question, Verdict
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.executor")

_MAX_ALIASES = 1000
_MAX_JUDGED_REPLAYS = 4096
_OTHER_PRINCIPAL = "This business id is already in use."
_OTHER_INPUT = "This business id was already used with other input."


def _asks_principal(verdict: Verdict | None) -> bool:
    return verdict is not None and (verdict.decision, verdict.approver) == ("ask", "principal")


class Admission:
    """Checks keys and business ids. Nothing else makes a call."""

    def __init__(self, term: Term, calls: Calls, roster: Roster, children: Children) -> None:
        self._link, self._ledger, self._writer, self._budget = term.link, term.ledger, term.writer, term.budget
        self._tasks, self._settings = term.tasks, term.settings
        self._schedule, self._waiters, self._roster = calls.schedule, calls.waiters, roster
        self._limits, self._holdings = calls.limits, calls.holdings
        self._children = children
        # The reply addresses of replays that policy is being asked about.
        self._judging: set[str] = set()

    def admit(self, routed: Routed) -> None:
        if self._budget.choked:
            return
        if routed.verdict and routed.verdict.no_policy and self._ledger.facts.policy_required:
            routed = replace(routed, verdict=Verdict(decision="error", rule=NO_POLICY, detail=POLICY_MISSING))
        if origin := routed.request.origin:
            if (screened := self._children.screen(routed, origin)) is None:
                return
            routed = screened
        request, route = routed.request, routed.route
        identity = keys.identity(routed.app, request.principal, request.session, request.tool, request.key)
        met = self._ledger.has_met(identity, routed.app, request.request_id)
        earlier = self._ledger.find_key(identity) if met else None
        if earlier and earlier.accepted.request_id == request.request_id:
            self._waiters.add(earlier, routed.reply, request.until, progress=request.progress)
        elif met and (withdrawn := self._ledger.find_withdrawn(routed.app, request.request_id)):
            self._writer.send(routed.reply, refusal_result(self._refusal(routed, withdrawn.call_id, withdrawn.error)))
        elif routed.revision is not None and routed.revision != self._roster.entry(request.tool).revision:
            self._link.send(subjects.CATALOG_CHANGED, CatalogChanged(tool=request.tool))
            self._link.send(routed.reply, Retry())
        elif earlier and (not earlier.frees_key or request.if_new == "cancel"):
            self._replay_or_refuse(routed, earlier, by_business_id=False)
        elif met and self._ledger.is_gone(identity):
            self._refuse(routed, failure("result-gone"))
        elif request.tool in CAPABILITIES and not self._roster.complete:
            # With half of the live models known, it would be refused, or accepted without its fallbacks.
            self._link.send(routed.reply, Retry())
        elif request.if_new == "ask" and not _asks_principal(routed.verdict):
            self._link.send(routed.reply, Done())
        elif route is None or routed.verdict is None:
            self._refuse(routed, routed.refusal or failure("policy-error"))
        elif route.once and (holder := self._holder_of(routed.app, route.once)):
            self._replay_or_refuse(routed, holder, by_business_id=True)
        elif routed.verdict.decision in ("deny", "error"):
            self._refuse(routed, rules.refusal_of(routed.verdict))
        elif route.once and self._ledger.is_gone(keys.business_id(routed.app, route.once)):
            self._refuse(routed, failure("result-gone"))
        else:
            self._accept_within_limits(routed, route, routed.verdict)

    def abandon(self, app: str, request: Abandon) -> None:
        call = self._ledger.find_key(keys.identity(app, request.principal, request.session, request.tool, request.key))
        made_it = call is not None and call.accepted.request_id == request.request_id
        if call and made_it:
            self._writer.add_all(rules.leave(call, self._ledger.now()))
        # While a call holds the key, a late copy of the request is a harmless replay.
        if (call is None or call.frees_key) and not self._ledger.find_withdrawn(app, request.request_id):
            call_id = call.id if call and made_it else keys.new_call_id(self._writer.next_position)
            withdrawn = Withdrawn(
                at=self._ledger.now(),
                app=app,
                request_id=request.request_id,
                call_id=call_id,
                error=failure("cancelled"),
            )
            if self._may_note(withdrawn):
                self._writer.add(withdrawn)

    def has_room_for(self, records: rules.Records) -> bool:
        """Room is always kept for a plain ending. A long reason or an operator's output needs more."""
        size = sum(len(encode(record)) for record in records)
        return size <= ENDING_BYTES or self._budget.to_work(size)

    def _holder_of(self, app: str, once: str) -> LedgerCall | None:
        holder = self._ledger.find_key(keys.business_id(app, once))
        return None if holder is None or holder.frees_business_id else holder

    def _accept_within_limits(self, routed: Routed, route: Route, verdict: Verdict) -> None:
        request = routed.request
        cancelled = request.if_new == "cancel"
        verdict = replace(verdict, shares=()) if cancelled else self._limits.judge(routed.app, verdict)
        if verdict.decision in ("deny", "error"):
            self._refuse(replace(routed, verdict=verdict), rules.refusal_of(verdict))
        elif not self._holdings.admits(
            request.tool, routed.app, verdict.group or request.principal, len(request.input), child=bool(request.origin)
        ):
            self._refuse(routed, failure("overloaded"))
        else:
            self._accept(routed, route, verdict)

    def _accept(self, routed: Routed, route: Route, verdict: Verdict) -> None:
        request, settings, now = routed.request, self._settings, self._ledger.now()
        timeout = route.timeout or (settings.flow_timeout if route.flow else settings.default_timeout)
        parked = verdict.decision == "ask" and request.if_new != "cancel"
        accepted = Accepted(
            call_id=keys.new_call_id(self._writer.next_position),
            at=now,
            app=routed.app,
            principal=request.principal,
            session=request.session,
            tool=request.tool,
            key=request.key,
            provenance=request.provenance,
            component=request.component,
            rule=verdict.rule,
            request_id=request.request_id,
            fingerprint=routed.fingerprint or "",
            # A Raw would keep its whole message alive.
            input=request.input.copy(),
            version=route.version,
            effect=route.effect,
            repeatable=route.repeatable,
            timeout=min(timeout, request.timeout or timeout),
            start_within=request.start_within
            or request.timeout
            or settings.start_within + self._limits.longest_wait(verdict),
            max_output_bytes=min(request.max_output_bytes or settings.max_output_bytes, settings.max_output_bytes),
            lane=route.lane,
            once=route.once,
            flow=route.flow,
            retry=route.retry,
            claims=request.claims,
            needs_approval=request.needs_approval,
            approver=verdict.approver if parked else None,
            expires_at=now + settings.approval_wait if parked else 0,
            approval_message=verdict.message if parked else "",
            patient=parked and not (request.start_within or request.timeout),
            traceparent=request.traceparent,
            models=route.models,
            after=route.after,
            extent=route.extent,
            choice=request.choice,
            estimate=route.estimate if parked else None,
            group=verdict.group,
            parked_by=verdict.parked_by,
            shares=() if parked else verdict.shares,
        )
        call = self._writer.add(self._children.adopt(accepted, routed) if request.origin else accepted)
        assert call is not None
        if request.origin:
            self._children.begin(routed, call)
            return
        if request.if_new == "cancel":
            # In the same commit, so before any worker can be given the call.
            self._writer.add_all(rules.cancel(call, now, request.principal))
        self._waiters.add(call, routed.reply, request.until, progress=request.progress, quiet=request.send == 1)

    def _replay_or_refuse(self, routed: Routed, earlier: LedgerCall, *, by_business_id: bool) -> None:
        """Today's schema and a full queue do not matter here. Scope and policy decide only who may see the result."""
        request, accepted = routed.request, earlier.accepted
        own = request.principal == accepted.principal
        same = own and (routed.fingerprint, request.tool) == (accepted.fingerprint, accepted.tool)
        if routed.refusal and routed.refusal.code == "out-of-scope":
            self._refuse(routed, failure("replay-denied") if same else routed.refusal)
        elif routed.refusal and routed.fingerprint is None:
            self._refuse(routed, routed.refusal)
        elif not own:
            # The same answer whatever the input, so that it tells nothing of the other principal's call.
            verdict = routed.verdict
            denial = rules.refusal_of(verdict) if verdict and verdict.decision in ("deny", "error") else None
            self._refuse(routed, denial or failure("key-conflict", _OTHER_PRINCIPAL))
        elif not same:
            self._refuse(routed, failure("key-conflict", _OTHER_INPUT if by_business_id else ""))
        elif routed.verdict is None:
            # The router turned the input down, so policy has not seen it. Show it the input that was accepted.
            if routed.reply not in self._judging and len(self._judging) < _MAX_JUDGED_REPLAYS:
                self._judging.add(routed.reply)
                question = routed.question(accepted.effect, self._ledger.input_of(earlier))
                self._tasks.start_soon(self._judge_replay, routed, question)
        elif routed.verdict.decision in ("deny", "error"):
            self._refuse(routed, failure("replay-denied"))
        elif request.origin and self._children.is_above(routed, earlier):
            self._refuse(
                routed, failure("flow-too-deep", "This flow has the same business id as one that waits for it.")
            )
        else:
            self._show(routed, earlier, new_key=by_business_id)

    def _show(self, routed: Routed, earlier: LedgerCall, *, new_key: bool) -> None:
        request, accepted, alias = routed.request, earlier.accepted, None
        if (request.session, request.key) != (accepted.session, accepted.key):
            alias = Aliased(
                call_id=earlier.id,
                at=self._ledger.now(),
                principal=request.principal,
                session=request.session,
                key=request.key,
            )
        if earlier.frees_key:
            # Only a request that would have recorded the call as cancelled gets here.
            self._writer.add_all(rules.cancel(earlier, self._ledger.now(), request.principal))
        if self._ledger.is_final(earlier) and not new_key and not request.origin:
            self._writer.send_final(routed.reply, result_of(earlier, replayed=True, alias=alias))
            return
        if alias and new_key and len(earlier.aliases) < _MAX_ALIASES and self._may_note(alias):
            self._writer.add(alias)
        elif earlier.outcome is None and not earlier.joined and request.if_new == "accept":
            # Once for each call, which the room kept for its ending covers.
            self._writer.add(Joined(call_id=earlier.id, at=self._ledger.now()))
        if request.origin:
            self._children.begin(routed, earlier)
        else:
            self._waiters.add(
                earlier, routed.reply, request.until, replayed=True, progress=request.progress, alias=alias
            )

    async def _judge_replay(self, routed: Routed, question: Question) -> None:
        verdict = await ask_policy(self._link, question, self._settings)
        self._judging.remove(routed.reply)
        if verdict:
            self.admit(replace(routed, verdict=verdict))

    def _may_note(self, record: Aliased | Withdrawn) -> bool:
        return self._budget.to_note(len(encode(record)), len(self._schedule))

    def _refuse(self, routed: Routed, error: Failure) -> None:
        request, writer = routed.request, self._writer
        if request.origin and self._children.waits_out(routed, error):
            return
        refused = self._refusal(routed, keys.new_call_id(writer.next_position), error)
        if self._budget.to_log_refusal(len(encode(refused)), len(self._schedule)):
            writer.add(refused)
        else:
            log.info("Refused call %s with %s. The log of refusals is full.", refused.call_id, error.code)
            # With no record to store, nothing else would show that another executor has accepted the call.
            writer.prove_lead()
        # Another copy of the request may still be on its way, and must not run after the caller was told "no".
        if request.origin:
            self._children.refuse(routed, refusal_result(refused))
        elif request.send == 1 or self._withdraw(routed.app, request.request_id, refused.call_id, error):
            writer.send(routed.reply, refusal_result(refused, provisional=request.send == 1))

    def _withdraw(self, app: str, request_id: str, call_id: str, error: Failure) -> bool:
        withdrawn = Withdrawn(at=self._ledger.now(), app=app, request_id=request_id, call_id=call_id, error=error)
        if not self._budget.to_withdraw(len(encode(withdrawn)), len(self._schedule)):
            return False
        self._writer.add(withdrawn)
        return True

    def _refusal(self, routed: Routed, call_id: str, error: Failure) -> Refused:
        request, verdict = routed.request, routed.verdict
        return Refused(
            call_id=call_id,
            at=self._ledger.now(),
            app=routed.app,
            principal=request.principal,
            session=request.session,
            tool=request.tool,
            key=request.key,
            provenance=request.provenance,
            component=request.component,
            parent=request.origin.flow if request.origin else None,
            state=CODES[error.code].state,
            error=error,
            rule=verdict.rule if verdict else None,
            detail=verdict.detail if verdict else None,
        )
