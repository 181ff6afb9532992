"""The names that a call is found by."""

import hashlib
import os
import re

from toolbus_contracts.wire import encode

KEY_BYTES = 16
_CALL_ID = re.compile(r"([0-9a-f]{13,15})[0-9a-f]{8}")
_tails: list[str] = []


def _digest(*parts: str) -> bytes:
    # A JSON list keeps the parts apart whatever they hold.
    return hashlib.sha256(encode(parts)).digest()[:KEY_BYTES]


def identity(app: str, principal: str, session: str, tool: str, key: str) -> bytes:
    return _digest(app, principal, session, tool, key)


def business_id(app: str, once: str) -> bytes:
    return _digest(app, once)


def gone(key: bytes) -> bytes:
    """The key of the memo which says that this key or business id has been used by a call that is gone."""
    return b"G" + key


def _random_tail() -> str:
    """One request to the system serves many ids."""
    if not _tails:
        _tails.extend(os.urandom(4096).hex(" ", 4).split())
    return _tails.pop()


def new_call_id(position: int) -> str:
    """An id holds the position of the call's first record, so finding a call needs no index of ids."""
    return f"{position:013x}{_random_tail()}"


def position_of(call_id: str) -> int | None:
    found = _CALL_ID.fullmatch(call_id)
    return int(found[1], 16) if found else None
