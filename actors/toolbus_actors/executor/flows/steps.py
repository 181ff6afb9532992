"""Recording the steps that are not calls: values, sleeps and waits."""

from toolbus_actors.executor.flows.news import News
from toolbus_actors.executor.flows.runs import latest_run, takes_step
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.flows import FlowReport, StepAsk
from toolbus_contracts.inputs import InputProblem, parse_json
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.flow_state import FlowState, dropping
from toolbus_contracts.lifecycle.records import StepBegun, StepDropped, StepEnded, Woken
from toolbus_contracts.settings import KIB
from toolbus_contracts.steps import describe
from toolbus_contracts.wire import encode


class Steps:
    """An ask that cannot be recorded now is passed over. Its worker asks again."""

    def __init__(self, term: Term, roster: Roster, news: News) -> None:
        self._ledger, self._writer, self._budget, self._settings = term.ledger, term.writer, term.budget, term.settings
        self._roster, self._news, self._quarantine = roster, news, term.quarantine

    def report(self, worker: str, report: FlowReport) -> None:
        for ask in report.asks:
            if not self._quarantine.bars(name := (worker, ask.run.partition(".")[0], ask.step)):
                self._quarantine.attempt(name, self._hear, worker, ask)
        for wanted in report.logs:
            if found := latest_run(self._ledger, worker, wanted.run):
                self._news.add_page(*found, wanted.after)
        for run in report.woken:
            if (found := latest_run(self._ledger, worker, run)) and found[0].state == "waiting" and not found[1].ending:
                self._writer.add(Woken(call_id=found[0].id, at=self._ledger.now()))

    def _hear(self, worker: str, ask: StepAsk) -> None:
        if (found := latest_run(self._ledger, worker, ask.run)) and self._may_store(ask):
            (self._drop if ask.drop else self._begin)(*found, ask)

    def _may_store(self, ask: StepAsk) -> bool:
        """The worker has made these checks too, and has told the flow's code."""
        settings, schema_bytes = self._settings, len(encode(ask.schema)) if ask.schema else 0
        if len(ask.value) > settings.max_output_bytes or schema_bytes > settings.max_schema_bytes:
            return False
        try:
            parse_json(bytes(ask.value), settings.max_depth)
        except InputProblem:
            return False
        return self._budget.to_work(len(ask.value) + schema_bytes + KIB)

    def _begin(self, call: LedgerCall, flow: FlowState, ask: StepAsk) -> None:
        kind, now = describe(ask.step)[0], self._ledger.now()
        if kind == "call" or not takes_step(
            call, flow, ask.step, undoing=ask.undoing, max_steps=self._settings.max_flow_steps
        ):
            return
        if kind == "step":
            self._writer.add(
                StepEnded(
                    call_id=call.id,
                    at=now,
                    step=ask.step,
                    seen=ask.seen,
                    value=ask.value.copy(),
                    value_type=ask.value_type,
                )
            )
            return
        until = ask.until if ask.seconds is None else now + ask.seconds
        self._roster.free_slot(call)
        self._writer.add(
            StepBegun(
                call_id=call.id,
                at=now,
                step=ask.step,
                seen=ask.seen,
                until=0 if until is None else max(until, now),
                prompt=ask.prompt,
                schema=ask.schema,
            )
        )

    def _drop(self, call: LedgerCall, flow: FlowState, ask: StepAsk) -> None:
        """Its code has cancelled the task that waited for the step, as it does with the loser of a race."""
        step, now = flow.open.get(ask.step), self._ledger.now()
        # A wait that has just ended is dropped only by a worker that has seen how, and gives the signal back.
        # A `flow.step` is dropped when its recorded error has stopped the flow, so that it runs again.
        droppable = step or ask.signal or describe(ask.step)[0] == "step"
        if not call.held or flow.asked is None or dropping(ask.step) in flow.asked or not droppable:
            return
        signal = None if step else ask.signal
        self._writer.add(StepDropped(call_id=call.id, at=now, step=ask.step, signal=signal, value=ask.value.copy()))
        if step and step.child and (child := self._ledger.find(step.child)) and child.accepted.parent == call.id:
            self._writer.add_all(rules.cancel(child, now, "its flow"))
