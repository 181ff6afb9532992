"""Ports that toolbus listens on."""

import os
import re
import socket

from toolbus_contracts.errors import ConfigError

_LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]:|(?P<host>[^:]+):)?(?P<port>[0-9]{1,5})")


def split_address(text: str) -> tuple[str, int] | None:
    """The parts of PORT or HOST:PORT. The host is by default loopback."""
    found = _ADDRESS.fullmatch(text.strip())
    if found is None or int(found["port"]) > 65535:
        return None
    return found["ipv6"] or found["host"] or _LOOPBACK, int(found["port"])


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, purpose: str) -> socket.socket:
    """Port 0 takes a free one. `purpose` is for the error, such as "the console"."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OverflowError:
        cause = "a port is at most 65535"
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
    raise ConfigError(f"Cannot listen on {_address(host, port)} for {purpose}: {cause}.")


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine reaches it."""
    host, port, *_ = listener.getsockname()
    return f"http://{_address({'0.0.0.0': _LOOPBACK, '::': '::1'}.get(host, host), port)}"
