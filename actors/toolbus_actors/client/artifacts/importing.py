"""Fetching a URL that someone else may have chosen."""

import base64
import binascii
import re
import socket
import ssl
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import anyio
import anyio.to_thread
import httpx

from toolbus_actors.client.artifacts.source import is_media_type
from toolbus_contracts.artifacts import CHUNK_BYTES, ArtifactTooLarge, ImportFailed
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Python calls parts of these global: protocol assignments, relays, tunnels, documentation, and Azure's host service.
_ALSO_PRIVATE = [
    ip_network(network)
    for network in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")
]
_HOST = re.compile(rb"[A-Za-z0-9_.:-]{1,254}")
_CONNECT_TIMEOUT = 10


class Fetched(NamedTuple):
    body: bytes | AsyncIterator[bytes]
    media_type: str | None


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _ALSO_PRIVATE)


def _networks(listed: str) -> list[Network]:
    try:
        return [ip_network(network) for network in listed.replace(",", " ").split()]
    except ValueError as error:
        raise ConfigError(f"TOOLBUS_IMPORT_NETWORKS must list networks such as 10.1.0.0/16: {error}.") from None


def _too_large(limit: int) -> ArtifactTooLarge:
    return ArtifactTooLarge(f"An import may have at most {limit:,} bytes.")


def _stated(media_type: str) -> str | None:
    vague = media_type.lower().endswith("/octet-stream")
    return media_type if is_media_type(media_type) and not vague else None


def _decode_data_uri(uri: str, limit: int) -> Fetched:
    # One byte takes at most four characters, as base64 that is then percent-encoded.
    if len(uri) > 5 * limit + 1024:
        raise _too_large(limit)
    head, comma, text = uri[len("data:") :].partition(",")
    if not comma:
        raise ImportFailed("A data: URI needs a comma before its data.")
    kind, _, last = head.strip().rpartition(";")
    try:
        data = unquote_to_bytes(text)
        if last.strip().lower() == "base64":
            packed = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(packed + b"=" * (-len(packed) % 4), b"-_", validate=True)
        else:
            kind = head.strip()
    except (binascii.Error, UnicodeError):
        raise ImportFailed("The data of the data: URI is not validly encoded.") from None
    if len(data) > limit:
        raise _too_large(limit)
    return Fetched(data, _stated(kind))


async def _permitted_addresses(url: httpx.URL, allowed: Sequence[Network]) -> list[Address]:
    if url.scheme not in ("http", "https") or not _HOST.fullmatch(url.raw_host) or not 0 <= (url.port or 0) < 2**16:
        raise ImportFailed("Only valid http, https and data: URLs can be imported.")
    try:
        found = await anyio.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    except OSError:
        raise ImportFailed(f"The host {url.host!r} was not found.") from None
    addresses = list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))
    permitted = [address for address in addresses if is_public(address) or any(address in net for net in allowed)]
    if not permitted:
        raise ImportFailed(f"The host {url.host!r} has a private address. TOOLBUS_IMPORT_NETWORKS can allow it.")
    return permitted


async def _get(client: httpx.AsyncClient, url: httpx.URL, addresses: Iterable[Address]) -> httpx.Response:
    """Connects to an address that was checked. The name is only sent and verified, never looked up again."""
    failure: Exception | None = None
    for address in addresses:
        request = client.build_request(
            "GET",
            url.copy_with(host=str(address)),
            headers={"Host": url.netloc.decode(), "Accept-Encoding": "identity"},
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        try:
            return await client.send(request, stream=True)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            failure = error
    raise ImportFailed(f"Cannot connect to {url.host!r}: {str(failure) or 'it timed out'}.")


class _Inflater:
    """httpx inflates each piece whole, and a small one can hold gigabytes."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._member.eof:
                if not data:
                    return
                self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
            piece = self._member.decompress(data, CHUNK_BYTES)
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield piece
            if not data and len(piece) < CHUNK_BYTES:
                return

    @property
    def finished(self) -> bool:
        return self._member.eof


async def _body(response: httpx.Response, limit: int) -> AsyncIterator[bytes]:
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise ImportFailed(f"The server sent the encoding {encoding[:40]!r}, which was not asked for.")
    inflater = None if encoding in ("", "identity") else _Inflater()
    size = 0
    async for raw in response.aiter_raw():
        for piece in inflater.feed(raw) if inflater else (raw,):
            size += len(piece)
            if max(size, response.num_bytes_downloaded) > limit:
                raise _too_large(limit)
            yield piece
    if inflater and not inflater.finished:
        raise ImportFailed("The server's compressed data ends too soon.")


async def _follow(stack: AsyncExitStack, url: httpx.URL, settings: Settings) -> httpx.Response:
    allowed = _networks(settings.import_networks)
    tls = await anyio.to_thread.run_sync(ssl.create_default_context)
    for _ in range(settings.import_redirects + 1):
        addresses = await _permitted_addresses(url, allowed)
        # A client for each hop: two names on one address must share neither a connection nor cookies.
        client = httpx.AsyncClient(verify=tls, trust_env=False, timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT))
        response = await _get(await stack.enter_async_context(client), url, addresses)
        stack.push_async_callback(response.aclose)
        if response.status_code == httpx.codes.OK:
            return response
        if not response.has_redirect_location:
            raise ImportFailed(f"{url.host!r} answered with the status {response.status_code}.")
        await response.aclose()
        url = url.join(response.headers["Location"])
    raise ImportFailed(f"The URL redirects more than {settings.import_redirects} times.")


@asynccontextmanager
async def fetching(url: str, settings: Settings) -> AsyncIterator[Fetched]:
    """The time limit covers the block. No error repeats the URL, which may hold a secret."""
    url, limit = url.strip(), settings.import_max_bytes
    if url[:5].lower() == "data:":
        yield await anyio.to_thread.run_sync(_decode_data_uri, url, limit)
        return
    try:
        async with AsyncExitStack() as stack:
            with anyio.fail_after(settings.import_timeout):
                response = await _follow(stack, httpx.URL(url), settings)
                if int(response.headers.get("Content-Length", 0)) > limit:
                    raise _too_large(limit)
                yield Fetched(_body(response, limit), _stated(response.headers.get("Content-Type", "")))
    except TimeoutError:
        raise ImportFailed(f"The import took more than {settings.import_timeout:g} s.") from None
    except (httpx.InvalidURL, UnicodeError):
        raise ImportFailed("The URL, or one that it redirects to, is not valid.") from None
    except (httpx.HTTPError, ssl.SSLError, zlib.error) as error:
        raise ImportFailed(f"The download broke off ({type(error).__name__}).") from None
