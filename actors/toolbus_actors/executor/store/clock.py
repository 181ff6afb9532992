"""The time that records are stamped with, and that timers and the windows of limits go by.

A clock that jumps for a moment would end parked calls and waiting flows, or set timers that last a month. So the
executor checks its clock against NATS's. While they are far apart it goes by the one that did not jump or, if it saw
neither jump, by the earlier one, which ends nothing early.
"""

import logging
import time
from datetime import datetime

log = logging.getLogger("toolbus.executor")

_FAR = 60.0
# NATS's clock may be the wrong one. If it is this far off, it is followed only for a while. A smaller error does less
# harm than changing over, which would end the calls that are running.
_VERY_FAR, _DOUBT_FOR = 86_400.0, 600.0


class Clock:
    # The seconds by which a testbed has moved this process on. NATS knows nothing of them.
    skipped = 0.0

    def __init__(self) -> None:
        # What to add to the monotonic clock to get NATS's time, and what gave our own when the two last agreed.
        self._offset: float | None = None
        self._agreed_offset: float | None = None
        self._doubted_since: float | None = None

    def hear(self, timestamp: str) -> None:
        """NATS has just said what time it is."""
        self._offset = datetime.fromisoformat(timestamp).timestamp() - time.monotonic()

    def now(self) -> float:
        own = time.time()
        if self._offset is None:
            return own
        ticks = time.monotonic() + Clock.skipped
        ahead = own - ticks - self._offset
        if -_FAR < ahead < _FAR:
            self._agreed_offset, self._doubted_since = own - ticks, None
            return own
        if self._agreed_offset is None:
            suspect = ahead > 0
        else:
            suspect = abs(own - ticks - self._agreed_offset) > abs(self._offset - self._agreed_offset)
        if not suspect:
            return own
        if self._doubted_since is None:
            self._doubted_since = ticks
            log.warning("This clock is %+.0f s off NATS's, so the executor goes by NATS's.", ahead)
        return own if abs(ahead) > _VERY_FAR and ticks - self._doubted_since > _DOUBT_FOR else own - ahead
