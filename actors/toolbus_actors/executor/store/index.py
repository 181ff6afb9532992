"""The index: this executor's copy of the journal in SQLite, so that finding a key costs no round trip and no memory.

It holds exactly the calls that are kept, and nothing that the journal has not taken. So it can always be built again.
"""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import msgspec

from toolbus_actors.executor.store import activity
from toolbus_actors.executor.store.changes import Changes
from toolbus_actors.executor.store.entries import CallRows
from toolbus_actors.executor.store.index_files import Slot, delete_index, delete_unused, inodes_of
from toolbus_actors.executor.store.journal import Bookmark
from toolbus_actors.executor.store.sql import execute_rows
from toolbus_actors.executor.store.tables import (
    LAYOUT,
    NAME_INDEXES,
    TABLES,
    Mark,
    MemoRow,
    Standing,
    key_hash,
    read_records,
)
from toolbus_contracts.lifecycle.records import FORMAT, AnyCallRecord

log = logging.getLogger("toolbus.executor")

# When a call was to expire stays on its row, as a list by expiry may go on from a call that has been answered since.
_UPDATE_STANDING = ", ".join(
    "expires_at = iif(excluded.expires_at, excluded.expires_at, expires_at)"
    if column == "expires_at"
    else f"{column} = excluded.{column}"
    for column in Standing.__struct_fields__
)
_HOLDERS = (
    "SELECT position, position FROM calls WHERE key_hash = ?1 AND key_hash != 0"
    " UNION ALL SELECT position, position FROM calls WHERE once_hash = ?1 AND once_hash != 0"
    " UNION ALL SELECT position, call FROM aliases WHERE key_hash = ?1"
)
_ANY_TRACE = (
    f"{_HOLDERS} UNION ALL SELECT 0, 0 FROM memos WHERE key = ?2 UNION ALL SELECT 0, 0 FROM facts WHERE name = ?3"
)


class Whereabouts(NamedTuple):
    """What the index knows about a call that its records do not say."""

    carried: int
    done: float


class Index:
    """The look-ups are for the event loop. What writes is for a thread, one at a time."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self.path = slot, slot.take()
        # Connections that no query is using. Opening one costs more than most queries.
        self._spare: list[sqlite3.Connection] = []
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            log.warning("Rebuilding the index %s: %s.", self.path, error)
            self.wipe()

    def _open(self) -> None:
        # It holds inputs and outputs. SQLite gives its side files the same mode.
        self.path.touch(0o600)
        self._writing = db = self._connect()
        self._reading = self._connect()
        # With the index of a newer toolbus, an older one would never read the commits that it must refuse.
        version = FORMAT * 1000 + LAYOUT
        found = db.execute("PRAGMA user_version").fetchone()[0]
        if found not in (0, version):
            raise sqlite3.DatabaseError("another version of toolbus made it")
        # NORMAL may lose the latest writes in a power cut, but never keeps a part of one.
        db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA cache_size=-16000; PRAGMA secure_delete=OFF;"
            "PRAGMA wal_autocheckpoint=30000; PRAGMA journal_size_limit=16777216;"
        )
        if not found:
            db.executescript(f"BEGIN; {TABLES} {activity.TABLES} PRAGMA user_version={version}; COMMIT;")
        made = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
        # Whether calls can be found by their names and keys. A new index gets that once it has read the journal.
        self.has_names = made >= NAME_INDEXES.keys()
        row = db.execute("SELECT sequence, digest, position, age, generation, scrubbed FROM bookmark").fetchone()
        self.bookmark = Bookmark(*row[:2])
        self.position: int = row[2]
        self.age: float = row[3]
        # Of the journal that it was built from.
        self.generation: int = row[4]
        # No trace is left in the file of what was erased up to this position.
        self.scrubbed: int = row[5]
        self._files = inodes_of(self.path)

    def _connect(self) -> sqlite3.Connection:
        # If the file has been deleted, this must fail instead of creating an empty one.
        address = f"{self.path.absolute().as_uri()}?mode=rw"
        return sqlite3.connect(address, uri=True, check_same_thread=False, cached_statements=256)

    @property
    def is_deleted(self) -> bool:
        """Whether somebody has removed one of its files. The connections that are open still have all of it."""
        return inodes_of(self.path) != self._files

    def save_again(self) -> Path:
        """Copy a deleted index into a new file, for `reopen`."""
        path = self._slot.take()
        delete_index(path)
        copy = path.with_suffix(".new")
        delete_index(copy)
        copy.touch(0o600)
        with closing(sqlite3.connect(copy)) as db:
            self._writing.backup(db)
        return copy

    def reopen(self, copy: Path) -> None:
        self.close()
        self.path = copy.replace(copy.with_suffix(".sqlite"))
        self._open()

    def close(self) -> None:
        spare, self._spare = self._spare, []
        for db in (*spare, self._reading, self._writing):
            db.close()

    def wipe(self) -> None:
        self.close()
        self.path = self._slot.take()
        delete_index(self.path)
        self._open()

    def set_generation(self, generation: int) -> None:
        if generation != self.generation:
            with self._writing as db:
                db.execute("UPDATE bookmark SET generation = ?", (generation,))
            self.generation = generation

    def _lookups(self) -> sqlite3.Connection:
        """Taking the file's lock costs more than a look-up, so it is kept until `end_lookups`."""
        if not self._reading.in_transaction:
            self._reading.execute("BEGIN")
        return self._reading

    def end_lookups(self) -> None:
        """Later look-ups see what has been written by now."""
        self._reading.commit()

    def place(self, call: int) -> Whereabouts | None:
        row = self._lookups().execute("SELECT carried, done FROM calls WHERE position = ?", (call,)).fetchone()
        return row and Whereabouts(*row)

    def records(self, call: int, after: int = 0) -> Iterator[tuple[int, str, AnyCallRecord]]:
        return read_records(self._lookups(), call, after)

    def holders(self, key: bytes) -> list[int]:
        """The calls that may have this key, the latest to take it first."""
        rows = self._lookups().execute(_HOLDERS, (key_hash(key),)).fetchall()
        return [call for _, call in sorted(rows, reverse=True)[:8]]

    def may_know(self, key: bytes, memo: bytes, fact: str) -> bool:
        """False if `holders`, `memo` and `fact` would all find nothing. One query is faster than those three."""
        return self._lookups().execute(_ANY_TRACE, (key_hash(key), memo, fact)).fetchone() is not None

    def size_of(self, call: int) -> int:
        """The bytes of a call's records, compressed."""
        query = "SELECT total(length(body)) FROM parts WHERE position = ?1 OR (call = ?1 AND call != 0)"
        return int(self._lookups().execute(query, (call,)).fetchone()[0])

    def active_calls(self) -> list[int]:
        return [call for (call,) in self._lookups().execute("SELECT position FROM calls WHERE active")]

    def fact(self, name: str) -> bytes | None:
        row = self._lookups().execute("SELECT body FROM facts WHERE name = ?", (name,)).fetchone()
        return bytes(row[0]) if row else None

    def lasting_facts(self) -> list[tuple[int, bytes]]:
        """All but withdrawals, with their positions, in order."""
        query = "SELECT position, body FROM facts WHERE name NOT GLOB 'withdrawn *' ORDER BY position"
        return self._lookups().execute(query).fetchall()

    def memo(self, key: bytes) -> MemoRow | None:
        row = self._lookups().execute("SELECT * FROM memos WHERE key = ?", (key,)).fetchone()
        return row and MemoRow(*row)

    def memos_between(self, after: MemoRow | None, position: int, limit: int) -> list[MemoRow]:
        """Memos that were last written before a position, going on from an earlier page."""
        rows = self._lookups().execute(
            "SELECT * FROM memos WHERE (position, key) > (?, ?) AND position < ? ORDER BY position, key LIMIT ?",
            (after.position if after else 0, after.key if after else b"", position, limit),
        )
        return [MemoRow(*row) for row in rows]

    def last_mark(self) -> Mark:
        row = self._lookups().execute("SELECT * FROM marks ORDER BY position DESC LIMIT 1").fetchone()
        return Mark(*row) if row else Mark(0, 0, 0, 0)

    def write(self, changes: Changes, rows: CallRows, bookmark: Bookmark) -> None:
        with self._writing as db:
            # SQLite fills its pages only with rows that come in order.
            calls, parts = (sorted(each, key=itemgetter(0)) for each in (rows.calls, rows.parts))
            execute_rows(db, f"INSERT INTO calls VALUES {{}} ON CONFLICT DO UPDATE SET {_UPDATE_STANDING}", calls)
            execute_rows(db, "INSERT OR REPLACE INTO parts VALUES {}", parts)
            execute_rows(db, "INSERT OR REPLACE INTO aliases VALUES {}", rows.aliases)
            execute_rows(db, "INSERT OR IGNORE INTO named VALUES {}", rows.named)
            execute_rows(db, "INSERT OR REPLACE INTO deliveries VALUES {}", changes.deliveries)
            execute_rows(db, "INSERT OR REPLACE INTO facts VALUES {}", changes.facts)
            # A limit's busy count is written in every commit.
            latest = {memo.key: memo for memo in changes.memos}
            execute_rows(db, "INSERT OR REPLACE INTO memos VALUES {}", list(latest.values()))
            execute_rows(db, "INSERT OR REPLACE INTO marks VALUES {}", changes.marks)
            activity.count(db, changes.endings if self.has_names else activity.as_coarse_as_shown(changes.endings))
            if changes.dropped:
                dropped = (msgspec.json.encode(changes.dropped).decode(),)
                for table in ("calls", "aliases", "parts"):
                    db.execute(f"DELETE FROM {table} WHERE position IN (SELECT value FROM json_each(?))", dropped)
            for start, end in changes.cuts:
                _cut(db, start, end)
            if not self.position and changes.marks:
                # A new index has never held what was cut off before.
                self.scrubbed = changes.marks[0].position - 1
                db.execute("UPDATE bookmark SET scrubbed = ?", (self.scrubbed,))
            db.execute(
                "UPDATE bookmark SET sequence = ?, digest = ?, position = ?, age = ?",
                (*bookmark, changes.position, changes.age),
            )

    def index_names(self) -> None:
        for name, definition in NAME_INDEXES.items():
            self._writing.execute(f"CREATE INDEX IF NOT EXISTS {name} ON calls {definition}")
        self.has_names = True

    def checkpoint(self) -> None:
        self._writing.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def scrub(self, position: int) -> None:
        """Write the file anew, as deleted rows linger in its pages and its log. Call `end_lookups` meanwhile."""
        db = self._writing
        db.execute("VACUUM")
        (busy, _, _) = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if busy:
            raise sqlite3.OperationalError("a query is in the way")
        delete_unused(self.path.parent)
        with db:
            db.execute("UPDATE bookmark SET scrubbed = ?", (position,))
        self.scrubbed = position

    def compare(self, other: "Index") -> tuple[list[int], list[int]]:
        """The calls of which this index has later records than the other, and those that only the other has."""
        with closing(self._connect()) as db:
            db.execute("ATTACH ? AS other", (str(other.path),))
            ahead = db.execute(
                "SELECT position FROM main.calls AS own"
                " WHERE span > coalesce((SELECT span FROM other.calls WHERE position = own.position), -1) ORDER BY 1"
            ).fetchall()
            missing = db.execute("SELECT position FROM other.calls EXCEPT SELECT position FROM main.calls").fetchall()
        return [call for (call,) in ahead], [call for (call,) in missing]

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """A consistent view for a query in another thread."""
        spare = self._spare
        try:
            db = spare.pop()
        except IndexError:
            db = self._connect()
        try:
            db.execute("BEGIN")
            yield db
            db.rollback()
        except BaseException:
            db.close()
            raise
        if spare is self._spare:
            spare.append(db)
        else:
            db.close()


def _cut(db: sqlite3.Connection, start: int, end: int) -> None:
    """Delete what the journal no longer holds whole."""
    db.execute("DELETE FROM calls WHERE position >= ? AND position < ? AND carried = 0", (start, end))
    db.execute("DELETE FROM calls WHERE carried != 0 AND carried < ?", (end,))
    db.execute("DELETE FROM facts WHERE name GLOB 'withdrawn *' AND position < ?", (end,))
    db.execute("DELETE FROM memos WHERE position < ?", (end,))
    db.execute("DELETE FROM marks WHERE position < ?", (end,))


@contextmanager
def open_index(folder: Path) -> Iterator[Index]:
    """Take the first index in the folder that no other executor is using."""
    with closing(Slot(folder)) as slot, closing(Index(slot)) as index:
        yield index
