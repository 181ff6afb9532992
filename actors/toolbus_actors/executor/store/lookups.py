"""The reading half of the ledger: finding calls, keys and memos. Active calls are in memory, the rest in the index."""

import time
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store.entries import Entry, LedgerCall
from toolbus_actors.executor.store.facts import Fact, Facts, withdrawn_name
from toolbus_actors.executor.store.index import Index
from toolbus_actors.executor.store.sleepers import Sleepers
from toolbus_actors.executor.store.tables import MemoRow
from toolbus_contracts import keys
from toolbus_contracts.lifecycle.bus_records import (
    Memo,
    Withdrawn,
)
from toolbus_contracts.lifecycle.records import Accepted, AnyCallRecord, Refused
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import NULL, Decoder

_decode_fact: Decoder[Fact] = Decoder(Fact)

# Larger inputs wait in the index, so that a long queue costs little memory.
_KEPT_INPUT_BYTES = 512


class Lookups:
    def __init__(self, index: Index) -> None:
        self.index = index
        self.facts = Facts()
        # The active calls, and others that were used lately.
        self.calls: dict[str, LedgerCall] = {}
        self.sleepers = Sleepers()
        # The position of the last record that the journal has confirmed.
        self.stored_position = index.position
        self._age = index.age
        self._leading_since: float | None = None
        self._entries: dict[int, Entry] = {}
        # Those that are let go of, or made smaller, once the index has them.
        self._cached: set[Entry] = set()
        # What look-ups must see, although the index does not have it yet.
        self._new_keys: dict[bytes, Entry] = {}
        self._new_withdrawn: dict[str, Withdrawn] = {}
        self._new_memos: dict[bytes, MemoRow] = {}
        self._dropping: set[int] = set()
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

    def find(self, call_id: str) -> LedgerCall | None:
        """The call is good until the next `await`."""
        call = self.calls.get(call_id)
        if call is not None and call.outcome is None:
            return call
        entry = self._entry_of(call_id)
        return entry.call if entry else None

    def has_met(self, key: bytes, app: str, request_id: str) -> bool:
        """False if `find_key`, `is_gone` and `find_withdrawn` would all find nothing, as for most calls."""
        gone, withdrawn = keys.gone(key), withdrawn_name(app, request_id)
        return (
            key in self._new_keys
            or gone in self._new_memos
            or withdrawn in self._new_withdrawn
            or self.index.may_know(key, gone, withdrawn)
        )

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
        """It is done, and that is stored."""
        return call.done_at is not None and call.last <= self.stored_position

    def has_succeeded_for_good(self, call: LedgerCall) -> bool:
        return call.state == "succeeded" and self.is_final(call)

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
