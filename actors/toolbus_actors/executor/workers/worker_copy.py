"""One running copy of a worker, as the leader knows it: what it serves, what takes its slots, and its next orders."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.models.specs import ModelOffer
from toolbus_contracts.progress import EXECUTOR_PACE, Allowance
from toolbus_contracts.wire import in_batches
from toolbus_contracts.work import Hello, Job, Mark, Orders, Report, RunProgress

_RUNS_PER_ORDERS = 1000


def _take(runs: set[str]) -> list[str]:
    return [runs.pop() for _ in range(min(_RUNS_PER_ORDERS, len(runs)))]


@dataclass(eq=False, slots=True)
class WorkerCopy:
    """Others read its fields, and change it only through its methods. Times are `time.monotonic()`."""

    worker: str
    id: str
    # The copies that the next round of dispatch must look at. It puts itself there.
    _due: set["WorkerCopy"]
    # When it last gave any sign of life.
    heard_at: float = 0
    # When its last report came, and its own clock in that report.
    reported_at: float = 0
    _clock: float = 0
    # It has reported since the last round of dispatch.
    just_reported: bool = False
    host: str = ""
    # 0 until it has said hello.
    concurrency: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    # The durable handlers that it has taken events for.
    handlers: set[str] = field(default_factory=set)
    # By capability, then by id.
    models: dict[str, dict[str, ModelOffer]] = field(default_factory=dict)
    registered_at: float = 0
    # By the clock that stamps records. 0 if it was up before this leader.
    joined_at: float = 0
    draining: bool = False
    # It failed to answer a probe, or is not connected. It gets no work until it reports.
    silent: bool = False
    # When NATS said that it is not connected; 0 if it has reported since. A slow copy is silent, but not absent.
    absent_since: float = 0
    # What takes its slots: runs, with the number of the orders that carried each, and calls that await its answer.
    runs: dict[str, float] = field(default_factory=dict)
    # Flows among those runs that have begun to wait, and take no slot any more.
    _slotless: set[str] = field(default_factory=set)
    _offered: list[LedgerCall] = field(default_factory=list)
    probed_at: float = 0
    # The turn in which it was last given a call.
    given_at: int = 0
    _probe_wanted: bool = False
    _orders_wanted: bool = False
    _jobs: list[Job] = field(default_factory=list)
    _stop: set[str] = field(default_factory=set)
    _acknowledged: set[str] = field(default_factory=set)
    # How much progress each run may still send, and all of them beyond that.
    _run_allowances: dict[str, Allowance] = field(default_factory=dict)
    _shared_allowance: Allowance = field(default_factory=lambda: Allowance(EXECUTOR_PACE.copy))

    @property
    def free_slots(self) -> int:
        return 0 if self.draining or self.silent else self.concurrency - self.slots_used - len(self._offered)

    @property
    def slots_used(self) -> int:
        return len(self.runs) - len(self._slotless)

    def greet(self, hello: Hello) -> None:
        self.concurrency, self.host, self.registered_at = hello.concurrency, hello.host, self.heard_at

    def serve_tool(self, tool: str, version: str, now: float, *, again: bool) -> None:
        self.joined_at = self.joined_at if again else now
        self.versions[tool], self.registered_at = version, self.heard_at

    def serve_model(self, capability: str, offer: ModelOffer) -> None:
        self.models.setdefault(capability, {})[offer.id] = offer
        self.registered_at = self.heard_at

    def note_report(self, report: Report) -> bool:
        """Returns whether that changes which of its tools are live."""
        changed = self.silent or self.draining != report.draining
        self.reported_at, self._clock, self.just_reported = self.heard_at, report.clock, True
        self.silent, self.absent_since, self.draining = False, 0, report.draining
        self._due.add(self)
        if not self.concurrency:
            # Runs that the journal has given up on still take its slots. Orders ask it to say hello.
            self.runs = dict.fromkeys(report.held, 0.0) | self.runs
            self.want_orders()
        return changed

    def fall_silent(self, *, absent: bool = False) -> None:
        """The next round offers its waiting calls to others. None of them has been started."""
        self.silent, self.just_reported, self.probed_at = True, False, 0
        if absent:
            self.absent_since = self.absent_since or time.monotonic()
        self._due.add(self)

    def inherit(self, run: str) -> None:
        """A former leader gave it this run."""
        self.runs[run] = 0

    def end(self, run: str) -> None:
        self.runs.pop(run, None)
        self._slotless.discard(run)

    def free_slot(self, run: str) -> None:
        if run in self.runs:
            self._slotless.add(run)
        self._run_allowances.pop(run, None)

    def may_send(self, progress: RunProgress) -> bool:
        """Counts a progress update, unless it comes too fast and is to be dropped."""
        if (own := self._run_allowances.get(progress.run)) is None:
            own = self._run_allowances[progress.run] = Allowance(EXECUTOR_PACE.run)
        return own.take(len(progress.data)) or self._shared_allowance.take(len(progress.data))

    def offer(self, call: LedgerCall) -> None:
        """Keep a slot for a call, which starts when this copy shows that it is alive."""
        self._offered.append(call)
        if not self.probed_at:
            self.probe()

    def take_offered(self) -> list[LedgerCall]:
        offered, self._offered, self.probed_at = self._offered, [], 0
        return offered

    def probe(self) -> None:
        self._probe_wanted = True
        self._due.add(self)

    def give(self, job: Job) -> None:
        self.runs[job.run] = math.inf
        self._jobs.append(job)
        self.want_orders()

    def stop(self, runs: Iterable[str]) -> None:
        self._stop.update(runs)
        if self._stop:
            self.want_orders()

    def acknowledge(self, run: str) -> None:
        self._acknowledged.add(run)
        self.want_orders()

    def want_orders(self) -> None:
        self._orders_wanted = True
        self._due.add(self)

    def take_probe(self, next_mark: Callable[[], Mark]) -> Orders | None:
        if not self._probe_wanted:
            return None
        self._probe_wanted, self.probed_at = False, time.monotonic()
        return Orders(mark=next_mark(), probe=True, stranger=not self.concurrency)

    def take_orders(self, next_mark: Callable[[], Mark], lease: float) -> Iterator[Orders]:
        """All that it is to be told, in as many messages as that takes. This ends its part in a round."""
        self.just_reported = False
        if not self._orders_wanted:
            return
        # Half a lease: a job that is older than this may belong to a worker that has been given up for lost.
        start_by = self._clock + (time.monotonic() - self.reported_at) + lease / 2
        batches = list(in_batches(self._jobs)) if len(self._jobs) > 1 else [self._jobs]
        self._orders_wanted, self._jobs = False, []
        while batches or self._stop or self._acknowledged:
            jobs, mark = batches.pop(0) if batches else [], next_mark()
            for job in jobs:
                self.runs[job.run] = mark[1]
            yield Orders(
                mark=mark,
                jobs=jobs,
                start_by=start_by if jobs else 0,
                stop=_take(self._stop),
                acknowledged=_take(self._acknowledged),
                stranger=not self.concurrency,
            )
