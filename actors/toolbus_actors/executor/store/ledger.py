"""The ledger: the state that the records add up to. Active calls are in memory, and the rest in the index.

A leader applies each record as it decides on it, ahead of the journal. Only what the journal has taken reaches the
index, so a deposed leader just drops its ledger and opens a new one.
"""

import logging
import re
import sqlite3
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store.facts import Fact, Facts, withdrawn_name
from toolbus_actors.executor.store.index import Changes, Index, Row
from toolbus_actors.executor.store.journal import Bookmark
from toolbus_contracts import keys
from toolbus_contracts.events import EventNote, note_of
from toolbus_contracts.lifecycle.records import (
    Accepted,
    Aliased,
    AnyCallRecord,
    AnyRecord,
    CallRecord,
    Carried,
    Commit,
    Elected,
    Pruned,
    Refused,
    SetAside,
    Withdrawn,
)
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import NULL, Decoder, encode

log = logging.getLogger("toolbus.executor")

decode_record: Decoder[AnyRecord] = Decoder(AnyRecord)
decode_call_record: Decoder[AnyCallRecord] = Decoder(AnyCallRecord)
_decode_commit: Decoder[Commit] = Decoder(Commit)
_decode_fact: Decoder[Fact] = Decoder(Fact)

# Larger inputs wait in the index, so that a long queue costs little memory.
_KEPT_INPUT_BYTES = 512
# A mark is a place at which pruning can cut the journal.
MARK_EVERY = 0.5
_MARK_BYTES = 128 * 1024
_KEYED = (Accepted, Aliased)
_ARTIFACT_ID = re.compile(rb"art_[0-9a-f]{32}")


class LedgerCall(Call, eq=False):
    """A call, with where it lies in the journal."""

    # The record from which on the journal holds the whole call, and the latest one about it.
    base: int = 0
    last: int = 0
    keys: bytes = b""

    def row(self) -> Row:
        accepted, outcome = self.accepted, self.outcome
        return (
            *_row_start(self.position, accepted),
            self.state,
            accepted.at,
            outcome and outcome.at,
            outcome and outcome.error and outcome.error.code,
            self.approver,
            self.attempts,
            False,
            self.active,
            self.done_at,
            self.base,
            self.last,
            self.keys,
            accepted.parent,
        )


def _row_start(position: int, first: Accepted | Refused) -> Row:
    return (position, first.call_id, first.app, first.principal, first.session, first.tool, first.key)


class Ledger:
    def __init__(self, index: Index) -> None:
        self.index = index
        self.facts = Facts()
        self.calls: dict[str, LedgerCall] = {}
        self.position = index.position
        # How far the journal has confirmed.
        self.bookmark = index.bookmark
        self.stored_position = index.position
        # Of the latest Pruned record. The index may be swept only once it has that record.
        self.pruned_position = 0
        self.index_failing = False
        self._new_keys: dict[bytes, LedgerCall] = {}
        self._new_withdrawn: dict[str, Withdrawn] = {}
        self._changed: set[LedgerCall] = set()
        self._cached: set[LedgerCall] = set()
        self._unsealed = Changes()
        self._unflushed = Changes()
        self._marked_at = 0.0
        self._unmarked_bytes = 0
        for (body,) in index.db.execute("SELECT body FROM facts WHERE name NOT GLOB 'withdrawn *' ORDER BY position"):
            self.facts.apply(_decode_fact(body))
        for (position,) in index.db.execute("SELECT position FROM calls WHERE active").fetchall():
            if entry := self._load(position):
                self._slim(entry)

    def find(self, call_id: str) -> LedgerCall | None:
        """The entry is good until the next `await`."""
        entry = self.calls.get(call_id)
        if entry is None and (position := keys.position_of(call_id)):
            entry = self._load(position)
        return entry if entry and entry.id == call_id and not self._pruned(entry) else None

    def find_key(self, key: bytes) -> LedgerCall | None:
        if entry := self._new_keys.get(key):
            return entry
        row = self.index.look_up(
            "SELECT call_id FROM keys JOIN calls ON calls.position = keys.call WHERE keys.key=?", key
        )
        return self.find(row[0]) if row else None

    def find_refusal(self, call_id: str) -> Refused | None:
        self.flush()
        first = next(self.records_of(keys.position_of(call_id) or 0), (0, None))[1]
        return first if isinstance(first, Refused) and first.call_id == call_id else None

    def find_withdrawn(self, app: str, request_id: str) -> Withdrawn | None:
        name = withdrawn_name(app, request_id)
        if name in self._new_withdrawn:
            return self._new_withdrawn[name]
        row = self.index.look_up("SELECT body FROM facts WHERE name=?", name)
        return msgspec.json.decode(row[0], type=Withdrawn) if row else None

    def input_of(self, entry: LedgerCall) -> msgspec.Raw:
        if entry.accepted.input is not NULL:
            return entry.accepted.input
        (body,) = self.index.db.execute("SELECT body FROM records WHERE position=?", (entry.position,)).fetchone()
        return msgspec.json.decode(body, type=Accepted).input

    def records_of(self, position: int) -> Iterator[tuple[int, AnyCallRecord]]:
        """As far as the index has them."""
        rows = self.index.db.execute("SELECT position, body FROM records WHERE call=? ORDER BY position", (position,))
        return ((at, decode_call_record(body)) for at, body in rows.fetchall())

    def _pruned(self, entry: LedgerCall) -> bool:
        done_at, pruned = entry.done_at, self.facts.pruned
        return done_at is not None and done_at < pruned.before and entry.position < pruned.position

    def _load(self, position: int) -> LedgerCall | None:
        row = self.index.db.execute(
            "SELECT call_id, base, last, keys FROM calls WHERE position=? AND NOT refused", (position,)
        ).fetchone()
        if row is None or row[0] in self.calls:
            return row and self.calls[row[0]]
        records = list(self.records_of(position))
        accepted = records[0][1]
        assert isinstance(accepted, Accepted)
        entry = self.calls[row[0]] = LedgerCall(accepted, position, base=row[1], last=row[2], keys=row[3])
        for at, record in records:
            entry.apply(at, record)
        self._cached.add(entry)
        return entry

    def replay(self, commit: bytes, bookmark: Bookmark) -> None:
        """Take in a commit that was read from the journal."""
        decoded = _decode_commit(commit)
        for position, raw in enumerate(decoded.records, decoded.position):
            body = bytes(raw)
            self.apply(position, decode_record(body), body)
        self.stored(self.seal(), bookmark)

    def apply(self, position: int, record: AnyRecord, body: bytes) -> tuple[LedgerCall | None, tuple[str, ...]]:
        """Returns the call that the record is about, and the types of the events that it causes."""
        self.position = position
        if not self._unsealed.marks and (
            record.at > self._marked_at + MARK_EVERY or self._unmarked_bytes > _MARK_BYTES
        ):
            self._unsealed.marks.append((position, record.at))
            self._marked_at, self._unmarked_bytes = record.at, 0
        self._unmarked_bytes += len(body)
        if isinstance(record, CallRecord):
            return self._apply_to_call(position, record, body, base=position)
        if isinstance(record, Carried):
            self._apply_carried(position, record)
        elif not isinstance(record, Elected):
            name = self.facts.apply(record)
            self._unsealed.facts.append((name, position, record.at, body))
            if isinstance(record, Withdrawn):
                self._new_withdrawn[name] = record
            elif isinstance(record, Pruned):
                self.pruned_position = position
        return None, ()

    def _apply_to_call(
        self, position: int, record: AnyCallRecord, body: bytes, base: int
    ) -> tuple[LedgerCall | None, tuple[str, ...]]:
        rows = self._unsealed
        if isinstance(record, Refused):
            ending = (record.state, record.at, record.at, record.error.code, None, 0, True, False, record.at)
            rows.calls[position] = (*_row_start(position, record), *ending, position, position, b"", record.parent)
            rows.records.append((position, position, record.at, "call.refused", _stored(note_of(record)), body))
            return None, ("call.refused",)
        if isinstance(record, SetAside):
            # Not part of the call's state, and its event may be that of a refusal.
            owner = f"{record.worker} {record.handler}"
            rows.records.append((position, keys.position_of(record.call_id), record.at, "set-aside", owner, body))
            return None, ()
        if isinstance(record, Accepted):
            entry = self.calls[record.call_id] = LedgerCall(record, position, base=base)
            if record.once is not None:
                self._add_key(entry, keys.business_id(record.app, record.once), position)
        elif found := self.find(record.call_id):
            entry = found
        else:
            # Its beginning has been pruned. If the call is still kept, it comes again whole as Carried.
            return None, ()
        if isinstance(record, _KEYED):
            first = entry.accepted
            self._add_key(
                entry, keys.identity(first.app, record.principal, record.session, first.tool, record.key), position
            )
        events = entry.apply(position, record)
        entry.last = max(position, base)
        self._changed.add(entry)
        self._cached.add(entry)
        rows.records.append((position, entry.position, record.at, " ".join(events), _stored(note_of(record)), body))
        if b"art_" in body:
            rows.named += [(name.decode(), entry.position) for name in set(_ARTIFACT_ID.findall(body))]
        return entry, events

    def _apply_carried(self, position: int, carried: Carried) -> None:
        if entry := self.find(carried.records[0][1].call_id):
            entry.base = entry.last = position
            self._changed.add(entry)
            self._cached.add(entry)
        else:
            for original, record in carried.records:
                self._apply_to_call(original, record, encode(record), base=position)

    def _add_key(self, entry: LedgerCall, key: bytes, position: int) -> None:
        entry.keys += key
        self._new_keys[key] = entry
        self._unsealed.keys.append((key, entry.position, position))

    def seal(self) -> Changes:
        """The rows for the records applied since the last seal, which make one commit."""
        changes, self._unsealed = self._unsealed, Changes()
        for entry in self._changed:
            changes.calls[entry.position] = entry.row()
        self._changed.clear()
        changes.position = self.position
        return changes

    def stored(self, changes: Changes, bookmark: Bookmark) -> None:
        """The journal has taken the commit that these changes were sealed for."""
        changes.marks = [(position, self.bookmark.sequence + 1, at) for position, at in changes.marks]
        self._unflushed.extend(changes)
        self.bookmark, self.stored_position = bookmark, changes.position

    @property
    def unflushed(self) -> int:
        return len(self._unflushed.records)

    def flush(self) -> None:
        """Bring the index up to the journal, and let go of what it now holds."""
        self.index.end_lookups()
        changes = self._unflushed
        if self.bookmark != self.index.bookmark:
            try:
                self.index.write(changes, self.bookmark)
            except sqlite3.OperationalError as error:
                if not self.index_failing:
                    log.error("Cannot write the index, so new calls are refused: %s.", error)
                self.index_failing = True
                return
            self.index_failing = False
            self._unflushed = Changes()
            for key, call, _ in changes.keys:
                if (entry := self._new_keys.get(key)) and entry.position == call:
                    del self._new_keys[key]
            for name, *_ in changes.facts:
                self._new_withdrawn.pop(name, None)
        indexed = [entry for entry in self._cached if entry.last <= self.index.position]
        self._cached.difference_update(indexed)
        for entry in indexed:
            if entry.active:
                self._slim(entry)
            else:
                del self.calls[entry.id]

    @staticmethod
    def _slim(entry: LedgerCall) -> None:
        if len(entry.accepted.input) > _KEPT_INPUT_BYTES:
            entry.accepted = replace(entry.accepted, input=NULL)


def _stored(note: EventNote | None) -> bytes | None:
    return None if note is None else encode(note)
