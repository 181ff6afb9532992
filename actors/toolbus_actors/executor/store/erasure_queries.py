"""Finding what belongs to a principal."""

import sqlite3

from toolbus_actors.executor.store.tables import name_hash, unpack

_PAGE = 200


def calls_of(db: sqlite3.Connection, app: str, principal: str, before: int) -> list[int]:
    """The positions of the next page of calls and refusals, newest first."""
    rows = db.execute(
        "SELECT position FROM calls INDEXED BY calls_by_principal"
        " WHERE principal_hash = ? AND principal = ? AND app = ? AND position < ? ORDER BY position DESC LIMIT ?",
        (name_hash(principal), principal, app, before, _PAGE),
    )
    return [position for (position,) in rows]


def aliases_of(db: sqlite3.Connection, app: str, principal: str) -> list[tuple[int, int]]:
    """Where the principal met another's call through a business id: that call's position, and the alias's."""
    return db.execute(
        "SELECT call, aliases.position FROM aliases CROSS JOIN calls ON calls.position = call"
        " WHERE aliases.principal = ?1 AND calls.principal != ?1 AND app = ?2",
        (principal, app),
    ).fetchall()


def being_erased(db: sqlite3.Connection) -> list[int]:
    return [position for (position,) in db.execute("SELECT position FROM calls WHERE erasing")]


def family_of(db: sqlite3.Connection, call: int) -> tuple[list[int], list[str], list[str]]:
    """The call and all below it, newest first, their ids, and the artifacts that they name."""
    family, ids, artifacts = [call], list[str](), set[str]()
    for position in family:
        for (body,) in db.execute("SELECT body FROM parts WHERE position = ?", (position,)).fetchall():
            call_id = unpack(position, body)[0][2].call_id
            ids.append(call_id)
            children = db.execute("SELECT position FROM calls WHERE parent = ? AND parent != ''", (call_id,))
            family += [child for (child,) in children]
        artifacts.update(name for (name,) in db.execute("SELECT artifact FROM named WHERE call = ?", (position,)))
    return sorted(family, reverse=True), ids, sorted(artifacts)
