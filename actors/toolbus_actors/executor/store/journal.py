"""The journal: one JetStream stream of commits. Every conditional write in toolbus is made here.

A commit is stored only if the stream ends where its writer believes. So of two executors that both think that they
lead, at most one gets anything stored, and nobody is told anything that is not stored.
"""

import asyncio
import base64
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import anyio
import msgspec

from toolbus_actors.executor.store.compression import compress, decompress
from toolbus_actors.runtime.actor import JetStreamWait
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.lifecycle.records import FORMAT
from toolbus_contracts.settings import GIB, Settings
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.executor")

STREAM = "TOOLBUS_JOURNAL"
MIN_STORE_BYTES = 8 * 1024 * 1024
_DEFAULT_STORE_BYTES = 8 * GIB
# A commit is cut into frames that fit a message even in base64, which is how the server hands them back.
_FRAME_BYTES = 512 * 1024
_FRAME_HEAD = re.compile(rb"toolbus/(\d+) (?:(\d+)/(\d+)\n)?")
_STORED_OVERHEAD = 128
_SHRINK_TO, _FULL = 0.8, 0.95
_READ_AHEAD = 48
_PATIENCE = 1.0
_CATCH_UP_TRIES = 10
# Longer than JetStream takes to elect a leader.
_LEAVE_NODE_AFTER = 10.0

_NO_MESSAGE, _NO_STREAM, _NO_ROOM, _NO_PEERS = 10037, 10059, 10047, 10005
_WRONG_SEQUENCE = (10071, 10164)


class Diverged(Exception):
    """The journal is not where this executor left it: another one wrote, or it was pruned or replaced."""


class Bookmark(NamedTuple):
    """A place in the journal. The digest tells it from the same place in a restored or new journal."""

    sequence: int = 0
    digest: bytes = b""


class Extent(NamedTuple):
    first: int
    last: int


def _bookmark(sequence: int, frame: bytes) -> Bookmark:
    return Bookmark(sequence, hashlib.sha256(frame).digest())


def _error_code(answer: dict[str, Any]) -> int | None:
    return answer["error"].get("err_code", 0) if "error" in answer else None


class Journal:
    """Every method waits for as long as JetStream is away."""

    def __init__(self, link: Link, settings: Settings, subject: str = subjects.JOURNAL) -> None:
        self._link = link
        self._subject = subject
        self._settings = settings
        self.used_bytes = 0
        self.limit_bytes = 0
        self.replicated = False

    async def open(self) -> None:
        """Create the stream if it is missing, and apply the settings that were given."""
        with self._watched():
            await self._open()

    async def _open(self) -> None:
        settings = self._settings
        if 0 < settings.store_bytes < MIN_STORE_BYTES:
            raise ConfigError(f"TOOLBUS_STORE_BYTES must be at least {MIN_STORE_BYTES}.")
        size, waiting = settings.store_bytes or _DEFAULT_STORE_BYTES, JetStreamWait()
        while True:
            answer = await self._api(f"STREAM.INFO.{STREAM}")
            if _error_code(answer) == _NO_STREAM:
                answer = await self._api(f"STREAM.CREATE.{STREAM}", self._config(size))
                # NATS does not load a stream that no longer fits its limit, and a new one takes over the files.
                if "state" in answer and answer["state"]["bytes"] > size * _FULL:
                    raise ConfigError(
                        "NATS has too little room for the journal that it holds. Free its disk or raise max_file_store."
                    )
            elif "config" in answer and (changed := self._changed_config(answer)) != answer["config"]:
                answer = await self._api(f"STREAM.UPDATE.{STREAM}", changed)
            if "error" not in answer:
                return
            cause = answer["error"].get("description", "")
            no_room = _error_code(answer) == _NO_ROOM or (_error_code(answer) == _NO_PEERS and "storage" in cause)
            if no_room and not settings.store_bytes and size > MIN_STORE_BYTES:
                size //= 2
            elif no_room or (answer["error"].get("code") == 500 and "replicas" in cause):
                raise ConfigError(
                    f"NATS cannot hold the journal: {cause}. See TOOLBUS_STORE_BYTES and TOOLBUS_REPLICAS."
                )
            else:
                await waiting.pause(cause)

    def _changed_config(self, info: dict[str, Any]) -> dict[str, Any]:
        config: dict[str, Any] = info["config"]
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

    def _config(self, size: int) -> dict[str, Any]:
        return {
            "name": STREAM,
            "subjects": [subjects.JOURNAL],
            "storage": "file",
            "max_bytes": size,
            "discard": "new",
            "deny_delete": True,
            "num_replicas": self._settings.replicas or (3 if self._link.connection.clustered else 1),
        }

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Try another node whenever the block is stuck: one that is cut off answers, but can do nothing."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def leave() -> None:
            nonlocal timer
            self._link.leave_node()
            timer = loop.call_later(_LEAVE_NODE_AFTER, leave)

        timer = loop.call_later(_LEAVE_NODE_AFTER, leave)
        try:
            yield
        finally:
            timer.cancel()

    async def extent(self) -> Extent:
        with self._watched():
            return await self._extent()

    async def _extent(self) -> Extent:
        while True:
            answer = await self._api(f"STREAM.INFO.{STREAM}")
            if _error_code(answer) == _NO_STREAM:
                raise Diverged
            # A replica may answer while the stream has no leader, and it may be behind.
            if "state" in answer and answer.get("cluster", {"leader": True}).get("leader"):
                state = answer["state"]
                self.used_bytes, self.limit_bytes = state["bytes"], answer["config"]["max_bytes"]
                self.replicated = answer["config"]["num_replicas"] > 1
                return Extent(max(state["first_seq"], 1), state["last_seq"])
            await anyio.sleep(0.1)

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
        commit = compress(commit)
        count = -(-len(commit) // _FRAME_BYTES)
        for number in range(count):
            part = commit[number * _FRAME_BYTES : (number + 1) * _FRAME_BYTES]
            frame = b"toolbus/%d %d/%d\n%b" % (FORMAT, number + 1, count, part)
            with self._watched():
                await self._append_frame(frame, end + number)
            self.used_bytes += len(frame) + _STORED_OVERHEAD
        return _bookmark(end + count, frame)

    async def _append_frame(self, frame: bytes, last: int) -> None:
        complained = False
        while True:
            answer = await self._request(self._subject, frame, {"Nats-Expected-Last-Sequence": str(last)})
            if answer is not None and "error" not in answer:
                if answer["seq"] != last + 1:
                    raise Diverged
                return
            # A write that timed out may have been stored all the same, so look before trying again.
            if await self._last(at_least=last) != last:
                if await self._get(last + 1) == frame:
                    return
                raise Diverged
            if answer is not None and _error_code(answer) not in _WRONG_SEQUENCE and not complained:
                log.error("NATS refuses to store a commit: %s. Trying again.", answer["error"].get("description"))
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
        answer = await self._api(f"STREAM.PURGE.{STREAM}", {"seq": before})
        if "error" in answer:
            log.warning("Could not prune the journal: %s.", answer["error"].get("description"))

    async def _get_many(self, sequences: range) -> list[bytes | None]:
        frames: list[bytes | None] = []
        with ExitStack() as stack:
            exchanges = [stack.enter_context(self._link.exchange()) for _ in sequences]
            for sequence, exchange in zip(sequences, exchanges, strict=True):
                exchange.send(f"$JS.API.STREAM.MSG.GET.{STREAM}", b'{"seq":%d}' % sequence)
            patience = _PATIENCE
            for sequence, exchange in zip(sequences, exchanges, strict=True):
                data = await exchange.receive(patience)
                if data and (message := msgspec.json.decode(data).get("message")):
                    frames.append(base64.b64decode(message.get("data", "")))
                else:
                    patience = 0
                    frames.append(await self._get(sequence))
        return frames

    async def _get(self, sequence: int) -> bytes | None:
        # Not a direct get: only the stream's leader can say that a message is absent.
        while True:
            answer = await self._api(f"STREAM.MSG.GET.{STREAM}", {"seq": sequence})
            if "message" in answer:
                return base64.b64decode(answer["message"].get("data", ""))
            if _error_code(answer) in (_NO_MESSAGE, _NO_STREAM):
                return None
            await anyio.sleep(0.1)

    async def _api(self, operation: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        tries = 0
        while (answer := await self._request(f"$JS.API.{operation}", encode(body) if body else b"")) is None:
            tries += 1
            if tries % 60 == 10:
                log.warning("JetStream does not answer. Is it enabled, and are most of its nodes up?")
        return answer

    async def _request(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> dict[str, Any] | None:
        with self._link.exchange() as exchange:
            exchange.send(subject, data, headers)
            answer = await exchange.receive(_PATIENCE)
        return msgspec.json.decode(answer, type=dict[str, Any]) if answer else None
