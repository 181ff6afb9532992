"""Chunks on their way to and from the store: a window of them at a time, each sent again until it is answered."""

import hashlib
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from toolbus_actors.client.artifacts.source import Source, sniff
from toolbus_actors.runtime.link import Link, decode_done, rejection
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.artifacts import (
    CHUNK_BYTES,
    AbortUpload,
    Artifact,
    ArtifactDamaged,
    ArtifactFound,
    ChunkStored,
    DescribeArtifact,
    FinishUpload,
    OpenUpload,
    PutChunk,
    ReadChunk,
    UploadOpened,
    chunk_count,
    subject,
)
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, ToolbusError
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder, Message, encode

T = TypeVar("T")
# Called with the number of bytes moved so far.
OnBytes = Callable[[int], None]

_decode_opened: Decoder[UploadOpened] = Decoder(UploadOpened | Rejected | Retry)
_decode_found: Decoder[ArtifactFound] = Decoder(ArtifactFound | Rejected | Retry)
_decode_stored: Decoder[ChunkStored] = Decoder(ChunkStored)
_decode_progress: Decoder[Message] = Decoder(ChunkStored | ArtifactFound | Rejected | Retry)

_MAX_WINDOW = 8
_WINDOWS_PER_LINK = 4
_SMALL_REQUESTS_PER_LINK = 32
_SMALL_BYTES = 64 * 1024
_QUICK = 0.25
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 8.0
_PAUSE = 0.05


class _Turns:
    """NATS drops a connection that has too much waiting for it, so all transfers on a link take turns."""

    def __init__(self) -> None:
        self.large = anyio.Semaphore(_WINDOWS_PER_LINK)
        self.small = anyio.Semaphore(_SMALL_REQUESTS_PER_LINK)
        self.answered_at = 0.0


_turns: WeakKeyDictionary[Link, _Turns] = WeakKeyDictionary()


class Door(NamedTuple):
    """The way to the store, and on whose behalf it is used."""

    link: Link
    peer: Peer
    patience: float
    principal: str | None
    run: str | None

    @property
    def turns(self) -> _Turns:
        if self.link not in _turns:
            _turns[self.link] = _Turns()
        return _turns[self.link]

    def unavailable(self) -> BusUnavailable:
        return BusUnavailable(
            f"The artifact store has not answered for {self.patience:g} s. Is it, or the executor, down?"
        )

    async def ask(self, request: Message, decode: Decoder[T]) -> T:
        asked = time.monotonic()
        try:
            async with self.turns.small:
                # Waiting for a turn counts only while nobody gets an answer.
                left = max(asked, self.turns.answered_at) + self.patience - time.monotonic()
                answer = await self.link.ask(self.peer, subject(self.peer), request, decode, left)
                self.turns.answered_at = time.monotonic()
                return answer
        except BusUnavailable:
            raise self.unavailable() from None

    async def describe(self, id: str) -> Artifact:
        request = DescribeArtifact(principal=self.principal, run=self.run, id=id)
        return (await self.ask(request, _decode_found)).artifact


class _Window:
    """Grows while the network keeps up, and shrinks so that on a slow one pings and calls still get through."""

    def __init__(self, door: Door, recover: Callable[[], Awaitable[None]]) -> None:
        self._door = door
        self._recover = recover
        self._since = time.monotonic()
        self.subject = subject(door.peer)
        self.size = 2

    async def exchange(self, requests: Sequence[bytes], load: int, usable: Callable[[int, bytes], bool]) -> list[bytes]:
        """The usable answer to each request. `load` is the size of the chunks that travel, one way or the other."""
        link, peer = self._door.link, self._door.peer
        turn = self._door.turns.small if load < _SMALL_BYTES else self._door.turns.large
        answers: dict[int, bytes] = {}
        wait, began, heard_at = _FIRST_WAIT, time.monotonic(), 0.0
        with ExitStack() as stack:
            waiting = {number: stack.enter_context(link.exchange(peer)) for number in range(len(requests))}
            while True:
                silent = False
                async with turn:
                    heard_at = heard_at or max(began, self._door.turns.answered_at)
                    for number, exchange in waiting.items():
                        exchange.send(self.subject, requests[number])
                    for number, exchange in list(waiting.items()):
                        answer = await exchange.receive(0 if silent else wait)
                        silent = silent or answer is None
                        while answer is not None and not usable(number, answer):
                            answer = await exchange.receive(0)
                        if answer is not None:
                            answers[number] = answer
                            del waiting[number]
                            heard_at = self._door.turns.answered_at = time.monotonic()
                if not waiting:
                    break
                if time.monotonic() >= heard_at + self._door.patience:
                    raise self._door.unavailable()
                wait = min(wait * 2, _LONGEST_WAIT) if silent else wait
                await anyio.sleep(_PAUSE)
                await self._recover()
        took, self._since = time.monotonic() - self._since, time.monotonic()
        self.size = min(self.size * 2, _MAX_WINDOW) if took < _QUICK else max(self.size - 1 - int(took), 1)
        return [answers[number] for number in range(len(requests))]


def _taken(_number: int, data: bytes) -> bool:
    answer = _decode_progress(data)
    if isinstance(answer, Rejected):
        raise rejection(answer)
    return not isinstance(answer, Retry)


async def upload(door: Door, source: Source, media_type: str | None, on_progress: OnBytes | None) -> Artifact:
    token = os.urandom(16).hex()
    opening = OpenUpload(principal=door.principal, run=door.run, upload=token, size=source.size)

    async def open_upload(request: OpenUpload) -> None:
        window.subject = subject(door.peer, (await door.ask(request, _decode_opened)).store)

    async def take_up_again() -> None:
        request = replace(opening, again=True)
        # The same copy if it lives, as another must first read all that was stored.
        try:
            await door.link.ask(door.peer, window.subject, request, _decode_opened, _FIRST_WAIT)
        except BusUnavailable:
            await open_upload(request)

    window = _Window(door, take_up_again)
    digest, size, ended = hashlib.sha256(), 0, False

    async def prepare() -> list[bytes]:
        nonlocal size, ended, media_type
        requests: list[bytes] = []
        while len(requests) < window.size and not ended:
            chunk = await source.chunk()
            ended = len(chunk) < CHUNK_BYTES
            media_type = media_type or sniff(bytes(chunk), source.name)
            if chunk:
                requests.append(b"\n".join((encode(PutChunk(upload=token, index=size // CHUNK_BYTES)), chunk)))
                digest.update(chunk)
                size += len(chunk)
            await anyio.lowlevel.checkpoint()
        return requests

    async def send(requests: list[bytes], total: int) -> None:
        for answer in await window.exchange(requests, sum(map(len, requests)), _taken):
            window.size = min(window.size, _decode_stored(answer).window)
        if on_progress:
            on_progress(total)

    try:
        await open_upload(opening)
        requests = await prepare()
        while requests:
            # The next window is read and hashed while this one is on its way.
            async with task_group() as tasks:
                tasks.start_soon(send, requests, size)
                requests = await prepare()
        assert media_type is not None
        finish = FinishUpload(
            principal=door.principal,
            run=door.run,
            upload=token,
            media_type=media_type,
            size=size,
            sha256=digest.hexdigest(),
        )
        [answer] = await window.exchange([encode(finish)], 0, _taken)
        return _decode_found(answer).artifact
    except BaseException:
        # Only to free the room sooner: the store removes a silent upload by itself.
        with anyio.move_on_after(1, shield=True), suppress(ToolbusError):
            await door.ask(AbortUpload(principal=door.principal, run=door.run, upload=token), decode_done)
        raise


async def download(door: Door, artifact: Artifact) -> AsyncGenerator[bytes, None]:
    async def check_it_is_there() -> None:
        await door.describe(artifact.id)

    def whole(number: int, data: bytes) -> bool:
        if data and len(data) != min(CHUNK_BYTES, artifact.size - (first + number) * CHUNK_BYTES):
            raise ArtifactDamaged(f"A stored chunk of {artifact.id} has the wrong size.")
        return bool(data)

    window = _Window(door, check_it_is_there)
    first, count = 0, chunk_count(artifact.size)
    while first < count:
        requests = [
            encode(ReadChunk(principal=door.principal, run=door.run, id=artifact.id, index=index))
            for index in range(first, min(first + window.size, count))
        ]
        for chunk in await window.exchange(requests, artifact.size - first * CHUNK_BYTES, whole):
            yield chunk
        first += len(requests)
