"""Pruning. The journal can lose only its oldest part, so what is still kept from there is first written again.

That goes in steps, each of which frees what it copied. So even a store full of old, unfinished calls is pruned.
"""

import logging
import sqlite3

import anyio
import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store import pruning
from toolbus_actors.executor.store.copying import PIECE_BYTES, next_piece
from toolbus_actors.executor.store.ledger import MARK_EVERY
from toolbus_actors.executor.store.pruning import PruningStep
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts import keys
from toolbus_contracts.errors import CODES
from toolbus_contracts.lifecycle.bus_records import (
    AnyRecord,
    Carried,
    Memo,
    Pruned,
    Registered,
    Remembered,
    Scrub,
    Withdrawn,
)
from toolbus_contracts.settings import KIB
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.executor")

# What one step cuts off: this share of the store, up to these many bytes.
_STEP_SHARE = 0.01
_STEP_BYTES = 8 * KIB * KIB
_MEMOS_AT_ONCE = 1000
# A client stops sending a request long before this.
_WITHDRAWALS_MATTER_FOR = 3600


class _NoRoom(Exception):
    pass


class Retention:
    def __init__(self, term: Term, roster: Roster) -> None:
        self._journal, self._ledger, self._writer, self._queries = term.journal, term.ledger, term.writer, term.queries
        self._budget, self._settings, self._roster = term.budget, term.settings, roster
        self._pruning = anyio.Lock()
        # nats-server has deleted all before this position.
        self._purged = 0

    async def run(self) -> None:
        pause = min(max(self._settings.retention / 10, 0.1), 300)
        # Soon after taking the lead too, or executors that restart often would never prune.
        await anyio.sleep(min(pause, 5))
        while True:
            await self.prune(mark=self._ledger.age - self._ledger.last_mark.age > max(MARK_EVERY, min(pause, 60)))
            await anyio.sleep(pause)

    async def prune(self, *, through: int = 0, mark: bool = False) -> bool:
        """Cut off what is old, and all up to the position `through`. Returns False if that could not be done.

        With `mark`, it first makes a place to cut at. That also stores the age of an idle bus.
        """
        async with self._pruning:
            try:
                if mark:
                    await self._writer.stored()
                    self._ledger.want_mark()
                    await self._add(Pruned(at=self._ledger.now(), position=self._ledger.facts.cut))
                while await self._step(through):
                    pass
            except _NoRoom:
                log.error("The store is too full to be pruned. If this lasts, raise TOOLBUS_STORE_BYTES.")
            except sqlite3.OperationalError as error:
                log.warning("Could not read the index to prune the store: %s.", error)
            self._ledger.named = None
            return self._purged > through

    async def _step(self, through: int) -> bool:
        """Returns whether there is more to do."""
        ledger, limit = self._ledger, self._journal.limit_bytes
        step_bytes = min(limit * _STEP_SHARE, _STEP_BYTES) if limit > 0 else _STEP_BYTES
        ledger.named = set()
        await self._writer.stored()
        before = ledger.age - self._settings.retention
        step = await self._queries.run(pruning.plan, ledger.facts.cut, before, through, step_bytes)
        if step is None or ledger.index_failing:
            return False
        # Copies that stop halfway would take room and free none.
        if step.carried and not self._budget.to_prune(step.carried_bytes + PIECE_BYTES // 4):
            raise _NoRoom
        for call in step.carried:
            await self._carry(call)
        await self._carry_memos(step.cut.position)
        await self._carry_withdrawals(step.cut.position, before)
        await self._remember(step)
        if ledger.named & step.gone:
            # Since the plan was made, a new call has named one that was to go.
            return True
        self._carry_facts(step.cut.position)
        self._writer.add(Pruned(at=self._ledger.now(), position=step.cut.position, dropped=step.dropped))
        await self._writer.stored()
        # nats-server takes "before 1" to mean everything. An index that was rebuilt has that as its first mark.
        if step.cut.sequence > 1:
            await self._journal.purge(step.cut.sequence)
            if (await self._journal.extent()).first < step.cut.sequence:
                return False
        self._purged = step.cut.position
        return step.more

    async def _add(self, record: AnyRecord) -> None:
        """The record is added before this first waits."""
        # The room for copies has been checked, and a record takes less once it is compressed.
        if not isinstance(record, Carried) and not self._budget.to_prune(len(encode(record))):
            raise _NoRoom
        self._writer.add(record)
        # A step ends only between commits, so copies go into small ones.
        if self._writer.unstored_bytes > PIECE_BYTES:
            await self._writer.stored()

    async def _carry(self, call: int) -> None:
        after, began = 0, 0
        # It may be erased meanwhile.
        while entry := self._ledger.entry(call):
            piece = next_piece(self._ledger, entry, after, began)
            after, began = piece.records[-1][0], began or self._writer.next_position
            await self._add(piece)
            if not piece.more:
                return

    async def _carry_memos(self, cut: int) -> None:
        ledger, last = self._ledger, None
        while rows := ledger.index.memos_between(last, cut, _MEMOS_AT_ONCE):
            last = rows[-1]
            # Each as it is now, since it may have been written again.
            if memos := [memo for row in rows if (memo := ledger.recall(row.key))]:
                await self._add(Remembered(at=self._ledger.now(), memos=memos))
            await anyio.sleep(0)

    async def _carry_withdrawals(self, cut: int, before: float) -> None:
        """Only erasure cuts off young ones. Their messages may quote an input, and are left behind."""
        since = max(before, self._ledger.age - _WITHDRAWALS_MATTER_FOR)
        for body in await self._queries.run(pruning.young_withdrawals, cut, since):
            withdrawn = msgspec.json.decode(body, type=Withdrawn)
            error = replace(withdrawn.error, message=CODES[withdrawn.error.code].message)
            await self._add(replace(withdrawn, error=error))

    async def _remember(self, step: PruningStep) -> None:
        until = self._ledger.age + self._settings.business_id_retention
        memos = [Memo(key=keys.gone(key), until=until) for key in step.business_ids]
        for start in range(0, len(memos) if self._settings.business_id_retention else 0, _MEMOS_AT_ONCE):
            await self._add(Remembered(at=self._ledger.now(), memos=memos[start : start + _MEMOS_AT_ONCE]))

    def _carry_facts(self, cut: int) -> None:
        facts, now = self._ledger.facts, self._ledger.now()
        old = {name: fact for name, (position, fact) in facts.lasting.items() if position < cut}
        for name, tool in facts.tools.items():
            needed = {tool.newest.id, *(copy.versions[name] for copy in self._roster.serving(name))}
            if any(f"tool {name} {version}" in old for version in needed):
                # All of them, since their order says which is newest.
                for version in [each for each in tool.versions.values() if each.id in needed]:
                    self._writer.add(replace(facts.lasting[f"tool {name} {version.id}"][1], at=now, worker=tool.worker))
        for fact in old.values():
            if not isinstance(fact, Registered) and not (isinstance(fact, Scrub) and fact.done >= fact.due):
                self._writer.add(replace(fact, at=now))
