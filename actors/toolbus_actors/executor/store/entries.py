"""A call as the ledger holds it in memory, and the rows that it becomes in the index."""

import re
from typing import get_args

import msgspec
from msgspec.structs import astuple

from toolbus_actors.executor.store.tables import (
    AliasRow,
    Identity,
    Standing,
    UnindexedRecord,
    key_hash,
    name_hash,
    pack,
    split_into_parts,
)
from toolbus_contracts import keys
from toolbus_contracts.lifecycle.records import Accepted, Aliased, AnyCallRecord, EraseRequested, Refused, Remark
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.tools import SESSION, as_text

_ARTIFACT_ID = re.compile(rb"art_[0-9a-f]{32}")
# Each record passes here, and `isinstance` is slow to say no to a struct.
_REMARKS = frozenset(kind for kind in get_args(AnyCallRecord) if issubclass(kind, Remark))


class LedgerCall(Call, eq=False):
    """A call, with what the store knows about it."""

    # The position of its latest record.
    last: int = 0
    # Its principal has asked to be erased, so it goes when it ends.
    erasing: bool = False
    # About how many bytes it takes to write it again.
    size: int = 0
    # While sleepers.py keeps it packed: its largest fields, a hint of whose it is, and the set that it joins when read.
    packed: bytes | None = None
    principal_hint: int = 0
    unpacked: "set[LedgerCall] | None" = None


class Entry(msgspec.Struct, eq=False):
    """A call or a refusal, with where it lies in the journal and what the index still lacks of it."""

    position: int
    # It has one of these two.
    call: LedgerCall | None
    refusal: Refused | None
    # Its own key, then its business id if it has one, then the keys of its aliases.
    keys: list[bytes]
    carried: int = 0
    done: float = 0
    last: int = 0
    # The position of the latest record in the journal that touched it, which may be a copy.
    touched: int = 0
    # How many records the index has been given since the entry was loaded, and those that follow.
    indexed: int = 0
    pending: list[UnindexedRecord] = []
    # When it first joined the queue. None once its latency has been counted.
    queued_at: float | None = 0

    @classmethod
    def of(cls, position: int, first: Accepted | Refused) -> "Entry":
        """Give `take` each record, the first included."""
        if type(first) is not Accepted:
            assert isinstance(first, Refused)
            return cls(position, None, first, [])
        own = [keys.identity(first.app, first.principal, first.session, first.tool, first.key)]
        if first.once is not None:
            own.append(keys.business_id(first.app, first.once))
        return cls(position, LedgerCall(first, position), None, own)

    @property
    def first(self) -> Accepted | Refused:
        if self.call is not None:
            return self.call.accepted
        assert self.refusal is not None
        return self.refusal

    @property
    def base(self) -> int:
        """The journal holds the whole call from this position on."""
        return self.carried or self.position

    def key_of(self, alias: Aliased) -> bytes:
        return keys.identity(self.first.app, alias.principal, alias.session, self.first.tool, alias.key)

    def take(self, position: int, record: AnyCallRecord) -> tuple[str, ...]:
        """Take in the next record, and return the types of the events that it causes."""
        call = self.call
        if call is None:
            self.last = position
            return ("call.refused",) if record is self.refusal else ()
        if (kind := type(record)) in _REMARKS:
            call.erasing |= kind is EraseRequested
            events: tuple[str, ...] = ()
        else:
            events = call.apply(position, record)
            if type(record) is Aliased:
                self.keys.append(self.key_of(record))
            elif self.queued_at == 0 and "call.queued" in events:
                self.queued_at = record.at
        self.last = call.last = position
        return events

    def standing(self, age: float) -> Standing:
        """How it stands in a commit that is made at this age of the bus."""
        call, span = self.call, self.last - self.position
        if call is None:
            first = self.refusal
            assert first is not None
            self.done = self.done or age
            return Standing(first.state, first.at, first.error.code, "", 0, 0, 0, 0, 0, self.done, self.carried, span)
        outcome = call.outcome
        error = outcome.error if outcome else call.flow.pause.error if call.flow and call.flow.pause else None
        self.done = 0 if outcome is None or call.done_at is None else self.done or age
        return Standing(
            call.state,
            outcome.at if outcome else 0,
            error.code if error else "",
            call.approver or "",
            call.attempts,
            call.wait_ends if call.approver else 0,
            0 if self.done or not call.active else 1,
            1 if call.accepted.once is not None and not call.frees_business_id else 0,
            1 if call.erasing else 0,
            self.done,
            self.carried,
            span,
        )

    def identity(self) -> Identity:
        first = self.first
        principal, session, tool, key = first.principal, first.session, first.tool, first.key
        once, lane, after, own_hash, once_hash = "", "", 0, 0, 0
        if isinstance(first, Accepted):
            own_hash = key_hash(self.keys[0])
            if first.once is not None:
                once, once_hash = first.once, key_hash(self.keys[1])
            if first.lane is not None and first.lane != SESSION:
                lane = as_text(first.lane)
            if first.after is not None:
                after = keys.position_of(first.after) or 0
        once_text = as_text(once)
        names = f"{principal} {session} {tool} {key} {once_text} {lane}"
        return Identity(
            self.position,
            first.app,
            principal,
            session,
            tool,
            key,
            once,
            once_text,
            lane,
            "" if names.isascii() else names.casefold(),
            first.at,
            first.parent or "",
            after,
            name_hash(principal),
            name_hash(session),
            own_hash,
            once_hash,
        )


class CallRows:
    """The rows that some entries add to the index."""

    def __init__(self) -> None:
        self.calls: list[tuple[object, ...]] = []
        self.parts: list[tuple[object, ...]] = []
        self.aliases: list[AliasRow] = []
        self.named: list[tuple[str, int]] = []

    def add(self, entry: Entry, standing: Standing, pending: list[UnindexedRecord]) -> None:
        self.calls.append(astuple(entry.identity()) + astuple(standing))
        for part in split_into_parts(pending):
            row, plain = pack(entry.position, part)
            self.parts.append(astuple(row))
            if type(first := part[0][2]) is Aliased:
                hashed = key_hash(entry.key_of(first))
                self.aliases.append(AliasRow(row.position, entry.position, hashed, first.principal))
            if names := _ARTIFACT_ID.findall(plain):
                self.named += [(name.decode(), entry.position) for name in set(names)]
