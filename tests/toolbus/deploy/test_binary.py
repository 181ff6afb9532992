"""Scripts that only state a version stand in for servers here: these tests are about the choice among them."""

import hashlib
import io
import platform
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from toolbus.deploy import binary, fetch
from toolbus.deploy.binary import find_server
from toolbus_contracts.errors import ConfigError

BUILDS = ("linux-amd64", "linux-arm64", "darwin-amd64", "darwin-arm64")
MKDIR, COPY = shutil.which("mkdir"), shutil.which("cp")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def server(folder, version):
    return script(folder / "nats-server", f"echo nats-server: v{version}")


class Releases(BaseHTTPRequestHandler):
    """Like the makers' site, it answers with a redirect to the file."""

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        if self.path.startswith(f"/v{fetch.RELEASE}/") and name in self.server.files:
            self.send_response(302)
            self.send_header("Location", f"/files/{name}")
            self.end_headers()
        elif self.path.startswith("/files/"):
            self.server.sent.append(name)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.server.files[name])
        else:
            self.send_error(404)


def release():
    files = {}
    for build in BUILDS:
        name, packed = f"nats-server-v{fetch.RELEASE}-{build}", io.BytesIO()
        program = f"#!/bin/sh\necho nats-server: v{fetch.RELEASE} # {build}\n".encode()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            member = tarfile.TarInfo(f"{name}/nats-server")
            member.size = len(program)
            archive.addfile(member, io.BytesIO(program))
        files[f"{name}.tar.gz"] = packed.getvalue()
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items())
    return files | {"SHA256SUMS": sums.encode()}


@pytest.fixture(autouse=True)
def site(monkeypatch):
    """The releases, on loopback. It has no files until a test gives it some."""
    with HTTPServer(("127.0.0.1", 0), Releases) as site:
        site.files, site.sent = {}, []
        monkeypatch.setattr(fetch, "RELEASES_URL", f"http://127.0.0.1:{site.server_port}")
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("TOOLBUS_NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path / 'first'}:{tmp_path / 'second'}:.")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(binary, "SYSTEM_FOLDERS", (str(tmp_path / "sbin"),))
    monkeypatch.chdir(tmp_path)


def with_apt(tmp_path, monkeypatch, system, version):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": system})
    script(tmp_path / "first/apt-get", 'case "$*" in *download*) echo > nats-server_1.deb;; esac')
    packaged = server(tmp_path / "package", version)
    script(tmp_path / "first/dpkg-deb", f'{MKDIR} -p "$3/usr/sbin" && {COPY} "{packaged}" "$3/usr/sbin"')


@pytest.mark.parametrize("place", ["second", "sbin", "cache/toolbus"])
def test_the_newest_server_wins_wherever_it_is(tmp_path, place):
    server(tmp_path / "first", "2.15.9")
    server(tmp_path, "9.0.0")
    newest = server(tmp_path / place, "2.15.27")
    assert find_server(pytest.fail) == (newest, (2, 15, 27))


def test_the_variable_wins_and_is_never_second_guessed(tmp_path, monkeypatch):
    server(tmp_path / "first", "2.15.1")
    monkeypatch.setenv("TOOLBUS_NATS_SERVER", str(server(tmp_path / "mine", "2.10.0")))
    assert find_server(pytest.fail).version == (2, 10, 0)
    server(tmp_path / "mine", "2.9.25")
    with pytest.raises(ConfigError, match=r"needs 2\.10"):
        find_server()
    script(tmp_path / "mine/nats-server", "echo something else")
    with pytest.raises(ConfigError, match="not a nats-server"):
        find_server()


@pytest.mark.parametrize(
    ("system", "machine", "build"),
    [
        ("Darwin", "arm64", "darwin-arm64"),
        ("Darwin", "x86_64", "darwin-amd64"),
        ("Linux", "aarch64", "linux-arm64"),
        ("Linux", "x86_64", "linux-amd64"),
    ],
)
def test_without_apt_the_release_is_fetched_and_nothing_is_installed(
    tmp_path, monkeypatch, site, system, machine, build
):
    site.files = release()
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    for manager in ("brew", "dnf", "apk"):
        script(tmp_path / "first" / manager, f"echo > '{tmp_path}/installed'")
    server(tmp_path / "cache/toolbus", "2.10.27")
    found = find_server(print)
    assert found.path == tmp_path / "cache/toolbus/nats-server" and build in found.path.read_text()
    assert found.version >= binary.CURRENT and not (tmp_path / "installed").exists()


def test_an_archive_that_does_not_match_its_checksum_is_not_kept(tmp_path, site):
    site.files = {name: data if name == "SHA256SUMS" else data + b"\0" for name, data in release().items()}
    with pytest.raises(ConfigError, match="does not match its published checksum"):
        find_server(print)
    assert not list(tmp_path.rglob("nats-server*"))


@pytest.mark.parametrize(
    ("system", "packaged", "from_site"),
    [("debian", "2.15.0", False), ("ubuntu", "2.15.0", False), ("ubuntu", "2.10.7", True)],
)
def test_the_package_of_apt_is_taken_if_it_is_current(tmp_path, monkeypatch, site, system, packaged, from_site):
    site.files = release()
    with_apt(tmp_path, monkeypatch, system, packaged)
    assert str(find_server(print)) == f"nats-server {fetch.RELEASE if from_site else packaged}"
    assert bool(site.sent) == from_site


@pytest.mark.parametrize(("cached", "used"), [("2.9.10", "2.10.7"), ("2.12.7", "2.12.7")])
def test_a_failed_fetch_leaves_the_newest_server_and_is_not_tried_on_every_start(tmp_path, monkeypatch, cached, used):
    server(tmp_path / "cache/toolbus", cached)
    with_apt(tmp_path, monkeypatch, "ubuntu", "2.10.7")
    said = []
    found = find_server(said.append)
    assert "HTTP 404" in said[-1] and f"Using nats-server {used}" in said[-1]
    assert find_server(pytest.fail) == found


def test_with_no_usable_server_the_error_gives_a_command_and_the_next_start_tries_again(tmp_path, site):
    server(tmp_path / "sbin", "2.9.10")
    with pytest.raises(ConfigError, match=r"Run: .* install .*nats-server"):
        find_server(print)
    site.files = release()
    assert find_server(print).version >= binary.CURRENT


def test_starts_at_the_same_time_fetch_once(site):
    site.files = release()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(find_server, [print] * 4))) == 1
    assert site.sent.count("SHA256SUMS") == 1
