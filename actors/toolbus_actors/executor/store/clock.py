"""The time that timers fire by.

A clock that jumps ahead for a moment would end every parked call and every waiting flow. So the executor checks its
clock against NATS's. While its own is far ahead it goes by NATS's, but not for long, since that may be the wrong one.
"""

import logging
import time
from datetime import datetime

log = logging.getLogger("toolbus.executor")

_FAR = 60.0
_DOUBT_FOR = 600.0


class Clock:
    # The seconds by which a testbed has moved this process on. NATS knows nothing of them.
    skipped = 0.0

    def __init__(self) -> None:
        # What to add to the monotonic clock to get NATS's time.
        self._offset: float | None = None
        self._ahead_since: float | None = None

    def hear(self, timestamp: str) -> None:
        """NATS has just said what time it is."""
        self._offset = datetime.fromisoformat(timestamp).timestamp() - time.monotonic()

    def now(self) -> float:
        own, ticks = time.time(), time.monotonic() + Clock.skipped
        if self._offset is None or own < ticks + self._offset + _FAR:
            self._ahead_since = None
            return own
        if self._ahead_since is None:
            self._ahead_since = ticks
            ahead = own - ticks - self._offset
            log.warning("This clock is %.0f s ahead of NATS's. For ten minutes, time limits go by NATS's.", ahead)
        return ticks + self._offset if ticks - self._ahead_since < _DOUBT_FOR else own
