"""What a client and a NATS server settle before the first message: the address, TLS and the login."""

import re
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.keys import find_key, read_key
from toolbus_contracts.errors import ConfigError

_DEFAULT_PORT = 4222
_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)")


class Refused(ConnectionError):
    """The address, the credentials or the server's set-up is wrong, so trying again will not help."""


class Address(NamedTuple):
    host: str
    port: int
    tls: bool


class ServerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a server says of itself as it greets a client."""

    server_id: str = ""
    version: str = "0.0.0"
    max_payload: int = 1024 * 1024
    # The name of its cluster, if it is in one.
    cluster: str | None = None
    tls_required: bool = False
    tls_available: bool = False
    # Text for the client to sign, if the server knows users by their keys.
    nonce: str | None = None

    @property
    def release(self) -> tuple[int, int, int]:
        """The version as numbers, without a suffix such as `-RC.1`."""
        found = _VERSION.match(self.version)
        return (int(found[1]), int(found[2]), int(found[3])) if found else (0, 0, 0)


def address_of(url: str) -> Address:
    """Reads `nats://host:port` or `tls://host:port`. The scheme and the port may be left out."""
    try:
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        if parts.scheme in ("nats", "tls") and parts.hostname and parts.hostname.encode("idna"):
            return Address(parts.hostname, parts.port or _DEFAULT_PORT, parts.scheme == "tls")
    except ValueError:
        pass
    raise Refused("the URL is invalid; write nats://HOST:PORT or tls://HOST:PORT")


def tls_context(address: Address, credentials: Credentials, info: ServerInfo) -> ssl.SSLContext | None:
    """How to encrypt the connection, if either side asks for that."""
    if not (address.tls or credentials.tls_ca or info.tls_required):
        return None
    # Going on in plain text would hand the password to whoever answered.
    if not (info.tls_required or info.tls_available):
        raise Refused("a secure connection is wanted, and the server offers no TLS")
    try:
        return ssl.create_default_context(cadata=credentials.tls_ca)
    except (ssl.SSLError, ValueError, TypeError):
        raise Refused("tls_ca in the credentials is not a certificate in PEM form") from None


def login(credentials: Credentials, info: ServerInfo) -> dict[str, str]:
    """The fields of CONNECT that prove who the client is."""
    # A password that someone typed must be checked, whatever key lies beside it.
    if credentials.password or not (credentials.key or credentials.key_file):
        return {"user": credentials.user, "pass": credentials.password}
    if not info.nonce:
        raise Refused("the credentials hold a key, and the server knows no user by a key")
    try:
        # Read for each connection, so that a renewed JWT is used without a restart.
        return (find_key(credentials.key) or read_key(Path(credentials.key_file or ""))).login(info.nonce)
    except ConfigError as error:
        raise Refused(str(error).rstrip(".")) from None


def introduction(credentials: Credentials, info: ServerInfo, name: str) -> bytes:
    """The CONNECT line. `name` is what the server's monitoring shows for this connection."""
    # With `no_responders`, the server says at once when a request has no subscriber. It says so in a header.
    options = {"verbose": False, "pedantic": False, "protocol": 1, "headers": True, "no_responders": True}
    return b"CONNECT %b\r\n" % msgspec.json.encode(
        options | {"name": name, "lang": "python"} | login(credentials, info)
    )
