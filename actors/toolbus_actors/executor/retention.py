"""Pruning. The journal can lose only its oldest part, so what is still kept from there is first written again.

That goes in steps, each of which frees what it copied. So even a store full of old, unfinished calls is pruned.
"""

import logging
import sqlite3
import time
from typing import NamedTuple

import anyio
import anyio.to_thread
from msgspec.structs import replace

from toolbus_actors.executor.store.ledger import MARK_EVERY
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.lifecycle.records import Carried, Pruned, Registered
from toolbus_contracts.settings import KIB
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.executor")

# What one step copies: this share of the store, up to these many bytes.
_STEP_SHARE = 0.01
_STEP_BYTES = 32 * KIB * KIB
# A step ends only between commits, so copies go into small ones.
_COMMIT_BYTES = 256 * KIB
_KEPT_CALLS = (
    "SELECT call_id, base, (SELECT sum(length(body)) FROM records WHERE call = calls.position)"
    " FROM calls WHERE position < :cut AND base < :cut AND NOT refused AND (done_at IS NULL OR done_at >= :before)"
    " ORDER BY base"
)


class _Step(NamedTuple):
    """Cut the journal before the record at `position`, in the commit at `sequence`."""

    position: int
    sequence: int
    carried: list[str]
    carried_bytes: int
    last: bool


def _plan(db: sqlite3.Connection, before: float, budget: float) -> _Step | None:
    """None if nothing is old enough to go."""
    # The first commit that may be too young to go. If there is none, everything so far can.
    position, sequence = (
        db.execute("SELECT position, sequence FROM marks WHERE at >= ? LIMIT 1", (before - MARK_EVERY,)).fetchone()
        or db.execute("SELECT position + 1, sequence + 1 FROM bookmark").fetchone()
    )
    stale = "SELECT 1 FROM calls WHERE position < :cut AND (base < :cut OR done_at < :before)"
    bounds = {"cut": position, "before": before}
    if not db.execute(f"SELECT 1 FROM marks WHERE position < :cut UNION ALL {stale} LIMIT 1", bounds).fetchone():
        return None
    carried, size, last = [], 0, True
    for call_id, base, call_bytes in db.execute(_KEPT_CALLS, bounds):
        if base >= position:
            break
        carried.append(call_id)
        size += call_bytes
        if last and size > budget:
            nearer = "SELECT position, sequence FROM marks WHERE position > ? AND position < ? LIMIT 1"
            if mark := db.execute(nearer, (base, position)).fetchone():
                (position, sequence), last = mark, False
    return _Step(position, sequence, carried, size, last)


class Retention:
    def __init__(self, term: Term, roster: Roster) -> None:
        self._journal, self._ledger, self._writer = term.journal, term.ledger, term.writer
        self._budget, self._settings, self._roster = term.budget, term.settings, roster
        # Its own thread, which tools that fill the shared pool cannot hold up.
        self._thread = anyio.CapacityLimiter(1)

    async def run(self) -> None:
        pause = min(max(self._settings.retention / 10, 0.1), 300)
        # Soon after taking the lead too, or executors that restart often would never prune.
        await anyio.sleep(min(pause, 5))
        while True:
            before = time.time() - self._settings.retention
            while (step := await self._next_step(before)) and await self._take(step, before) and not step.last:
                pass
            await anyio.sleep(pause)

    async def _next_step(self, before: float) -> _Step | None:
        await self._stored()
        limit = self._journal.limit_bytes

        def plan() -> _Step | None:
            with self._ledger.index.snapshot() as db:
                return _plan(db, before, min(limit * _STEP_SHARE, _STEP_BYTES) if limit > 0 else _STEP_BYTES)

        return None if self._ledger.index_failing else await anyio.to_thread.run_sync(plan, limiter=self._thread)

    async def _take(self, step: _Step, before: float) -> bool:
        if not self._has_room(step.carried_bytes):
            return False
        earlier = self._ledger.facts.pruned
        self._writer.add(
            Pruned(at=time.time(), before=max(before, earlier.before), position=max(step.position, earlier.position))
        )
        for call_id in step.carried:
            if not await self._carry(call_id):
                return False
        self._carry_facts(step.position)
        await self._stored()
        # nats-server takes "before 1" to mean everything. An index that was rebuilt has that as its first mark.
        if step.sequence > 1:
            await self._journal.purge(step.sequence)
            await self._journal.extent()
        return True

    def _has_room(self, size: int) -> bool:
        if size and not self._budget.to_work(size):
            log.error("The store is too full to be pruned. If this lasts, raise TOOLBUS_STORE_BYTES.")
            return False
        return True

    async def _carry(self, call_id: str) -> bool:
        ledger = self._ledger
        if self._writer.unstored_bytes > _COMMIT_BYTES:
            await self._stored()
        # The copy is made from the index, which must have the call's latest record.
        while (call := ledger.find(call_id)) and call.last > ledger.index.position:
            if ledger.index_failing:
                return False
            await self._stored()
        if call is not None:
            carried = Carried(at=time.time(), records=list(ledger.records_of(call.position)))
            if not self._has_room(len(encode(carried))):
                return False
            self._writer.add(carried)
        return True

    def _carry_facts(self, before_position: int) -> None:
        facts, now = self._ledger.facts, time.time()
        rows = self._ledger.index.db.execute(
            "SELECT name FROM facts WHERE position < ? AND name NOT GLOB 'withdrawn *'", (before_position,)
        )
        old = {name for (name,) in rows}
        for name, tool in facts.tools.items():
            needed = {tool.newest.id, *(instance.versions[name] for instance in self._roster.serving(name))}
            if any(f"tool {name} {version}" in old for version in needed):
                # All of them, since their order says which is newest.
                for version in [each for each in tool.versions.values() if each.id in needed]:
                    self._writer.add(Registered(at=now, worker=tool.worker, spec=version.spec))
        for (worker, handler), subscribed in list(facts.handlers.items()):
            if f"handler {worker} {handler}" in old:
                self._writer.add(replace(subscribed, at=now))

    async def _stored(self) -> None:
        await self._writer.stored()
        self._ledger.flush()
