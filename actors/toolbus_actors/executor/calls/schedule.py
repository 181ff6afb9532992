"""Who may run next, and when something is due: lanes, queues and timers, all derived from the active calls."""

import heapq
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.settings import Settings

# A tool and the versions of it that cannot take the calls in this queue, or a capability and the models that can.
QueueKey = tuple[str, frozenset[str]]

TICKS_PER_SECOND = 20
_NO_VERSIONS: frozenset[str] = frozenset()


@dataclass(slots=True)
class _Place:
    state: str = ""
    tick: int | None = None
    lane: tuple[str, ...] | None = None
    queue: QueueKey | None = None
    # Out of its queue, while a worker is asked whether it is there.
    offered: bool = False
    misfits: frozenset[str] = _NO_VERSIONS


class Schedule:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._places: dict[LedgerCall, _Place] = {}
        self._lanes: dict[tuple[str, ...], OrderedDict[LedgerCall, None]] = {}
        self._timers: dict[int, set[LedgerCall]] = {}
        self._ticks: list[int] = []
        # Calls that only lack a worker. Never holds an empty queue.
        self.queues: OrderedDict[QueueKey, OrderedDict[LedgerCall, None]] = OrderedDict()
        # Active calls by (tool, state).
        self.counts: Counter[tuple[str, str]] = Counter()
        # Active calls of each tool, oldest first.
        self.by_tool: dict[str, OrderedDict[LedgerCall, None]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def update(self, call: LedgerCall) -> None:
        tool = call.accepted.tool
        place = self._places.get(call)
        if place is None:
            if not call.active:
                return
            place = self._places[call] = _Place()
            self.by_tool.setdefault(tool, OrderedDict())[call] = None
        else:
            self.counts[tool, place.state] -= 1
        self._set_timer(call, place)
        if call.state != "queued":
            place.offered = False
            self._dequeue(call, place)
        if not call.active:
            del self._places[call], self.by_tool[tool][call]
            self._leave_lane(call, place)
            return
        place.state = call.state
        self.counts[tool, call.state] += 1
        if call.runnable and place.lane is None and (lane := call.lane):
            place.lane = lane
            self._lanes.setdefault(lane, OrderedDict())[call] = None
        self._enqueue(call, place, front=call.runs > 0)

    def offer(self, call: LedgerCall) -> None:
        place = self._places[call]
        self._dequeue(call, place)
        place.offered = True

    def put_back(self, call: LedgerCall) -> None:
        if (place := self._places.get(call)) and place.offered:
            place.offered = False
            self._enqueue(call, place, front=True)

    def mark_misfit(self, call: LedgerCall, version: str) -> None:
        place = self._places[call]
        self._dequeue(call, place)
        place.misfits |= {version}
        self._enqueue(call, place, front=False)

    def pop_due(self, now: float) -> set[LedgerCall]:
        """Calls from one tick that has passed. Each must be updated afterwards."""
        while self._ticks and self._ticks[0] <= now * TICKS_PER_SECOND:
            if calls := self._timers.pop(heapq.heappop(self._ticks)):
                for call in calls:
                    self._places[call].tick = None
                return calls
        return set()

    def _set_timer(self, call: LedgerCall, place: _Place) -> None:
        moment = rules.due(call, self._settings)
        tick = None if moment is None else math.floor(moment * TICKS_PER_SECOND) + 1
        if tick == place.tick:
            return
        if place.tick is not None:
            calls = self._timers[place.tick]
            calls.remove(call)
            if not calls:
                # An emptied set keeps its table.
                calls.clear()
        if tick is not None:
            if tick not in self._timers:
                self._timers[tick] = set()
                heapq.heappush(self._ticks, tick)
            self._timers[tick].add(call)
        place.tick = tick
        if len(self._ticks) > 2 * len(self._places) + 10_000:
            self._timers = {tick: calls for tick, calls in self._timers.items() if calls}
            self._ticks = sorted(self._timers)

    def _enqueue(self, call: LedgerCall, place: _Place, *, front: bool) -> None:
        if call.state != "queued" or not call.runnable or place.queue or place.offered:
            return
        if place.lane is not None and next(iter(self._lanes[place.lane])) is not call:
            return
        place.queue = (call.accepted.tool, call.offers_left if call.accepted.models else place.misfits)
        queue = self.queues.get(place.queue)
        if queue is None:
            queue = self.queues[place.queue] = OrderedDict()
        queue[call] = None
        if front:
            queue.move_to_end(call, last=False)

    def _dequeue(self, call: LedgerCall, place: _Place) -> None:
        if place.queue is not None:
            queue = self.queues[place.queue]
            del queue[call]
            if not queue:
                del self.queues[place.queue]
            place.queue = None

    def _leave_lane(self, call: LedgerCall, place: _Place) -> None:
        if place.lane is None:
            return
        lane = self._lanes[place.lane]
        del lane[call]
        if lane:
            successor = next(iter(lane))
            self._enqueue(successor, self._places[successor], front=False)
        else:
            del self._lanes[place.lane]
