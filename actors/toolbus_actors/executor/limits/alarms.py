"""Waking the calls that wait for a window to slide."""

import heapq
import math
import time
from collections.abc import Callable

import anyio

from toolbus_actors.executor.store.clock import Clock
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts.limits import CountKey

# An alarm that rings early is set again, so this bounds both the heap and the harm that a wrong clock can do.
_LONGEST = 30.0
# A testbed moves the clock without waking anyone.
_LOOK_EVERY = 0.05


def _now() -> float:
    return time.monotonic() + Clock.skipped


class Alarms:
    """At most one for each count: the earliest that was asked for."""

    def __init__(self, ring: Callable[[CountKey], None]) -> None:
        self._ring = ring
        self._due: dict[CountKey, float] = {}
        # As asked for, which may be later than it rings.
        self._wanted: dict[CountKey, float] = {}
        self._heap: list[tuple[float, CountKey]] = []
        self._earlier = Signal()

    def set(self, key: CountKey, seconds: float) -> None:
        now = _now()
        self._wanted[key] = min(now + seconds, self._wanted.get(key, math.inf))
        moment = now + min(seconds, _LONGEST)
        if moment < self._due.get(key, math.inf):
            self._due[key] = moment
            if not self._heap or moment < self._heap[0][0]:
                self._earlier.set()
            heapq.heappush(self._heap, (moment, key))

    def next_in(self) -> float | None:
        """Seconds until the first count may have room."""
        return min(self._wanted.values()) - _now() if self._wanted else None

    async def run(self) -> None:
        while True:
            with anyio.move_on_after(min(self._heap[0][0] - _now(), _LOOK_EVERY) if self._heap else None):
                await self._earlier.wait()
            now = _now()
            while self._heap and self._heap[0][0] <= now:
                moment, key = heapq.heappop(self._heap)
                if self._due.get(key) == moment:
                    del self._due[key], self._wanted[key]
                    self._ring(key)
