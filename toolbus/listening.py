"""Ports that commands listen on."""

import os
import re
import socket

from toolbus.deploy.nodes import LOOPBACK
from toolbus.deploy.plan import address
from toolbus_contracts.errors import ConfigError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]:|(?P<host>[^:]+):)?(?P<port>[0-9]{1,5})")


def split_address(text: str) -> tuple[str, int] | None:
    """The parts of PORT or HOST:PORT. The host is by default loopback."""
    found = _ADDRESS.fullmatch(text.strip())
    if found is None or int(found["port"]) > 65535:
        return None
    return found["ipv6"] or found["host"] or LOOPBACK, int(found["port"])


def listen(host: str, port: int, purpose: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ConfigError(f"Cannot listen on {address(host, port)} for {purpose}: {cause}.") from None


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine reaches it."""
    host, port, *_ = listener.getsockname()
    return f"http://{address({'0.0.0.0': LOOPBACK, '::': '::1'}.get(host, host), port)}"
