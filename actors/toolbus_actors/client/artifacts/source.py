"""Whatever a user hands to `put`, as chunks of one size with a media type."""

import codecs
import io
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import anyio.to_thread

from toolbus_contracts.artifacts import CHUNK_BYTES, MAX_MEDIA_TYPE_CHARS, MEDIA_TYPE

Data = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]

_SNIFFED_BYTES = 40 * 1024
_SURE_SIGNATURE = 4
_UNKNOWN = "application/octet-stream"
_ZIP = "application/zip"
# The names that browsers and model providers know.
_USUAL_NAMES = {"audio/wave": "audio/wav", "audio/x-wav": "audio/wav", "image/x-ms-bmp": "image/bmp"}
# Formats that may be all text. Any other match on a text is chance: "BMW sales" is no bitmap.
_TEXT_FORMATS = ("text/", "xml", "json", "pdf", "postscript", "rtf")


def is_media_type(text: str) -> bool:
    return len(text) <= MAX_MEDIA_TYPE_CHARS and MEDIA_TYPE.fullmatch(text) is not None


def checked_media_type(text: str) -> str:
    if not is_media_type(text):
        raise ValueError(f"{text[:80]!r} is not a media type such as 'image/png'.")
    kind, semicolon, parameters = text.partition(";")
    return kind.rstrip().lower() + semicolon + parameters


def _is_text(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return b"\0" not in head


def sniff(head: bytes, name: str | None = None) -> str:
    """The media type that the first bytes show. A file's name only tells apart texts, or formats that begin alike."""
    # Both load large tables.
    import mimetypes

    import puremagic

    head = head[:_SNIFFED_BYTES]
    if not head:
        return _UNKNOWN
    try:
        matches = puremagic.magic_string(head, name)
    except puremagic.PureError:
        matches = []
    named = mimetypes.guess_type(name or "")[0] or ""
    signed = [match for match in matches if match.byte_match and match.offset >= 0 and is_media_type(match.mime_type)]
    found = [_USUAL_NAMES.get(kind := match.mime_type.lower(), kind) for match in signed]
    if _is_text(head):
        return next((kind for kind in (named, *found) if any(sign in kind for sign in _TEXT_FORMATS)), "text/plain")
    if named.startswith("text/") and all(len(match.byte_match) < _SURE_SIGNATURE for match in signed):
        # Text in another encoding.
        return named
    if _ZIP in found and not any(match.extension == Path(name or "").suffix.lower() != "" for match in signed):
        # Office documents and many other formats are zip files, and begin alike.
        return _ZIP
    # An MP3 with no tag starts with a frame: eleven set bits, any version, and layer III. puremagic knows only some.
    if head[0] == 0xFF and head[1:2] and head[1] & 0xE6 == 0xE2:
        return "audio/mpeg"
    return found[0] if found else _UNKNOWN


def _view(piece: Any) -> memoryview:
    if not isinstance(piece, bytes | bytearray | memoryview):
        raise TypeError(f"An artifact is made of bytes, not {type(piece).__name__}. Encode text; open files with 'rb'.")
    return memoryview(piece).cast("B")


def _gather(pieces: Iterator[Any]) -> bytes | None:
    """A chunk's worth, so that small pieces do not each cost a trip to a thread."""
    gathered: list[bytes] = []
    size = 0
    for piece in pieces:
        # A copy, because a producer may fill the same buffer again.
        gathered.append(piece if isinstance(piece, bytes) else bytes(_view(piece)))
        size += len(gathered[-1])
        if size >= CHUNK_BYTES:
            break
    return b"".join(gathered) or None


async def _next_piece(pieces: AsyncIterator[Any]) -> memoryview | None:
    """Checked here, or a piece that is None would pass for the end."""
    try:
        return _view(await anext(pieces))
    except StopAsyncIteration:
        return None


def _blocks(file: Any) -> Iterator[Any]:
    while (block := file.read(CHUNK_BYTES)) != b"":
        yield block


class Source:
    def __init__(self, more: Callable[[], Awaitable[Any]], size: int = 0, name: str | None = None) -> None:
        """`more` gives the next piece, of any length, or None at the end. `size` is 0 when it is not known."""
        self._more = more
        self._rest = memoryview(b"")
        self._ended = False
        self.size = size
        self.name = name

    async def chunk(self) -> bytes | bytearray | memoryview:
        """A whole chunk, or at the end what is left."""
        chunk = bytearray()
        while len(chunk) < CHUNK_BYTES and not self._ended:
            if not self._rest:
                piece = await self._more()
                self._ended = piece is None
                self._rest = _view(b"" if piece is None else piece)
                del piece
            wanted = CHUNK_BYTES - len(chunk)
            part, self._rest = self._rest[:wanted], self._rest[wanted:]
            if len(part) == CHUNK_BYTES and isinstance(part.obj, bytes):
                return part
            chunk += part
            part.release()
            if not self._rest:
                # A view would keep the producer from resizing its buffer.
                self._rest = memoryview(b"")
        return chunk


def _in_thread(pieces: Iterable[Any]) -> Callable[[], Awaitable[bytes | None]]:
    return partial(anyio.to_thread.run_sync, _gather, iter(pieces), abandon_on_cancel=True)


@asynccontextmanager
async def open_source(data: Data) -> AsyncIterator[Source]:
    if isinstance(data, str | io.TextIOBase):
        raise TypeError("Text is never taken as a path or URL. Give `text.encode()`, a Path, or a file opened as 'rb'.")
    if isinstance(data, bytes | bytearray | memoryview):
        whole = [_view(data)]

        async def once() -> memoryview | None:
            return whole.pop() if whole else None

        yield Source(once, whole[0].nbytes)
    elif isinstance(data, os.PathLike):
        path = Path(data)
        with await anyio.to_thread.run_sync(lambda: path.open("rb", buffering=0)) as file:
            yield Source(_in_thread(_blocks(file)), os.fstat(file.fileno()).st_size, path.name)
    elif isinstance(data, AsyncIterable):
        yield Source(partial(_next_piece, aiter(data)))
    elif hasattr(data, "read"):
        name = getattr(data, "name", None)
        yield Source(_in_thread(_blocks(data)), name=os.path.basename(name) if isinstance(name, str) else None)
    else:
        yield Source(_in_thread(data))
