"""Private files, and locks between processes."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakSet

from toolbus_contracts.errors import ConfigError

_not_for_forks: WeakSet[IO[bytes]] = WeakSet()


def _close_in_fork() -> None:
    for file in list(_not_for_forks):
        file.close()


os.register_at_fork(after_in_child=_close_in_fork)


def keep_from_forks(file: IO[bytes]) -> None:
    """For a file whose closing says that this process has ended: a forked child must not hold it open."""
    _not_for_forks.add(file)


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot {action}: {error.strerror or error}.") from None


def make_private_folder(folder: Path) -> None:
    with explained(f"create the folder {folder}"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file in one step. A new one has mode 0600, and one that already has this content is left alone."""
    make_private_folder(path.parent)
    with explained(f"write {path}"):
        if path.exists() and path.read_bytes() == content:
            return
        handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with open(handle, "wb") as file:
                if path.exists():
                    _keep_readers(handle, path.stat())
                file.write(content)
                file.flush()
                os.fsync(handle)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _keep_readers(handle: int, old: os.stat_result) -> None:
    """A server that runs as a user of its own must still be able to read a config that root has written again."""
    # Only root may give a file away.
    with suppress(PermissionError):
        os.fchown(handle, old.st_uid, old.st_gid)
        # A file that everyone could read was not opened to its group on purpose.
        if old.st_mode & 0o044 == 0o040:
            os.fchmod(handle, 0o640)


@contextmanager
def locked(path: Path, *, patience: float, busy: str) -> Iterator[IO[bytes]]:
    """Hold a lock that the system releases when its holders die. Raises ConfigError(busy) if it stays taken."""
    with explained(f"open {path}"):
        handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with open(handle, "r+b", buffering=0) as file:
        keep_from_forks(file)
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ConfigError(busy) from None
                time.sleep(0.02)
        yield file
