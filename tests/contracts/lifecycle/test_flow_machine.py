"""A flow's rules and its guard, under every order of events that hypothesis can find.

The machine plays the executor, and a worker whose code is a list of steps that a deploy may change at any time.
"""

from collections import Counter

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from toolbus_actors.executor.flows.runs import takes_step
from toolbus_actors.worker.flows.replay import Replay
from toolbus_contracts.calls import Resolve, Resume, Signal
from toolbus_contracts.errors import WrongState
from toolbus_contracts.events import EVENT_TYPES
from toolbus_contracts.lifecycle import flow_rules, resolutions, rules
from toolbus_contracts.lifecycle.records import Accepted, AnyCallRecord, LogRecord, Started, StepBegun, StepEnded
from toolbus_contracts.lifecycle.results import result_of
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.settings import Settings
from toolbus_contracts.steps import call_name
from toolbus_contracts.tools import RetrySpec
from toolbus_contracts.wire import NULL, Decoder, encode
from toolbus_contracts.work import RunResult

SETTINGS = Settings(max_attempts=1)
DAY = 86_400
# "random" is a write whose input differs in every run. "fork" starts a write and does not wait for it.
STEPS = ["write a", "write b", "fork c", "random d", "read", "sleep", "wait"]
programs = st.tuples(
    st.lists(st.sampled_from(STEPS), unique=True, min_size=2, max_size=5),
    st.sampled_from(["returned", "error", "raised"]),
)
decode_record = Decoder(AnyCallRecord)


def accepted(call_id, now, **fields):
    names = dict.fromkeys(["app", "principal", "session", "tool", "key", "request_id", "fingerprint", "version"], "x")
    fixed = {"effect": "write", "repeatable": False, "timeout": 10 * DAY, "start_within": 99 * DAY}
    record = Accepted(call_id=call_id, at=now, input=NULL, max_output_bytes=100, **names, **fixed | fields)
    call = Call(record, 1)
    call.apply(1, record)
    return call


class FlowMachine(RuleBasedStateMachine):
    @initialize(program=programs)
    def begin(self, program):
        self.now, self.program = 100.0 * DAY, program
        self.call = accepted("flow", self.now, flow=True)
        self.flow, self.records = self.call.flow, [self.call.accepted]
        self.children, self.labels, self.effects = {}, {}, Counter()
        self.sent, self.skipped = set(), False
        self.run_until_it_waits()

    def store(self, records):
        for record in records:
            self.records.append(record)
            assert set(self.call.apply(len(self.records), record)) <= set(EVENT_TYPES)
        if records:
            self.advance()

    def advance(self):
        """What the leader does before each commit."""
        call, flow = self.call, self.flow
        for step in flow.children if call.begun_flow else ():
            child = self.children[step.child]
            if (call.cancel_requested and not flow.interrupted) or (flow.ending and flow.ending.cancels_children):
                self.tell(child, rules.cancel(child, self.now, "its flow"))
            if child.settled:
                return self.store([flow_rules.end_child(call, flow, step, child, self.now)])
        return self.store(flow_rules.advance(call, flow, self.now) if call.begun_flow else [])

    def tell(self, child, records):
        for record in records:
            child.apply(2, record)

    def report(self, ended, **fields):
        self.store(rules.report(self.call, self.now, RunResult(run=self.call.run, ended=ended, **fields), SETTINGS))

    @precondition(lambda self: self.call.stage == "runnable")
    @rule()
    def run_until_it_waits(self):
        self.start()
        replay, (steps, ending) = Replay(), self.program
        self.read_log(replay)
        todo = list(steps)
        while todo:
            label = todo.pop(0)
            if (step := self.ask(replay, label)) is None:
                return self.report("diverged", missing=list(replay.missing_writes))
            if step.result is None and replay.interruption and not replay.undoing:
                replay.undoing, todo, ending = True, ["write undo"], "cancelled"
            elif step.result is None and not label.startswith("fork"):
                return self.report("suspended", cursor=replay.cursor)
        missed = ending != "raised" and replay.missing_writes
        return self.report("diverged", missing=list(missed)) if missed else self.report(ending)

    def start(self):
        self.store([Started(call_id="flow", at=self.now, worker="w", instance="i", version="x")])

    def read_log(self, replay):
        for position, record in enumerate(self.records, 1):
            if isinstance(record, LogRecord) and position > replay.cursor:
                replay.read(position, record)

    def ask(self, replay, label):
        """None if the guard holds the step."""
        kind = label if label in ("sleep", "wait") else "call"
        input = f"{label} {self.call.runs}" if label.startswith("random") else label
        step = replay.ask(kind, call_name("tool", input.encode()) if kind == "call" else "go")
        if not step.new or not takes_step(self.call, self.flow, step.id, undoing=replay.undoing, max_steps=100):
            return step
        writes, child = kind == "call" and label != "read", None
        if writes and replay.missing_writes:
            return None
        assert not self.call.cancel_requested or label == "write undo"
        if kind == "call":
            child = f"child{len(self.children)}"
            options = {
                "effect": "write" if writes else "read",
                "retry": RetrySpec(attempts=2, backoff=1, max_backoff=1),
            }
            self.children[child], self.labels[child] = accepted(child, self.now, parent="flow", **options), label
        until = self.now + DAY if kind == "sleep" else 0
        self.store([StepBegun(call_id="flow", at=self.now, step=step.id, child=child, writes=writes, until=until)])
        self.read_log(replay)
        return step

    @rule(ended=st.sampled_from(["returned", "returned", "error", "busy", "raised", "unknown"]))
    def a_child_runs(self, ended):
        for child in self.children.values():
            if child.stage == "backing-off":
                self.tell(child, rules.expire(child, child.last_backoff.until, SETTINGS))
            if child.stage == "runnable":
                self.tell(child, [Started(call_id=child.id, at=self.now, worker="w", instance="i", version="x")])
                if child.accepted.effect != "read" and ended not in ("error", "busy"):
                    self.effects[self.labels[child.id]] += 1
                result = RunResult(
                    run=child.run, ended="error" if ended == "busy" else ended, retryable=ended == "busy"
                )
                self.tell(child, rules.report(child, self.now, result, SETTINGS))
                return self.advance()
            if child.state == "unknown":
                request = Resolve(call_id=child.id, state="failed", by="ops")
                self.tell(child, resolutions.resolve(child, self.now, request, "ops", worker_alive=False))
                return self.advance()
        return None

    @precondition(lambda self: self.call.stage == "runnable")
    @rule(times=st.integers(1, 3))
    def its_worker_is_lost(self, times):
        for _ in range(times):
            if self.call.stage == "runnable":
                self.start()
                self.store(rules.lose(self.call, self.now, SETTINGS))

    @rule(program=programs)
    def deploy(self, program):
        self.program = program
        self.store(flow_rules.try_again(self.call, self.flow, self.now))

    @rule(key=st.sampled_from("123"))
    def signal(self, key):
        request = Signal(call_id="flow", name="go", value=msgspec.Raw(key.encode()), key=key)
        try:
            self.store(flow_rules.signal(self.call, self.now, request, "ann", SETTINGS))
            self.sent.add(key)
        except WrongState:
            assert self.call.outcome or self.flow.ending

    @rule(days=st.sampled_from([2, 2, 30, -30]))
    def the_clock_moves(self, days):
        self.now = max(self.now + days * DAY, DAY)
        self.store(rules.expire(self.call, self.now, SETTINGS))

    @rule()
    def cancel(self):
        self.store(rules.cancel(self.call, self.now, "ann"))

    @precondition(lambda self: self.call.state == "paused")
    @rule(skip=st.booleans())
    def resume(self, skip):
        self.skipped |= skip and bool(self.flow.pause.missing)
        request = Resume(call_id="flow", request_id=str(len(self.records)), by="ops", skip=skip)
        self.store(flow_rules.resume(self.call, self.now, request, "ops"))

    @rule()
    def a_backup_is_restored(self):
        for child in self.children.values():
            self.tell(child, rules.restore(child, self.now))
        self.store(rules.restore(self.call, self.now))
        self.advance()
        assert self.call.outcome or self.flow.ending or self.call.state == "paused"

    @invariant()
    def no_write_is_repeated(self):
        repeated = [label for label, count in self.effects.items() if count > 1]
        assert not repeated or (repeated == ["random d"] and self.skipped)

    @invariant()
    def an_outcome_comes_after_the_children_and_tells_whether_anything_changed(self):
        assert self.call.state != "unknown" and not self.call.held
        if self.call.outcome:
            assert all(child.settled for child in self.children.values())
        if self.call.outcome and self.effects and (error := result_of(self.call).error):
            assert not (error.retryable or error.ran == "no" or self.call.frees_business_id)

    @invariant()
    def a_signal_is_taken_once_or_kept(self):
        taken = [each.signal for each in self.records if isinstance(each, StepEnded) and each.signal]
        assert len(taken) == len(set(taken))
        assert self.call.outcome or {*taken, *(each.key for each in self.flow.signals)} == self.sent

    @invariant()
    def a_waiting_flow_has_something_to_wake_it(self):
        assert self.call.state != "waiting" or self.flow.open

    def teardown(self):
        if hasattr(self, "call"):
            again = Call(self.call.accepted, 1)
            for position, record in enumerate(self.records, 1):
                again.apply(position, decode_record(encode(record)))
            assert encode(result_of(again)) == encode(result_of(self.call))


TestFlowMachine = FlowMachine.TestCase
TestFlowMachine.settings = settings(
    max_examples=200, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
