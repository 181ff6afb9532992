"""Events that a handler has failed on several times. They wait in the index, so that they hold up no later ones.

Trying one again writes nothing. Whether it is due follows from how long ago it was put off, so a round through all of
a handler's waiting events finds those whose next try has come since the round before.
"""

import math
import time
from functools import partial

from toolbus_actors.executor.store.event_queries import Waiting, waiting_events
from toolbus_actors.executor.term import Term
from toolbus_contracts.settings import Settings

LONGEST_PAUSE = 300.0
# At most this share of the time goes to looking for events that are due.
_DUTY = 0.05


def pause_after(failures: int, settings: Settings) -> float:
    return float(min(settings.handler_backoff * 2 ** min(failures - 1, 40), LONGEST_PAUSE))


def tries_by(seconds: float, first_pause: float) -> int:
    """How many pauses fit into so many seconds, if each is twice the one before, up to the longest."""
    if seconds < 0:
        return -1
    doubling = min(seconds + first_pause, LONGEST_PAUSE)
    return math.floor(math.log2(doubling / first_pause) + (seconds + first_pause - doubling) / LONGEST_PAUSE)


class Rounds:
    """Those of one handler."""

    def __init__(self, term: Term, worker: str, handler: str) -> None:
        self._term, self._name = term, (worker, handler)
        self._first_pause = pause_after(term.settings.handler_attempts, term.settings)
        # The bus's age at the start of the last round and of this one.
        self._last, self._now = -math.inf, 0.0
        # The last event that this round has looked at. 0 between rounds.
        self._reached = 0
        self._cost = 0.0
        self._next_at = 0.0
        self._any_waiting = True

    @property
    def due(self) -> bool:
        return bool(self._reached) or (self._any_waiting and time.monotonic() >= self._next_at)

    def expect_more(self) -> None:
        self._any_waiting = True

    async def next_page(self) -> list[Waiting]:
        term = self._term
        if not self._reached:
            self._now, self._cost, self._any_waiting = term.ledger.age, 0, False
        await term.writer.stored()
        began, is_due = time.monotonic(), partial(self._is_due, self._last, self._now)
        try:
            found, self._reached = await term.queries.run(waiting_events, *self._name, self._reached, is_due)
        except BaseException:
            self._any_waiting = True
            raise
        self._cost += time.monotonic() - began
        self._any_waiting |= bool(self._reached)
        if not self._reached:
            self._last = self._now
            self._next_at = time.monotonic() + min(max(self._first_pause / 2, self._cost / _DUTY), LONGEST_PAUSE)
        return found

    def _is_due(self, last: float, now: float, since: float) -> bool:
        return tries_by(now - since, self._first_pause) > tries_by(last - since, self._first_pause)
