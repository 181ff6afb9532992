"""Keeping one message or call from ending term after term.

A bug that a message sets off ends the term, and the message is then sent again, as it got no answer. If it ends a new
term too, it counts as lost for a while. Its sender is told nothing, since an earlier copy may have had its effect.
A call whose start or timer does the same stays as it is for that while.
"""

import logging
import sqlite3
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TypeVarTuple

from toolbus_contracts import subjects
from toolbus_contracts.core import Command, Routed
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import BadMessage, Decoder

log = logging.getLogger("toolbus.executor")

Arguments = TypeVarTuple("Arguments")

_decode_routed: Decoder[Routed] = Decoder(Routed)
_decode_command: Decoder[Command] = Decoder(Command)

# A message that always fails does so this early in a term. One that is sent all the time may fail twice by chance.
_NEW_FOR = 30.0
_BARRED_FOR = 600.0


def name_of(subject: str, data: bytes | None) -> Hashable:
    """What all sends of a message have in common."""
    with suppress(BadMessage):
        if data and subject == subjects.ACCEPT:
            routed = _decode_routed(data)
            call = routed.request
            return hash((routed.app, call.principal, call.session, call.tool, call.key, routed.fingerprint))
        if data and subject == subjects.COMMAND:
            command = _decode_command(data)
            return hash((command.role, command.name, bytes(command.request)))
    return hash((subject, data))


def name_of_call(call: Call) -> Hashable:
    """Not its id: if the failure comes before the call is stored, it is accepted anew under another."""
    first = call.accepted
    return first.app, first.principal, first.session, first.tool, first.key, first.fingerprint


class Quarantine:
    """It outlasts terms. A name is that of a message, a call, or one of the things that a worker sends in batches."""

    def __init__(self) -> None:
        # The subject and the data of the message that was last given to a handler.
        self.handling: tuple[str, bytes | None] = ("", None)
        # Each with the time, on the monotonic clock, at which it is forgotten.
        self._suspects: dict[Hashable, float] = {}
        self._barred: dict[Hashable, float] = {}
        # None once something has been blamed in this term.
        self._began: float | None = None

    def begin_term(self) -> None:
        self._began = time.monotonic()

    def bars(self, name: Hashable) -> bool:
        return name in self._barred and time.monotonic() < self._barred[name]

    def bars_call(self, call: Call) -> bool:
        return bool(self._barred) and self.bars(name_of_call(call))

    def admits(self, subject: str, data: bytes | None) -> bool:
        """If so, the message becomes the one that is being handled."""
        if self._barred:
            self._barred = _current(self._barred)
            if self.bars(name_of(subject, data)):
                return False
        self.handling = (subject, data)
        return True

    def attempt(self, name: Hashable, work: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """For one thing of a batch, which the others should not be barred with."""
        try:
            work(*arguments)
        except Exception as error:
            self.blame(name, error)
            raise

    def blame(self, name: Hashable, error: Exception) -> None:
        """Only a term's first failure counts, as later ones may follow from it. Nor is the index a message's fault."""
        began, self._began, now = self._began, None, time.monotonic()
        if began is None or type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError):
            return
        self._suspects = _current(self._suspects)
        if name in self._suspects and now - began < _NEW_FOR:
            log.error("The executor has failed twice on one message or call, and ignores it for %d s.", _BARRED_FOR)
            self._barred[name] = now + _BARRED_FOR
        self._suspects[name] = now + _BARRED_FOR


def _current(names: dict[Hashable, float]) -> dict[Hashable, float]:
    now = time.monotonic()
    return {name: until for name, until in names.items() if until > now}
