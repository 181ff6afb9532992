"""Waking the calls that wait for a window to slide."""

import heapq
import math
import time
from collections.abc import Callable

import anyio

from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts.limits import CountKey

# An alarm that rings early is set again, so this bounds both the heap and the harm that a wrong clock can do.
_LONGEST = 30.0


class Alarms:
    """At most one for each count: the earliest that was asked for."""

    def __init__(self, ring: Callable[[CountKey], None]) -> None:
        self._ring = ring
        self._due: dict[CountKey, float] = {}
        self._heap: list[tuple[float, CountKey]] = []
        self._earlier = Signal()

    def set(self, key: CountKey, seconds: float) -> None:
        moment = time.monotonic() + min(seconds, _LONGEST)
        if moment < self._due.get(key, math.inf):
            self._due[key] = moment
            if not self._heap or moment < self._heap[0][0]:
                self._earlier.set()
            heapq.heappush(self._heap, (moment, key))

    async def run(self) -> None:
        while True:
            with anyio.move_on_after(self._heap[0][0] - time.monotonic() if self._heap else None):
                await self._earlier.wait()
            now = time.monotonic()
            while self._heap and self._heap[0][0] <= now:
                moment, key = heapq.heappop(self._heap)
                if self._due.get(key) == moment:
                    del self._due[key]
                    self._ring(key)
