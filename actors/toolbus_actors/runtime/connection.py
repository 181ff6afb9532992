"""One TCP connection to NATS. This is the only place that reaches into nats-py, which is why its version is pinned."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from nats.aio.client import Client

log = logging.getLogger("toolbus.link")

# Called with subject, reply address and body. The body is None when NATS says that nobody heard a request.
Handler = Callable[[str, str, bytes | None], None]

_MAX_UNSENT_BYTES = 64 * 1024 * 1024


class Connection(Client):
    """Adds a send and a receive that need no task or queue per message, and survives malformed ones."""

    def __init__(self, on_lost: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.on_lost = on_lost
        self._handlers: dict[int, Handler] = {}

    @property
    def clustered(self) -> bool:
        return "cluster" in self._server_info

    def route(self, subject: str, queue: str, handler: Handler) -> int:
        self._sid += 1
        self._handlers[self._sid] = handler
        self._write(b"SUB %b %b %d\r\n" % (subject.encode(), queue.encode(), self._sid))
        return self._sid

    def unroute(self, route: int) -> None:
        del self._handlers[route]
        self._write(b"UNSUB %d\r\n" % route)

    def post(self, subject: str, data: bytes, reply: str = "", headers: Mapping[str, str] | None = None) -> None:
        """Send, or drop the message if the connection is down or choked: every protocol here sends again."""
        if self._pending_data_size > _MAX_UNSENT_BYTES:
            return
        head = b""
        if headers:
            head = "".join(
                ["NATS/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items()), "\r\n"]
            ).encode()
        size = len(head) + len(data)
        # The server closes a connection that sends too much, and headers count.
        if size > self.max_payload:
            log.error("Dropped a message of %d bytes for %s: it is over the server's max_payload.", size, subject)
        elif head:
            self._write(
                b"HPUB %b %b %d %d\r\n%b%b\r\n" % (subject.encode(), reply.encode(), len(head), size, head, data)
            )
        else:
            self._write(b"PUB %b %b %d\r\n%b\r\n" % (subject.encode(), reply.encode(), size, data))

    def _write(self, command: bytes) -> None:
        if self._status != Client.CONNECTED:
            return
        self._pending.append(command)
        self._pending_data_size += len(command)
        assert self._flush_queue is not None
        if self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.Future())

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        # The answer to a ping may be far back in a long line of messages, each of which shows that the server lives.
        self._pings_outstanding = 0
        # An exception here, such as from a reply address that is not UTF-8, would end nats-py's read loop for good.
        try:
            if handler := self._handlers.get(sid):
                unheard = headers and not data and headers.startswith(b"NATS/1.0 503")
                handler(subject.decode(errors="replace"), reply.decode(errors="replace"), None if unheard else data)
            else:
                await super()._process_msg(sid, subject, reply, data, headers)
        except Exception:
            log.exception("Failed to handle a message on %r.", bytes(subject[:200]))

    async def _process_connect_init(self) -> None:
        await super()._process_connect_init()
        # nats-py does not tell its protocol about the upgrade to TLS, so asyncio would log a warning at each close.
        writer = getattr(self._transport, "_io_writer", None)
        if writer is not None and writer.get_extra_info("sslcontext"):
            writer.transport.get_protocol()._over_ssl = True

    def abort(self) -> None:
        """Drop the socket now. nats-py's own close waits to flush, which a frozen server never lets it."""
        writer = getattr(self._transport, "_io_writer", None)
        if writer is not None:
            writer.transport.abort()

    async def _process_op_err(self, e: Exception) -> None:
        self.abort()
        # nats-py would write these to the closed socket, and fail half-way through its clean-up.
        self._pending, self._pending_data_size = [], 0
        await super()._process_op_err(e)

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # Every way to lose the connection ends here. nats-py's own callback comes after a flush that may never end.
        self.on_lost()
        await super()._close(status, do_cbs)
