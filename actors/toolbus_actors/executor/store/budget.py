"""Whether the store has room. New calls stop at a mark that leaves enough for accepted ones to finish.

A stream that is full refuses every commit, outcomes and pruning included. So each kind of record has a mark, and the
less it matters, the lower its mark. What lies above the last one is for outcomes and for pruning, which has to copy
before it can free anything.
"""

import contextlib
import shutil
import time

from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_actors.executor.store.writer import Writer
from toolbus_contracts.settings import KIB, Settings
from toolbus_contracts.wire import MAX_LIST_BYTES

_ADMIT_BELOW = 0.8
# Past that mark, calls are still taken from those who hold little of the store.
_RESERVE = 0.04
_NOTE_BELOW = 0.85
_START_BELOW = 0.9
_WITHDRAW_BELOW = 0.93
_WORK_BELOW = 0.95
# Set aside for each active call: its later records and a usual output.
CALL_BYTES = 20 * KIB
# The least that a call needs to be given an outcome.
ENDING_BYTES = KIB
# The size of the longest raw error, if each of its characters is escaped in JSON.
_ERROR_BYTES = 64 * KIB
_LARGEST_ENDING = MAX_LIST_BYTES + _ERROR_BYTES
# Always left for pruning: enough to copy a call with the largest input. A larger unfinished call raises it.
_PRUNING_BYTES = 800 * KIB
_PRUNE_BELOW = 0.995
_MAX_UNSTORED_BYTES = 64 * KIB * KIB
# The log of refusals gets a burst of this share of the store, and the same again in each retention period.
_REFUSAL_SHARE = 0.02
# Past the mark for notes, withdrawals of refused calls get this share until the store is below that mark again.
_WITHDRAWAL_SHARE = 0.01


def _largest_ending(call: LedgerCall) -> int:
    if call.accepted.flow:
        # It runs while it waits for room for a child, and must not hold that room. Its result waits for room instead.
        return ENDING_BYTES
    return min(2 * call.accepted.max_output_bytes + _ERROR_BYTES, _LARGEST_ENDING)


class Budget:
    def __init__(self, journal: Journal, ledger: Ledger, writer: Writer, settings: Settings) -> None:
        self._journal = journal
        self._ledger = ledger
        self._writer = writer
        self._settings = settings
        # The room that is set aside for each running call's result.
        self._running: dict[LedgerCall, int] = {}
        self._running_bytes = 0
        self._large: set[LedgerCall] = set()
        self._pruning_bytes = _PRUNING_BYTES
        self._disk_low = False
        self._refusal_debt = 0.0
        self._withdrawn_bytes = 0
        self._measured_at = time.monotonic()

    @property
    def choked(self) -> bool:
        """The journal is not keeping up, so even a refusal should not be queued."""
        return self._writer.unstored_bytes > _MAX_UNSTORED_BYTES

    def to_accept(self, size: int, active: int, reserve: float = 0) -> bool:
        """`reserve` is how much of the reserve the caller may use, from 0 to 1."""
        if self._disk_low or self._ledger.index_failing:
            return False
        return self._spares(size, active + 1, _ADMIT_BELOW + _RESERVE * reserve)

    def to_note(self, size: int, active: int) -> bool:
        """For a record that callers can cause without end, and that no accepted call needs."""
        return self._spares(size, active, _NOTE_BELOW)

    def to_withdraw(self, size: int, active: int) -> bool:
        """A call that was sent twice can be refused only on record, and a full store is when it must be."""
        if self.to_note(size, active):
            self._withdrawn_bytes = 0
            return True
        within_share = self._withdrawn_bytes + size <= self._journal.limit_bytes * _WITHDRAWAL_SHARE
        if not within_share or not self._fits(self._running_bytes + size + active * ENDING_BYTES, _WITHDRAW_BELOW):
            return False
        self._withdrawn_bytes += size
        return True

    def to_start(self, call: LedgerCall, active: int) -> bool:
        """A call starts only if the largest result that it may give can be stored."""
        return self._fits(self._running_bytes + _largest_ending(call) + active * ENDING_BYTES, _START_BELOW)

    def to_work(self, size: int) -> bool:
        return self._fits(self._running_bytes + size, _WORK_BELOW)

    def to_log_refusal(self, size: int, active: int) -> bool:
        over_its_share = self._refusal_debt > self._journal.limit_bytes * _REFUSAL_SHARE > 0
        if over_its_share or self._disk_low or self._ledger.index_failing or not self.to_note(size, active):
            return False
        self._refusal_debt += size
        return True

    def _spares(self, size: int, active: int, share: float) -> bool:
        """Whether waiting calls could still start, and running ones finish."""
        return self._fits(size + active * CALL_BYTES + _LARGEST_ENDING, share) and self.to_work(size)

    def to_prune(self, size: int) -> bool:
        """The copies are freed again at once, but must not take the room of the running calls' results meanwhile."""
        return self._below(self._running_bytes + size, self._journal.limit_bytes * _PRUNE_BELOW)

    def _fits(self, size: int, share: float) -> bool:
        limit = self._journal.limit_bytes
        return self._below(size, min(limit * share, limit - self._pruning_bytes))

    def _below(self, size: int, mark: float) -> bool:
        return self._journal.limit_bytes < 0 or self._journal.used_bytes + self._writer.unstored_bytes + size < mark

    def update(self, call: LedgerCall) -> None:
        if call.size > _PRUNING_BYTES:
            self._large.add(call)
        if not call.held:
            self._running_bytes -= self._running.pop(call, 0)
        elif call not in self._running:
            room = self._running[call] = _largest_ending(call)
            self._running_bytes += room

    def measure(self) -> None:
        now = time.monotonic()
        repaid = self._journal.limit_bytes * _REFUSAL_SHARE * (now - self._measured_at) / self._settings.retention
        self._refusal_debt, self._measured_at = max(0, self._refusal_debt - repaid), now
        self._large = {call for call in self._large if call.active}
        self._pruning_bytes = max((call.size for call in self._large), default=_PRUNING_BYTES)
        # An index that has been deleted is noticed by the task that keeps it.
        with contextlib.suppress(FileNotFoundError):
            self._disk_low = shutil.disk_usage(self._ledger.index.path).free < self._settings.min_free_disk_bytes
