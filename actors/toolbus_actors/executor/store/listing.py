"""Lists of calls: choosing an index for the filters, and making each line."""

import re
import sqlite3
from collections.abc import Iterable
from typing import Any, NamedTuple

from toolbus_actors.executor.store.tables import name_hash, unpack
from toolbus_contracts.lifecycle.records import Accepted
from toolbus_contracts.queries import GLIMPSE_CHARS, CallPage, CallSummary, ListCalls
from toolbus_contracts.wire import in_batches

# Past this many matches, reading all calls in order is quicker than going by an index.
_RARE_BELOW = 50_000
_SEARCHED = ("principal", "session", "tool", "key", "once_text", "lane", "folded")
_ALWAYS = ("app", "principal", "session", "tool", "key", "state", "created_at", "attempts")
_IF_ANY = ("finished_at", "code", "approver", "parent", "lane")


class _Way(NamedTuple):
    """An index, and the condition with which SQLite uses it."""

    index_name: str
    condition: str
    value: object


def _ways(request: ListCalls) -> Iterable[_Way]:
    if request.parent is not None:
        yield _Way("calls_by_parent", "parent = ? AND parent != ''", request.parent)
    if request.session is not None:
        yield _Way("calls_by_session", "session_hash = ?", name_hash(request.session))
    if request.principal is not None:
        yield _Way("calls_by_principal", "principal_hash = ?", name_hash(request.principal))
    if request.state not in (None, "succeeded"):
        yield _Way("calls_by_state", "state = ? AND state != 'succeeded'", request.state)
    if request.tool is not None:
        yield _Way("calls_by_tool", "tool = ?", request.tool)
    if request.app is not None:
        yield _Way("calls_by_app", "app = ?", request.app)


def _filters(request: ListCalls) -> tuple[list[str], list[object]]:
    columns = ("app", "principal", "session", "tool", "state", "parent", "lane")
    given: dict[str, object] = {f"{column} = ?": getattr(request, column) for column in columns}
    given |= {"once_text = ?": request.once, "created_at >= ?": request.since, "created_at < ?": request.until}
    conditions = [condition for condition, value in given.items() if value is not None]
    values = [value for value in given.values() if value is not None]
    # A NUL would end the pattern.
    for word in dict.fromkeys((request.search or "").casefold().replace("\0", " ").split()):
        escaped = re.sub(r"[%_\\]", r"\\\g<0>", word)
        # A search that finds nothing reads every call, so it pays to leave out ESCAPE and empty names.
        like = "LIKE ?" if escaped == word else r"LIKE ? ESCAPE '\'"
        tests = (
            f"{column} {like}" if column in _ALWAYS else f"{column} != '' AND {column} {like}" for column in _SEARCHED
        )
        conditions.append(f"({' OR '.join(tests)})")
        values += [f"%{escaped}%"] * len(_SEARCHED)
    return conditions, values


def _is_rare(db: sqlite3.Connection, way: _Way) -> bool:
    query = f"SELECT 1 FROM calls INDEXED BY {way.index_name} WHERE {way.condition} LIMIT 1 OFFSET ?"
    return db.execute(query, (way.value, _RARE_BELOW)).fetchone() is None


def _matches(db: sqlite3.Connection, request: ListCalls) -> list[int]:
    conditions, values = _filters(request)
    if request.order == "expiry":
        source, order = "INDEXED BY calls_by_expiry", "expires_at, position"
        before = int(request.before or 0)
        (expiry,) = db.execute("SELECT expires_at FROM calls WHERE position = ?", (before,)).fetchone() or (0,)
        conditions += ["state = 'awaiting-approval'", "(expires_at, position) > (?, ?)"]
        values += [expiry, before]
    else:
        # SQLite has no statistics here to choose an index by.
        ways = list(_ways(request))
        way = ways[0] if len(ways) == len(conditions) == 1 else next((way for way in ways if _is_rare(db, way)), None)
        source, order = f"INDEXED BY {way.index_name}" if way else "NOT INDEXED", "position DESC"
        conditions += ["position < ?", *([way.condition] if way else [])]
        values += [int(request.before or 2**62), *([way.value] if way else [])]
    query = f"SELECT position FROM calls {source} WHERE {' AND '.join(conditions)} ORDER BY {order} LIMIT ?"
    return [position for (position,) in db.execute(query, (*values, request.limit))]


def summary_of(db: sqlite3.Connection, position: int) -> CallSummary | None:
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    query = "SELECT calls.*, body FROM calls JOIN parts USING (position) WHERE position = ?"
    if (row := cursor.execute(query, (position,)).fetchone()) is None:
        return None
    _, _, first = unpack(position, row["body"])[0]
    columns: dict[str, Any] = {name: row[name] for name in _ALWAYS} | {name: row[name] or None for name in _IF_ANY}
    return CallSummary(
        cursor=str(position),
        call_id=first.call_id,
        **columns,
        once=row["once_text"] or None,
        refused=not isinstance(first, Accepted),
        expires_at=row["expires_at"] if row["approver"] else None,
        glimpse=_glimpse(memoryview(first.input)) if isinstance(first, Accepted) else None,
    )


def _glimpse(input: memoryview) -> str:
    text = bytes(input[: 4 * GLIMPSE_CHARS + 4]).decode(errors="ignore")
    return text if len(text) <= GLIMPSE_CHARS else f"{text[: GLIMPSE_CHARS - 1]}…"


def list_calls(db: sqlite3.Connection, request: ListCalls) -> CallPage:
    pages = in_batches(filter(None, (summary_of(db, position) for position in _matches(db, request))))
    calls = next(pages, [])
    return CallPage(calls=calls, more=len(calls) == request.limit or next(pages, None) is not None)
