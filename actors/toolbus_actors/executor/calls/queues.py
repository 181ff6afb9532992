"""Calls that are free to start, but for a worker or for room under a limit.

A call under no limit that makes it wait goes straight into its tool's queue. The others form lines: calls of one queue
that wait for the same counts. Only the head of a line is in the queue, so a full count costs one look for each line,
however long the line is.

When a head's turn comes and one of its counts is full, it stops at that count's gate, and the rest of the queue goes
on. A gate that reopens lets one head back into each queue. When that one has gone on, the next follows, until one finds
the count full again. A head that still finds no room holds up the queues that came to its gate later.
"""

from collections import OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass

import msgspec

from toolbus_actors.executor.calls.fair_queue import FairQueue, Joining
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.limits import CountKey, Share


class QueueKey(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """Calls share a queue if the same workers can take them, so the first never holds up one that could start."""

    tool: str
    # For a tool: its versions that cannot take these calls.
    misfits: frozenset[str] = frozenset()
    # For a capability: the models that may take them.
    offers: frozenset[str] = frozenset()
    # Retries and flows that wake have taken their amounts, so they must not stand behind calls that wait for a window.
    returning: bool = False


@dataclass(slots=True)
class _Line:
    key: QueueKey
    gates: tuple[CountKey, ...]
    calls: FairQueue
    head: LedgerCall | None = None
    # The gate at which the head stands, or the one that has just let it back into the queue.
    stopped_at: CountKey | None = None
    let_in_by: CountKey | None = None


class Queues:
    """One fair queue for each `QueueKey`, and the calls that limits keep out of them."""

    def __init__(self) -> None:
        # Never holds an empty queue.
        self.ready: OrderedDict[QueueKey, FairQueue] = OrderedDict()
        # The count that has no room for a call now, if any. Whoever sets this calls `reopen` when it may have room.
        self.full_count: Callable[[LedgerCall], CountKey | None] = lambda _: None
        self._lines: dict[tuple[QueueKey, tuple[CountKey, ...]], _Line] = {}
        self._line_of: dict[LedgerCall, _Line] = {}
        self._stopped: dict[CountKey, dict[QueueKey, FairQueue]] = {}
        # Gates that have let a head into a queue, and wait to see how it fares.
        self._trying: set[tuple[CountKey, QueueKey]] = set()

    def add(self, call: LedgerCall, key: QueueKey, joining: Joining, passed: Container[Share] = ()) -> None:
        """The call stands behind no others for the windows of the shares in `passed`."""
        app = call.accepted.app
        gates = tuple(
            each.count_key(app) for each in call.shares if (each.waits and each not in passed) or each.needs_place
        )
        if not gates:
            self._enter(call, key, joining)
            return
        line = self._lines.get((key, gates))
        if line is None:
            line = self._lines[key, gates] = _Line(key, gates, FairQueue())
        self._line_of[call] = line
        line.calls.add(call, joining)
        if joining == "next" and line.head:
            self._withdraw_head(line, had_turn=False)
        if line.head is None:
            line.head = call
            self._enter(call, key, joining)

    def remove(self, call: LedgerCall, key: QueueKey, *, had_turn: bool) -> None:
        line = self._line_of.pop(call, None)
        if line is None:
            self._leave(call, key, had_turn=had_turn)
            return
        line.calls.remove(call, had_turn=had_turn)
        if line.head is not call:
            return
        self._withdraw_head(line, had_turn=had_turn)
        if line.calls:
            line.head = line.calls.first()
            self._enter(line.head, key, "last")
        else:
            del self._lines[key, line.gates]

    def next_in(self, key: QueueKey) -> LedgerCall | None:
        """The call whose turn it is, among those that their limits let start. It stays in the queue."""
        while queue := self.ready.get(key):
            call = queue.first()
            line = self._line_of.get(call)
            gate = line and (self.full_count(call) or self._gate_with_earlier_calls(line))
            if not line or not gate:
                return call
            self._stop(line, call, gate)
        return None

    def reopen(self, gate: CountKey) -> bool:
        """The count may have room again. Returns whether any call stood at its gate."""
        queues, held_up = list(self._stopped.get(gate, {}).items()), False
        for key, heads in queues:
            if key.returning or not (held_up := held_up or self.full_count(heads.first()) == gate):
                self._let_in(gate, key)
        return bool(queues)

    def _gate_with_earlier_calls(self, line: _Line) -> CountKey | None:
        """Or small amounts could take all the room that a large one is waiting for."""
        if line.let_in_by:
            return None
        return next((gate for gate in line.gates if self._holds_up(gate, line.key)), None)

    def _holds_up(self, gate: CountKey, key: QueueKey) -> bool:
        queues = self._stopped.get(gate, {})
        return key in queues or (
            not key.returning and any(self.full_count(heads.first()) == gate for heads in queues.values())
        )

    def _stop(self, line: _Line, head: LedgerCall, gate: CountKey) -> None:
        key, tried = line.key, line.let_in_by
        self._leave(head, key, had_turn=False)
        queues = self._stopped.setdefault(gate, {})
        if gate == tried and key in queues:
            # To the end, so that tools which share a count take turns at it.
            queues[key] = queues.pop(key)
        queues.setdefault(key, FairQueue()).add(head, "next" if gate == tried else "last")
        line.stopped_at, line.let_in_by = gate, None
        if tried:
            self._trying.remove((tried, key))
            if tried != gate:
                self._let_in(tried, key)

    def _let_in(self, gate: CountKey, key: QueueKey) -> None:
        if (gate, key) in self._trying or not (heads := self._stopped.get(gate, {}).get(key)):
            return
        head = heads.first()
        line = self._line_of[head]
        self._leave_gate(head, gate, key, had_turn=True)
        line.stopped_at, line.let_in_by = None, gate
        self._trying.add((gate, key))
        self._enter(head, key, "first")

    def _withdraw_head(self, line: _Line, *, had_turn: bool) -> None:
        assert line.head is not None
        if line.stopped_at:
            self._leave_gate(line.head, line.stopped_at, line.key, had_turn=False)
        else:
            self._leave(line.head, line.key, had_turn=had_turn)
        if line.let_in_by:
            self._trying.remove((line.let_in_by, line.key))
        stopped_at, let_in_by = line.stopped_at, line.let_in_by
        line.head = line.stopped_at = line.let_in_by = None
        if stopped_at:
            self.reopen(stopped_at)
        elif let_in_by:
            self._let_in(let_in_by, line.key)

    def _leave_gate(self, head: LedgerCall, gate: CountKey, key: QueueKey, *, had_turn: bool) -> None:
        queues = self._stopped[gate]
        queues[key].remove(head, had_turn=had_turn)
        if not queues[key]:
            del queues[key]
        if not queues:
            del self._stopped[gate]

    def _enter(self, call: LedgerCall, key: QueueKey, joining: Joining) -> None:
        queue = self.ready.get(key)
        if queue is None:
            queue = self.ready[key] = FairQueue()
        queue.add(call, joining)

    def _leave(self, call: LedgerCall, key: QueueKey, *, had_turn: bool) -> None:
        queue = self.ready[key]
        queue.remove(call, had_turn=had_turn)
        if not queue:
            del self.ready[key]
