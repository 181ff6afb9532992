"""A limit on calls that have been sent and not yet heard of, so that a burst cannot flood the bus."""

import asyncio
from collections import deque

_UNITS = 512
_BYTES_PER_UNIT = 32 * 1024


class Window:
    """First come, first served, so that calls keep their order."""

    def __init__(self) -> None:
        self._free = _UNITS
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def enter(self, size: int) -> int:
        """Returns what to give back with `leave`."""
        units = 1 + size // _BYTES_PER_UNIT
        if not self._waiting and self._free >= units:
            self._free -= units
            return units
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((units, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.leave(0 if turn.cancelled() else units)
            raise
        return units

    def leave(self, units: int) -> None:
        self._free += units
        while self._waiting and (self._waiting[0][1].cancelled() or self._waiting[0][0] <= self._free):
            wanted, turn = self._waiting.popleft()
            if not turn.cancelled():
                self._free -= wanted
                turn.set_result(None)
