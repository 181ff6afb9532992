"""Who may run next, and when something is due: lanes, queues and timers, all derived from the active calls."""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolbus_actors.executor.calls.fair_queue import Joining
from toolbus_actors.executor.calls.queues import QueueKey, Queues
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.limits import Share
from toolbus_contracts.settings import Settings

__all__ = ["TICKS_PER_SECOND", "QueueKey", "Schedule"]

TICKS_PER_SECOND = 20
_NO_VERSIONS: frozenset[str] = frozenset()
# A flow may ask to wait until a time so far off that its tick would overflow.
_NEVER = 1e15


@dataclass(slots=True)
class _Where:
    state: str = ""
    tick: int | None = None
    lane: tuple[str, ...] | None = None
    queue: QueueKey | None = None
    # Out of its queue, while a worker is asked whether it is there.
    offered: bool = False
    misfits: frozenset[str] = _NO_VERSIONS


class Schedule:
    """Keeps each active call in its lane, its queue and its timer. `update` must see every change of a call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._where: dict[LedgerCall, _Where] = {}
        self._lanes: dict[tuple[str, ...], OrderedDict[LedgerCall, None]] = {}
        self._timers: dict[int, set[LedgerCall]] = {}
        self._ticks: list[int] = []
        self.waiting = Queues()
        self.queues = self.waiting.ready
        self.passed_windows: Callable[[LedgerCall], Sequence[Share]] = lambda _: ()
        # Active calls by (tool, state).
        self.counts: Counter[tuple[str, str]] = Counter()
        # Active calls of each tool, oldest first.
        self.by_tool: dict[str, dict[LedgerCall, None]] = {}

    def __len__(self) -> int:
        return len(self._where)

    def update(self, call: LedgerCall) -> None:
        tool, state, active = call.accepted.tool, call.state, call.active
        where = self._where.get(call)
        if where is None:
            if not active:
                return
            where = self._where[call] = _Where()
            self.by_tool.setdefault(tool, {})[call] = None
        else:
            self.counts[tool, where.state] -= 1
        self._set_timer(call, where)
        if state != "queued":
            where.offered = False
            self._dequeue(call, where, had_turn=state == "running")
        if not active:
            del self._where[call], self.by_tool[tool][call]
            self._leave_lane(call, where)
            return
        where.state = state
        self.counts[tool, state] += 1
        if call.runnable and where.lane is None and (lane := call.lane):
            where.lane = lane
            self._lanes.setdefault(lane, OrderedDict())[call] = None
        self._enqueue(call, where, "first" if call.runs else "last")

    def offer(self, call: LedgerCall) -> None:
        """Take the call out of its queue until `put_back`, as while a worker is asked whether it is there."""
        where = self._where[call]
        self._dequeue(call, where, had_turn=True)
        where.offered = True

    def put_back(self, call: LedgerCall) -> None:
        if (where := self._where.get(call)) and where.offered:
            where.offered = False
            self._enqueue(call, where, "next")

    def mark_misfit(self, call: LedgerCall, version: str) -> None:
        where = self._where[call]
        self._dequeue(call, where)
        where.misfits |= {version}
        self._enqueue(call, where, "last")

    def next_timer(self) -> float | None:
        while self._ticks and not self._timers[self._ticks[0]]:
            del self._timers[heapq.heappop(self._ticks)]
        return self._ticks[0] / TICKS_PER_SECOND if self._ticks else None

    def pop_due(self, now: float) -> set[LedgerCall]:
        """Calls from one tick that has passed. Each must be updated afterwards."""
        while self._ticks and self._ticks[0] <= now * TICKS_PER_SECOND:
            if calls := self._timers.pop(heapq.heappop(self._ticks)):
                for call in calls:
                    self._where[call].tick = None
                return calls
        return set()

    def _set_timer(self, call: LedgerCall, where: _Where) -> None:
        moment = rules.due(call, self._settings)
        tick = None if moment is None else math.floor(min(moment, _NEVER) * TICKS_PER_SECOND) + 1
        if tick == where.tick:
            return
        if where.tick is not None:
            calls = self._timers[where.tick]
            calls.remove(call)
            if not calls:
                # An emptied set keeps its table.
                calls.clear()
        if tick is not None:
            if tick not in self._timers:
                self._drop_empty_ticks()
                self._timers[tick] = set()
                heapq.heappush(self._ticks, tick)
            self._timers[tick].add(call)
        where.tick = tick

    def _drop_empty_ticks(self) -> None:
        if len(self._ticks) > 2 * len(self._where) + 10_000:
            self._timers = {tick: calls for tick, calls in self._timers.items() if calls}
            self._ticks = sorted(self._timers)

    def _enqueue(self, call: LedgerCall, where: _Where, joining: Joining) -> None:
        if call.stage != "runnable" or where.queue or where.offered:
            return
        if where.lane is not None and next(iter(self._lanes[where.lane])) is not call:
            return
        passed = self.passed_windows(call) if call.first_started_at else ()
        # One that waits for any window again stays in the queue of new calls, or they could take all its room.
        returning = bool(passed) and len(passed) == sum(share.waits for share in call.shares)
        if call.accepted.models:
            where.queue = QueueKey(call.accepted.tool, offers=call.offers_left, returning=returning)
        else:
            where.queue = QueueKey(call.accepted.tool, where.misfits, returning=returning)
        self.waiting.add(call, where.queue, joining, () if returning else passed)

    def _dequeue(self, call: LedgerCall, where: _Where, *, had_turn: bool = False) -> None:
        if where.queue is not None:
            self.waiting.remove(call, where.queue, had_turn=had_turn)
            where.queue = None

    def _leave_lane(self, call: LedgerCall, where: _Where) -> None:
        if where.lane is None:
            return
        lane = self._lanes[where.lane]
        del lane[call]
        if lane:
            successor = next(iter(lane))
            self._enqueue(successor, self._where[successor], "last")
        else:
            del self._lanes[where.lane]
