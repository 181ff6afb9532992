"""Pruning. The journal can lose only its oldest part, so what is still kept from there is first written again."""

import logging
import time

import anyio
from msgspec.structs import replace

from toolbus_actors.executor.journal import Journal
from toolbus_actors.executor.ledger import Ledger
from toolbus_actors.executor.room import Room
from toolbus_actors.executor.roster import Roster
from toolbus_actors.executor.writer import Writer
from toolbus_contracts.records import Carried, Pruned, Registered
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.executor")

_SCAN_CALLS = 5000


class Retention:
    def __init__(
        self, journal: Journal, ledger: Ledger, writer: Writer, roster: Roster, room: Room, settings: Settings
    ) -> None:
        self._journal = journal
        self._ledger = ledger
        self._writer = writer
        self._roster = roster
        self._room = room
        self._settings = settings

    async def run(self) -> None:
        while True:
            await anyio.sleep(min(max(self._settings.retention / 10, 0.5), 300))
            await self._prune()

    async def _prune(self) -> None:
        ledger, before = self._ledger, time.time() - self._settings.retention
        await self._stored()
        # The first commit that may be too young to go. If there is none, everything so far can.
        young = ledger.index.db.execute(
            "SELECT position, sequence FROM marks WHERE at >= ? LIMIT 1", (before - 1,)
        ).fetchone()
        position, sequence = young or (ledger.index.position + 1, ledger.index.bookmark.sequence + 1)
        stale = ledger.index.db.execute(
            "SELECT 1 FROM calls WHERE position < ? AND (base < ? OR done_at < ?) LIMIT 1", (position, position, before)
        ).fetchone()
        old = ledger.index.db.execute("SELECT 1 FROM marks WHERE position < ? LIMIT 1", (position,)).fetchone()
        if not stale and not old:
            return
        self._writer.add(
            Pruned(
                at=time.time(),
                before=max(before, ledger.facts.pruned.before),
                position=max(position, ledger.facts.pruned.position),
            )
        )
        if await self._carry_calls(position, before):
            self._carry_facts(position)
            await self._stored()
            await self._journal.purge(sequence)

    async def _carry_calls(self, before_position: int, before: float) -> bool:
        ledger, after = self._ledger, 0
        while rows := ledger.index.db.execute(
            "SELECT position, call_id, base < ? AND NOT refused AND (done_at IS NULL OR done_at >= ?)"
            " FROM calls WHERE position > ? AND position < ? ORDER BY position LIMIT ?",
            (before_position, before, after, before_position, _SCAN_CALLS),
        ).fetchall():
            after = rows[-1][0]
            for call_id in [call_id for _, call_id, kept in rows if kept]:
                if not await self._carry(call_id):
                    return False
            await self._stored()
        return True

    async def _carry(self, call_id: str) -> bool:
        ledger = self._ledger
        if self._writer.unstored_bytes > 1024 * 1024:
            await self._stored()
        # The copy is made from the index, which must have the call's latest record.
        while (call := ledger.find(call_id)) and call.last > ledger.index.position:
            if ledger.index_failing:
                return False
            await self._stored()
        if call is not None:
            carried = Carried(at=time.time(), records=list(ledger.records_of(call.position)))
            if not self._room.to_work(len(encode(carried))):
                log.error("The store is too full of unfinished calls to be pruned. Raise TOOLBUS_STORE_BYTES.")
                return False
            self._writer.add(carried)
        return True

    def _carry_facts(self, before_position: int) -> None:
        facts, now = self._ledger.facts, time.time()
        old = {
            name
            for (name,) in self._ledger.index.db.execute(
                "SELECT name FROM facts WHERE position < ?", (before_position,)
            )
        }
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
