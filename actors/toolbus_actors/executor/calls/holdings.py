"""Who is refused first when a tool's queue or the store is nearly full: those who hold most of it."""

from collections import Counter, defaultdict

import msgspec

from toolbus_actors.executor.store.budget import CALL_BYTES, ENDING_BYTES
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_contracts import keys
from toolbus_contracts.lifecycle.bus_records import Memo, Remembered
from toolbus_contracts.wire import encode

# A principal may hold this many places in a queue for each that is still free, and so may an app. One principal
# alone is so stopped at 90% of the queue, and one app at 95%. However many flood it, places stay free for others.
_PRINCIPAL_PLACES = 9
_APP_PLACES = 19
_WAITING = ("queued", "awaiting-approval")

# Finished calls fill the store too, so the largest writers are remembered. Each time that a hundredth of the store has
# been written, what came before counts for a little less, and the list is saved for the next leader.
_WRITERS_KEY = b"Lw"
_FADE = 0.98
_KEPT_WRITERS = 100
_RECENT_WRITERS = 2000
_RECORD_BYTES = 700

# An app and a principal, or a group of `fair_by`. "" stands for the whole app, and as the app for the whole bus.
Holder = tuple[str, str]
_EVERYONE = ("", "")


def _hashed(holder: Holder) -> str:
    return keys.business_id(*holder)[:8].hex()


class _Tally:
    """A count of calls, also by app and by group."""

    def __init__(self) -> None:
        self.total = 0
        self._apps: dict[str, dict[str, int]] = {}

    def of(self, app: str, group: str) -> int:
        """As in a `Holder`, "" stands for all."""
        return self._apps.get(app, {}).get(group, 0) if app else self.total

    def add(self, app: str, group: str, step: int) -> None:
        self.total += step
        groups = self._apps.get(app) or self._apps.setdefault(app, {"": 0})
        groups[""] += step
        if count := groups.get(group, 0) + step:
            groups[group] = count
        else:
            del groups[group]


class Holdings:
    """Counts what each app and principal holds, and says whether one more call of theirs is taken."""

    def __init__(self, term: Term) -> None:
        self._term = term
        # For each active call, whether it waits.
        self._calls: dict[LedgerCall, bool] = {}
        self._active = _Tally()
        self._flows = 0
        # By tool.
        self._waiting: defaultdict[str, _Tally] = defaultdict(_Tally)
        memo = term.ledger.recall(_WRITERS_KEY)
        self._written: Counter[str] = Counter(msgspec.json.decode(memo.value) if memo else {})
        self._recent: dict[Holder, int] = {}
        self._unsaved_bytes = 0

    def admits(self, tool: str, app: str, group: str, size: int, *, child: bool = False) -> bool:
        waiting, budget = self._waiting[tool], self._term.budget
        free = self._term.settings.max_waiting - waiting.total
        if waiting.of(app, group) >= free * _PRINCIPAL_PLACES or waiting.of(app, "") >= free * _APP_PLACES:
            return False
        # A child may use what is set aside for flows, or a store that they fill would let none of them finish.
        active = len(self._calls) - (self._flows * (CALL_BYTES - ENDING_BYTES) // CALL_BYTES if child else 0)
        if budget.to_accept(size, active):
            return True
        whole = max(self._bytes_of(_EVERYONE), 1)
        held = (self._bytes_of((app, "")) + self._bytes_of((app, group))) / (2 * whole)
        return budget.to_accept(size, active, reserve=max(1 - held, 0))

    def update(self, call: LedgerCall) -> None:
        waited, waits, active = self._calls.get(call), call.state in _WAITING, call.active
        if waited is waits and active:
            return
        accepted = call.accepted
        holder = accepted.app, accepted.group or accepted.principal
        if waits is not bool(waited):
            self._waiting[accepted.tool].add(*holder, 1 if waits else -1)
        if step := active - (waited is not None):
            self._flows += step * accepted.flow
            self._active.add(*holder, step)
            self._wrote(holder, len(call.outcome.output) if call.outcome else len(accepted.input) + _RECORD_BYTES)
        if active:
            self._calls[call] = waits
        else:
            self._calls.pop(call, None)

    def _bytes_of(self, holder: Holder) -> float:
        self._fold()
        return self._written[_hashed(holder)] + self._active.of(*holder) * CALL_BYTES

    def _wrote(self, holder: Holder, size: int) -> None:
        self._recent[holder] = self._recent.get(holder, 0) + size
        self._unsaved_bytes += size
        if len(self._recent) > _RECENT_WRITERS:
            self._fold()
        if self._unsaved_bytes > self._term.journal.limit_bytes / 100 > 0:
            self._fold()
            largest = {name: round(size * _FADE) for name, size in self._written.most_common(_KEPT_WRITERS)}
            self._written, self._unsaved_bytes = Counter(largest), 0
            until = self._term.ledger.age + self._term.settings.retention
            memo = Memo(key=_WRITERS_KEY, value=msgspec.Raw(encode(largest)), until=until)
            self._term.writer.add(Remembered(at=self._term.ledger.now(), memos=[memo]))

    def _fold(self) -> None:
        """Names become hashes, since the list outlives an erasure."""
        apps: Counter[str] = Counter()
        for holder, size in self._recent.items():
            self._written[_hashed(holder)] += size
            apps[holder[0]] += size
        self._written.update({_hashed((app, "")): size for app, size in [*apps.items(), ("", apps.total())]})
        self._recent.clear()
        if len(self._written) > _RECENT_WRITERS:
            self._written = Counter(dict(self._written.most_common(_KEPT_WRITERS)))
