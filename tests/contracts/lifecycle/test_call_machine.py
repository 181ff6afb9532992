"""A call's rules under every order of events that hypothesis can find, with the promises as invariants.

The machine plays the executor and honest workers. It keeps its own account of what the tool's code really did.
"""

from dataclasses import dataclass

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from toolbus_contracts.calls import Decide, Resolve
from toolbus_contracts.errors import AlreadyDecided, Forbidden, WrongState
from toolbus_contracts.events import EVENT_TYPES, EVENTS_PER_RECORD, note_of
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.records import Accepted, AnyCallRecord, Decided, LateResult, Released, Started
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.policy import Verdict
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import Decoder, encode
from toolbus_contracts.work import RunResult

SETTINGS = Settings(approval_wait=50, overrun=30, max_attempts=3)
SECRET = "hunter2"
OUTPUT = msgspec.Raw(b'"done"')
RAN = ("returned", "error", "raised", "unknown", "invalid-output", "too-large", "interrupted")
DID_NOT_RUN = ("unstarted", "bad-input")
# The diagram in state.py, and the ways back into the queue and into approval.
MOVES = {
    "awaiting-approval": {"queued", "denied", "cancelled"},
    "queued": {"running", "awaiting-approval", "denied", "cancelled", "failed"},
    "running": {"queued", "succeeded", "failed", "cancelled", "unknown"},
    "unknown": {"succeeded", "failed"},
}
# First steps that are taken for certain. Chance alone seldom gets a call to its later attempts.
OPENINGS = [
    (),
    ("parked",),
    ("parked", "approved"),
    ("started",),
    ("started", "lost"),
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
        return RunResult(run=self.name, ended=self.ended, output=OUTPUT, detail=SECRET)


class CallMachine(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from(["write", "idempotent", "read"]), opening=st.sampled_from(OPENINGS), data=st.data()
    )
    def begin(self, kind, opening, data):
        self.accept(kind, data.draw(approvers) if "parked" in opening else None)
        for step in opening:
            if step == "approved":
                self.decide(True, self.needs)
            elif step == "started" and self.call.state == "queued":
                self.start(data.draw(endings))
            elif step == "lost" and self.call.held:
                self.worker_is_lost()

    def accept(self, kind, approver):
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
            approver=approver,
            expires_at=self.now + SETTINGS.approval_wait,
        )
        self.call, self.records, self.runs = Call(accepted, 1), [], []
        self.needs, self.cleared = approver, approver is None
        self.cancelled = False
        self.call.apply(1, accepted)
        self.records.append(accepted)

    def store(self, records):
        call = self.call
        for record in records:
            state, outcome = call.state, call.outcome
            self.records.append(record)
            events = call.apply(len(self.records), record)
            assert call.state == state or call.state in MOVES.get(state, ())
            assert outcome is None or outcome is call.outcome or state == "unknown"
            assert set(events) <= set(EVENT_TYPES) and len(events) <= EVENTS_PER_RECORD
            assert (f"call.{call.state}" in events) or call.state == state or isinstance(record, Decided)
            assert SECRET.encode() not in encode([note_of(record), call.result()])
        return records

    @rule(seconds=st.sampled_from([1, 9, 11, 31, 60]))
    def time_passes(self, seconds):
        self.now += seconds

    @rule()
    def timer_fires(self):
        due = rules.due(self.call, SETTINGS)
        assert bool(self.store(rules.expire(self.call, self.now, SETTINGS))) == (due is not None and due <= self.now)

    @precondition(lambda self: self.call.state == "queued" and self.call.runnable and self.now < self.call.wait_ends)
    @rule(ended=endings)
    def start(self, ended):
        assert self.cleared, "It starts without the approval and the second verdict that it needs."
        assert not self.cancelled
        assert not self.call.held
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

    @rule(approve=st.sampled_from([True, True, False]), authority=approvers)
    def decide(self, approve, authority):
        call, earlier = self.call, self.call.decision
        open_to_answers = call.state == "awaiting-approval" and self.now < call.wait_ends
        try:
            stored = self.store(
                rules.decide(call, self.now, Decide(call_id="x", approve=approve, by="b"), authority, "")
            )
        except Forbidden:
            assert (self.needs, authority) == ("operator", "principal")
        except AlreadyDecided:
            assert not open_to_answers and (earlier is None or earlier.approved != approve)
        else:
            assert earlier is None or (earlier.approved == approve and not stored), "The first decision wins."
            assert any(isinstance(each, Decided) for each in stored) == open_to_answers
            if open_to_answers:
                assert self.needs == "principal" or authority == "operator"
                self.approved_by = authority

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

    @precondition(lambda self: self.runs)
    @rule(state=st.sampled_from(["succeeded", "failed"]), ran=st.sampled_from(["no", "maybe"]), force=st.booleans())
    def resolve(self, state, ran, force):
        call = self.call
        request = Resolve(call_id="x", state=state, ran=ran, by="ops", reason=SECRET, force=force)
        may = call.state == "unknown" and (force or not call.held)
        try:
            assert bool(self.store(rules.resolve(call, self.now, request, "", worker_alive=call.held))) == may
        except (WrongState, AlreadyDecided):
            assert not may
        else:
            assert call.state == state
            assert rules.resolve(call, self.now, request, "", worker_alive=call.held) == []

    @property
    def real_runs(self):
        return [run for run in self.runs if run.ended in RAN]

    @invariant()
    def a_call_runs_once_or_at_most_three_times_if_repeatable(self):
        assert len(self.real_runs) <= (SETTINGS.max_attempts if self.call.accepted.repeatable else 1)

    @invariant()
    def the_outcome_is_honest(self):
        call, outcome = self.call, self.call.outcome
        if outcome is None or outcome.by is not None:
            return
        if outcome.error is None:
            assert (call.state, self.runs[-1].ended, outcome.output) == ("succeeded", "returned", OUTPUT)
            return
        assert {"no": not self.real_runs, "yes": self.real_runs, "maybe": True}[outcome.error.ran]
        if not call.accepted.repeatable:
            assert (outcome.error.ran == "maybe") == (call.state == "unknown")
            changed_nothing = all(run.ended == "error" for run in self.real_runs)
            assert changed_nothing or not (outcome.error.retryable or call.frees_business_id)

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
        for _ in range(2):
            for record in rules.expire(copy, self.now + 1000, SETTINGS):
                copy.apply(0, record)
        assert copy.outcome is not None and not copy.active


TestCallMachine = CallMachine.TestCase
TestCallMachine.settings = settings(
    max_examples=1500, stateful_step_count=10, derandomize=True, database=None, deadline=None
)
