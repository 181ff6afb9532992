"""A link to NATS that outlives its connections: it reconnects without limit and subscribes again."""

import asyncio
import itertools
import logging
import os
import random
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, Self, TypeVar

import anyio
from anyio.abc import TaskStatus

from toolbus_actors.runtime.connection import Connection, Handler
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.handshake import Refused
from toolbus_actors.runtime.tasks import Alarms, running
from toolbus_contracts.calls import Done, Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden, RequestRejected
from toolbus_contracts.subjects import CORE, NAME_RULE, Peer
from toolbus_contracts.wire import MAX_MESSAGE_BYTES, Decoder, Message, encode

log = logging.getLogger("toolbus.link")
T = TypeVar("T")

RESEND_AFTER = 1.0
_UNHEARD_PAUSE = 0.1
# Short enough for a worker to reach another node before its lease ends.
_LEAVE_NODE_AFTER = 3.5
_SETTLE_WITHIN, _CLOSE_WITHIN = 2.0, 1.0

decode_done: Decoder[Done] = Decoder(Done | Rejected | Retry)

# The links of this process, for its readiness check.
open_links: set["Link"] = set()


class Exchange:
    """A reply address that takes any number of answers. Use it in a `with` block."""

    __slots__ = ("_answers", "_denied", "_first_sent", "_link", "_waiter", "reply", "subject", "unheard")

    def __init__(self, link: "Link", reply: str) -> None:
        self._link = link
        self._answers: deque[bytes] = deque(maxlen=4096)
        self._waiter: asyncio.Future[None] | None = None
        self._denied = False
        self._first_sent = 0.0
        self.reply = reply
        self.subject = ""
        # NATS said that the last message had no subscriber.
        self.unheard = False

    def __enter__(self) -> Self:
        self._link.exchanges[self.reply] = self
        return self

    def __exit__(self, *_: object) -> None:
        del self._link.exchanges[self.reply]

    @property
    def answered(self) -> bool:
        """Whether `receive` has an answer waiting."""
        return bool(self._answers)

    def send(self, subject: str, data: bytes, headers: Mapping[str, str] | None = None) -> None:
        """Publish with this reply address. The message may be lost, so send it again when no answer comes."""
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"The request has {len(data):,} bytes; a message holds {MAX_MESSAGE_BYTES:,}.")
        self.subject, self.unheard = subject, False
        now = time.monotonic()
        self._first_sent = self._first_sent or now
        if now - max(self._first_sent, self._link.answered_at) > _LEAVE_NODE_AFTER:
            self._link.leave_node()
        self._link.connection.post(subject, data, self.reply, headers)

    async def receive(self, timeout: float) -> bytes | None:
        """The next answer, or None when it is time to send again."""
        if timeout <= 0 and not self._answers:
            await asyncio.sleep(0)
        elif not (self._answers or self._denied or self._link.closed):
            self._waiter = self._link.loop.create_future()
            alarm = self._link.alarms.add(timeout, self.wake)
            try:
                await self._waiter
            finally:
                alarm.pop(self.wake, None)
        if self._denied:
            raise Forbidden(f"The credentials of {self._link.credentials.user} may not use {self.subject}.")
        if self._link.closed and not self._answers:
            raise BusUnavailable("The connection to the bus was closed before the answer came.")
        return self._answers.popleft() if self._answers else None

    def deliver(self, data: bytes | None) -> None:
        if data is None:
            self.unheard = True
            self._link.loop.call_later(_UNHEARD_PAUSE, self.wake)
        else:
            self._answers.append(data)
            self.wake()

    def deny(self) -> None:
        self._denied = True
        self.wake()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class _Listener(NamedTuple):
    subject: str
    queue: str
    handler: Handler


def rejection(answer: Rejected) -> RequestRejected:
    """The exception to raise for a refusal."""
    kinds = {kind.code: kind for kind in RequestRejected.__subclasses__()}
    return kinds.get(answer.code, RequestRejected)(answer.message, code=answer.code)


def _check(credentials: Credentials, peers: Iterable[Peer]) -> None:
    """Names become parts of subjects, where a wrong one would only go unanswered."""
    whose = f"The credentials of {credentials.user!r}"
    if not credentials.urls:
        raise ConfigError(f"{whose} list no URL.")
    for peer in peers:
        if not peer.has_valid_name:
            raise ConfigError(f"{whose} name the {peer.role} {peer.name!r}, but a name has {NAME_RULE}.")


class Link:
    """A peer's way to NATS, made by `open_link`. All its handlers run in one task, so none may block."""

    def __init__(self, credentials: Credentials, name: str, peers: Iterable[Peer]) -> None:
        peers = list(peers)
        _check(credentials, peers)
        self.credentials = credentials
        # Its block has ended, and it will not connect again.
        self.closed = False
        self.id = os.urandom(8).hex()
        self.loop = asyncio.get_running_loop()
        self.alarms = Alarms()
        self.connection = Connection()
        self.exchanges: dict[str, Exchange] = {}
        self.on_connect: list[Callable[[], None]] = []
        self.on_lost: list[Callable[[], None]] = []
        # Where the connection goes, or last went.
        self.url = ""
        # When any exchange last got an answer.
        self.answered_at = 0.0
        # When a caller last got an answer late. Waiting behind such answers is no outage.
        self.backlog_at = 0.0
        self._connected_at = 0.0
        self._name = name
        self._numbers = itertools.count()
        # It goes on from one reconnection to the next, so the node that has just failed is the last to be tried.
        self._urls: Iterator[str] = itertools.cycle(random.sample(credentials.urls, len(credentials.urls)))
        self._own_listeners: dict[str, _Listener] = {}
        self._listeners: dict[_Listener, str | None] = {
            _Listener(f"{peer.inbox}.{self.id}.*", "", self._on_answer): None for peer in peers
        }

    @property
    def connected(self) -> bool:
        return self.connection.is_connected

    def leave_node(self) -> None:
        """Move to the next node, if there is one. A node that is cut off from the others still answers pings."""
        if len(self.credentials.urls) > 1 and time.monotonic() - self._connected_at > _LEAVE_NODE_AFTER:
            self.connection.abort("the node gets nothing done")

    def send(self, subject: str, message: Message) -> None:
        """Publish a message that gets no answer. It is dropped while the link is not connected."""
        self.connection.post(subject, encode(message))

    def pass_on(self, subject: str, message: Message) -> None:
        """Send to any one listener. If there is one on this link, that saves the way to NATS and back."""
        if (listener := self._own_listeners.get(subject)) and (route := self._listeners[listener]):
            self.connection.hand_over(route, subject, encode(message))
        else:
            self.send(subject, message)

    def exchange(self, peer: Peer = CORE) -> Exchange:
        """A new reply address of one of the link's peers."""
        if self.closed:
            raise ConfigError("This bus is closed: its `with` block or its event loop has ended. Connect again.")
        if asyncio.get_running_loop() is not self.loop:
            raise ConfigError(
                "This bus belongs to another event loop, which may have ended. Connect in the loop that makes the "
                "calls, or use toolbus.connect_sync(), which works from any thread."
            )
        return Exchange(self, f"{peer.inbox}.{self.id}.{next(self._numbers)}")

    async def ask(
        self,
        peer: Peer,
        subject: str,
        message: Message,
        decode: Decoder[T],
        patience: float,
        resend_after: float = RESEND_AFTER,
    ) -> T:
        """Send until an answer comes. `decode` must know Rejected and Retry if the other side can send them."""
        data, began = encode(message), time.monotonic()
        with self.exchange(peer) as exchange:
            while (left := max(began, self.backlog_at) + patience - time.monotonic()) > 0:
                exchange.send(subject, data)
                if (answered := await exchange.receive(min(resend_after, left))) is None:
                    continue
                answer = decode(answered)
                if isinstance(answer, Rejected):
                    raise rejection(answer)
                if not isinstance(answer, Retry):
                    return answer
                await anyio.sleep(_UNHEARD_PAUSE)
        raise BusUnavailable(f"The bus has not answered for {patience:g} s. Is it running?")

    @asynccontextmanager
    async def listen(self, subject: str, handler: Handler, *, queue: str = "") -> AsyncIterator[None]:
        """Subscribe for the length of the block. Of the listeners with one `queue`, only one gets each message."""
        listener = _Listener(subject, queue, handler)
        self._listeners[listener] = self.connection.route(*listener)
        self._own_listeners[subject] = listener
        try:
            yield
        finally:
            if self._own_listeners.get(subject) is listener:
                del self._own_listeners[subject]
            if (route := self._listeners.pop(listener)) is not None:
                self.connection.unroute(route)

    async def uninterrupted(self, work: Callable[["Link"], Awaitable[T]]) -> T:
        """Run `work` again and again until one connection has lasted through it, so that it has missed no answer."""
        while True:
            if (connection := self.connection).is_connected:
                result = await work(self)
                if connection.is_connected:
                    return result
            await anyio.sleep(_UNHEARD_PAUSE)

    async def settle(self) -> None:
        """Return once the server has what was sent so far, subscriptions included, or cannot be reached."""
        with anyio.move_on_after(_SETTLE_WITHIN):
            await self.connection.flush()

    async def run(self, patience: float, *, task_status: TaskStatus[None]) -> None:
        """Connect within `patience` seconds, and stay connected until cancelled."""
        try:
            await self._connect(patience, first=True)
            task_status.started()
            while True:
                await self.connection.serve()
                for callback in self.on_lost:
                    callback()
                log.warning("%s lost its connection to NATS (%s); reconnecting.", self._name, self.connection.cause)
                await self._connect(float("inf"), first=False)
                log.info("%s is connected again.", self._name)
        finally:
            self.closed = True
            for exchange in self.exchanges.values():
                exchange.wake()
            with anyio.move_on_after(_CLOSE_WITHIN, shield=True):
                await self.connection.close()

    async def _connect(self, patience: float, *, first: bool) -> None:
        give_up = time.monotonic() + patience
        for tries, url in enumerate(self._urls):
            try:
                await self._dial(url)
                break
            except OSError as error:
                cause = str(error) or type(error).__name__
                # A URL may hold a password.
                problem = f"Cannot connect to NATS at {url.rpartition('@')[2]} as {self.credentials.user}: {cause}."
                if first and isinstance(error, Refused | ssl.SSLCertVerificationError):
                    raise ConfigError(problem) from None
                if time.monotonic() >= give_up and tries + 1 >= len(self.credentials.urls):
                    raise BusUnavailable(f"{problem} Is the bus running?") from None
                if tries % 100 == 10:
                    log.warning("%s Still trying.", problem)
                await anyio.sleep(min(0.05 * tries, 0.5))
        for exchange in self.exchanges.values():
            exchange.wake()
        for callback in self.on_connect:
            callback()

    async def _dial(self, url: str) -> None:
        connection = Connection(self._on_denied)
        await connection.open(url, self.credentials, self._name)
        self.connection, self.url, self._connected_at = connection, url, time.monotonic()
        self._listeners = {listener: connection.route(*listener) for listener in self._listeners}

    def _on_answer(self, subject: str, _reply: str, data: bytes | None) -> None:
        if data is not None:
            self.answered_at = time.monotonic()
        if exchange := self.exchanges.get(subject):
            exchange.deliver(data)

    def _on_denied(self, text: str) -> None:
        denied = [exchange for exchange in self.exchanges.values() if f'"{exchange.subject}"' in text]
        for exchange in denied:
            exchange.deny()
        if not denied:
            log.error("%s: %s", self._name, text)


class _SecondLink(Link):
    """It is connected only while the main link is, and to the same node.

    Otherwise an executor could go on writing through a healthy node while it hears nothing through one that is cut off,
    and would take every worker for lost and every other executor for dead.
    """

    def __init__(self, main: Link, name: str) -> None:
        super().__init__(main.credentials, name, [CORE])
        self._main = main
        self._urls = iter(lambda: main.url, None)

    def leave_node(self) -> None:
        self._main.leave_node()

    def drop(self) -> None:
        self.connection.abort("its main connection was lost")

    async def _dial(self, url: str) -> None:
        while not self._main.connected:
            await anyio.sleep(_UNHEARD_PAUSE / 5)
        await super()._dial(self._main.url)
        # A load balancer may put several nodes behind one URL.
        if not self._main.connected or self.connection.info.server_id != self._main.connection.info.server_id:
            self.connection.abort()
            raise ConnectionResetError("it did not reach the node of its main connection")


@asynccontextmanager
async def open_second_link(main: Link, name: str) -> AsyncIterator[Link]:
    """Another connection for a core actor, whose answers never wait behind what others send to the main one."""
    link = _SecondLink(main, name)
    main.on_lost.append(link.drop)
    try:
        async with running(link.run, float("inf")):
            yield link
    finally:
        main.on_lost.remove(link.drop)


@asynccontextmanager
async def open_link(
    credentials: Credentials, name: str, peers: Iterable[Peer] = (CORE,), patience: float = float("inf")
) -> AsyncIterator[Link]:
    """Connect, waiting up to `patience` seconds for the server. `peers` are the identities that will get answers."""
    link = Link(credentials, name, peers)
    async with running(link.run, patience):
        open_links.add(link)
        try:
            yield link
        finally:
            open_links.remove(link)
