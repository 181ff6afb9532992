"""Importing URLs. Every request goes to a server that these tests start on loopback."""

import gzip
import ssl
import subprocess
import threading
import tracemalloc
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import quote, unquote

import anyio
import pytest
from msgspec.structs import replace

import toolbus
from tests.actors.artifacts.support import MIB, artifacts_of, noise
from toolbus.testing import open_testbed
from toolbus_actors.client.artifacts.importing import is_public

BODY = noise(MIB + 1)
GIF = b"GIF89a\x01\x00\x01\x00" + bytes(20)
PAGES = {
    "/file": ({"Content-Type": "audio/ogg"}, BODY),
    "/vague": ({"Content-Type": "application/octet-stream"}, GIF),
    "/gzip": ({"Content-Encoding": "gzip"}, gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
    "/deflate": ({"Content-Encoding": "deflate"}, zlib.compress(BODY)),
    "/bomb": ({"Content-Encoding": "gzip"}, gzip.compress(bytes(60 * MIB))),
    "/cut-gzip": ({"Content-Encoding": "gzip"}, gzip.compress(BODY)[:-100]),
    "/bad-gzip": ({"Content-Encoding": "gzip"}, BODY),
    "/brotli": ({"Content-Encoding": "br"}, b"x"),
    "/cut": ({"Content-Length": str(2 * MIB)}, BODY),
    "/huge": ({"Content-Length": str(10**12)}, b""),
    "/long": ({}, BODY * 5),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        path, _, target = self.path.partition("?")
        redirect = {"Location": unquote(target) or self.path, "Set-Cookie": "a=b"}
        headers, body = (redirect, b"") if path == "/go" else PAGES.get(path, ({}, b""))
        self.send_response(302 if path == "/go" else 200 if path in (*PAGES, "/drip") else 404)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
            while path == "/drip" and not self.server.closing.wait(0.05):
                self.wfile.write(b".")

    def log_message(self, *_):
        pass


@contextmanager
def serving(host, tls=None):
    with ThreadingHTTPServer((host, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.closing, server.url = [], threading.Event(), f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def web():
    with serving("127.0.0.1") as server:
        yield server


@pytest.fixture(scope="module")
async def bus(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        yield await testbed.start()


@pytest.fixture
def importing(bus, request):
    """Import with other settings, and check that a failure stores nothing."""

    async def import_url(url, **settings):
        artifacts = artifacts_of(bus, request.node.name)
        allowed = {"import_networks": "127.0.0.1", "import_max_bytes": 3 * MIB}
        artifacts._settings = replace(artifacts._settings, **allowed | settings)
        before = await artifacts.list()
        try:
            artifact = await artifacts.import_url(url)
        except toolbus.ToolbusError:
            assert await artifacts.list() == before
            raise
        return await artifacts.get(artifact), artifact.media_type

    return import_url


@pytest.mark.parametrize(
    "address",
    "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.9.9.9 169.254.169.254 172.16.0.1 192.168.1.1 192.0.0.192 198.18.0.1 "  # noqa: SIM905
    "224.0.0.1 240.0.0.1 255.255.255.255 168.63.129.16 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 fe80::1 "
    "fec0::1 fc00::1 fd00:ec2::254 ff0e::1 64:ff9b::7f00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1".split(),
)
def test_an_address_that_is_not_on_the_internet_is_private(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"])
def test_an_address_on_the_internet_is_public(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "a@127.1"])
async def test_by_default_a_private_address_is_refused_before_any_request(bus, web, host):
    with pytest.raises(toolbus.ImportFailed, match="private"):
        await artifacts_of(bus).import_url(f"http://{host}:{web.server_port}/file")
    assert web.seen == []


async def test_a_redirect_to_a_private_address_is_refused(importing, web):
    with serving("127.0.0.2") as inner, pytest.raises(toolbus.ImportFailed, match="private"):
        await importing(f"{web.url}/go?{quote(inner.url)}/file")
    assert (len(web.seen), inner.seen) == (1, [])


async def test_a_name_is_looked_up_once_and_the_checked_address_is_used(importing, web, monkeypatch):
    lookups = []

    async def lookup(host, *_, **__):
        lookups.append(host)
        return [(0, 0, 0, "", ("127.0.0.1" if len(lookups) == 1 else "127.0.0.2", 0))]

    monkeypatch.setattr(anyio, "getaddrinfo", lookup)
    assert await importing(f"http://files.invalid:{web.server_port}/file") == (BODY, "audio/ogg")
    assert (len(lookups), web.seen[0]["Host"]) == (1, f"files.invalid:{web.server_port}")


async def test_a_certificate_is_checked_against_the_name(importing, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with serving("127.0.0.1", tls) as server:
        with pytest.raises(toolbus.ImportFailed, match="CERTIFICATE_VERIFY_FAILED"):
            await importing(f"https://localhost:{server.server_port}/file")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await importing(f"https://localhost:{server.server_port}/file") == (BODY, "audio/ogg")
        with pytest.raises(toolbus.ImportFailed, match="mismatch"):
            await importing(f"https://127.0.0.1:{server.server_port}/file")


async def test_proxy_variables_are_ignored(importing, web, monkeypatch):
    with serving("127.0.0.1") as proxy:
        for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
            monkeypatch.setenv(name, proxy.url)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        assert (await importing(f"{web.url}/file"))[0] == BODY
    assert proxy.seen == []


async def test_a_redirect_to_another_host_takes_no_password_or_cookie_along(importing, web):
    with serving("127.0.0.2") as other:
        url = web.url.replace("//", "//ann:secret@") + f"/go?{quote(other.url)}/vague"
        assert await importing(url, import_networks="127.0.0.0/30") == (GIF, "image/gif")
    assert web.seen[0]["Authorization"] and not other.seen[0]["Authorization"] and not other.seen[0]["Cookie"]


@pytest.mark.parametrize("path", ["/gzip", "/deflate", "/go?/file"])
async def test_compressed_and_redirected_files_arrive_whole(importing, web, path):
    assert (await importing(web.url + path))[0] == BODY


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing?token=secret", "404"),
        ("/go", "more than 5 times"),
        ("/go?file:///etc/hostname", "Only valid http"),
        ("/go?data:,x", "valid"),
        ("/go?http://127.0.0.1:x", "valid|broke off"),
        ("/cut", "broke off"),
        ("/cut-gzip", "ends too soon"),
        ("/bad-gzip", "broke off"),
        ("/brotli", "'br'"),
    ],
)
async def test_a_failed_import_says_why_and_keeps_the_url_to_itself(importing, web, path, cause):
    with pytest.raises(toolbus.ImportFailed, match=cause) as failure:
        await importing(web.url + path)
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize(
    "url", ["", "/etc/hostname", "file:///etc/hostname", "http://", "http://127.0.0.1:99999", "http://\0"]
)
async def test_only_web_and_data_urls_are_taken(importing, url):
    with pytest.raises(toolbus.ImportFailed):
        await importing(url)


@pytest.mark.parametrize("path", ["/huge", "/long", "/bomb"])
async def test_an_import_past_the_size_limit_is_refused_in_little_memory(importing, web, path):
    tracemalloc.start()
    try:
        with pytest.raises(toolbus.ArtifactTooLarge):
            await importing(web.url + path)
        assert tracemalloc.get_traced_memory()[1] < 30 * MIB
    finally:
        tracemalloc.stop()


async def test_a_server_that_drips_is_cut_off(importing, web):
    with pytest.raises(toolbus.ImportFailed, match="took more than"):
        await importing(f"{web.url}/drip", import_timeout=0.5)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("data:text/csv;base64,YSxi", (b"a,b", "text/csv")),
        (" DATA:Text/CSV;charset=utf-8;BASE64,YSx\r\niYw\n", (b"a,bc", "text/csv;charset=utf-8")),
        ("data:a/b;base64,-_8%3D", (b"\xfb\xff", "a/b")),
        ("data:,Gr%C3%BC%C3%9Fe,%20ü", ("Grüße, ü".encode(), "text/plain")),
    ],
)
async def test_a_data_uri_is_decoded(importing, uri, expected):
    assert await importing(uri) == expected


async def test_a_malformed_or_large_data_uri_is_refused(importing):
    for uri in "data:text/plain", "data:;base64,a", "data:;base64,a$b$", "data:,\ud800":
        with pytest.raises(toolbus.ImportFailed):
            await importing(uri)
    with pytest.raises(toolbus.ArtifactTooLarge):
        await importing("data:,12345", import_max_bytes=4)
