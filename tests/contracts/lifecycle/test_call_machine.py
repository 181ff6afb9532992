"""A call's rules under every order of events that hypothesis can find, with the promises as invariants.

The machine plays the executor and honest workers. It keeps its own account of what the tool's code really did.
Its clock may jump by a month either way at any step.
"""

from dataclasses import dataclass

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from toolbus_contracts.calls import Decide, Resolve
from toolbus_contracts.errors import AlreadyDecided, Forbidden, WrongState
from toolbus_contracts.events import EVENT_TYPES, EVENTS_PER_RECORD, note_of
from toolbus_contracts.lifecycle import decisions, resolutions, rules
from toolbus_contracts.lifecycle.records import (
    Accepted,
    AnyCallRecord,
    BackingOff,
    Decided,
    Edit,
    Finished,
    Joined,
    LateResult,
    Released,
    Requeued,
    Started,
)
from toolbus_contracts.lifecycle.results import result_of
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.policy import Verdict
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import RetrySpec
from toolbus_contracts.wire import NULL, Decoder, encode
from toolbus_contracts.work import RunResult

SETTINGS = Settings(approval_wait=50, overrun=30, max_attempts=3)
SECRET = "hunter2"
OUTPUT = msgspec.Raw(b'"done"')
MONTH = 30 * 86_400
RETRY = RetrySpec(attempts=3, backoff=2, max_backoff=60)
RETRY_AFTER = 5
# `partly` is a ToolError with `may_have_acted=True`.
ACTED = ("returned", "partly", "raised", "unknown", "invalid-output", "too-large", "interrupted")
# `error` and `busy` are a ToolError, the second with `retryable=True`.
RAN = (*ACTED, "error", "busy")
DID_NOT_RUN = ("unstarted", "bad-input")
# The diagram in transitions.py. A restore can end any call that waits as `failed` or `unknown`.
MOVES = {
    "awaiting-approval": {"queued", "denied", "cancelled", "failed", "unknown"},
    "queued": {"running", "awaiting-approval", "denied", "cancelled", "failed", "unknown"},
    "running": {"queued", "succeeded", "failed", "cancelled", "unknown"},
    "unknown": {"succeeded", "failed"},
}
# First steps that are taken for certain. Chance alone seldom gets a call to its later attempts.
OPENINGS = [
    (),
    ("parked",),
    ("parked", "approved"),
    ("parked", "edited", "escalated"),
    ("parked", "edited", "escalated", "approved", "allowed", "started"),
    ("started",),
    ("started", "reported"),
    ("busy", "reported"),
    ("busy", "reported", "paused", "started"),
    ("busy", "reported", "paused", "busy", "reported", "paused", "busy"),
    ("started", "lost", "busy", "reported"),
    ("started", "lost"),
    ("started", "lost", "resolved", "reported"),
    ("started", "lost", "started"),
    ("started", "lost", "started", "lost", "started"),
]
endings = st.sampled_from(RAN) | st.sampled_from(DID_NOT_RUN)
decode_record = Decoder(AnyCallRecord)
approvers = st.sampled_from(["principal", "operator"])


@dataclass
class Run:
    """`ended` is how it really went. The executor learns that only if the worker lives to report it."""

    name: str
    ended: str

    @property
    def result(self):
        if self.ended == "partly":
            return RunResult(run=self.name, ended="error", retryable=True, may_have_acted=True, detail=SECRET)
        if self.ended == "busy":
            return RunResult(run=self.name, ended="error", retryable=True, retry_after=RETRY_AFTER, detail=SECRET)
        return RunResult(run=self.name, ended=self.ended, output=OUTPUT, detail=SECRET)


class CallMachine(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from(["write", "idempotent", "read"]),
        retry=st.sampled_from([None, RETRY]),
        patient=st.booleans(),
        opening=st.sampled_from(OPENINGS),
        data=st.data(),
    )
    def begin(self, kind, retry, patient, opening, data):
        self.accept(kind, retry, patient, data.draw(approvers) if "parked" in opening else None)
        for step in opening:
            if step in ("approved", "edited"):
                self.decide(True, self.needs, "ann", b'{"n":1}' if step == "edited" else None)
            elif step == "escalated":
                self.policy_answers_again("ask", "operator")
            elif step == "allowed" and self.call.rechecking:
                self.policy_answers_again("allow", "operator")
            elif step == "resolved":
                self.resolve("failed", "no", False, False)
            elif step in ("started", "busy") and self.call.stage == "runnable":
                self.start("busy" if step == "busy" else data.draw(endings))
            elif step == "lost" and self.call.held:
                self.worker_is_lost()
            elif step == "reported":
                self.worker_reports()
            elif step == "paused":
                self.time_passes(9)
                self.timer_fires()

    def accept(self, kind, retry, patient, approver):
        self.now = 1000.0
        accepted = Accepted(
            at=self.now,
            **dict.fromkeys(["call_id", "app", "principal", "session", "tool", "key"], "x"),
            **dict.fromkeys(["request_id", "fingerprint", "version"], "x"),
            input=msgspec.Raw(encode({"password": SECRET})),
            effect="read" if kind == "read" else "write",
            repeatable=kind != "write",
            timeout=10,
            start_within=20,
            max_output_bytes=100,
            retry=retry,
            patient=patient and approver is not None,
            approver=approver,
            expires_at=self.now + SETTINGS.approval_wait,
        )
        self.call, self.records, self.runs = Call(accepted, 1), [], []
        self.needs, self.cleared = approver, approver is None
        self.cancelled = self.restored = False
        # An operator or `reconcile` has said that nothing happened, and no worker has shown otherwise.
        self.vouched = False
        # The input that the latest approver saw or wrote, and each answer that was recorded.
        self.approved_input, self.answers = None, []
        self.call.apply(1, accepted)
        self.records.append(accepted)

    def store(self, records):
        call = self.call
        for record in records:
            state, outcome = call.state, call.outcome
            self.records.append(record)
            events = call.apply(len(self.records), record)
            assert call.state == state or call.state in MOVES.get(state, ())
            assert outcome is None or outcome is call.outcome or state == "unknown" or record is call.cleared
            assert set(events) <= set(EVENT_TYPES) and len(events) <= EVENTS_PER_RECORD
            assert (f"call.{call.state}" in events) or call.state == state or isinstance(record, Decided)
            if isinstance(record, BackingOff):
                assert call.accepted.repeatable or self.runs[-1].ended == "busy"
                assert call.attempts < RETRY.attempts and call.active and not call.held
                assert record.until >= record.at + (RETRY_AFTER if record.declined else 0)
            assert not isinstance(record, Requeued) or record.at >= call.last_backoff.until
            assert SECRET.encode() not in encode([note_of(record), result_of(call)])
        return records

    @rule(seconds=st.sampled_from([1, 9, 11, 31, 60]))
    def time_passes(self, seconds):
        self.now += seconds

    @rule(seconds=st.sampled_from([MONTH, -MONTH, -15]))
    def clock_jumps(self, seconds):
        self.now += seconds
        self.timer_fires()

    @rule()
    def timer_fires(self):
        due = rules.due(self.call, SETTINGS)
        assert bool(self.store(rules.expire(self.call, self.now, SETTINGS))) == (due is not None and due <= self.now)

    @precondition(lambda self: self.call.stage == "runnable" and self.now < self.call.wait_ends)
    @rule(ended=endings)
    def start(self, ended):
        assert self.cleared, "It starts without the approval and the second verdict that it needs."
        assert not self.cancelled
        assert not self.call.held
        assert self.call.edited_input == self.approved_input, "It runs with an input that its approver never saw."
        self.store([Started(call_id="x", at=self.now, worker="w", instance="i", version="x")])
        self.runs.append(Run(self.call.run, ended))

    @precondition(lambda self: self.runs)
    @rule()
    def worker_reports(self):
        run, before = self.runs[-1], self.call.outcome
        stored = self.store(rules.report(self.call, self.now, run.result, SETTINGS))
        assert not self.call.held
        assert rules.report(self.call, self.now, run.result, SETTINGS) == [], "A repeated report must add nothing."
        if run.ended == "returned" and before is not None and before.state == "unknown":
            assert self.call.state == "succeeded"
        if any(isinstance(each, LateResult) for each in stored) and run.ended in ACTED:
            self.vouched = False
        if run.ended == "returned" and before is not None and before.by and before.state == "failed":
            assert any(isinstance(each, LateResult) and each.contradicts for each in self.records), stored

    @precondition(lambda self: self.call.held)
    @rule()
    def worker_is_lost(self):
        was_running = self.call.state == "running"
        self.store(rules.lose(self.call, self.now, SETTINGS, SECRET))
        assert not self.call.held
        if was_running:
            assert (self.call.state == "unknown") == (not self.call.accepted.repeatable)

    @rule()
    def cancel(self):
        call = self.call
        state, protected = call.state, call.state == "running" and not call.accepted.repeatable
        untouched = protected or call.outcome is not None
        self.store(rules.cancel(call, self.now, "ann"))
        assert call.state == (state if untouched else "cancelled")
        self.cancelled = True

    @rule()
    def caller_leaves(self):
        call = self.call
        alone = not self.answers and not any(isinstance(each, Joined) for each in self.records)
        droppable = call.outcome is None and (call.accepted.effect == "read" or not call.attempts)
        stored = self.store(rules.leave(call, self.now))
        assert bool(stored) == (alone and droppable)
        assert not stored or (call.frees_key and call.frees_business_id), "The work would be lost."

    @precondition(lambda self: self.call.outcome is None)
    @rule()
    def key_is_sent_again(self):
        self.store([Joined(call_id="x", at=self.now)])

    @precondition(lambda self: self.call.active)
    @rule()
    def backup_is_restored(self):
        self.restored |= bool(self.store(rules.restore(self.call, self.now)))
        assert self.call.accepted.effect == "read" or not self.call.active

    @rule(
        approve=st.sampled_from([True, True, False]),
        authority=approvers,
        by=st.sampled_from(["ann", "bob"]),
        input=st.sampled_from([None, None, b'{"n":1}', b'{"n":2}']),
    )
    def decide(self, approve, authority, by, input):
        call, earlier = self.call, self.call.decision
        given = msgspec.Raw(input) if approve and input else None
        request = Decide(call_id="x", approve=approve, by=by, input=given or NULL, request_id=f"r{len(self.records)}")
        edit = Edit(input=given, version="x") if given and given != call.edited_input else None
        open_to_answers = call.state == "awaiting-approval" and self.now < call.wait_ends
        try:
            stored = self.store(decisions.decide(call, self.now, request, authority, "", edit))
        except Forbidden:
            assert (self.needs, authority) == ("operator", "principal")
        except AlreadyDecided as error:
            assert not open_to_answers or (approve and call.edited_input and not given)
            assert earlier is None or str(error).startswith(f"{earlier.by} already")
        else:
            assert any(isinstance(each, Decided) for each in stored) == open_to_answers
            if not open_to_answers:
                assert (earlier.by, earlier.approved) == (by, approve), "A second approver is told of the first."
                return
            assert self.needs == "principal" or authority == "operator"
            # Without an input of their own, an approver may have seen only what the caller sent.
            self.approved_by, self.approved_input = authority, given
            self.answers.append((request, authority, edit))

    @invariant()
    def a_resent_answer_changes_nothing(self):
        for request, authority, edit in self.answers:
            assert decisions.decide(self.call, self.now, request, authority, "", edit) == []

    @precondition(lambda self: self.call.rechecking)
    @rule(decision=st.sampled_from(["allow", "ask", "ask", "deny", "error"]), approver=approvers)
    def policy_answers_again(self, decision, approver):
        verdict = Verdict(decision=decision, approver=approver, rule=SECRET, detail=SECRET)
        self.store(rules.recheck(self.call, self.now, verdict, SETTINGS))
        if decision in ("deny", "error"):
            assert self.call.state == "denied"
        elif (decision, approver, self.approved_by) == ("ask", "operator", "principal"):
            self.needs = "operator"
            assert self.call.state == "awaiting-approval"
        else:
            self.cleared = True
            assert self.call.runnable
            assert self.call.wait_ends >= self.call.accepted.expires_at or not self.call.accepted.patient

    @precondition(lambda self: self.runs)
    @rule(
        state=st.sampled_from(["succeeded", "failed"]),
        ran=st.sampled_from(["no", "maybe"]),
        force=st.booleans(),
        overrule=st.booleans(),
    )
    def resolve(self, state, ran, force, overrule):
        call = self.call
        request = Resolve(call_id="x", state=state, ran=ran, by="ops", reason=SECRET, force=force, overrule=overrule)
        no_effect = (state, ran) == ("failed", "no")
        clears = no_effect and call.state in ("failed", "cancelled") and not call.frees_business_id
        clears &= not any(isinstance(each, LateResult) and each.contradicts for each in self.records)
        clears &= overrule or not any(isinstance(each, Finished) and each.state == "unknown" for each in self.records)
        may = (call.state == "unknown" or clears) and (force or not call.held)
        try:
            assert bool(self.store(resolutions.resolve(call, self.now, request, "", worker_alive=call.held))) == may
        except (WrongState, AlreadyDecided):
            assert not may
        else:
            assert call.state == state or call.cleared
            assert resolutions.resolve(call, self.now, request, "", worker_alive=call.held) == []
            self.vouched |= no_effect
            assert call.frees_business_id or not no_effect

    @precondition(lambda self: self.call.state == "unknown")
    @rule(
        found=st.sampled_from(["returned", "error", "busy", "partly", "raised", "invalid-output"]),
        took=st.sampled_from([0, 35]),
    )
    def reconcile(self, found, took):
        call, asked_at = self.call, self.now
        self.now += took
        may_act_until = call.deadline + SETTINGS.overrun if call.attempts else call.outcome.at
        self.store(resolutions.reconcile(call, self.now, Run("", found).result, "", quiet=asked_at >= may_act_until))
        if call.state == "unknown":
            assert call.held or found != "returned"
            return
        assert (call.outcome.by, call.state) == ("reconcile", {"returned": "succeeded", "error": "failed"}[found])
        if found == "error":
            assert asked_at >= may_act_until and call.frees_business_id
            self.vouched = True

    @property
    def real_runs(self):
        return [run for run in self.runs if run.ended in RAN]

    @property
    def effects(self):
        return [run for run in self.runs if run.ended in ACTED and self.call.accepted.effect != "read"]

    @invariant()
    def a_write_acts_once_unless_it_is_idempotent_and_every_call_has_a_last_run(self):
        accepted = self.call.accepted
        assert len(self.effects) <= 1 or accepted.repeatable
        retries = accepted.retry.attempts - 1 if accepted.retry else 0
        assert len(self.real_runs) <= retries + (SETTINGS.max_attempts if accepted.repeatable else 1)

    @invariant()
    def nothing_invites_a_second_effect(self):
        call, result = self.call, result_of(self.call)
        if self.effects and not self.vouched:
            assert not (call.frees_key or call.frees_business_id or call.changed_nothing)
            assert result.error is None or (result.effect_possible and not result.error.retryable)

    @invariant()
    def a_key_or_business_id_is_freed_only_by_an_ending_and_always_by_one_without_a_run(self):
        call = self.call
        if call.outcome is None or call.state in ("unknown", "succeeded"):
            assert not (call.frees_key or call.frees_business_id)
        elif not self.runs and not self.restored:
            assert call.frees_business_id
        if (error := result_of(call).error) and error.retryable:
            assert call.frees_business_id, "A new call would only replay this failure."

    @invariant()
    def an_explicit_cancel_is_final(self):
        assert not (self.cancelled and self.call.frees_key)

    @invariant()
    def the_outcome_is_honest(self):
        call, outcome = self.call, self.call.outcome
        if outcome is None or outcome.by is not None or call.cleared:
            return
        if outcome.error is None:
            assert (call.state, self.runs[-1].ended, outcome.output) == ("succeeded", "returned", OUTPUT)
            return
        assert result_of(call).error == outcome.error
        assert {"no": not self.real_runs, "yes": self.real_runs, "maybe": True}[outcome.error.ran]
        if not call.accepted.repeatable:
            assert (outcome.error.ran == "maybe") == (call.state == "unknown")

    @invariant()
    def only_a_settled_call_can_be_pruned(self):
        settled = self.call.state not in MOVES and not self.call.held
        assert (self.call.done_at is not None) == settled

    @invariant()
    def a_running_call_holds_its_lane(self):
        assert self.call.held or self.call.state != "running"
        if self.records and isinstance(last := self.records[-1], Released) and last.why == "overrun":
            assert last.at >= self.call.deadline + SETTINGS.overrun

    @invariant()
    def the_stored_records_give_the_same_call_and_timers_alone_bring_it_to_an_end(self):
        records = [decode_record(encode(record)) for record in self.records]
        copy = Call(records[0], 1)
        for position, record in enumerate(records, 1):
            copy.apply(position, record)
        assert msgspec.structs.astuple(copy) == msgspec.structs.astuple(self.call)
        latest = max(record.at for record in records)
        for step in range(1, 4):
            for record in rules.expire(copy, latest + step * 1000, SETTINGS):
                copy.apply(0, record)
        assert copy.outcome is not None and not copy.active


TestCallMachine = CallMachine.TestCase
TestCallMachine.settings = settings(
    max_examples=1500, stateful_step_count=10, derandomize=True, database=None, deadline=None
)
