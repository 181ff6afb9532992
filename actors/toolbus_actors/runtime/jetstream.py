"""JetStream's API, as the journal, the artifact store and operators' commands use it.

Each method of `JetStream` asks once, and raises `TryAgain` if that did not work. Only its caller knows whether asking
again is safe, and `persistently` does so for one that is.
"""

import base64
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec

from toolbus_actors.runtime.link import Exchange, Link
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.jetstream")

T = TypeVar("T")
Json = dict[str, Any]

# Headers that make a write conditional: it is stored only if the stream, or its subject, ends at this sequence.
AFTER_IN_STREAM, AFTER_IN_SUBJECT = "Nats-Expected-Last-Sequence", "Nats-Expected-Last-Subject-Sequence"

# A cluster also keeps each write in a Raft log, in files of 4 MiB, and cuts that log whenever it has grown by 8 MiB.
# After this many more bytes, a write is in none of those files.
RAFT_LOG_BYTES = 13 * 1024 * 1024

_NO_PEERS, _UNAVAILABLE, _NO_MESSAGE, _NO_ROOM, _NO_STREAM = 10005, 10008, 10037, 10047, 10059
_WRONG_SEQUENCE = (10071, 10164)
_FULL_SIGNS = ("maximum bytes", "insufficient resources", "resource limits")
_PAUSE = 0.1
_COMPLAIN_EVERY = 10.0
# Longer than JetStream takes to elect a leader.
_LEAVE_NODE_AFTER = 10.0


class TryAgain(BusUnavailable):
    """The request did not work this time. A write that raises this may have been stored all the same."""

    def __init__(self, message: str = "JetStream is not ready.") -> None:
        super().__init__(message)


class Unanswered(TryAgain):
    """JetStream said nothing. With `unheard`, NATS said that nobody got the request, so it has had no effect."""

    def __init__(self, *, unheard: bool) -> None:
        super().__init__("JetStream does not answer. Is it enabled, and are most of its nodes up?")
        self.unheard = unheard


class JetStreamRefused(TryAgain):
    """JetStream answered with an error. The properties say which kind it is."""

    def __init__(self, operation: str, error: Json) -> None:
        self.cause: str = error.get("description", "")
        self._code, self._status = error.get("err_code"), error.get("code")
        super().__init__(f"NATS refused {operation}: {self.cause}.")

    @property
    def absent(self) -> bool:
        """There is no such stream or message."""
        return self._code in (_NO_STREAM, _NO_MESSAGE)

    @property
    def overtaken(self) -> bool:
        """A conditional write found that another had come first."""
        return self._code in _WRONG_SEQUENCE

    @property
    def full(self) -> bool:
        """The stream or the server has no room for a message."""
        return any(sign in self.cause for sign in _FULL_SIGNS)

    @property
    def no_room(self) -> bool:
        """The servers cannot set aside room for a stream of this size."""
        return self._code == _NO_ROOM or (self._code == _NO_PEERS and "storage" in self.cause)

    @property
    def cannot_hold(self) -> bool:
        """The servers are too small or too few for this stream."""
        return self.no_room or (self._status == 500 and "replicas" in self.cause)

    @property
    def passing(self) -> bool:
        """A cluster says so until it has a leader and has heard from its nodes, or of the room that they freed."""
        return self._code in (_UNAVAILABLE, _NO_PEERS)


class Stored(NamedTuple):
    """One message of a stream."""

    subject: str
    data: bytes
    sequence: int


def answer_of(operation: str, data: bytes) -> Json:
    """Decode an answer from JetStream. Raises JetStreamRefused if it is an error."""
    answer = msgspec.json.decode(data, type=Json)
    if error := answer.get("error"):
        raise JetStreamRefused(operation, error)
    return answer


def has_leader(info: Json) -> bool:
    """While a stream has no leader a replica may describe it, and that replica may be behind."""
    return bool(info.get("cluster", {"leader": True}).get("leader"))


class _Watch:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.alarm = link.alarms.add(_LEAVE_NODE_AFTER, self.leave)

    def leave(self) -> None:
        self._link.leave_node()
        self.alarm = self._link.alarms.add(_LEAVE_NODE_AFTER, self.leave)


class JetStream:
    """`patience` is how many seconds each request waits for its answer."""

    def __init__(self, link: Link, patience: float) -> None:
        self._link = link
        self._patience = patience

    @property
    def default_replicas(self) -> int:
        """How many copies a new stream gets unless a setting says otherwise."""
        return 3 if self._link.connection.clustered else 1

    async def api(self, operation: str, body: Json | None = None) -> Json:
        """Any request of the API, such as `STREAM.CREATE.name`."""
        with self._link.exchange() as exchange:
            exchange.send(f"$JS.API.{operation}", encode(body) if body else b"")
            return await self._answer(exchange, operation)

    async def info(self, stream: str, *, from_leader: bool = True) -> Json | None:
        """A stream's `config`, `state` and `cluster`, or None if there is no such stream."""
        try:
            info = await self.api(f"STREAM.INFO.{stream}")
        except JetStreamRefused as error:
            if error.absent:
                return None
            raise
        if from_leader and not has_leader(info):
            raise TryAgain(f"The stream {stream} has no leader.")
        return info

    async def publish(self, subject: str, data: bytes, headers: Mapping[str, str]) -> int:
        """Store a message, and return its sequence."""
        with self._link.exchange() as exchange:
            exchange.send(subject, data, headers)
            return int((await self._answer(exchange, "a write"))["seq"])

    async def get(self, stream: str, **which: int | str) -> Stored | None:
        """One message, chosen by `seq`, `last_by_subj` or `next_by_subj`. None if it is absent."""
        [found] = await self.get_many(stream, [which])
        return found

    async def get_many(self, stream: str, choices: Iterable[Json]) -> list[Stored | None]:
        """As `get` for each choice, with all the requests under way at once."""
        # Not a direct get: only the stream's leader can say that a message is absent.
        operation, exchanges = f"STREAM.MSG.GET.{stream}", []
        with ExitStack() as stack:
            for which in choices:
                exchanges.append(stack.enter_context(self._link.exchange()))
                exchanges[-1].send(f"$JS.API.{operation}", encode(which))
            return [await self._message(exchange, operation) for exchange in exchanges]

    async def purge(self, stream: str, **which: int | str) -> None:
        """Remove the messages before `seq`, those on the subject `filter`, or those that are both."""
        await self.api(f"STREAM.PURGE.{stream}", which)

    async def persistently(self, request: Callable[[], Awaitable[T]], give_up_after: float = math.inf) -> T:
        """Make a request that is safe to repeat until it works, and log now and then why it does not."""
        began = complained_at = time.monotonic()
        with self.watched():
            while True:
                try:
                    return await request()
                except TryAgain as error:
                    now = time.monotonic()
                    if now - began > give_up_after:
                        raise
                    if now - complained_at > _COMPLAIN_EVERY:
                        complained_at = now
                        # Now and then a node of a new cluster never joins JetStream, though its routes are up.
                        advice = " If all NATS nodes are up, restart them." if "peers" in str(error) else ""
                        log.warning("Waiting for JetStream: %s%s", error, advice)
                await anyio.sleep(_PAUSE)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Try another node whenever the block is stuck: one that is cut off answers, but can do nothing."""
        watch = _Watch(self._link)
        try:
            yield
        finally:
            watch.alarm.pop(watch.leave, None)

    async def _message(self, exchange: Exchange, operation: str) -> Stored | None:
        try:
            message = (await self._answer(exchange, operation))["message"]
        except JetStreamRefused as error:
            if error.absent:
                return None
            raise
        return Stored(message["subject"], base64.b64decode(message.get("data", "")), message["seq"])

    async def _answer(self, exchange: Exchange, operation: str) -> Json:
        if not (data := await exchange.receive(self._patience)):
            raise Unanswered(unheard=exchange.unheard)
        return answer_of(operation, data)
