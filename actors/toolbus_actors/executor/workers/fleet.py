"""Listening to workers: their reports, their heartbeats and their silence."""

import logging
import time
from collections.abc import Callable

import msgspec

from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.calls.outputs import check_output
from toolbus_actors.executor.store.budget import ENDING_BYTES
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.models import Models
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.executor.workers.streamed_text import StreamedText
from toolbus_actors.executor.workers.worker_copy import WorkerCopy
from toolbus_contracts.calls import Progress
from toolbus_contracts.inputs import InputProblem, parse_json
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.records import Progressed
from toolbus_contracts.wire import encode
from toolbus_contracts.work import MAX_PROGRESS_BYTES, Goodbye, Hello, Renewed, Report, RunProgress, RunResult

log = logging.getLogger("toolbus.executor")

# Past this, a call's progress still reaches its caller but is no longer stored or published.
_STORED_PROGRESS_BYTES = 1024 * 1024
_FAILED_ON = "The executor failed on the worker's result. Its log says why."


class Fleet:
    """Turns what workers say, and their silence, into records about the calls that they hold."""

    def __init__(self, term: Term, calls: Calls, roster: Roster, models: Models) -> None:
        self._ledger, self._writer, self._budget, self._settings = term.ledger, term.writer, term.budget, term.settings
        self._term = term
        self._waiters, self._roster, self._models = calls.waiters, roster, models
        self._streamed = StreamedText()

    def inherit(self, call: LedgerCall) -> None:
        """A new leader gives the holder of each call a fresh lease."""
        if call.held and call.started:
            self._roster.hear(call.started.worker, call.started.instance).inherit(call.run)
            if call.flow:
                self._roster.free_slot(call)

    def update(self, call: LedgerCall) -> None:
        if call.accepted.models and call.state != "running":
            self._streamed.take(call)
        if call.held and _should_stop(call) and (copy := self.holder(call)):
            copy.stop([call.run])

    def holder(self, call: LedgerCall) -> WorkerCopy | None:
        """The live copy that is running the call, if any is."""
        copy = call.started and self._roster.get(call.started.worker, call.started.instance)
        return copy if copy and call.run in copy.runs else None

    def hello(self, worker: str, hello: Hello) -> None:
        self._roster.hear(worker, hello.instance).greet(hello)

    def beat(self, worker: str, copy_id: str) -> Renewed:
        copy = self._roster.hear(worker, copy_id)
        if copy.runs:
            self._writer.prove_lead()
        return Renewed(stop=self._unwanted(copy))

    def report(self, worker: str, report: Report, when_taken: Callable[[], None]) -> None:
        """`when_taken` is called once each of its results has been checked and dealt with."""
        left, quarantine = len(report.results), self._term.quarantine

        def take(result: RunResult) -> None:
            nonlocal left
            quarantine.attempt((worker, result.run), self._take_result, copy, result)
            if not (left := left - 1):
                when_taken()

        copy = self._roster.hear(worker, report.instance)
        if copy.note_report(report):
            self._roster.review(copy)
        for progress in report.progress:
            self._progress(copy, progress)
        for result in report.results:
            if quarantine.bars(name := (worker, result.run)):
                take(RunResult(run=result.run, ended="unknown", detail=_FAILED_ON))
            elif result.ended == "returned" and (call := self._call_of(copy, result.run)):
                quarantine.attempt(name, check_output, self._term, result, call, take)
            else:
                take(result)
        if report.obeyed is not None:
            (epoch, number), held = report.obeyed, set(report.held)
            if epoch == self._writer.epoch:
                self._take_back(copy, held, number, "Its orders never reached the worker.")
            # If the latest orders were lost, only later ones can show it, so there must be some.
            if not held.issuperset(copy.runs):
                copy.want_orders()
            copy.stop(self._unwanted(copy))
        self._writer.wake()

    def _take_result(self, copy: WorkerCopy, result: RunResult) -> None:
        # No room is kept for a flow or a call that was given up. Unacknowledged, its result comes again.
        call = self._call_of(copy, result.run)
        given_up = call and not call.held and call.outcome
        size = len(encode(result)) if given_up or (call and call.flow) else 0
        if (given_up or size > ENDING_BYTES) and not self._budget.to_work(size):
            return
        # The copy may have left, or left and come back, while the output was being checked.
        live = self._roster.get(copy.worker, copy.id)
        self._result(live or copy, result, call)
        if live:
            live.acknowledge(result.run)
        self._writer.wake()

    def goodbye(self, worker: str, goodbye: Goodbye) -> None:
        if copy := self._roster.get(worker, goodbye.instance):
            self._take_back(copy, set(goodbye.held), float("inf"), "The worker stopped before it got the call.")
            self._lose(copy, "The worker stopped while it was running the call.")

    def bounced(self, subject: str, _reply: str, data: bytes | None) -> None:
        """NATS had nobody to give some orders to, so their jobs certainly did not start."""
        worker, copy_id, number = subject.split(".")[-3:]
        if data is None and (copy := self._roster.get(worker, copy_id)):
            copy.fall_silent(absent=True)
            self._roster.review(copy)
            self._writer.wake()
            for run in [run for run, carried_by in copy.runs.items() if carried_by == int(number)]:
                unstarted = RunResult(run=run, ended="unstarted", detail="The worker was not connected.")
                self._result(copy, unstarted, self._call_of(copy, run))

    def check_leases(self, listening_since: float) -> None:
        """Silence counts only for as long as this executor was able to hear."""
        expired = time.monotonic() - self._settings.lease
        for copy in self._roster:
            if max(copy.heard_at, listening_since) < expired:
                log.warning("Worker %s (%s) is lost, with %d calls.", copy.worker, copy.id, len(copy.runs))
                self._lose(copy, f"The worker was silent for {self._settings.lease:g} s.")

    def _lose(self, copy: WorkerCopy, detail: str) -> None:
        copy.fall_silent()
        self._writer.wake()
        self._roster.remove(copy)
        for run in copy.runs:
            if call := self._call_of(copy, run):
                self._writer.add_all(rules.lose(call, self._ledger.now(), self._settings, detail))

    def _take_back(self, copy: WorkerCopy, held: set[str], obeyed: float, detail: str) -> None:
        """A worker drops orders that come late, so a job that it lacks by now will never reach it."""
        for run in [run for run, carried_by in copy.runs.items() if carried_by <= obeyed and run not in held]:
            call = self._call_of(copy, run)
            if call and call.held:
                self._result(copy, RunResult(run=run, ended="unstarted", detail=detail), call)
            else:
                copy.end(run)

    def _unwanted(self, copy: WorkerCopy) -> list[str]:
        return [run for run in copy.runs if not (call := self._call_of(copy, run)) or _should_stop(call)]

    def _call_of(self, copy: WorkerCopy, run: str) -> LedgerCall | None:
        """Only the copy that a run was started on can speak for it, and only for the call's latest run."""
        call = self._ledger.find(run.partition(".")[0])
        started = call and call.started
        if call and started and started.instance == copy.id and started.worker == copy.worker and call.run == run:
            return call
        return None

    def _result(self, copy: WorkerCopy, result: RunResult, call: LedgerCall | None) -> None:
        copy.end(result.run)
        if call:
            if call.accepted.models:
                self._store_progress(call, self._streamed.take(call))
            if result.ended == "model-failed":
                self._models.hear_failure(call, result)
            self._writer.add_all(rules.report(call, self._ledger.now(), result, self._settings))

    def _progress(self, copy: WorkerCopy, progress: RunProgress) -> None:
        call = self._call_of(copy, progress.run)
        if call is None or call.state != "running" or len(progress.data) > MAX_PROGRESS_BYTES:
            return
        if not copy.may_send(progress):
            return
        try:
            parse_json(bytes(progress.data), self._settings.max_depth)
        except InputProblem:
            return
        self._waiters.tell_progress(call, Progress(attempt=call.attempts, index=progress.index, data=progress.data))
        self._store_progress(call, self._streamed.add(call, progress.data) if call.accepted.models else [progress.data])

    def _store_progress(self, call: LedgerCall, updates: list[msgspec.Raw]) -> None:
        for data in updates:
            if call.progress_bytes < _STORED_PROGRESS_BYTES and self._budget.to_accept(len(data), 0):
                self._writer.add(Progressed(call_id=call.id, at=self._ledger.now(), data=data))


def _should_stop(call: LedgerCall) -> bool:
    return call.state != "running" or (call.cancel_requested and not call.flow)
