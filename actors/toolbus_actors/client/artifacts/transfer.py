"""Chunks on their way to and from the store: a window of them at a time, each sent again until it is answered."""

import hashlib
import itertools
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import anyio
import anyio.lowlevel
from msgspec.structs import replace

from toolbus_actors.client.artifacts.source import Source, sniff
from toolbus_actors.runtime.link import Exchange, Link, decode_done, rejection
from toolbus_actors.runtime.tasks import Signal, task_group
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


class _Waiting(NamedTuple):
    request: bytes
    exchange: Exchange
    closing: ExitStack


class _Window:
    """Grows while the network keeps up, and shrinks so that on a slow one pings and calls still get through."""

    def __init__(self, door: Door, recover: Callable[[], Awaitable[None]]) -> None:
        self._door = door
        self._recover = recover
        self._waiting: dict[int, _Waiting] = {}
        self._numbers = itertools.count()
        self._size, self._answers, self._since = 2, 0, time.monotonic()
        self.subject = subject(door.peer)
        # The store shares its room between senders.
        self.allowed = _MAX_WINDOW

    @property
    def size(self) -> int:
        return min(self._size, self.allowed)

    async def exchange(self, requests: deque[bytes], load: int, use: Callable[[int, bytes], bool]) -> None:
        """Send each request, also one that is added meanwhile, until `use` takes an answer to it.

        Requests are numbered from the window's first on. `load` is the size of the chunks that travel, either way.
        """
        turns = self._door.turns
        turn = turns.small if load < _SMALL_BYTES else turns.large
        wait, began, heard_at = _FIRST_WAIT, time.monotonic(), 0.0
        try:
            while requests or self._waiting:
                async with turn:
                    heard_at = heard_at or max(began, turns.answered_at)
                    answered_at, silent = await self._take_turn(requests, turn, wait, use)
                heard_at = answered_at or heard_at
                if not self._waiting:
                    wait, began, heard_at = _FIRST_WAIT, time.monotonic(), 0.0
                    continue
                if time.monotonic() >= heard_at + self._door.patience:
                    raise self._door.unavailable()
                wait = min(wait * 2, _LONGEST_WAIT) if silent else wait
                await anyio.sleep(_PAUSE)
                await self._recover()
        finally:
            while self._waiting:
                self._waiting.popitem()[1].closing.close()

    async def _take_turn(
        self, requests: deque[bytes], turn: anyio.Semaphore, wait: float, use: Callable[[int, bytes], bool]
    ) -> tuple[float, bool]:
        """Returns when the last answer was taken, if any was, and whether one did not come."""
        for each in self._waiting.values():
            each.exchange.send(self.subject, each.request)
        due = deque(self._waiting or self._fill(requests))
        answered_at, silent = 0.0, False
        while due:
            number = due.popleft()
            exchange = self._waiting[number].exchange
            answer = await exchange.receive(0 if silent else wait)
            silent = silent or answer is None
            while answer is not None and not use(number, answer):
                answer = await exchange.receive(0)
            if answer is not None:
                self._waiting.pop(number).closing.close()
                answered_at = self._door.turns.answered_at = time.monotonic()
                self._resize()
                # The window slides, so that the store is never idle, unless one has failed or the turn is wanted.
                if len(due) == len(self._waiting) and turn.value:
                    due += self._fill(requests)
        return answered_at, silent

    def _fill(self, requests: deque[bytes]) -> list[int]:
        added: list[int] = []
        while requests and len(self._waiting) < self.size:
            closing = ExitStack()
            exchange = closing.enter_context(self._door.link.exchange(self._door.peer))
            added.append(next(self._numbers))
            each = self._waiting[added[-1]] = _Waiting(requests.popleft(), exchange, closing)
            exchange.send(self.subject, each.request)
        return added

    def _resize(self) -> None:
        self._answers += 1
        if self._answers >= self.size:
            took, self._since, self._answers = time.monotonic() - self._since, time.monotonic(), 0
            self._size = min(self.size * 2, _MAX_WINDOW) if took < _QUICK else max(self.size - 1 - int(took), 1)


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
    digest, size, ended, stored = hashlib.sha256(), 0, False, 0
    ready: deque[bytes] = deque()
    prepared, answered = Signal(), Signal()
    found: list[Artifact] = []

    async def prepare() -> None:
        """The next window is read and hashed while this one is on its way."""
        nonlocal size, ended, media_type
        while not ended:
            while chunk_count(size) - stored >= 2 * window.size:
                await answered.wait()
            chunk = await source.chunk()
            ended = len(chunk) < CHUNK_BYTES
            media_type = media_type or sniff(bytes(chunk), source.name)
            if chunk:
                ready.append(b"\n".join((encode(PutChunk(upload=token, index=size // CHUNK_BYTES)), chunk)))
                digest.update(chunk)
                size += len(chunk)
            prepared.set()
            await anyio.lowlevel.checkpoint()

    async def send() -> None:
        while ready or not ended:
            await (window.exchange(ready, len(ready[0]), use) if ready else prepared.wait())

    def use(_number: int, data: bytes) -> bool:
        nonlocal stored
        answer = _decode_progress(data)
        if isinstance(answer, Rejected):
            raise rejection(answer)
        if isinstance(answer, ArtifactFound):
            found.append(answer.artifact)
        elif isinstance(answer, ChunkStored):
            window.allowed, stored = answer.window, stored + 1
            answered.set()
            if on_progress:
                on_progress(min(stored * CHUNK_BYTES, size))
        return not isinstance(answer, Retry)

    try:
        await open_upload(opening)
        async with task_group() as tasks:
            tasks.start_soon(send)
            await prepare()
        assert media_type is not None
        finish = FinishUpload(
            principal=door.principal,
            run=door.run,
            upload=token,
            media_type=media_type,
            size=size,
            sha256=digest.hexdigest(),
        )
        await window.exchange(deque([encode(finish)]), 0, use)
        return found[0]
    except BaseException:
        # Only to free the room sooner: the store removes a silent upload by itself.
        with anyio.move_on_after(1, shield=True), suppress(ToolbusError):
            await door.ask(AbortUpload(principal=door.principal, run=door.run, upload=token), decode_done)
        raise


async def download(door: Door, artifact: Artifact) -> AsyncGenerator[bytes, None]:
    async def check_it_is_there() -> None:
        await door.describe(artifact.id)

    def whole(index: int, data: bytes) -> bool:
        if data and len(data) != min(CHUNK_BYTES, artifact.size - index * CHUNK_BYTES):
            raise ArtifactDamaged(f"A stored chunk of {artifact.id} has the wrong size.")
        chunks[index] = data
        return bool(data)

    window = _Window(door, check_it_is_there)
    chunks: dict[int, bytes] = {}
    first, count = 0, chunk_count(artifact.size)
    while first < count:
        indexes = range(first, min(first + window.size, count))
        requests = (ReadChunk(principal=door.principal, run=door.run, id=artifact.id, index=each) for each in indexes)
        await window.exchange(deque(map(encode, requests)), artifact.size - first * CHUNK_BYTES, whole)
        for index in indexes:
            yield chunks.pop(index)
        first = indexes.stop
