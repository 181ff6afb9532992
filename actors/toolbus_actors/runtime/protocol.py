"""The bytes of the NATS client protocol, with no I/O.

Each operation is a line that ends in CRLF. The line of a message ends with the size of the body that follows it:

    MSG <subject> <subscription> [reply] <size>
    HMSG <subject> <subscription> [reply] <size of the headers> <size of headers and body>
"""

import logging
from collections.abc import Callable, Mapping

log = logging.getLogger("toolbus.link")

# Called with subject, reply address and body. The body is None when NATS says that nobody heard a request.
Handler = Callable[[str, str, bytes | None], None]

PING, PONG = b"PING\r\n", b"PONG\r\n"

# The server closes a connection that sends a line of over 4,096 bytes. This leaves room for the verb and the sizes.
_MAX_ADDRESS_BYTES = 4000
# The longest line from a server is its INFO, which lists the cluster's nodes.
_MAX_LINE_BYTES = 1024 * 1024
_MAX_BODY_BYTES = 64 * 1024 * 1024
_HEADERS_START = "NATS/1.0"


class ProtocolError(Exception):
    """What came is not the NATS protocol, so nothing after it can be read."""


class Notice(bytes):
    """The empty body of a message in which the server reports a status, such as `404 Message Not Found`."""

    code: str
    description: str


def publication(subject: str, reply: str, data: bytes, headers: Mapping[str, str] | None, max_payload: int) -> bytes:
    """The bytes that publish a message. Raises ValueError for one that the server would misread, or hang up over."""
    address = f"{subject} {reply}"
    encoded = address.encode()
    if not subject or address.count(" ") != 1 or not address.isprintable() or len(encoded) > _MAX_ADDRESS_BYTES:
        raise ValueError("its subject or reply address is not a valid one")
    head = _header_block(headers) if headers else b""
    size = len(head) + len(data)
    if size > max_payload:
        raise ValueError(f"its {size:,} bytes are over the server's max_payload")
    line = b"HPUB %b %d %d\r\n%b" % (encoded, len(head), size, head) if head else b"PUB %b %d\r\n" % (encoded, size)
    # Formatting a large body in would allocate twice, and take many times as long.
    return b"".join((line, data, b"\r\n"))


def _header_block(headers: Mapping[str, str]) -> bytes:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if not all(map(str.isprintable, lines)):
        raise ValueError("a header holds a control character")
    return "\r\n".join([_HEADERS_START, *lines, "\r\n"]).encode()


def subscription(subject: str, queue: str, number: str) -> bytes:
    """The bytes that subscribe to a subject, as one of a queue group if `queue` is not empty."""
    address = f"{subject} {queue}"
    if not subject or address.count(" ") != 1 or not address.isprintable():
        raise ValueError(f"Cannot subscribe to {address.strip()!r}: it is not a valid subject.")
    return f"SUB {address} {number}\r\n".encode()


class Reader:
    """Takes a server's bytes in pieces of any size. Messages go to their handlers, and other lines to `on_line`."""

    def __init__(self, handlers: Mapping[str, Handler], on_line: Callable[[str], None]) -> None:
        self._handlers = handlers
        self._on_line = on_line
        # The start of an operation that has not come whole, and how many more bytes it needs at least.
        self._pieces: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> None:
        """Raises ProtocolError. What a handler raises is logged, and the next message is read."""
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            # Joining only once keeps the cost of a large message linear.
            if self._missing > 0:
                return
            data, self._pieces = b"".join(self._pieces), []
        at, available, handlers = 0, len(data), self._handlers
        while at < available:
            line_end = data.find(b"\r\n", at)
            if line_end < 0:
                if available - at > _MAX_LINE_BYTES:
                    raise ProtocolError("a line has no end")
                self._pieces, self._missing = [data[at:]], 1
                return
            # A sender may put any bytes in a subject or a reply address.
            line = data[at:line_end].decode(errors="replace")
            words, start = line.split(" "), line_end + 2
            if words[0] == "MSG":
                has_headers = False
            elif words[0] == "HMSG":
                has_headers = True
            else:
                self._on_line(line)
                at = start
                continue
            try:
                subject, number, size = words[1], words[2], int(words[-1])
                head_size = int(words[-2]) if has_headers else 0
            except (IndexError, ValueError):
                raise ProtocolError(f"cannot read {line[:80]!r}") from None
            if not 0 <= head_size <= size <= _MAX_BODY_BYTES:
                raise ProtocolError(f"impossible sizes in {line[:80]!r}")
            end = start + size
            if end + 2 > available:
                self._pieces, self._missing = [data[at:]], end + 2 - available
                return
            at = end + 2
            # Messages that were under way still come after a subscription has ended.
            if handler := handlers.get(number):
                body = _status(data[start:end]) if has_headers and head_size == size else data[start + head_size : end]
                try:
                    handler(subject, words[3] if len(words) > 4 + has_headers else "", body)
                except Exception:
                    log.exception("Failed to handle a message on %r.", subject[:200])


def _status(headers: bytes) -> bytes | None:
    """The body to hand on for a message that is only headers."""
    first_line = headers.partition(b"\r\n")[0].decode(errors="replace")
    code, _, description = first_line.removeprefix(_HEADERS_START).strip().partition(" ")
    if code == "503":
        return None
    if not code:
        return b""
    notice = Notice()
    notice.code, notice.description = code, description
    return notice
