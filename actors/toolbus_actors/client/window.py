"""A limit on calls that have been sent and not yet heard of, so that a burst cannot flood the bus."""

import asyncio
from collections import deque

_CALLS = 512


class SendWindow:
    """First come, first served, so that calls keep their order."""

    def __init__(self) -> None:
        self._free = _CALLS
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def enter(self) -> None:
        """Wait for a place. Give it back with `leave`."""
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                return
        self._free += 1
