"""What each call holds of its limits, and when that becomes a sum in a window.

From being let through until its start, a call's amount is reserved. At its start, the amount enters the window, so the
outside system sees no more than the limit however long calls were queued. Reservations and places follow from the
unfinished calls, so a new leader works them out. Only the sums are stored, in the commit that changes them.
"""

from dataclasses import dataclass
from decimal import Decimal

import msgspec

from toolbus_actors.executor.store.counts import AGE_MARGIN, Count, Counts
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_contracts.lifecycle.bus_records import Memo
from toolbus_contracts.limits import EXACT, Share, Terms
from toolbus_contracts.wire import encode

_TERMS_KEY = b"Lt"
CALL_PREFIX = b"Lk"
FOR_GOOD = 100 * 365 * 86_400

_decode_terms = msgspec.json.Decoder(list[Terms]).decode


@dataclass(slots=True)
class Holding:
    """What the counts know of one call."""

    # Each share with its count, and those of them that can make the call wait.
    parts: list[tuple[Share, Count]]
    gates: list[tuple[Share, Count]]
    # When its amounts entered their windows. 0 if they have not, or have been given back.
    taken_at: float = 0
    attempts: int = 0
    succeeded: bool = False
    # The call had ended before, so this comes from a memo.
    reopened: bool = False
    reserved: bool = False
    running: bool = False
    queued: bool = False


def _taken_at(call: LedgerCall) -> float:
    outcome = call.outcome
    if outcome is None:
        return call.first_started_at
    if call.changed_nothing:
        return 0
    # A write that was queued in a backup may have run since. It counts from the restore, also once it is resolved.
    return call.first_started_at or (0 if call.accepted.effect == "read" else call.unknown_at or outcome.at)


class Books:
    """Keeps the counts in step with the calls. Whoever calls `update` stores `take_memos` in the same commit."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.counts = Counts()
        self.holdings: dict[LedgerCall, Holding] = {}
        self._memos: dict[bytes, Memo] = {}
        stored = ledger.recall(_TERMS_KEY)
        self.terms = {each.name: each for each in _decode_terms(stored.value)} if stored else {}

    def set_terms(self, terms: dict[str, Terms]) -> None:
        self.terms = terms
        self._remember(_TERMS_KEY, list(terms.values()), FOR_GOOD)

    def take_memos(self) -> list[Memo]:
        memos, self._memos = self._memos, {}
        return [*memos.values(), *self.counts.take_memos(self._ledger.age)]

    def update(self, call: LedgerCall) -> tuple[list[tuple[Share, Count]], bool]:
        """Returns the counts that may have more room now, and whether the call has just succeeded."""
        holding = self.holdings.get(call)
        if holding is None and (holding := self._open(call)) is None:
            return [], False
        held, unfinished = call.held, call.outcome is None
        taken_at, was_taken = call.first_started_at if unfinished else _taken_at(call), holding.taken_at
        frees = holding.running > held or was_taken > taken_at or (holding.reserved and not unfinished)
        if step := held - holding.running:
            holding.running = held
            for _, count in holding.parts:
                count.running += step
        if step := (call.state == "queued") - holding.queued:
            holding.queued = step > 0
            for _, count in holding.gates:
                count.queued += step
        if (unfinished and not taken_at) != holding.reserved:
            holding.reserved = not holding.reserved
            change = EXACT.add if holding.reserved else EXACT.subtract
            for share, count in holding.parts:
                if not share.waits:
                    count.reserved = change(count.reserved, share.amount)
        if taken_at != was_taken or call.attempts > holding.attempts:
            self._book(call, holding, taken_at)
        holding.taken_at, holding.attempts = taken_at, call.attempts
        succeeded = call.state == "succeeded" and not holding.succeeded
        holding.succeeded |= succeeded
        if not unfinished and not held:
            self._close(call, holding, changed=succeeded or was_taken != taken_at)
        return holding.parts if frees else [], succeeded

    def settle(self, call: LedgerCall, share: Share, amount: Decimal) -> None:
        """Replace the amount that a call has taken."""
        if (terms := self.terms.get(share.limit)) and terms.window:
            count = self.counts.hold(share.count_key(call.accepted.app))
            change = EXACT.subtract(amount, share.amount)
            count.correct(self._ledger, terms.window, self._ledger.now(), _taken_at(call), change)
            self.counts.changed.add(count)
            self.counts.release(count)

    def _book(self, call: LedgerCall, holding: Holding, taken_at: float) -> None:
        ledger, now = self._ledger, self._ledger.now()
        began = call.started.at if call.started and call.attempts > holding.attempts else 0
        for share, count in holding.parts:
            terms = self.terms.get(share.limit)
            if terms is None or not terms.window:
                continue
            if terms.every_attempt:
                if not began:
                    continue
                count.take(ledger, terms.window, now, began, share.amount)
            elif taken_at == holding.taken_at:
                continue
            elif not taken_at:
                count.correct(ledger, terms.window, now, holding.taken_at, EXACT.minus(share.amount))
            elif began or not call.first_started_at:
                count.take(ledger, terms.window, now, taken_at, share.amount)
            else:
                # It was given back, and then its worker said that it had run after all.
                count.correct(ledger, terms.window, now, taken_at, share.amount)
            self.counts.changed.add(count)

    def _open(self, call: LedgerCall) -> Holding | None:
        if call.active:
            # It is new and has taken nothing, or comes from an earlier leader, who has booked what it has taken.
            taken_at, succeeded = _taken_at(call), call.state == "succeeded"
        elif memo := self._memos.get(_key_of(call)) or self._ledger.recall(_key_of(call)):
            taken_at, succeeded = msgspec.json.decode(memo.value)
        else:
            return None
        holding = self.holdings[call] = Holding([], [], taken_at, call.attempts, succeeded, not call.active)
        app, call_id = call.accepted.app, call.accepted.call_id
        for share in call.shares:
            count = self.counts.hold(share.count_key(app))
            count.call_id = call_id
            holding.parts.append((share, count))
            if share.waits or share.needs_place:
                holding.gates.append((share, count))
        return holding

    def _close(self, call: LedgerCall, holding: Holding, *, changed: bool) -> None:
        del self.holdings[call]
        for _, count in holding.parts:
            self.counts.release(count)
        # A call that succeeded or was declined leaves nothing here. What others did may yet turn out otherwise.
        resolved = call.outcome is not None and call.outcome.by is not None
        in_doubt = not holding.succeeded and (holding.taken_at or resolved)
        if changed if holding.reopened else in_doubt:
            window = max((self.terms[each.limit].window for each in call.shares if each.limit in self.terms), default=0)
            self._remember(_key_of(call), (holding.taken_at, holding.succeeded), window + AGE_MARGIN)

    def _remember(self, key: bytes, value: object, seconds: float) -> None:
        self._memos[key] = Memo(key=key, value=msgspec.Raw(encode(value)), until=self._ledger.age + seconds)


def _key_of(call: LedgerCall) -> bytes:
    return CALL_PREFIX + call.id.encode()
