"""The journal: one JetStream stream of commits. Every conditional write in toolbus is made here.

A commit is stored only if the stream ends where its writer believes. So of two executors that both think that they
lead, at most one gets anything stored, and nobody is told anything that is not stored.
"""

import hashlib
import logging
import re
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

import anyio

from toolbus_actors.executor.store.clock import Clock
from toolbus_actors.executor.store.compression import compress, decompress
from toolbus_actors.executor.store.labels import Labels
from toolbus_actors.runtime.jetstream import AFTER_IN_STREAM, JetStream, JetStreamRefused, Json, Unanswered
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.lifecycle.records import FORMAT
from toolbus_contracts.settings import GIB, Settings

log = logging.getLogger("toolbus.executor")

STREAM = "TOOLBUS_JOURNAL"
MIN_STORE_BYTES = 8 * 1024 * 1024
_DEFAULT_STORE_BYTES = 8 * GIB
# A commit is cut into frames that fit a message even in base64, which is how the server hands them back.
_FRAME_BYTES = 512 * 1024
_FRAME_HEAD = re.compile(rb"toolbus/(\d+) (?:(\d+)/(\d+)\n)?")
_STORED_OVERHEAD = 128
# Below this, handing a commit to a thread takes longer than compressing it.
_COMPRESSED_IN_THREAD = 256 * 1024
_SHRINK_TO, _FULL = 0.8, 0.95
_READ_AHEAD = 48
_PATIENCE = 1.0
_CATCH_UP_TRIES = 10


class Diverged(Exception):
    """The journal is not where this executor left it: another one wrote, or it was pruned or replaced."""


class Bookmark(NamedTuple):
    """A place in the journal. The digest tells it from the same place in a restored or new journal."""

    sequence: int = 0
    digest: bytes = b""


class StreamState(NamedTuple):
    first: int
    last: int


def _bookmark(sequence: int, frame: bytes) -> Bookmark:
    return Bookmark(sequence, hashlib.sha256(frame).digest())


class Journal:
    """Every method waits for as long as JetStream is away."""

    def __init__(self, link: Link, settings: Settings, subject: str = subjects.JOURNAL) -> None:
        self._jetstream = JetStream(link, _PATIENCE)
        self._subject = subject
        self._settings = settings
        # Its own, which tools that fill the shared pool cannot hold up.
        self._thread = anyio.CapacityLimiter(1)
        self.used_bytes = 0
        self.limit_bytes = 0
        self.replicated = False
        self.labels = Labels()
        self.clock = Clock()
        # The total that this executor has appended.
        self.written_bytes = 0

    async def open(self) -> None:
        """Create the stream if it is missing, and apply the settings that were given."""
        if 0 < self._settings.store_bytes < MIN_STORE_BYTES:
            raise ConfigError(f"TOOLBUS_STORE_BYTES must be at least {MIN_STORE_BYTES}.")
        await self._jetstream.persistently(self._open)

    async def _open(self) -> None:
        try:
            if (info := await self._jetstream.info(STREAM, from_leader=False)) is None:
                await self._create(self._settings.store_bytes or _DEFAULT_STORE_BYTES)
            elif (changed := self._changed_config(info)) != info["config"]:
                await self._jetstream.api(f"STREAM.UPDATE.{STREAM}", changed)
        except JetStreamRefused as error:
            if error.cannot_hold:
                advice = "See TOOLBUS_STORE_BYTES and TOOLBUS_REPLICAS."
                raise ConfigError(f"NATS cannot hold the journal: {error.cause}. {advice}") from None
            raise

    async def _create(self, size: int) -> None:
        try:
            info = await self._jetstream.api(f"STREAM.CREATE.{STREAM}", self._config(size))
        except JetStreamRefused as error:
            if error.no_room and not self._settings.store_bytes and size > MIN_STORE_BYTES:
                return await self._create(size // 2)
            raise
        # NATS does not load a stream that no longer fits its limit, and a new one takes over the files.
        if info["state"]["bytes"] > size * _FULL:
            raise ConfigError(
                "NATS has too little room for the journal that it holds. Free its disk or raise max_file_store."
            )

    def _changed_config(self, info: Json) -> Json:
        config: Json = info["config"]
        size, used = self._settings.store_bytes, info["state"]["bytes"]
        if config["subjects"] != [subjects.JOURNAL]:
            raise ConfigError("A `toolbus restore` is under way or was cut short. Let it end, or run it again.")
        # A full journal takes nothing, not even the record that would prune it.
        if 0 < size < config["max_bytes"] and used > size * _SHRINK_TO:
            raise ConfigError(
                f"The journal holds {used:,} bytes, too many for TOOLBUS_STORE_BYTES={size}. "
                "Lower TOOLBUS_RETENTION first."
            )
        wanted = {"max_bytes": size, "num_replicas": self._settings.replicas}
        return config | {name: value for name, value in wanted.items() if value}

    def _config(self, size: int) -> Json:
        return {
            "name": STREAM,
            "subjects": [subjects.JOURNAL],
            "storage": "file",
            "max_bytes": size,
            "discard": "new",
            "deny_delete": True,
            "num_replicas": self._settings.replicas or self._jetstream.default_replicas,
        }

    async def extent(self) -> StreamState:
        if (info := await self._jetstream.persistently(partial(self._jetstream.info, STREAM))) is None:
            raise Diverged
        state, config = info["state"], info["config"]
        self.used_bytes, self.limit_bytes = state["bytes"], config["max_bytes"]
        self.replicated = config["num_replicas"] > 1
        self.labels = Labels.of(config.get("metadata"))
        self.clock.hear(info["ts"])
        return StreamState(max(state["first_seq"], 1), state["last_seq"])

    async def relabel(self, labels: Labels) -> None:
        """Replace the labels that were last read. If somebody else has changed them since, theirs stay."""
        seen = self.labels

        async def update() -> None:
            if (info := await self._jetstream.info(STREAM)) is None:
                raise Diverged
            config = info["config"]
            if Labels.of(config.get("metadata")) == seen:
                changed = config | {"metadata": labels.put_in(config.get("metadata"))}
                await self._jetstream.api(f"STREAM.UPDATE.{STREAM}", changed)

        await self._jetstream.persistently(update)
        await self.extent()

    async def confirm(self, end: int) -> None:
        """Cheaper than a write, but a node that is cut off from the others can answer for 20 s as if it led."""
        if await self._last(at_least=end) != end:
            raise Diverged

    async def _last(self, at_least: int) -> int:
        """A node that has just become the stream's leader may be a moment behind."""
        for _ in range(_CATCH_UP_TRIES):
            if (last := (await self.extent()).last) >= at_least:
                break
            await anyio.sleep(0.1)
        return last

    async def holds(self, at: Bookmark) -> bool:
        frame = await self._get(at.sequence)
        return frame is not None and _bookmark(at.sequence, frame) == at

    async def append(self, commit: bytes, end: int) -> Bookmark:
        if len(commit) < _COMPRESSED_IN_THREAD:
            commit = compress(commit)
        else:
            commit = await anyio.to_thread.run_sync(compress, commit, limiter=self._thread)
        count = -(-len(commit) // _FRAME_BYTES)
        for number in range(count):
            part = commit[number * _FRAME_BYTES : (number + 1) * _FRAME_BYTES]
            frame = b"toolbus/%d %d/%d\n%b" % (FORMAT, number + 1, count, part)
            with self._jetstream.watched():
                await self._append_frame(frame, end + number)
            self.used_bytes += len(frame) + _STORED_OVERHEAD
        self.written_bytes += len(commit)
        return _bookmark(end + count, frame)

    async def _append_frame(self, frame: bytes, last: int) -> None:
        complained = False
        while True:
            refusal = None
            try:
                if await self._jetstream.publish(self._subject, frame, {AFTER_IN_STREAM: str(last)}) != last + 1:
                    raise Diverged
                return
            except Unanswered:
                pass
            except JetStreamRefused as error:
                refusal = error
            # A write that timed out may have been stored all the same, so look before trying again.
            if await self._last(at_least=last) != last:
                if await self._get(last + 1) == frame:
                    return
                raise Diverged
            if refusal and not refusal.overtaken and not complained:
                log.error("NATS refuses to store a commit: %s. Trying again.", refusal.cause)
                complained = True
            await anyio.sleep(0.05)

    async def read(self, first: int, last: int) -> AsyncIterator[tuple[bytes, Bookmark]]:
        """The whole commits in a range. One that its writer did not finish is passed over."""
        parts: list[bytes] = []
        for start in range(first, last + 1, _READ_AHEAD):
            sequences = range(start, min(start + _READ_AHEAD, last + 1))
            for sequence, frame in zip(sequences, await self._get_many(sequences), strict=True):
                if frame is None:
                    raise Diverged
                head = _FRAME_HEAD.match(frame)
                if head and int(head[1]) > FORMAT:
                    raise ConfigError(
                        f"The stored data has format {int(head[1])}, and this toolbus reads up to {FORMAT}. "
                        "Upgrade toolbus."
                    )
                if not head or not head[2]:
                    log.error("Message %d of the journal was not written by toolbus, and is ignored.", sequence)
                    continue
                number, count = int(head[2]), int(head[3])
                parts = [*(parts if number > 1 else ()), frame[head.end() :]]
                if number == count == len(parts):
                    commit = b"".join(parts)
                    yield commit if head[1] == b"1" else decompress(commit), _bookmark(sequence, frame)

    async def purge(self, before: int) -> None:
        async def purge() -> None:
            try:
                await self._jetstream.purge(STREAM, seq=before)
            except JetStreamRefused as error:
                log.warning("Could not prune the journal: %s.", error.cause)

        await self._jetstream.persistently(purge)

    async def _get_many(self, sequences: Sequence[int]) -> list[bytes | None]:
        choices = [{"seq": sequence} for sequence in sequences]
        found = await self._jetstream.persistently(partial(self._jetstream.get_many, STREAM, choices))
        return [message.data if message else None for message in found]

    async def _get(self, sequence: int) -> bytes | None:
        return (await self._get_many([sequence]))[0]
