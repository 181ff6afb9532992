"""Telling the executor how runs went, until it has acknowledged each."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal
from toolbus_actors.runtime.throttle import Throttle
from toolbus_contracts import subjects
from toolbus_contracts.progress import WORKER_PACE, Allowance
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import encode, in_batches
from toolbus_contracts.work import Mark, Report, RunProgress, RunResult

_RESEND_AFTER = 1.0
_RESULT_OVERHEAD = 100


def _size(result: RunResult) -> int:
    """About that of its JSON."""
    texts = len(result.message) + len(result.detail or "")
    return len(result.output) + len(result.model_output) + texts + _RESULT_OVERHEAD


class Reporter:
    """Small results go at once. Large ones, and those past what may be unanswered, wait for the executor's credit."""

    def __init__(self, link: Link, worker: str, copy_id: str, running: Callable[[], Iterable[str]]) -> None:
        self._link = link
        self._subject = subjects.work(worker)
        self._copy_id = copy_id
        self._running = running
        self._loop = asyncio.get_running_loop()
        self._progress: deque[RunProgress] = deque()
        self._unsent: list[RunResult] = []
        self._peer = Peer("worker", worker)
        self._throttle = Throttle(link, self._peer)
        # The sizes of the results that need no credit, and the results that wait for some. Both by run.
        self._free: dict[str, int] = {}
        self._held_back: dict[str, RunResult] = {}
        self._credit_wanted = Signal()
        self._scheduled = False
        # With when each was last sent.
        self.unacknowledged: dict[str, tuple[RunResult, float]] = {}
        self.obeyed: Mark = (0, 0)
        self.draining = False
        # What this copy's runs share. Threads that race for it can overdraw it by an update each.
        self.progress_allowance = Allowance(WORKER_PACE.copy)

    @property
    def held(self) -> list[str]:
        return [*self._running(), *self.unacknowledged]

    def add_result(self, result: RunResult) -> None:
        self.unacknowledged[result.run] = (result, time.monotonic())
        if result.run not in self._free and self._throttle.take_free(size := _size(result)):
            self._free[result.run] = size
        self._queue(result)
        if self._unsent:
            self.report_soon()

    def acknowledge(self, run: str) -> None:
        """The executor has stored this run's result."""
        self.unacknowledged.pop(run, None)
        self._held_back.pop(run, None)
        self._throttle.give_back(self._free.pop(run, 0))

    async def send_on_credit(self) -> None:
        """Send the results that are held back, as fast as the executor takes them. It never returns."""
        while True:
            await self._credit_wanted.wait()
            while batch := next(in_batches(self._held_back.values()), None):
                with self._link.exchange(self._peer) as exchange:
                    await self._throttle.wait_for_credit(exchange, sum(map(_size, batch)), math.inf, self._copy_id)
                # A run's progress goes before its result.
                if self._progress:
                    self._report()
                now, results = time.monotonic(), [each for each in batch if self._held_back.get(each.run) is each]
                for result in results:
                    self.unacknowledged[result.run] = (self._held_back.pop(result.run), now)
                report = Report(instance=self._copy_id, clock=now, draining=self.draining, results=results)
                self._link.connection.post(self._subject, encode(report), exchange.reply)

    def send_without_credit(self) -> None:
        """For a worker that stops now, whose results would otherwise be lost."""
        self._unsent += self._held_back.values()
        self._held_back.clear()
        if self._unsent:
            self._report()

    def _queue(self, result: RunResult) -> None:
        if result.run in self._free:
            self._unsent.append(result)
        else:
            self._held_back[result.run] = result
            self._credit_wanted.set()

    def add_progress(self, progress: RunProgress) -> None:
        """From any thread."""
        self._progress.append(progress)
        self._loop.call_soon_threadsafe(self.report_soon)

    def report_soon(self) -> None:
        """Whatever else ends in this turn of the loop shares the report."""
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._report)

    def report_fully(self, *, resend_all: bool = False) -> None:
        now = time.monotonic()
        for run, (result, sent_at) in self.unacknowledged.items():
            if resend_all or now - sent_at > _RESEND_AFTER:
                self.unacknowledged[run] = (result, now)
                self._queue(result)
        if self._unsent:
            self._report()
        self._link.send(
            self._subject,
            Report(instance=self._copy_id, clock=now, draining=self.draining, obeyed=self.obeyed, held=self.held),
        )

    def _report(self) -> None:
        self._scheduled = False
        items: list[RunProgress | RunResult] = [self._progress.popleft() for _ in range(len(self._progress))]
        items += self._unsent
        self._unsent = []
        for batch in [items] if len(items) <= 1 else in_batches(items):
            report = Report(
                instance=self._copy_id,
                clock=time.monotonic(),
                draining=self.draining,
                progress=[item for item in batch if isinstance(item, RunProgress)],
                results=[item for item in batch if isinstance(item, RunResult)],
            )
            self._link.send(self._subject, report)
