"""How fast progress may come. A worker keeps to one pace, and the executor enforces a looser one.

Each run has a small allowance of its own, so a noisy run cannot silence another. Past that it draws on a larger one
that all runs of its worker copy share, so a burst arrives whole, and many noisy runs cost little more than one.
"""

import time
from typing import NamedTuple

# An update counts as one, and as one more for each this many bytes.
_BYTES_PER_UPDATE = 4096


class Rate(NamedTuple):
    per_second: float
    burst: float


class Pace(NamedTuple):
    run: Rate
    copy: Rate


WORKER_PACE = Pace(run=Rate(20, 32), copy=Rate(500, 1000))
# With room for a model's stream, which is not thinned out, and for reports that were held up and come together.
EXECUTOR_PACE = Pace(run=Rate(100, 128), copy=Rate(1000, 2000))


class Allowance:
    """A token bucket for progress updates."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._left = rate.burst
        self._counted_at = time.monotonic()

    def take(self, size: int) -> bool:
        """Count an update of this many bytes, if there is room for it."""
        now, cost = time.monotonic(), 1 + size // _BYTES_PER_UPDATE
        self._left = min(self._rate.burst, self._left + (now - self._counted_at) * self._rate.per_second)
        self._counted_at = now
        if self._left < cost:
            return False
        self._left -= cost
        return True
