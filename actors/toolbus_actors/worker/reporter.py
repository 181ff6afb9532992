"""Telling the executor how runs went, until it has acknowledged each."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable

from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.progress import WORKER_PACE, Allowance
from toolbus_contracts.wire import in_batches
from toolbus_contracts.work import Mark, Report, RunProgress, RunResult

_RESEND_AFTER = 1.0


class Reporter:
    def __init__(self, link: Link, worker: str, instance: str, running: Callable[[], Iterable[str]]) -> None:
        self._link = link
        self._subject = subjects.work(worker)
        self._instance = instance
        self._running = running
        self._loop = asyncio.get_running_loop()
        self._progress: deque[RunProgress] = deque()
        self._unsent: list[RunResult] = []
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
        self._unsent.append(result)
        self.report_soon()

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
                self._unsent.append(result)
        if self._unsent:
            self._report()
        self._link.send(
            self._subject,
            Report(instance=self._instance, clock=now, draining=self.draining, obeyed=self.obeyed, held=self.held),
        )

    def _report(self) -> None:
        self._scheduled = False
        items: list[RunProgress | RunResult] = [self._progress.popleft() for _ in range(len(self._progress))]
        items += self._unsent
        self._unsent = []
        for batch in [items] if len(items) <= 1 else in_batches(items):
            report = Report(
                instance=self._instance,
                clock=time.monotonic(),
                draining=self.draining,
                progress=[item for item in batch if isinstance(item, RunProgress)],
                results=[item for item in batch if isinstance(item, RunResult)],
            )
            self._link.send(self._subject, report)
