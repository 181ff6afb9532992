"""Getting nats-server without root and without installing anything: from apt, or from its makers' releases."""

import hashlib
import io
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

RELEASE = "2.15.1"
RELEASES_URL = "https://github.com/nats-io/nats-server/releases/download"
DEBIAN_SUITE = "forky"
_PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm7", "armv6l": "arm6", "i686": "386"}
_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# The machine's update hooks are about its own package lists, and need root.
_NO_HOOKS = "".join(f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"))


class FetchFailed(Exception):
    """The text says why, in one line."""


def ways_to_fetch() -> dict[str, Callable[[Path], None]]:
    """The sources for this machine, best first. Each writes a nats-server to the path that it is given."""
    release = {"its makers' release": fetch_release}
    if not shutil.which("apt-get"):
        return {**release}
    if is_debian():
        return {"apt": lambda target: fetch_with_apt(target, DEBIAN_SUITE)}
    # Debian's key is not there, and the machine's own package may be years old.
    return {"apt": lambda target: fetch_with_apt(target, None), **release}


def is_debian() -> bool:
    """Whether apt here can check the packages of any Debian suite."""
    return _os_release().get("ID") == "debian"


def install_command(folder: Path) -> str:
    """What a user can run when fetching failed. `folder` is one where the server will be found."""
    if sys.platform == "darwin" or shutil.which("brew"):
        return "brew install nats-server"
    if shutil.which("dnf"):
        return "sudo dnf install nats-server"
    if shutil.which("apk"):
        return "sudo apk add nats-server"
    return f"GOBIN={shlex.quote(str(folder))} go install github.com/nats-io/nats-server/v2@latest"


def fetch_release(target: Path, version: str = RELEASE) -> None:
    """Unpack the makers' archive, if it matches their checksum. Its program is static, so it runs on Alpine too."""
    machine = platform.machine().lower()
    name = f"nats-server-v{version}-{platform.system().lower()}-{_PROCESSORS.get(machine, machine)}"
    listed = (line.split() for line in _download(version, "SHA256SUMS").decode(errors="replace").splitlines())
    checksum = next((words[0] for words in listed if words[1:] == [f"{name}.tar.gz"]), None)
    if checksum is None:
        raise FetchFailed(f"it lists no {name}.tar.gz")
    packed = _download(version, f"{name}.tar.gz")
    if hashlib.sha256(packed).hexdigest() != checksum:
        raise FetchFailed(f"{name}.tar.gz does not match its published checksum")
    try:
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            program = archive.extractfile(f"{name}/nats-server")
            target.write_bytes(program.read() if program else b"")
    except (tarfile.TarError, KeyError, EOFError):
        raise FetchFailed(f"{name}.tar.gz holds no nats-server") from None
    target.chmod(0o755)


def _download(version: str, file: str) -> bytes:
    # Slow to import, and most starts fetch nothing.
    import httpx

    try:
        answer = httpx.get(f"{RELEASES_URL}/v{version}/{file}", follow_redirects=True, timeout=20)
    except httpx.HTTPError as error:
        raise FetchFailed(str(error) or type(error).__name__) from None
    if not answer.is_success:
        raise FetchFailed(f"HTTP {answer.status_code} for {file}")
    return answer.content


def fetch_with_apt(target: Path, debian_suite: str | None) -> None:
    """Unpack the package of a Debian suite, or else of the machine's own sources. apt's own state is not touched."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="apt-") as name:
        work = Path(name).absolute()
        (work / "lists" / "partial").mkdir(parents=True)
        (work / "no-hooks.conf").write_text(_NO_HOOKS)
        options = {
            "Dir::State::Lists": work / "lists",
            "Dir::Cache": work,
            "Acquire::Languages": "none",
            "Acquire::Retries": 1,
            "Acquire::http::Timeout": 20,
            "APT::Update::Error-Mode": "any" if debian_suite else "persistent",
        }
        if debian_suite:
            source = f"deb [signed-by={_DEBIAN_KEYRING}] {_debian_mirror()} {debian_suite} main\n"
            (work / "sources.list").write_text(source)
            options |= {
                "Dir::Etc::SourceList": work / "sources.list",
                "Dir::Etc::SourceParts": "-",
                "APT::Default-Release": "",
            }
        apt = ["apt-get", "-q", "-c", str(work / "no-hooks.conf")]
        apt += [part for key, value in options.items() for part in ("-o", f"{key}={value}")]
        _run(*apt, "update", cwd=work)
        _run(*apt, "download", "nats-server", cwd=work)
        for package in work.glob("nats-server_*.deb"):
            _run("dpkg-deb", "--extract", str(package), str(work / "files"))
        unpacked = next((work / "files").glob("usr/*bin/nats-server"), None)
        if unpacked is None:
            raise FetchFailed("the package holds no nats-server")
        os.replace(unpacked, target)


def _debian_mirror() -> str:
    codename = _os_release().get("VERSION_CODENAME")
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)")
    for line in listed.splitlines():
        release, _, rest = line.partition(" ")
        component, _, address = rest.partition(" ")
        # Other vendors' repositories use the codename too, but Debian's has an -updates suite beside it.
        if release == codename and component == "main" and f"{codename}-updates main {address}" in listed:
            return address
    return "http://deb.debian.org/debian"


def _os_release() -> dict[str, str]:
    try:
        return platform.freedesktop_os_release()
    except OSError:
        return {}


def _run(*command: str, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=300
        )
    except subprocess.TimeoutExpired:
        raise FetchFailed("no answer in 5 minutes") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
        raise FetchFailed(next((line for line in lines if line.startswith("E:")), lines[-1]))
    return done.stdout
