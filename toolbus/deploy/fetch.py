"""Getting nats-server from the platform's package manager, without root."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

DEBIAN_SUITE = "trixie"
_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# The machine's update hooks are about its own package lists, and need root.
_NO_HOOKS = "".join(f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"))


class FetchFailed(Exception):
    """The text says why, in one line."""


def fetch_server(target: Path, say: Callable[[str], None]) -> None:
    """Make `target` a nats-server, from the first package manager here that delivers one."""
    ways: list[tuple[str, Callable[[], None]]] = []
    if shutil.which("apt-get"):
        suite = DEBIAN_SUITE if _os_release().get("ID") == "debian" else None
        ways.append(("apt", lambda: fetch_with_apt(target, suite)))
    if shutil.which("brew"):
        ways.append(("Homebrew", lambda: _fetch_with_brew(target)))
    causes = []
    for name, fetch in ways:
        say(f"Fetching the nats-server package with {name}.")
        try:
            return fetch()
        except (FetchFailed, OSError) as error:
            causes.append(f"{name}: {error}")
    raise FetchFailed("; ".join(causes) or "there is neither apt nor Homebrew here")


def install_command(folder: Path) -> str:
    """What a user can run when fetching failed. `folder` is one where the server will be found."""
    if sys.platform == "darwin" or shutil.which("brew"):
        return "brew install nats-server"
    if _os_release().get("ID") == "debian":
        return "sudo apt-get install nats-server"
    if shutil.which("dnf"):
        return "sudo dnf install nats-server"
    return f"GOBIN={shlex.quote(str(folder))} go install github.com/nats-io/nats-server/v2@latest"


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


def _fetch_with_brew(target: Path) -> None:
    _run("brew", "install", "nats-server")
    installed = Path(_run("brew", "--prefix", "nats-server").strip(), "bin", "nats-server")
    target.unlink(missing_ok=True)
    target.symlink_to(installed)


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
