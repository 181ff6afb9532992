"""Keeping the room that a call has waited for, from when it fits until it starts.

A write starts only once its worker has answered a probe. Calls that need none would take all of the room meanwhile.
"""

import time
from decimal import Decimal

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.limits import EXACT, ZERO, CountKey

# Longer than a probe may take.
CLAIM_LASTS = 1.0
# A call whose tool has no worker must not keep the room from others time and again.
_AGAIN_AFTER = 10.0


class Claims:
    def __init__(self) -> None:
        # The queued calls that have found a window full, with when each may next claim.
        self._waited: dict[LedgerCall, float] = {}
        # Each claim's amount and end.
        self._claims: dict[CountKey, dict[LedgerCall, tuple[Decimal, float]]] = {}

    def note_wait(self, call: LedgerCall) -> None:
        self._waited.setdefault(call, 0)

    def note_fit(self, call: LedgerCall) -> None:
        if call in self._waited and (now := time.monotonic()) >= self._waited[call]:
            self._waited[call] = now + _AGAIN_AFTER
            for share in call.shares:
                if share.waits:
                    key = share.count_key(call.accepted.app)
                    self._claims.setdefault(key, {})[call] = (share.amount, now + CLAIM_LASTS)

    def of_others(self, call: LedgerCall, key: CountKey) -> Decimal:
        """Nothing for a call that has claimed too. If no worker took it then, it would only hold the others up."""
        total, now = ZERO, time.monotonic()
        if key not in self._claims or now < self._waited.get(call, 0):
            return total
        for other, (amount, until) in list(self._claims[key].items()):
            if until < now:
                self._drop(other, key)
            else:
                total = EXACT.add(total, amount)
        return total

    def forget(self, call: LedgerCall) -> None:
        if self._waited.pop(call, None):
            for share in call.shares:
                self._drop(call, share.count_key(call.accepted.app))

    def _drop(self, call: LedgerCall, key: CountKey) -> None:
        if (claims := self._claims.get(key)) and claims.pop(call, None) and not claims:
            del self._claims[key]
