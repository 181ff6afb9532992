"""One TCP connection to NATS. It never reconnects: `Link` makes a new one.

toolbus speaks the protocol itself because a message must cost little. Here it needs no task or queue of its own: one
task hands all that has come to the handlers, and all that is sent in one turn of the event loop goes out in one write.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import cast

import anyio
import msgspec

from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.handshake import Refused, ServerInfo, address_of, introduction, tls_context
from toolbus_actors.runtime.protocol import PING, PONG, ProtocolError, Reader, publication, subscription
from toolbus_actors.runtime.protocol import Handler as Handler
from toolbus_actors.runtime.tasks import Signal

log = logging.getLogger("toolbus.link")

_MAX_UNSENT_BYTES = 64 * 1024 * 1024
# For each step of the handshake. A frozen node still accepts connections, and must soon be passed over.
_STEP_SECONDS = 2.0
# A frozen node is left within 4 s, which is in time for a worker to keep its lease.
_PING_EVERY, _MAX_UNANSWERED_PINGS = 1.0, 3


class Connection(asyncio.Protocol):
    """Until `open` has returned, and once the connection is lost, whatever is sent is dropped.

    `on_denied` gets the server's complaint when the credentials do not allow a subject. The connection goes on.
    """

    def __init__(self, on_denied: Callable[[str], None] = lambda _: None) -> None:
        self.is_connected = False
        self.info = ServerInfo()
        # Why the connection ended, for the log.
        self.cause = ""
        self._on_denied = on_denied
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._handlers: dict[str, Handler] = {}
        self._numbers = itertools.count(1)
        self._reader = Reader(self._handlers, self._on_line)
        self._unread: deque[bytes] = deque()
        self._handed_over: deque[tuple[str, str, bytes]] = deque()
        self._arrived = Signal()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._socket_full = False
        # The server answers pings in order. A ping that only checks for life has None here.
        self._pings: deque[asyncio.Event | None] = deque()
        self._unanswered_pings = 0
        self._ping_timer: asyncio.TimerHandle | None = None
        self._greeted, self._lost = asyncio.Event(), asyncio.Event()

    @property
    def clustered(self) -> bool:
        """Whether the server is one node of several."""
        return self.info.cluster is not None

    async def open(self, url: str, credentials: Credentials, name: str) -> None:
        """Connect and log in. Raises OSError, which is `Refused` if it is no use to try again."""
        try:
            await self._shake_hands(url, credentials, name)
        except BaseException as error:
            self.abort()
            if isinstance(error, TimeoutError):
                raise TimeoutError("the server did not finish the handshake") from None
            raise
        self.is_connected = True
        self._ping_timer = self._loop.call_later(_PING_EVERY, self._check_life)

    async def _shake_hands(self, url: str, credentials: Credentials, name: str) -> None:
        address = address_of(url)
        with anyio.fail_after(_STEP_SECONDS):
            await self._loop.create_connection(lambda: self, address.host, address.port)
        with anyio.fail_after(_STEP_SECONDS):
            await self._greeted.wait()
        await self._raise_if_lost()
        if context := tls_context(address, credentials, self.info):
            assert self._transport is not None
            # Anyone could have written what came in plain text, so none of it may run on into the encrypted bytes.
            self._reader = Reader(self._handlers, self._on_line)
            with anyio.fail_after(_STEP_SECONDS):
                self._transport = await self._loop.start_tls(
                    self._transport, self, context, server_hostname=address.host
                )
        # The server says nothing of a good login, so the answer to a ping shows it.
        self._write(introduction(credentials, self.info, name))
        with anyio.fail_after(_STEP_SECONDS):
            await self._round_trip()
        await self._raise_if_lost()

    async def _raise_if_lost(self) -> None:
        if self._lost.is_set() or self._transport is None or self._transport.is_closing():
            await self._lost.wait()
            raise (Refused if "authorization violation" in self.cause.lower() else ConnectionResetError)(self.cause)

    def route(self, subject: str, queue: str, handler: Handler) -> str:
        """Subscribe, and return what `unroute` needs. The handler must not block."""
        number = str(next(self._numbers))
        command = subscription(subject, queue, number)
        self._handlers[number] = handler
        if self.is_connected:
            self._write(command)
        return number

    def unroute(self, route: str) -> None:
        """End a subscription. Its handler is not called again."""
        del self._handlers[route]
        if self.is_connected:
            self._write(b"UNSUB %b\r\n" % route.encode())

    def post(self, subject: str, data: bytes, reply: str = "", headers: Mapping[str, str] | None = None) -> None:
        """Send, or drop the message if the connection is down or choked: every protocol here sends again."""
        if self.is_connected and self._unsent_bytes <= _MAX_UNSENT_BYTES:
            try:
                self._write(publication(subject, reply, data, headers, self.info.max_payload))
            except ValueError as error:
                log.error("Dropped a message for %r: %s.", subject[:200], error)

    def hand_over(self, route: str, subject: str, data: bytes) -> None:
        """Give a message to one of this connection's own subscriptions, after the messages that are being read.

        Each actor so works through a batch in turn, which the processor's caches make a tenth faster.
        """
        if self.is_connected:
            self._handed_over.append((route, subject, data))
            self._arrived.set()

    async def flush(self) -> None:
        """Return once the server has dealt with all that was sent so far, or the connection is lost."""
        if self.is_connected:
            await self._round_trip()

    async def close(self) -> None:
        """Send what is left, and hang up. With a frozen server this may never end, so give it a time limit."""
        try:
            if self.is_connected and self._transport is not None:
                self._socket_full = False
                self.send_now()
                self.is_connected = False
                self._transport.close()
                await self._lost.wait()
        finally:
            self.abort()

    def abort(self, cause: str = "closed by this side") -> None:
        """Drop the socket now, with whatever has not been sent."""
        transport = self._transport
        self._end(cause)
        if transport is not None:
            transport.abort()

    async def serve(self) -> None:
        """Call the handlers until the connection has ended. They run in this task, as anyio works only inside one."""
        while not self._lost.is_set():
            await self._arrived.wait()
            while self._unread or self._handed_over:
                if self._unread:
                    self._read(self._unread.popleft())
                while self._handed_over:
                    self._deliver(*self._handed_over.popleft())

    def _deliver(self, route: str, subject: str, data: bytes) -> None:
        if handler := self._handlers.get(route):
            try:
                handler(subject, "", data)
            except Exception:
                log.exception("Failed to handle a message on %r.", subject)

    def _read(self, data: bytes) -> None:
        try:
            self._reader.feed(data)
        except ProtocolError as error:
            self._unread.clear()
            self.abort(f"the server does not speak the NATS protocol: {error}")

    async def _round_trip(self) -> None:
        if not self._lost.is_set():
            answered = asyncio.Event()
            self._pings.append(answered)
            self._write(PING)
            await answered.wait()

    def _check_life(self) -> None:
        if self._unanswered_pings >= _MAX_UNANSWERED_PINGS:
            self.abort("the server has gone silent")
            return
        self._unanswered_pings += 1
        self._pings.append(None)
        self._write(PING)
        self._ping_timer = self._loop.call_later(_PING_EVERY, self._check_life)

    def _write(self, command: bytes) -> None:
        if not self._unsent:
            self._loop.call_soon(self.send_now)
        self._unsent.append(command)
        self._unsent_bytes += len(command)

    def send_now(self) -> None:
        """Hand what was posted to the socket, which otherwise happens in the next turn of the event loop."""
        transport = self._transport
        if self._unsent and not self._socket_full and transport is not None and not transport.is_closing():
            data, self._unsent, self._unsent_bytes = b"".join(self._unsent), [], 0
            transport.write(data)

    def _on_line(self, line: str) -> None:
        verb, _, rest = line.partition(" ")
        if verb == "PING":
            self._write(PONG)
        elif verb == "PONG":
            if self._pings and (answered := self._pings.popleft()):
                answered.set()
        elif verb == "INFO":
            try:
                self.info = msgspec.json.decode(rest, type=ServerInfo)
            except msgspec.DecodeError as error:
                raise ProtocolError(f"cannot read its INFO: {error}") from None
            self._greeted.set()
        elif verb == "-ERR":
            self._on_complaint(rest.strip("' "))
        elif verb != "+OK":
            raise ProtocolError(f"it sent {line[:80]!r}")

    def _on_complaint(self, text: str) -> None:
        if text.lower().startswith("permissions violation"):
            self._on_denied(text)
        else:
            # After most others the server hangs up. After the rest a subscription is missing, so start afresh too.
            self.cause = text
            self.abort()

    def _end(self, cause: str) -> None:
        self.is_connected, self._transport = False, None
        self.cause = self.cause or cause
        self._unsent, self._unsent_bytes = [], 0
        if self._ping_timer is not None:
            self._ping_timer.cancel()
        for event in (self._greeted, self._lost, *filter(None, self._pings)):
            event.set()
        self._pings.clear()
        self._arrived.set()

    # The event loop calls the rest.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        # The answer to a ping may be far back in a long line of messages, each of which shows that the server lives.
        self._unanswered_pings = 0
        if self.is_connected:
            self._unread.append(data)
            self._arrived.set()
        elif self._ping_timer is None:
            # The handshake, which has no messages.
            self._read(data)

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        # The transport is in the middle of its own write.
        self._loop.call_soon(self.send_now)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(str(exc or "") or "the server hung up")
