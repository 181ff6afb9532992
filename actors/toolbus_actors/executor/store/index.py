"""The index: this executor's copy of the journal in SQLite, so that finding a key costs no round trip and no memory.

It is only a cache. It holds nothing that is not stored in the journal, and is rebuilt from there when in doubt.
"""

import fcntl
import itertools
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolbus_actors.executor.store import activity
from toolbus_actors.executor.store.journal import Bookmark
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.keys import KEY_BYTES
from toolbus_contracts.lifecycle.records import FORMAT

log = logging.getLogger("toolbus.executor")

# An index of another layout is thrown away, so changing the tables needs only a new number.
_LAYOUT = 4
_TABLES = """
CREATE TABLE calls (
    position INTEGER PRIMARY KEY, call_id TEXT, app TEXT, principal TEXT, session TEXT, tool TEXT, key TEXT,
    state TEXT, created_at REAL, finished_at REAL, code TEXT, approver TEXT, attempts INTEGER, refused INTEGER,
    active INTEGER, done_at REAL, base INTEGER, last INTEGER, keys BLOB, parent TEXT
);
CREATE INDEX calls_by_app ON calls (app);
CREATE INDEX calls_by_principal ON calls (principal);
CREATE INDEX calls_by_session ON calls (session);
CREATE INDEX calls_by_tool ON calls (tool);
CREATE INDEX calls_by_state ON calls (state) WHERE state != 'succeeded';
CREATE INDEX calls_by_parent ON calls (parent) WHERE parent IS NOT NULL;
CREATE INDEX calls_active ON calls (active) WHERE active;
CREATE TABLE records (position INTEGER PRIMARY KEY, call INTEGER, at REAL, events TEXT, note BLOB, body BLOB);
CREATE INDEX records_by_call ON records (call);
CREATE INDEX records_set_aside ON records (note) WHERE events = 'set-aside';
CREATE TABLE keys (key BLOB PRIMARY KEY, call INTEGER, position INTEGER) WITHOUT ROWID;
CREATE TABLE named (artifact TEXT, call INTEGER, PRIMARY KEY (artifact, call)) WITHOUT ROWID;
CREATE INDEX named_by_call ON named (call);
CREATE TABLE facts (name TEXT PRIMARY KEY, position INTEGER, at REAL, body BLOB) WITHOUT ROWID;
CREATE TABLE marks (position INTEGER PRIMARY KEY, sequence INTEGER, at REAL);
CREATE TABLE bookmark (sequence INTEGER, digest BLOB, position INTEGER);
INSERT INTO bookmark VALUES (0, x'', 0);
"""
_SWEEP_ROWS = 500

Row = tuple[Any, ...]


@dataclass(slots=True)
class Changes:
    """Rows for the tables above. `position` is that of the last record that they cover."""

    calls: dict[int, Row] = field(default_factory=dict)
    records: list[Row] = field(default_factory=list)
    keys: list[Row] = field(default_factory=list)
    named: list[Row] = field(default_factory=list)
    facts: list[Row] = field(default_factory=list)
    marks: list[Row] = field(default_factory=list)
    position: int = 0

    def extend(self, later: "Changes") -> None:
        self.calls.update(later.calls)
        self.records += later.records
        self.keys += later.keys
        self.named += later.named
        self.facts += later.facts
        self.marks += later.marks
        self.position = later.position


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            log.warning("Rebuilding the index %s: %s.", path, error)
            self.wipe()

    def _open(self) -> None:
        # It holds inputs and outputs. SQLite gives its side files the same mode.
        self.path.touch(0o600)
        self.db = sqlite3.connect(self.path)
        # With the index of a newer toolbus, an older one would never read the commits that it must refuse.
        version = FORMAT * 1000 + _LAYOUT
        found = self.db.execute("PRAGMA user_version").fetchone()[0]
        if found not in (0, version):
            raise sqlite3.DatabaseError("another version of toolbus made it")
        # NORMAL may lose the latest writes in a power cut, but never keeps a part of one.
        self.db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA cache_size=-16000;"
            "PRAGMA wal_autocheckpoint=30000; PRAGMA journal_size_limit=67108864;"
        )
        if not found:
            self.db.executescript(f"BEGIN; {_TABLES} {activity.TABLES} PRAGMA user_version={version}; COMMIT;")
        sequence, digest, self.position = self.db.execute("SELECT * FROM bookmark").fetchone()
        self.bookmark = Bookmark(sequence, digest)

    def wipe(self) -> None:
        self.db.close()
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)
        self._open()

    def look_up(self, query: str, value: object) -> Row | None:
        """Taking the file's lock costs more than such a query, so it is kept until `end_lookups`."""
        if not self.db.in_transaction:
            self.db.execute("BEGIN")
        row: Row | None = self.db.execute(query, (value,)).fetchone()
        return row

    def end_lookups(self) -> None:
        self.db.commit()

    def write(self, changes: Changes, bookmark: Bookmark) -> None:
        with self.db as db:
            db.executemany(f"INSERT OR REPLACE INTO calls VALUES ({','.join('?' * 20)})", changes.calls.values())
            db.executemany("INSERT OR REPLACE INTO records VALUES (?,?,?,?,?,?)", changes.records)
            # A carried call comes later in the journal than a newer call that took over its business id.
            db.executemany(
                "INSERT INTO keys VALUES (?,?,?) ON CONFLICT DO UPDATE"
                " SET call=excluded.call, position=excluded.position WHERE excluded.position > position",
                changes.keys,
            )
            db.executemany("INSERT OR IGNORE INTO named VALUES (?,?)", changes.named)
            db.executemany("INSERT OR REPLACE INTO facts VALUES (?,?,?,?)", changes.facts)
            db.executemany("INSERT OR REPLACE INTO marks VALUES (?,?,?)", changes.marks)
            activity.count_new(db, self.position)
            db.execute("UPDATE bookmark SET sequence=?, digest=?, position=?", (*bookmark, changes.position))
        self.bookmark, self.position = bookmark, changes.position

    def sweep(self, before: float, position: int) -> bool:
        """Delete some of what has been pruned. Returns whether there is more."""
        with self.db as db:
            gone = db.execute(
                "SELECT position, keys FROM calls WHERE position < ? AND done_at < ? LIMIT ?",
                (position, before, _SWEEP_ROWS),
            ).fetchall()
            db.executemany("DELETE FROM calls WHERE position=?", [(call,) for call, _ in gone])
            db.executemany("DELETE FROM named WHERE call=?", [(call,) for call, _ in gone])
            db.executemany("DELETE FROM records WHERE call=?", [(call,) for call, _ in gone])
            db.executemany(
                "DELETE FROM keys WHERE key=? AND call=?",
                [(keys[at : at + KEY_BYTES], call) for call, keys in gone for at in range(0, len(keys), KEY_BYTES)],
            )
            # Those of a call that was gone before they were written, or before the index was rebuilt.
            db.execute(
                "DELETE FROM records INDEXED BY records_set_aside WHERE events = 'set-aside' AND position < ?"
                " AND NOT EXISTS (SELECT 1 FROM calls WHERE calls.position = call)",
                (position,),
            )
            db.execute("DELETE FROM marks WHERE position < ?", (position,))
            db.execute("DELETE FROM facts WHERE name GLOB 'withdrawn *' AND at < ?", (before,))
        return len(gone) == _SWEEP_ROWS

    def checkpoint(self) -> None:
        """Waits for the disk, so run it in a thread."""
        with closing(sqlite3.connect(self.path)) as db:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """A consistent view for a query in another thread."""
        with closing(sqlite3.connect(self.path)) as db:
            db.execute("BEGIN")
            yield db


@contextmanager
def open_index(folder: Path) -> Iterator[Index]:
    """Take the first index in the folder that no other executor is using."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for slot in itertools.count():
            lock = os.open(folder / f"{slot}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lock)
    except OSError as error:
        raise ConfigError(
            f"The executor cannot keep its index in {folder}: {error.strerror}. Set TOOLBUS_DIR."
        ) from None
    try:
        index = Index(folder / f"{slot}.sqlite")
        try:
            yield index
        finally:
            index.db.close()
    finally:
        os.close(lock)
