"""Which nats-server to run."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from toolbus.deploy.fetch import FetchFailed, install_command, ways_to_fetch
from toolbus.deploy.files import locked, make_private_folder, write_private
from toolbus_contracts.errors import ConfigError

Version = tuple[int, int, int]

# The first that can flush each write.
OLDEST: Version = (2, 10, 0)
# What toolbus is tested on. An older server is used only if this one cannot be had.
CURRENT: Version = (2, 15, 0)
SYSTEM_FOLDERS = ("/usr/sbin",)
_RETRY_FETCH_AFTER = 24 * 3600


class ServerBinary(NamedTuple):
    """A nats-server program on this machine."""

    path: Path
    version: Version

    def __str__(self) -> str:
        return f"nats-server {'.'.join(map(str, self.version))}"


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toolbus"


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def find_server(say: Callable[[str], None] = _to_stderr) -> ServerBinary:
    """TOOLBUS_NATS_SERVER, else the newest server on this machine. Fetches one if none is current."""
    if chosen := os.environ.get("TOOLBUS_NATS_SERVER"):
        return _chosen(chosen)
    found = _newest(_candidates())
    if found and (found.version >= CURRENT or _fetch_failed_lately()):
        return found
    try:
        return _fetch(say, has_fallback=found is not None)
    except (FetchFailed, ConfigError) as error:
        cause = str(error).rstrip(".")
        if (found := _newest(_candidates())) is None:
            raise ConfigError(f"Could not get nats-server ({cause}). Run: {install_command(cache_dir())}") from None
        say(f"Could not get a newer nats-server ({cause}). Using {found}.")
        return found


def identify(path: Path) -> ServerBinary | None:
    """None if this is not a nats-server that runs here."""
    try:
        done = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(rb"nats-server: v(\d+)\.(\d+)\.(\d+)", done.stdout)
    return ServerBinary(path, (int(match[1]), int(match[2]), int(match[3]))) if match else None


def _chosen(name: str) -> ServerBinary:
    path = shutil.which(os.path.expanduser(name))
    binary = identify(Path(path).absolute()) if path else None
    if binary is None:
        raise ConfigError(f"TOOLBUS_NATS_SERVER is {name!r}, which is not a nats-server that runs here.")
    if binary.version < OLDEST:
        raise ConfigError(f"TOOLBUS_NATS_SERVER is {binary}; toolbus needs 2.10 or later.")
    return binary


def _candidates() -> list[Path]:
    folders = [*os.get_exec_path(), *SYSTEM_FOLDERS, str(cache_dir())]
    # A relative entry of PATH would run a file from whatever folder the user is in.
    paths = (Path(folder, "nats-server") for folder in folders if os.path.isabs(folder))
    return list(dict.fromkeys(path.resolve() for path in paths if os.access(path, os.X_OK)))


def _newest(paths: Iterable[Path]) -> ServerBinary | None:
    usable = (binary for path in paths if (binary := identify(path)) and binary.version >= OLDEST)
    return max(usable, key=lambda binary: binary.version, default=None)


def _fetch_failed_lately() -> bool:
    try:
        return time.time() - (cache_dir() / "fetch-failed").stat().st_mtime < _RETRY_FETCH_AFTER
    except OSError:
        return False


def _fetch(say: Callable[[str], None], *, has_fallback: bool) -> ServerBinary:
    cache = cache_dir().absolute()
    target, failure_note = cache / "nats-server", cache / "fetch-failed"
    say(f"Found no nats-server {CURRENT[0]}.{CURRENT[1]} or later. Getting one into {cache}; this happens once.")
    make_private_folder(cache)
    with locked(cache / "fetch.lock", patience=900, busy="another process has been fetching it for 15 minutes"):
        # Whoever held the lock has just tried the same.
        if (binary := identify(target)) and binary.version >= CURRENT:
            return binary
        if has_fallback and _fetch_failed_lately():
            raise FetchFailed("another process has just tried")
        failure_note.unlink(missing_ok=True)
        causes = []
        for source, fetch in ways_to_fetch().items():
            say(f"Fetching nats-server from {source}.")
            try:
                binary = _keep_if_newer(fetch, target)
            except (FetchFailed, OSError) as error:
                causes.append(f"{source}: {error}")
                continue
            if binary.version >= CURRENT:
                say(f"Got {binary}.")
                return binary
            causes.append(f"{source} has only {binary}")
        write_private(failure_note, "\n".join(causes).encode())
        raise FetchFailed("; ".join(causes))


def _keep_if_newer(fetch: Callable[[Path], None], target: Path) -> ServerBinary:
    """A newer server may have opened a store already, so a fetch never puts an older one in its place."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="fetch-") as folder:
        fetch(fetched := Path(folder, target.name))
        if (binary := identify(fetched)) is None:
            raise FetchFailed("its nats-server does not run here")
        if (present := identify(target)) is None or present.version < binary.version:
            os.replace(fetched, target)
    return binary._replace(path=target)
