"""The ledger: the state that the records add up to. It applies them, and passes them on to the index.

A leader applies each record as it decides on it, ahead of the journal. Only what the journal has taken reaches the
index, so a deposed leader just drops its ledger and opens a new one.

A call is kept for as long as the journal holds it whole and no record has dropped it. pruning.py says how long.
"""

import logging
import sqlite3
from collections.abc import Callable
from functools import partial

import anyio
import anyio.to_thread
import msgspec
from anyio.abc import TaskStatus

from toolbus_actors.executor.store.activity import OUTCOMES, ending_of
from toolbus_actors.executor.store.changes import Changes
from toolbus_actors.executor.store.clock import Clock
from toolbus_actors.executor.store.entries import CallRows, Entry, LedgerCall
from toolbus_actors.executor.store.facts import Fact
from toolbus_actors.executor.store.index import Index
from toolbus_actors.executor.store.journal import Bookmark
from toolbus_actors.executor.store.lookups import Lookups
from toolbus_actors.executor.store.tables import DeliveryRow, FactRow, Mark, MemoRow
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts import keys
from toolbus_contracts.events import EVENTS_PER_RECORD
from toolbus_contracts.lifecycle.bus_records import (
    AnyRecord,
    Carried,
    Commit,
    Elected,
    Erased,
    Padding,
    Pruned,
    Remembered,
    Withdrawn,
)
from toolbus_contracts.lifecycle.records import Accepted, Aliased, AnyCallRecord, CallRecord, Delivery, Refused
from toolbus_contracts.wire import Decoder, encode

__all__ = ["MARK_EVERY", "Ledger", "LedgerCall", "decode_commit", "decode_record"]

log = logging.getLogger("toolbus.executor")

decode_record: Decoder[AnyRecord] = Decoder(AnyRecord)
decode_commit: Decoder[Commit] = Decoder(Commit)


# A mark is a place at which pruning can cut the journal.
MARK_EVERY = 0.5
_MARK_BYTES = 128 * 1024
# Rows are made for a few calls at a time, which fits into the waits for NATS and workers. A backlog raises this.
_CALLS_AT_ONCE = 8
# Calls wait behind parts of a flush, so it is kept small. Large commits mean a full load, which needs large flushes.
_COMMITS_TO_FLUSH, _CALLS_TO_FLUSH = 16, 32


class Ledger(Lookups):
    def __init__(self, index: Index, clock: Clock | None = None) -> None:
        super().__init__(index)
        # The time for records, timers and windows.
        self.now = (clock or Clock()).now
        self.position = index.position
        # How far the journal has confirmed.
        self.bookmark = index.bookmark
        self.last_mark = index.last_mark()
        self.flush_wanted = Signal()
        self.index_failing = False
        # A long stretch of the journal is being read, and nothing is looked up by name meanwhile.
        self.building = False
        # While pruning asks for it, the calls that new ones name as their parent or their earlier call.
        self.named: set[int | None] | None = None
        # Held by whoever writes to the index.
        self.writing = anyio.Lock()
        # A thread of its own, which tools that fill the shared pool cannot hold up.
        self.thread = anyio.CapacityLimiter(1)
        self._bytes = self._sealed_bytes = self._flushed_bytes = self.last_mark.bytes_before
        # The pieces so far of a large call that is being read from its copy.
        self._arriving: list[tuple[int, AnyCallRecord]] = []
        self._changed: set[Entry] = set()
        self._unsealed = Changes()
        self._unflushed = Changes()

    def want_mark(self) -> None:
        """Make the next commit a place to cut at."""
        self.last_mark = self.last_mark._replace(age=0)

    def take_commit(self, commit: bytes, bookmark: Bookmark) -> None:
        """Take in a commit that was read from the journal."""
        decoded = decode_commit(commit)
        self.age_to(decoded.age or 0)
        for position, body in enumerate(decoded.records, decoded.position):
            record = decode_record(body)
            if decoded.age is None:
                # Format 1 went by the wall clock.
                self.age_to(record.at)
            self.apply(position, record, body)
        self.stored(self.seal(decoded.position), bookmark)

    def apply(self, position: int, record: AnyRecord, body: msgspec.Raw) -> tuple[Entry | None, tuple[str, ...]]:
        """Returns the entry that the record is about, and the types of the events that it causes."""
        self.position = position
        self._bytes += len(body)
        if type(record) is Accepted or type(record) is Refused:
            entry = self._open(position, record)
            return entry, self._add(entry, position, record, body)
        if isinstance(record, CallRecord):
            call = self.calls.get(record.call_id)
            found = self._entries[call.position] if call and call.outcome is None else self._entry_of(record.call_id)
            # Without one, its beginning has been pruned. If the call is still kept, it comes again whole as Carried.
            return (found, self._add(found, position, record, body)) if found else (None, ())
        if isinstance(record, Carried):
            self._apply_carried(record)
        elif isinstance(record, Remembered):
            rows = [MemoRow(memo.key, position, memo.until, bytes(memo.value)) for memo in record.memos]
            self._unsealed.memos += rows
            self._new_memos.update((row.key, row) for row in rows)
        elif isinstance(record, Erased):
            self._apply_erased(record)
        elif isinstance(record, Elected):
            self._arriving = []
        elif not isinstance(record, Padding):
            self._apply_fact(record, body)
        return None, ()

    def _open(self, position: int, first: Accepted | Refused) -> Entry:
        entry = Entry.of(position, first)
        self._keep(entry)
        for key in entry.keys:
            self._take_key(key, entry, position)
        if self.named is not None and isinstance(first, Accepted):
            self.named.update(keys.position_of(each) for each in (first.parent, first.after) if each)
        return entry

    def _take_key(self, key: bytes, entry: Entry, position: int) -> None:
        # Not for a copy, which comes later in the journal than a newer call that took over its business id.
        if position == self.position:
            self._new_keys[key] = entry

    def _add(self, entry: Entry, position: int, record: AnyCallRecord, body: msgspec.Raw) -> tuple[str, ...]:
        events = entry.take(position, record)
        entry.pending.append((position, events, record, body))
        entry.touched = self.position
        self._changed.add(entry)
        if entry.call:
            entry.call.size += len(body)
        if events:
            if events[-1] in OUTCOMES:
                self._unsealed.endings.append(ending_of(entry, record.at, events[-1], self.facts))
                entry.queued_at = None
        elif isinstance(record, Aliased):
            self._take_key(entry.keys[-1], entry, position)
        elif isinstance(record, Delivery):
            # Format 1 did not store the event's id. No event has that of this record.
            event_id = record.event_id or position * EVENTS_PER_RECORD
            about = (record.worker, record.handler, event_id, record.call_id, entry.position, record.event)
            self._unsealed.deliveries.append(DeliveryRow(*about, type(record).__name__, record.since))
        return events

    def _apply_carried(self, carried: Carried) -> None:
        records = carried.records
        entry = self._entry_of(records[0][1].call_id)
        if entry is None:
            if carried.began and not self._arriving:
                return
            self._arriving = self._arriving if carried.began else []
            self._arriving += records
            if carried.more:
                return
            records, self._arriving = self._arriving, []
            start, first = records[0]
            assert isinstance(first, Accepted | Refused)
            entry = self._open(start, first)
        for position, record in records:
            if position > entry.last:
                self._add(entry, position, record, msgspec.Raw(encode(record)))
        if not carried.more:
            # In format 1 the bus's age was the time.
            done = carried.done if carried.done is not None else entry.call and entry.call.done_at
            entry.done = entry.done or done or 0
            entry.carried, entry.touched = carried.began or self.position, self.position
            self._changed.add(entry)

    def _apply_erased(self, erased: Erased) -> None:
        for call, position in erased.aliases:
            at, alias = next(self.records_of(call, position - 1), (0, None))
            if at == position and isinstance(alias, Aliased) and (entry := self.entry(call)) and entry.call:
                entry.call.aliases = tuple(each for each in entry.call.aliases if each != alias)
                entry.keys.remove(entry.key_of(alias))
        self._drop([*erased.calls, *(position for _, position in erased.aliases)])

    def _apply_fact(self, fact: Fact, body: msgspec.Raw) -> None:
        earlier_cut = self.facts.cut
        name = self.facts.apply(self.position, fact)
        self._unsealed.facts.append(FactRow(name, self.position, self.age, bytes(body)))
        if isinstance(fact, Withdrawn):
            self._new_withdrawn[name] = fact
        elif isinstance(fact, Pruned):
            self._arriving = []
            self._drop(fact.dropped)
            if self.facts.cut > earlier_cut:
                self._unsealed.cuts.append((earlier_cut, self.facts.cut))

    def _drop(self, positions: list[int]) -> None:
        self._dropping.update(positions)
        self._unsealed.dropped += positions

    def seal(self, first_position: int) -> Changes:
        """What the records since the last seal have changed. They make one commit."""
        changes, self._unsealed = self._unsealed, Changes()
        changes.position, changes.age = self.position, round(self.age, 2)
        for entry in self._changed:
            changes.calls[entry] = (entry.standing(changes.age), entry.indexed + len(entry.pending))
        self._cached |= self._changed
        self._changed.clear()
        mark, before = self.last_mark, self._sealed_bytes
        if first_position <= self.position and (
            changes.age > mark.age + MARK_EVERY or before > mark.bytes_before + _MARK_BYTES
        ):
            self.last_mark = Mark(first_position, self.bookmark.sequence + 1, changes.age, before)
            changes.marks.append(self.last_mark)
        self._sealed_bytes = self._bytes
        return changes

    def stored(self, changes: Changes, bookmark: Bookmark) -> None:
        """The journal has taken the commit that these changes were sealed for."""
        self._unflushed.extend(changes)
        self.bookmark, self.stored_position = bookmark, changes.position
        commits = bookmark.sequence - self.index.bookmark.sequence
        if commits > _COMMITS_TO_FLUSH and self.backlog > _CALLS_TO_FLUSH and not self.index_failing:
            self.flush_wanted.set()

    @property
    def backlog(self) -> int:
        """How much the index has yet to be given, counted in small calls."""
        return (self._bytes - self._flushed_bytes) // 1000

    async def flush(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Bring the index up to the journal, and let go of what it then holds."""
        wanted = self.bookmark.sequence
        async with self.writing:
            task_status.started()
            with anyio.CancelScope(shield=True):
                if self.index.is_deleted:
                    log.warning("The index has been deleted, and is being written again.")
                    self.index.reopen(await anyio.to_thread.run_sync(self.index.save_again, limiter=self.thread))
                usable = self.index.has_names or self.building or await self._in_thread(self.index.index_names)
                # An index that ended in the middle of a copy would never get the call.
                if usable and self.index.bookmark.sequence < wanted and not self._arriving:
                    await self._write()
                self.index.end_lookups()
                self._let_go()

    async def _write(self) -> None:
        changes, bookmark, rows = self._unflushed, self.bookmark, CallRows()
        self._unflushed, self._flushed_bytes = Changes(), self._sealed_bytes
        # So that the index's log can start over.
        self.index.end_lookups()
        left = _CALLS_AT_ONCE
        for entry, (standing, count) in changes.calls.items():
            rows.add(entry, standing, entry.pending[: count - entry.indexed])
            # A rebuild does not pause here, so that it reads the journal while the thread writes.
            if self.index.has_names and not (left := left - 1):
                await anyio.sleep(0)
                left = _CALLS_AT_ONCE + self.backlog // 32
        written = False
        try:
            written = await self._in_thread(partial(self.index.write, changes, rows, bookmark))
        finally:
            if not written:
                changes.extend(self._unflushed)
                self._unflushed = changes
        if not written:
            return
        self.index.bookmark, self.index.position, self.index.age = bookmark, changes.position, changes.age
        for entry, (_, count) in changes.calls.items():
            del entry.pending[: count - entry.indexed]
            entry.indexed = count
        self._dropping.difference_update(changes.dropped)
        for position in changes.dropped:
            if dropped := self._entries.get(position):
                self._forget(dropped)
        for fact in changes.facts:
            self._new_withdrawn.pop(fact.name, None)
        for memo in changes.memos:
            if self._new_memos.get(memo.key) is memo:
                del self._new_memos[memo.key]

    async def _in_thread(self, write: Callable[[], None]) -> bool:
        """Returns whether the index could be written."""
        try:
            await anyio.to_thread.run_sync(write, limiter=self.thread)
        except sqlite3.OperationalError as error:
            if not self.index_failing:
                log.error("Cannot write the index, so new calls are refused: %s.", error)
            self.index_failing = True
        else:
            self.index_failing = False
        return not self.index_failing
