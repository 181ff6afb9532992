"""The bridge's limits, and the counters that hold principals to them."""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from toolbus_bridge.errors import BridgeError
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import KIB

_MAX_PRINCIPALS = 100_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Times are in seconds. Rates and counts hold for each copy of the bridge."""

    # A request's body, and that of the chat endpoint, which holds a transcript.
    body_bytes: int = 768 * KIB
    chat_body_bytes: int = 8 * KIB * KIB
    body_wait: float = 30
    # For each principal. A minute's worth may come at once.
    requests_per_minute: int = 1200
    turns_per_minute: int = 30
    open_streams: int = 32
    # For all principals together.
    all_open_streams: int = 4096
    browser_calls: int = 1024
    # Turns that are at work. More wait for a place; one that waits for the user takes none.
    running_turns: int = 2048
    # An event stream ends after this long and the page resumes it, so no proxy or shutdown waits on an idle one.
    stream_lifetime: float = 25
    # A stream is never silent for longer. A page gives up on one after two and a half times this, and opens another.
    keep_alive: float = 4
    # How long a call may wait for a worker, or for a tab to claim it.
    start_within: float = 30
    # How long a tab may be silent before the call that it holds is lost.
    tab_lease: float = 10
    # What the model gets for one call.
    model_output_bytes: int = 32 * KIB

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) > 0:
                raise ConfigError(f"The bridge's limit {field.name} must be above 0.")


class Rate:
    """A token bucket for each principal."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def spend(self, principal: str) -> None:
        now = time.monotonic()
        left, then = self._buckets.pop(principal, (self._per_minute, now))
        left = min(self._per_minute, left + (now - then) * self._per_minute / 60)
        self._buckets[principal] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _MAX_PRINCIPALS:
            self._buckets.popitem(last=False)
        if left < 1:
            raise BridgeError("rate-limited")


class OpenStreams:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._open: Counter[str] = Counter()
        self._total = 0

    @contextmanager
    def hold(self, principal: str) -> Iterator[None]:
        if self._open[principal] >= self._limits.open_streams or self._total >= self._limits.all_open_streams:
            raise BridgeError("rate-limited", "Too many streams are open.")
        self._open[principal] += 1
        self._total += 1
        try:
            yield
        finally:
            self._total -= 1
            self._open[principal] -= 1
            if not self._open[principal]:
                del self._open[principal]
