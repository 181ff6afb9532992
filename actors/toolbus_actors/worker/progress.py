"""One run's progress, thinned out when it comes too fast.

Making the tool wait instead could push a write past its deadline, and a report must never change an outcome.
"""

import asyncio
import threading

import msgspec

from toolbus_actors.worker.reporter import Reporter
from toolbus_contracts.progress import WORKER_PACE, Allowance
from toolbus_contracts.work import RunProgress


class ProgressSender:
    """Any thread may use it. An update that is left out keeps its number, so the caller sees the gap."""

    def __init__(self, run: str, reporter: Reporter) -> None:
        # A flow goes on under the name of its next run.
        self.run = run
        self._reporter = reporter
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._allowance = Allowance(WORKER_PACE.run)
        self._count = 0
        # The newest update, while there is no room for it.
        self._held: bytes | None = None
        self._timer_set = False
        self._closed = False

    def offer(self, data: bytes) -> None:
        """Send an update now if there is room. Else send it later, unless a newer one has come by then."""
        with self._lock:
            if self._closed:
                return
            self._held = data
            self._count += 1
            self._send_if_room()

    def send(self, data: bytes) -> None:
        """Send an update that must not be left out. Its sender paces itself."""
        with self._lock:
            if self._closed:
                return
            self._send_held()
            self._held = data
            self._count += 1
            self._send_held()

    def close(self) -> None:
        """The run has ended. Its last update goes out before its result."""
        with self._lock:
            self._send_held()
            self._closed = True

    def _send_if_room(self) -> None:
        if self._held is None:
            return
        size = len(self._held)
        if self._allowance.take(size) or self._reporter.progress_allowance.take(size):
            self._send_held()
        elif not self._timer_set:
            self._timer_set = True
            self._loop.call_soon_threadsafe(self._loop.call_later, 1 / WORKER_PACE.run.per_second, self._try_again)

    def _try_again(self) -> None:
        with self._lock:
            self._timer_set = False
            self._send_if_room()

    def _send_held(self) -> None:
        if self._held is not None:
            self._reporter.add_progress(RunProgress(run=self.run, index=self._count - 1, data=msgspec.Raw(self._held)))
            self._held = None
