"""A link to NATS that outlives its connections: it reconnects without limit and subscribes again."""

import asyncio
import itertools
import logging
import os
import random
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self, TypeVar

import anyio
import nats.errors
from anyio.abc import TaskStatus

from toolbus_actors.runtime.connection import Connection, Handler
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.tasks import running
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden, RequestRejected
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import MAX_MESSAGE_BYTES, Decoder, Message, encode

log = logging.getLogger("toolbus.link")
T = TypeVar("T")

RESEND_AFTER = 1.0
_UNHEARD_PAUSE = 0.1
# Short enough for a worker to reach another node before its lease ends.
_LEAVE_NODE_AFTER = 3.5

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

    def send(self, subject: str, data: bytes, headers: Mapping[str, str] | None = None) -> None:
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
        if not self._answers:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(timeout, self.wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        if self._denied:
            raise Forbidden(f"The credentials of {self._link.credentials.user} may not use {self.subject}.")
        return self._answers.popleft() if self._answers else None

    def deliver(self, data: bytes | None) -> None:
        if data is None:
            self.unheard = True
            asyncio.get_running_loop().call_later(_UNHEARD_PAUSE, self.wake)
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
    kinds = {kind.code: kind for kind in RequestRejected.__subclasses__()}
    return kinds.get(answer.code, RequestRejected)(answer.message, code=answer.code)


class Link:
    """Handlers run inside the connection's read loop, so they must not block."""

    def __init__(self, credentials: Credentials, name: str, peers: Iterable[Peer]) -> None:
        self.credentials = credentials
        self.id = os.urandom(8).hex()
        self.loop = asyncio.get_running_loop()
        self.connection = Connection()
        self.exchanges: dict[str, Exchange] = {}
        self.on_connect: list[Callable[[], None]] = []
        # When any exchange last got an answer.
        self.answered_at = 0.0
        self._connected_at = 0.0
        self._name = name
        self._numbers = itertools.count()
        self._lost = anyio.Event()
        # It goes on from one reconnection to the next, so the node that has just failed is the last to be tried.
        self._urls = itertools.cycle(random.sample(credentials.urls, len(credentials.urls)))
        self._listeners: dict[_Listener, int | None] = {
            _Listener(f"{peer.inbox}.{self.id}.*", "", self._on_answer): None for peer in peers
        }

    @property
    def connected(self) -> bool:
        return self.connection.is_connected

    def leave_node(self) -> None:
        """Move to the next node, if there is one. A node that is cut off from the others still answers pings."""
        if len(self.credentials.urls) > 1 and time.monotonic() - self._connected_at > _LEAVE_NODE_AFTER:
            self.connection.abort()

    def send(self, subject: str, message: Message) -> None:
        self.connection.post(subject, encode(message))

    def exchange(self, peer: Peer = CORE) -> Exchange:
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
        data, give_up = encode(message), time.monotonic() + patience
        with self.exchange(peer) as exchange:
            while (left := give_up - time.monotonic()) > 0:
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
        listener = _Listener(subject, queue, handler)
        self._listeners[listener] = self.connection.route(*listener)
        try:
            yield
        finally:
            if (route := self._listeners.pop(listener)) is not None:
                self.connection.unroute(route)

    async def use_connection(self, use: Callable[[Connection], Awaitable[T]]) -> T:
        """For code that needs nats-py's own client. It is run again until one connection has lasted through it."""
        while True:
            connection = self.connection
            try:
                result = await use(connection)
            except (nats.errors.Error, OSError, RuntimeError):
                if connection.is_connected:
                    raise
            else:
                if connection.is_connected:
                    return result
            await anyio.sleep(_UNHEARD_PAUSE)

    async def settle(self) -> None:
        """Return once the server has what was sent so far, subscriptions included, or cannot be reached."""
        with suppress(nats.errors.Error, OSError, RuntimeError):
            await self.connection.flush(2)

    async def run(self, patience: float, *, task_status: TaskStatus[None]) -> None:
        try:
            await self._connect(patience, first=True)
            task_status.started()
            while True:
                await self._lost.wait()
                log.warning("%s lost its connection to NATS; reconnecting.", self._name)
                await self._connect(float("inf"), first=False)
                log.info("%s is connected again.", self._name)
        finally:
            # uvloop raises RuntimeError for a write to a socket that has just been closed.
            with anyio.move_on_after(1, shield=True), suppress(OSError, RuntimeError, nats.errors.Error):
                await self.connection.close()
            self.connection.abort()

    async def _connect(self, patience: float, *, first: bool) -> None:
        give_up = time.monotonic() + patience
        for tries, url in enumerate(self._urls):
            try:
                await self._dial(url)
                break
            except (OSError, TimeoutError, nats.errors.Error) as error:
                cause = str(error) or type(error).__name__
                lasting = isinstance(error, ssl.SSLCertVerificationError) or any(
                    sign in cause.lower() for sign in ("authorization violation", "invalid", "secure connection")
                )
                # A URL may hold a password.
                problem = f"Cannot connect to NATS at {url.rpartition('@')[2]} as {self.credentials.user}: {cause}."
                if first and lasting:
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
        # nats-py's own reconnection gives up on some errors, so each connection is a new client that never reconnects.
        lost = anyio.Event()
        connection = Connection(lost.set)
        authority = self.credentials.tls_ca
        try:
            await connection.connect(
                url.replace("nats://", "tls://", 1) if authority else url,
                user=self.credentials.user,
                password=self.credentials.password,
                name=self._name,
                tls=ssl.create_default_context(cadata=authority) if authority else None,
                inbox_prefix=CORE.inbox,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                # A frozen node is left within 4 s, which is in time for a worker to keep its lease.
                ping_interval=1,
                max_outstanding_pings=3,
                error_cb=self._on_error,
            )
            # nats-py returns as if all were well when the handshake ends with anything but a pong or an error.
            if not connection.is_connected:
                raise ConnectionResetError("the server did not finish the handshake")
        except BaseException:
            connection.abort()
            raise
        self.connection, self._lost, self._connected_at = connection, lost, time.monotonic()
        self._listeners = {listener: connection.route(*listener) for listener in self._listeners}

    def _on_answer(self, subject: str, _reply: str, data: bytes | None) -> None:
        if data is not None:
            self.answered_at = time.monotonic()
        if exchange := self.exchanges.get(subject):
            exchange.deliver(data)

    async def _on_error(self, error: Exception) -> None:
        text = str(error)
        if "permissions violation" not in text:
            log.debug("%s: %r", self._name, error)
            return
        # nats-py lowers the case of the server's text.
        denied = [exchange for exchange in self.exchanges.values() if f'"{exchange.subject.lower()}"' in text]
        for exchange in denied:
            exchange.deny()
        if not denied:
            log.error("%s: %s", self._name, text)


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
