"""The ledger: the state that the records add up to. Active calls are in memory, and the rest in the index.

A leader applies each record as it decides on it, ahead of the journal. Only what the journal has taken reaches the
index, so a deposed leader just drops its ledger and opens a new one.

A call is kept for as long as the journal holds it whole and no record has dropped it. pruning.py says how long.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from functools import partial

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store.activity import OUTCOMES, ending_of
from toolbus_actors.executor.store.changes import Changes
from toolbus_actors.executor.store.clock import Clock
from toolbus_actors.executor.store.entries import CallRows, Entry, LedgerCall
from toolbus_actors.executor.store.facts import Fact, Facts, withdrawn_name
from toolbus_actors.executor.store.index import Index
from toolbus_actors.executor.store.journal import Bookmark
from toolbus_actors.executor.store.sleepers import Sleepers
from toolbus_actors.executor.store.tables import DeliveryRow, FactRow, Mark, MemoRow
from toolbus_contracts import keys
from toolbus_contracts.events import EVENTS_PER_RECORD
from toolbus_contracts.lifecycle.bus_records import (
    AnyRecord,
    Carried,
    Commit,
    Elected,
    Erased,
    Memo,
    Padding,
    Pruned,
    Remembered,
    Withdrawn,
)
from toolbus_contracts.lifecycle.records import Accepted, Aliased, AnyCallRecord, CallRecord, Delivery, Refused
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import NULL, Decoder, encode

__all__ = ["MARK_EVERY", "Ledger", "LedgerCall", "decode_commit", "decode_record"]

log = logging.getLogger("toolbus.executor")

decode_record: Decoder[AnyRecord] = Decoder(AnyRecord)
decode_commit: Decoder[Commit] = Decoder(Commit)
_decode_fact: Decoder[Fact] = Decoder(Fact)

# Larger inputs wait in the index, so that a long queue costs little memory.
_KEPT_INPUT_BYTES = 512
# A mark is a place at which pruning can cut the journal.
MARK_EVERY = 0.5
_MARK_BYTES = 128 * 1024
# Calls are packed for the index a few at a time, which fits into the waits for NATS and workers. More if it lags.
_PACKED_AT_ONCE = 8


class Ledger:
    def __init__(self, index: Index, clock: Clock | None = None) -> None:
        self.index = index
        # The time for records, timers and windows.
        self.now = (clock or Clock()).now
        self.facts = Facts()
        # The active calls, and others that were used lately.
        self.calls: dict[str, LedgerCall] = {}
        self.sleepers = Sleepers()
        self.position = index.position
        # How far the journal has confirmed.
        self.bookmark = index.bookmark
        self.stored_position = index.position
        self.last_mark = index.last_mark()
        self.index_failing = False
        # A long stretch of the journal is being read, and nothing is looked up by name meanwhile.
        self.building = False
        # While pruning asks for it, the calls that new ones name as their parent or their earlier call.
        self.named: set[int | None] | None = None
        # Held by whoever writes to the index.
        self.writing = anyio.Lock()
        # A thread of its own, which tools that fill the shared pool cannot hold up.
        self.thread = anyio.CapacityLimiter(1)
        self._age = index.age
        self._leading_since: float | None = None
        self._bytes = self._sealed_bytes = self._flushed_bytes = self.last_mark.bytes_before
        self._entries: dict[int, Entry] = {}
        # The pieces so far of a large call that is being read from its copy.
        self._arriving: list[tuple[int, AnyCallRecord]] = []
        # What look-ups must see, although the index does not have it yet.
        self._new_keys: dict[bytes, Entry] = {}
        self._new_withdrawn: dict[str, Withdrawn] = {}
        self._new_memos: dict[bytes, MemoRow] = {}
        self._dropping: set[int] = set()
        self._changed: set[Entry] = set()
        self._cached: set[Entry] = set()
        self._unsealed = Changes()
        self._unflushed = Changes()
        for position, body in index.lasting_facts():
            self.facts.apply(position, _decode_fact(body))
        for position in index.active_calls():
            if (entry := self.entry(position)) and entry.call:
                self._settle(entry)
                _slim(entry.call)
                self.sleepers.pack_now(entry.call)

    @property
    def age(self) -> float:
        """The seconds for which the bus has had a leader. Retention goes by this, as a wall clock can be set wrong."""
        return self._age if self._leading_since is None else self._age + time.monotonic() - self._leading_since

    def age_to(self, age: float) -> None:
        self._age = max(self._age, age)

    def start_aging(self) -> None:
        self._leading_since = time.monotonic()

    def want_mark(self) -> None:
        """Make the next commit a place to cut at."""
        self.last_mark = self.last_mark._replace(age=0)

    def find(self, call_id: str) -> LedgerCall | None:
        """The call is good until the next `await`."""
        call = self.calls.get(call_id)
        if call is not None and call.outcome is None:
            return call
        entry = self._entry_of(call_id)
        return entry.call if entry else None

    def find_key(self, key: bytes) -> LedgerCall | None:
        """The call that took this key or business id last."""
        for position in [new.position] if (new := self._new_keys.get(key)) else self.index.holders(key):
            if (entry := self.entry(position)) and key in entry.keys:
                return entry.call
        return None

    def find_refusal(self, call_id: str) -> Refused | None:
        entry = self._entry_of(call_id)
        return entry.refusal if entry else None

    def find_withdrawn(self, app: str, request_id: str) -> Withdrawn | None:
        name = withdrawn_name(app, request_id)
        if name in self._new_withdrawn:
            return self._new_withdrawn[name]
        body = self.index.fact(name)
        return msgspec.json.decode(body, type=Withdrawn) if body else None

    def recall(self, key: bytes) -> Memo | None:
        """What was last remembered under this key, unless its time is over."""
        row = self._new_memos.get(key) or self.index.memo(key)
        return Memo(key=key, until=row.until, value=msgspec.Raw(row.value)) if row and row.until > self.age else None

    def is_gone(self, key: bytes) -> bool:
        """Whether this key or business id belonged to a call that has been erased or pruned, and must not run again."""
        return self.recall(keys.gone(key)) is not None

    def is_final(self, call: LedgerCall) -> bool:
        """It is done, and that is stored. So even a leader that has been deposed is right about it."""
        return call.done_at is not None and call.last <= self.stored_position

    def input_of(self, call: Call) -> msgspec.Raw:
        """What the tool gets: the caller's input, unless an approver changed it."""
        if call.edited_input is not None:
            return call.edited_input
        if call.accepted.input is not NULL:
            return call.accepted.input
        _, accepted = next(self.records_of(call.position))
        assert isinstance(accepted, Accepted)
        return accepted.input

    def records_of(self, call: int, after: int = 0) -> Iterator[tuple[int, AnyCallRecord]]:
        """The records of the call at a position that come after another, with their positions. They are read lazily."""
        caught_up = False
        while not caught_up:
            indexed = self.index.position
            for position, _, record in self.index.records(call, after):
                after = position
                if position not in self._dropping:
                    yield position, record
            caught_up = indexed == self.index.position
        entry = self._entries.get(call)
        yield from [(position, record) for position, _, record, _ in entry.pending if position > after] if entry else ()

    def entry(self, position: int) -> Entry | None:
        """The call or refusal that began at this position, if it is kept. It is good until the next `await`."""
        entry = self._entries.get(position) or self._load(position)
        return entry if entry and entry.base >= self.facts.cut and position not in self._dropping else None

    def _entry_of(self, call_id: str) -> Entry | None:
        call = self.calls.get(call_id)
        entry = self.entry(call.position if call else keys.position_of(call_id) or 0)
        return entry if entry and entry.first.call_id == call_id else None

    def _load(self, position: int) -> Entry | None:
        if position in self._dropping or (place := self.index.place(position)) is None:
            return None
        entry = None
        for at, record in self.records_of(position):
            if entry is None:
                assert isinstance(record, Accepted | Refused)
                entry = Entry.of(position, record)
            if "call.unknown" in entry.take(at, record):
                entry.queued_at = None
        assert entry is not None
        entry.carried, entry.done = place
        if entry.call and entry.call.active:
            entry.call.size = self.index.size_of(position)
        self._keep(entry)
        return entry

    def _keep(self, entry: Entry) -> None:
        self._entries[entry.position] = entry
        self._cached.add(entry)
        if entry.call:
            self.calls[entry.first.call_id] = entry.call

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

    @property
    def backlog(self) -> int:
        """How much the index has yet to be given, counted in small calls."""
        return (self._bytes - self._flushed_bytes) // 1000

    async def flush(self) -> None:
        """Bring the index up to the journal, and let go of what it then holds."""
        wanted = self.bookmark.sequence
        async with self.writing:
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
        left = _PACKED_AT_ONCE
        for entry, (standing, count) in changes.calls.items():
            rows.add(entry, standing, entry.pending[: count - entry.indexed])
            # While an index is built, the journal is better read later, when the thread is writing.
            if self.index.has_names and not (left := left - 1):
                await anyio.sleep(0)
                left = _PACKED_AT_ONCE + self.backlog // 32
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

    def _let_go(self) -> None:
        indexed = self.index.position
        for entry in [each for each in self._cached if each.touched <= indexed]:
            if not entry.done and entry.call and entry.call.active:
                self._settle(entry)
                _slim(entry.call)
                self.sleepers.add(entry.call)
            else:
                self._forget(entry)

    def _settle(self, entry: Entry) -> None:
        self._cached.discard(entry)
        for key in entry.keys:
            if self._new_keys.get(key) is entry:
                del self._new_keys[key]

    def _forget(self, entry: Entry) -> None:
        self._settle(entry)
        del self._entries[entry.position]
        self.calls.pop(entry.first.call_id, None)


def _slim(call: LedgerCall) -> None:
    """A small input is copied, as it would keep alive all that it was decoded from."""
    if (given := call.accepted.input) is not NULL:
        kept = NULL if len(given) > _KEPT_INPUT_BYTES else given.copy()
        if kept is not given:
            call.accepted = replace(call.accepted, input=kept)
