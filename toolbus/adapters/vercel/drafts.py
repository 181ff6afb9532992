"""The words of a response that a model is still writing. They travel as the progress of its call."""

from collections import deque
from typing import NoReturn

import anyio
import msgspec

from toolbus.adapters.vercel.model import Kind, Words
from toolbus_actors.runtime.tasks import Signal
from toolbus_actors.worker.context import Context

# Each piece is a record in the journal. At this pace and size the bus thins none out.
_PAUSE = 0.1
_MAX_CHARS = 2000


class Piece(msgspec.Struct):
    """`text` stands at `offset` in the response's part number `place`."""

    attempt: int
    place: int
    kind: Kind
    offset: int
    text: str


class DraftSender:
    """Gathers what a model says, and sends it a few times a second."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # By the model's index of a part: its place, and its length so far.
        self._parts: dict[int, tuple[int, int]] = {}
        self._unsent: deque[Piece] = deque()
        self._said = Signal()

    async def say(self, text: str, kind: Kind = "text", index: int = 0) -> None:
        place, length = self._parts.get(index, (len(self._parts), 0))
        self._parts[index] = (place, length + len(text))
        text = text.encode(errors="replace").decode()
        if self._unsent and self._unsent[-1].place == place:
            self._unsent[-1].text += text
        else:
            self._unsent.append(Piece(self._context.attempt, place, kind, length, text))
        self._said.set()

    async def run(self) -> NoReturn:
        while True:
            await self._said.wait()
            while self._unsent:
                piece = self._unsent.popleft()
                if rest := piece.text[_MAX_CHARS:]:
                    self._unsent.appendleft(msgspec.structs.replace(piece, offset=piece.offset + _MAX_CHARS, text=rest))
                    piece.text = piece.text[:_MAX_CHARS]
                self._context.progress(piece)
                if piece.text:
                    await anyio.sleep(_PAUSE)


class Draft:
    """Puts the pieces together. After one that was lost it shows no more, and the stored response has the rest."""

    def __init__(self, call_id: str) -> None:
        self.call_id = call_id
        self.attempt = 0
        self.words: list[Words] = []

    def add(self, piece: Piece) -> None:
        if piece.attempt > self.attempt:
            self.attempt, self.words = piece.attempt, []
        if piece.attempt < self.attempt or piece.place > len(self.words):
            return
        if piece.place == len(self.words):
            self.words.append(Words("", piece.kind))
        so_far = self.words[piece.place]
        if piece.offset == len(so_far.text):
            self.words[piece.place] = Words(so_far.text + piece.text, so_far.kind)
