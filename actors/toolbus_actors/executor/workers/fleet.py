"""Listening to workers: their reports, their heartbeats and their silence."""

import logging
import time

from toolbus_actors.executor.calls.outputs import checked
from toolbus_actors.executor.calls.waiters import Waiters
from toolbus_actors.executor.store.budget import Budget
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_actors.executor.store.writer import Writer
from toolbus_actors.executor.workers.dispatch import Dispatch
from toolbus_actors.executor.workers.models import Models
from toolbus_actors.executor.workers.roster import Instance, Roster
from toolbus_contracts.calls import Progress
from toolbus_contracts.inputs import InputProblem, parse_json
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.records import Progressed
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import encode
from toolbus_contracts.work import MAX_PROGRESS_BYTES, Goodbye, Hello, Renewed, Report, RunProgress, RunResult

log = logging.getLogger("toolbus.executor")

# Past this, a call's progress still reaches its caller but is no longer stored or published.
_STORED_PROGRESS_BYTES = 1024 * 1024


class Fleet:
    def __init__(
        self,
        ledger: Ledger,
        writer: Writer,
        roster: Roster,
        dispatch: Dispatch,
        models: Models,
        waiters: Waiters,
        budget: Budget,
        settings: Settings,
    ) -> None:
        self._ledger = ledger
        self._writer = writer
        self._roster = roster
        self._dispatch = dispatch
        self._models = models
        self._waiters = waiters
        self._budget = budget
        self._settings = settings

    def inherit(self, call: LedgerCall) -> None:
        """A new leader gives the holder of each call a fresh lease."""
        if call.held and call.started:
            self._roster.hear(call.started.worker, call.started.instance).runs[call.run] = 0

    def update(self, call: LedgerCall) -> None:
        if call.held and _should_stop(call) and (instance := self.holder(call)):
            instance.stop.add(call.run)
            self._dispatch.to_order.add(instance)

    def holder(self, call: LedgerCall) -> Instance | None:
        """The live instance that is running the call, if any is."""
        instance = call.started and self._roster.get(call.started.worker, call.started.instance)
        return instance if instance and call.run in instance.runs else None

    def hello(self, worker: str, hello: Hello) -> None:
        instance = self._roster.hear(worker, hello.instance)
        instance.concurrency, instance.host = hello.concurrency, hello.host
        instance.registered_at = instance.heard_at

    def beat(self, worker: str, instance_id: str) -> Renewed:
        instance = self._roster.hear(worker, instance_id)
        if instance.runs:
            self._writer.prove_lead()
        return Renewed(stop=self._unwanted(instance))

    def report(self, worker: str, report: Report) -> None:
        instance = self._roster.hear(worker, report.instance)
        instance.reported_at, instance.clock = instance.heard_at, report.clock
        if instance.silent or instance.draining != report.draining:
            instance.silent, instance.absent_since, instance.draining = False, 0, report.draining
            self._roster.review(instance)
        if not instance.concurrency:
            # Runs that the journal has given up on still take the instance's slots.
            instance.runs = dict.fromkeys(report.held, 0) | instance.runs
        for progress in report.progress:
            self._progress(instance, progress)
        for result in report.results:
            # No room is kept for a call that was given up. Unacknowledged, its result comes again.
            call = self._call_of(instance, result.run)
            if call and not call.held and call.outcome and not self._budget.to_work(len(encode(result))):
                continue
            self._result(instance, result)
            instance.acknowledged.add(result.run)
        if report.obeyed is not None:
            (epoch, number), held = report.obeyed, set(report.held)
            if epoch == self._writer.epoch:
                self._take_back(instance, held, number, "Its orders never reached the worker.")
            # If the latest orders were lost, only later ones can show it, so there must be some.
            if not held.issuperset(instance.runs):
                self._dispatch.to_order.add(instance)
            instance.stop.update(self._unwanted(instance))
        if instance.acknowledged or instance.stop or not instance.concurrency:
            self._dispatch.to_order.add(instance)
        self._dispatch.reported.add(instance)
        self._writer.wake()

    def goodbye(self, worker: str, goodbye: Goodbye) -> None:
        if instance := self._roster.get(worker, goodbye.instance):
            self._take_back(instance, set(goodbye.held), float("inf"), "The worker stopped before it got the call.")
            self._lose(instance, "The worker stopped while it was running the call.")

    def bounced(self, subject: str, _reply: str, data: bytes | None) -> None:
        """NATS had nobody to give some orders to, so their jobs certainly did not start."""
        worker, instance_id, number = subject.split(".")[-3:]
        if data is None and (instance := self._roster.get(worker, instance_id)):
            instance.absent_since = instance.absent_since or time.monotonic()
            self._roster.review(instance)
            self._dispatch.give_up_on(instance)
            for run in [run for run, carried_by in instance.runs.items() if carried_by == int(number)]:
                self._result(instance, RunResult(run=run, ended="unstarted", detail="The worker was not connected."))

    def check_leases(self, listening_since: float) -> None:
        """Silence counts only for as long as this executor was able to hear."""
        expired = time.monotonic() - self._settings.lease
        for instance in self._roster:
            if max(instance.heard_at, listening_since) < expired:
                log.warning("Worker %s (%s) is lost, with %d calls.", instance.worker, instance.id, len(instance.runs))
                self._lose(instance, f"The worker was silent for {self._settings.lease:g} s.")

    def _lose(self, instance: Instance, detail: str) -> None:
        self._dispatch.give_up_on(instance)
        self._roster.remove(instance)
        for run in instance.runs:
            if call := self._call_of(instance, run):
                self._writer.add_all(rules.lose(call, time.time(), self._settings, detail))

    def _take_back(self, instance: Instance, held: set[str], obeyed: float, detail: str) -> None:
        """A worker drops orders that come late, so a job that it lacks by now will never reach it."""
        for run in [run for run, carried_by in instance.runs.items() if carried_by <= obeyed and run not in held]:
            call = self._call_of(instance, run)
            if call and call.held:
                self._result(instance, RunResult(run=run, ended="unstarted", detail=detail))
            else:
                del instance.runs[run]

    def _unwanted(self, instance: Instance) -> list[str]:
        return [run for run in instance.runs if not (call := self._call_of(instance, run)) or _should_stop(call)]

    def _call_of(self, instance: Instance, run: str) -> LedgerCall | None:
        """Only the instance that a run was started on can speak for it, and only for the call's latest run."""
        call = self._ledger.find(run.partition(".")[0])
        started = call and call.started
        if (
            call
            and started
            and call.run == run
            and (started.worker, started.instance) == (instance.worker, instance.id)
        ):
            return call
        return None

    def _result(self, instance: Instance, result: RunResult) -> None:
        instance.runs.pop(result.run, None)
        if call := self._call_of(instance, result.run):
            if result.retry_after:
                self._models.bar(call, result.retry_after)
            if result.ended == "returned":
                result = checked(result, call, self._ledger.facts, self._settings)
            self._writer.add_all(rules.report(call, time.time(), result, self._settings))

    def _progress(self, instance: Instance, progress: RunProgress) -> None:
        call = self._call_of(instance, progress.run)
        if call is None or call.state != "running" or len(progress.data) > MAX_PROGRESS_BYTES:
            return
        try:
            parse_json(bytes(progress.data), self._settings.max_depth)
        except InputProblem:
            return
        self._waiters.tell_progress(call, Progress(attempt=call.attempts, index=progress.index, data=progress.data))
        if call.progress_bytes < _STORED_PROGRESS_BYTES and self._budget.to_accept(len(progress.data), 0):
            self._writer.add(Progressed(call_id=call.id, at=time.time(), data=progress.data))


def _should_stop(call: LedgerCall) -> bool:
    return call.state != "running" or call.cancel_requested
