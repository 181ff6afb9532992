"""Having workers find out how `unknown` calls ended, with their tools' `reconcile` functions.

Workers ask for such calls, which are not kept in memory. So a `reconcile` function also settles the calls from before
it was deployed. Only the pacing is kept here, and a new leader starts that afresh.
"""

import math
import time
from dataclasses import dataclass, field
from functools import partial

from toolbus_actors.executor.calls.outputs import check_output
from toolbus_actors.executor.store import listing, queries
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.fleet import Fleet
from toolbus_actors.executor.workers.jobs import job_for
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.calls import Done
from toolbus_contracts.errors import Forbidden
from toolbus_contracts.lifecycle import resolutions
from toolbus_contracts.lifecycle.records import Finished, Started
from toolbus_contracts.queries import ListCalls
from toolbus_contracts.wire import MAX_LIST_BYTES, encode
from toolbus_contracts.work import Inquiries, Job, Reconciled, RunResult, TakeInquiries

_PAGE = 100
_LONGEST_PAUSE = 300.0


@dataclass(slots=True)
class _Pace:
    # On the monotonic clock.
    next_at: float = 0
    tries: int = 0
    # The age of the bus from which no run can still have its effect. A wall clock may jump, so it cannot tell.
    quiet_at: float = math.inf


@dataclass(slots=True)
class _Sweep:
    """One pass over a tool's `unknown` calls, newest first. A call that a whole pass does not meet is forgotten."""

    before: str | None = None
    met: dict[str, _Pace] = field(default_factory=dict)
    earlier: dict[str, _Pace] = field(default_factory=dict)

    def pace_of(self, call_id: str) -> _Pace:
        return self.met.setdefault(call_id, self.earlier.get(call_id) or _Pace())


class Reconciliation:
    def __init__(self, term: Term, fleet: Fleet, roster: Roster) -> None:
        self._term, self._fleet, self._roster = term, fleet, roster
        self._sweeps: dict[str, _Sweep] = {}

    async def take(self, worker: str, request: TakeInquiries) -> Inquiries:
        term, sweep = self._term, self._sweep_of(worker, request.tool)
        if not self._roster.complete:
            # Only its worker can tell a new leader that a run which was given up is still at work.
            return Inquiries(jobs=[], asked_at=term.ledger.age)
        wanted = ListCalls(tool=request.tool, state="unknown", before=sweep.before, limit=_PAGE)
        page, now, size = await term.queries.run(listing.list_calls, wanted), time.monotonic(), 0
        jobs: list[Job] = []
        paces: list[_Pace] = []
        for summary in page.calls:
            pace = sweep.pace_of(summary.call_id)
            if pace.next_at <= now and (call := term.ledger.find(summary.call_id)) and self._is_open(call):
                job = self._job_for(call)
                size += len(encode(job))
                if jobs and (len(jobs) == request.room or size > MAX_LIST_BYTES):
                    break
                jobs.append(job)
                paces.append(pace)
                pace.next_at = now + job.timeout + term.settings.lease
            sweep.before = summary.cursor
        else:
            if not page.more:
                sweep.before, sweep.earlier, sweep.met = None, sweep.met, {}
        for job, pace in zip(jobs, paces, strict=True):
            if pace.quiet_at == math.inf and (call := term.ledger.find(job.call_id)):
                longest_run = call.accepted.timeout + term.settings.overrun
                pace.quiet_at = await term.queries.run(queries.age_at, self._started_by(call)) + longest_run
        return Inquiries(jobs=jobs, asked_at=term.ledger.age)

    def _started_by(self, call: LedgerCall) -> int:
        """The position of a record after which the `unknown` call was not started."""
        # After a restore, a first attempt or a retry may be missing from the records.
        kind = Started if call.attempts and call.accepted.retry is None else Finished
        return max(at for at, record in self._term.ledger.records_of(call.position) if isinstance(record, kind))

    def hear(self, worker: str, message: Reconciled, reply: str) -> None:
        finding = message.finding
        call = self._term.ledger.find(finding.run.partition(".")[0])
        if call is None or call.state != "unknown":
            self._term.writer.send(reply, Done())
            return
        pace = self._sweep_of(worker, call.accepted.tool).pace_of(call.id)
        record = partial(self._record, call.id, pace, message.asked_at, f"worker {worker}", reply)
        if finding.ended == "returned":
            check_output(self._term, finding, call, record)
        else:
            record(finding)

    def _record(self, call_id: str, pace: _Pace, asked_at: float, via: str, reply: str, finding: RunResult) -> None:
        term, now = self._term, self._term.ledger.now()
        if not term.budget.to_work(len(encode(finding))):
            # Unanswered, it comes again.
            return
        if call := term.ledger.find(call_id):
            term.writer.add_all(resolutions.reconcile(call, now, finding, via, quiet=asked_at >= pace.quiet_at))
        if call and call.state == "unknown":
            pause = min(term.settings.lease / 10 * 2**pace.tries, _LONGEST_PAUSE)
            if finding.retry_after is not None:
                pause = min(max(pause, finding.retry_after), _LONGEST_PAUSE)
            elif resolutions.says_it_did_not_happen(finding):
                # It said so too early to be believed.
                pause = min(pause, pace.quiet_at - term.ledger.age)
            pace.next_at, pace.tries = time.monotonic() + pause, min(pace.tries + 1, 20)
        term.writer.send(reply, Done())

    def _sweep_of(self, worker: str, tool: str) -> _Sweep:
        registered = self._term.ledger.facts.tools.get(tool)
        if registered is None or registered.worker != worker:
            raise Forbidden(f"The worker {worker!r} does not serve the tool {tool!r}.")
        return self._sweeps.setdefault(tool, _Sweep())

    def _is_open(self, call: LedgerCall) -> bool:
        """A run that is past its overrun is no longer held, but its thread may still be at work."""
        return call.state == "unknown" and not call.held and self._fleet.holder(call) is None

    def _job_for(self, call: LedgerCall) -> Job:
        accepted = call.accepted
        # A caller's impatience with the tool says nothing about how long it takes to ask after it.
        own = self._term.ledger.facts.tools[accepted.tool].newest.spec.timeout
        timeout = own or self._term.settings.default_timeout
        return job_for(
            call, self._term.ledger.input_of(call), run=f"{call.id}.{resolutions.RECONCILE}", timeout=timeout
        )
