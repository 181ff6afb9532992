"""Gathering a model's streamed text before it is stored. Its caller still gets each piece at once.

A piece is a word or two, so a record for each would take many times the room of the text.
"""

import time
from dataclasses import dataclass, field

import msgspec

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.wire import BadMessage, Decoder, Part, encode

_GATHER_SECONDS = 2.0
_GATHER_BYTES = 8 * 1024


class _Piece(Part, frozen=True, kw_only=True):
    text: str


_decode_piece: Decoder[_Piece] = Decoder(_Piece)


@dataclass(slots=True)
class _Gathered:
    since: float
    texts: list[str] = field(default_factory=list)
    size: int = 0


class StreamedText:
    def __init__(self) -> None:
        self._gathered: dict[LedgerCall, _Gathered] = {}

    def add(self, call: LedgerCall, data: msgspec.Raw) -> list[msgspec.Raw]:
        """Take in a model's progress, and return what to store now. The first piece is stored at once."""
        try:
            text = _decode_piece(bytes(data)).text
        except BadMessage:
            # A restart, or the adapter's own progress.
            return [*self.take(call), data]
        now, gathered = time.monotonic(), self._gathered.get(call)
        if gathered and now - gathered.since < _GATHER_SECONDS and gathered.size + len(data) <= _GATHER_BYTES:
            gathered.texts.append(text)
            gathered.size += len(data)
            return []
        due = self.take(call) if gathered else [data]
        self._gathered[call] = _Gathered(now, [text], len(data)) if gathered else _Gathered(now)
        return due

    def take(self, call: LedgerCall) -> list[msgspec.Raw]:
        """What has not been stored yet. The call is forgotten."""
        gathered = self._gathered.pop(call, None)
        return [msgspec.Raw(encode(_Piece(text="".join(gathered.texts))))] if gathered and gathered.texts else []
