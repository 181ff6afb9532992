"""The index's tables, and their rows.

A call is one narrow row in `calls`, which lists and keys are found by, and its records, compressed, in `parts`. Where
there is no value a column holds 0 or '': they take no room, and Python hands them to SQLite faster than None.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import zstandard
from msgspec.structs import replace

from toolbus_actors.executor.store.compression import compress, decompress
from toolbus_contracts.lifecycle.records import Aliased, AnyCallRecord, Opening
from toolbus_contracts.wire import encode

# An index of another layout is thrown away, so changing the tables needs only a new number.
LAYOUT = 8
TABLES = """
CREATE TABLE calls (
    position INTEGER PRIMARY KEY, app TEXT, principal TEXT, session TEXT, tool TEXT, key TEXT, once TEXT,
    once_text TEXT, lane TEXT, folded TEXT, created_at REAL, parent TEXT, after INTEGER,
    principal_hash INTEGER, session_hash INTEGER, key_hash INTEGER, once_hash INTEGER,
    state TEXT, finished_at REAL, code TEXT, approver TEXT, attempts INTEGER, expires_at REAL, active INTEGER,
    holds_once INTEGER, erasing INTEGER, done REAL, carried INTEGER, span INTEGER
);
CREATE INDEX calls_by_state ON calls (state) WHERE state != 'succeeded';
CREATE INDEX calls_by_parent ON calls (parent) WHERE parent != '';
CREATE INDEX calls_by_after ON calls (after) WHERE after != 0;
CREATE INDEX calls_by_expiry ON calls (expires_at) WHERE state = 'awaiting-approval';
CREATE INDEX calls_active ON calls (active) WHERE active;
CREATE INDEX calls_erasing ON calls (erasing) WHERE erasing;
CREATE INDEX calls_by_carried ON calls (carried) WHERE carried != 0;
CREATE INDEX calls_carried_by_done ON calls (done) WHERE carried != 0;

-- A call's first part has the call's own position, and 0 for `call`.
CREATE TABLE parts (position INTEGER PRIMARY KEY, call INTEGER, span INTEGER, body BLOB);
CREATE INDEX parts_by_call ON parts (call) WHERE call != 0;

CREATE TABLE aliases (position INTEGER PRIMARY KEY, call INTEGER, key_hash INTEGER, principal TEXT);
CREATE INDEX aliases_by_key ON aliases (key_hash);
CREATE INDEX aliases_by_call ON aliases (call);
CREATE INDEX aliases_by_principal ON aliases (principal);

CREATE TABLE named (artifact TEXT, call INTEGER, PRIMARY KEY (artifact, call)) WITHOUT ROWID;
CREATE INDEX named_by_call ON named (call);

CREATE TABLE deliveries (
    worker TEXT, handler TEXT, event_id INTEGER, call_id TEXT, call INTEGER, event TEXT, status TEXT, since REAL,
    PRIMARY KEY (worker, handler, event_id)
) WITHOUT ROWID;
CREATE INDEX deliveries_by_call ON deliveries (call);
CREATE INDEX deliveries_by_status ON deliveries (worker, handler, status);

CREATE TRIGGER call_goes_whole AFTER DELETE ON calls BEGIN
    DELETE FROM parts WHERE position = old.position;
    DELETE FROM parts WHERE call = old.position AND call != 0;
    DELETE FROM aliases WHERE call = old.position;
    DELETE FROM named WHERE call = old.position;
    DELETE FROM deliveries WHERE call = old.position;
END;

CREATE TABLE facts (name TEXT PRIMARY KEY, position INTEGER, age REAL, body BLOB) WITHOUT ROWID;
CREATE TABLE memos (key BLOB PRIMARY KEY, position INTEGER, until REAL, value BLOB) WITHOUT ROWID;
CREATE INDEX memos_by_position ON memos (position);
CREATE TABLE marks (position INTEGER PRIMARY KEY, sequence INTEGER, age REAL, bytes_before INTEGER);
CREATE TABLE bookmark (sequence INTEGER, digest BLOB, position INTEGER, age REAL, generation INT, scrubbed INT);
INSERT INTO bookmark VALUES (0, x'', 0, 1, 0, 0);
"""

# Reading the journal needs none of these, and making them at the end is many times faster than row by row.
NAME_INDEXES = {
    "calls_by_key": "(key_hash) WHERE key_hash != 0",
    "calls_by_once": "(once_hash) WHERE once_hash != 0",
    "calls_by_app": "(app)",
    "calls_by_principal": "(principal_hash)",
    "calls_by_session": "(session_hash)",
    "calls_by_tool": "(tool)",
}

# A part's last record is at most this far from its first, so the events after a cursor are in the parts near it.
MAX_SPAN = 2048
_PART_BYTES = 64 * 1024


class Identity(msgspec.Struct, gc=False):
    """The columns of `calls` that its first record fixes."""

    position: int
    app: str
    principal: str
    session: str
    tool: str
    key: str
    once: str
    # The business id and the lane as a person writes them.
    once_text: str
    lane: str
    # The names above in one letter case, if any is not ASCII, which is all that SQLite can fold.
    folded: str
    created_at: float
    parent: str
    after: int
    principal_hash: int
    session_hash: int
    key_hash: int
    once_hash: int


class Standing(msgspec.Struct, gc=False):
    """The columns of `calls` that change."""

    state: str
    finished_at: float
    code: str
    approver: str
    attempts: int
    expires_at: float
    active: int
    holds_once: int
    erasing: int
    # The bus's age when the call was done, which its retention counts from.
    done: float
    # The position of its latest copy in the journal.
    carried: int
    # From its first record to its last.
    span: int


class PartRow(msgspec.Struct, gc=False):
    position: int
    call: int
    span: int
    body: bytes


class AliasRow(NamedTuple):
    position: int
    call: int
    key_hash: int
    principal: str


class DeliveryRow(NamedTuple):
    """An event that a handler has failed on. `since` is the bus's age when it got its status."""

    worker: str
    handler: str
    event_id: int
    call_id: str
    call: int
    event: str
    status: str
    since: float


class FactRow(NamedTuple):
    name: str
    position: int
    age: float
    body: bytes


class MemoRow(NamedTuple):
    key: bytes
    position: int
    until: float
    value: bytes


class Mark(NamedTuple):
    """The start of a commit, where pruning can cut the journal. Bytes are counted before compression."""

    position: int
    sequence: int
    age: float
    bytes_before: int


# A record that is not in the index yet: its position, the types of its events, itself, and itself as JSON.
UnindexedRecord = tuple[int, tuple[str, ...], AnyCallRecord, msgspec.Raw]

_decode_part = msgspec.json.Decoder(list[tuple[int, str, AnyCallRecord]]).decode


def name_hash(name: str) -> int:
    """What an index holds in place of a long name. Names may share one, so a query compares the name too."""
    return zlib.crc32(name.encode()) >> 1


def key_hash(key: bytes) -> int:
    """The same for a key. It is never 0."""
    return int.from_bytes(key[:6], signed=True) or 1


def split_into_parts(pending: list[UnindexedRecord]) -> list[list[UnindexedRecord]]:
    """An alias is a part of its own, because it is erased with its own principal."""
    parts: list[list[UnindexedRecord]] = []
    room = reach = -1
    for each in pending:
        alone = type(each[2]) is Aliased
        if room < 0 or alone or each[0] > reach:
            parts.append([])
            room, reach = _PART_BYTES, each[0] + MAX_SPAN
        parts[-1].append(each)
        room = -1 if alone else room - len(each[3])
    return parts


def pack(call: int, part: Sequence[UnindexedRecord]) -> tuple[PartRow, bytes]:
    """The row, and its JSON before compression. What `calls` holds of the first record is left out."""
    start, events, first, _ = part[0]
    items: list[object] = [(position - start, " ".join(events), body) for position, events, _, body in part]
    if start == call:
        items[0] = (0, " ".join(events), replace(first, app="", principal="", session="", tool="", key=""))
    plain = encode(items)
    return PartRow(start, 0 if start == call else call, part[-1][0] - start, compress(plain)), plain


def unpack(position: int, body: bytes) -> list[tuple[int, str, AnyCallRecord]]:
    """Each record with its position and the types of its events. A first record lacks its names."""
    try:
        return [(position + offset, events, record) for offset, events, record in _decode_part(decompress(body))]
    except (zstandard.ZstdError, msgspec.DecodeError) as error:
        raise sqlite3.DatabaseError(f"a record cannot be read: {error}") from None


def read_records(db: sqlite3.Connection, call: int, after: int = 0) -> Iterator[tuple[int, str, AnyCallRecord]]:
    """A call's records after a position, a few at a time. No query is open while the caller has one."""
    if after < call + MAX_SPAN:
        row = db.execute(
            "SELECT body, app, principal, session, tool, key FROM calls JOIN parts USING (position) WHERE position = ?",
            (call,),
        ).fetchone()
        if row is None:
            return
        body, app, principal, session, tool, key = row
        (_, events, first), *others = unpack(call, body)
        assert isinstance(first, Opening)
        first = replace(first, app=app, principal=principal, session=session, tool=tool, key=key)
        yield from (each for each in [(call, events, first), *others] if each[0] > after)
    start = after - MAX_SPAN
    while rows := db.execute(
        "SELECT position, body FROM parts WHERE call = ? AND call != 0 AND position > ? AND position + span > ?"
        " ORDER BY position LIMIT 16",
        (call, start, after),
    ).fetchall():
        for start, body in rows:
            yield from (each for each in unpack(start, body) if each[0] > after)
