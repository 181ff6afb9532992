"""Ending the pause before a retry once it has lasted its length, whatever the wall clock says.

Its timer goes by the wall clock, so a pause that was set while that was a month ahead would last a month.
"""

import heapq
import time

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.store.writer import Writer
from toolbus_contracts.lifecycle.records import Requeued

# With a right clock, the call's own timer comes first.
_SLACK = 1.0


class Pauses:
    """A new leader counts each pause from the start."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # On the monotonic clock.
        self._ends: dict[LedgerCall, float] = {}
        self._soonest: list[tuple[float, int, int, LedgerCall]] = []

    def update(self, call: LedgerCall) -> None:
        if (pause := call.last_backoff) is None:
            return
        if not call.backing_off:
            self._ends.pop(call, None)
        elif call not in self._ends:
            end = self._ends[call] = time.monotonic() + pause.until - pause.at + _SLACK
            heapq.heappush(self._soonest, (end, call.position, call.retries, call))

    def end_overdue(self) -> None:
        while self._soonest and self._soonest[0][0] <= time.monotonic():
            end, _, _, call = heapq.heappop(self._soonest)
            if self._ends.get(call) == end:
                self._writer.add(Requeued(call_id=call.id, at=self._writer.now()))
