"""Where an index lies. Executors that share a folder each lock a numbered slot in it."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from toolbus_contracts.errors import ConfigError

_SUFFIXES = ("-wal", "-shm", "")


def inodes_of(path: Path) -> list[int]:
    """Those of an index's files, which tell them from others of the same names. Empty if one is missing."""
    try:
        return [os.stat(f"{path}{suffix}").st_ino for suffix in _SUFFIXES]
    except OSError:
        return []


def delete_index(path: Path) -> None:
    for suffix in _SUFFIXES:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def delete_unused(folder: Path) -> None:
    """Delete the indexes of executors that have stopped."""
    for lock in folder.glob("*.lock"):
        with suppress(BlockingIOError), _locked(lock):
            delete_index(lock.with_suffix(".sqlite"))


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lock
    finally:
        os.close(lock)


class Slot:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks = ExitStack()
        self._lock: int | None = None
        self._number = 0

    def take(self) -> Path:
        """The index's path in the first free slot, or in the one that is held already if its lock still exists."""
        try:
            if self._lock is None or not os.fstat(self._lock).st_nlink:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                for number in itertools.count():
                    with suppress(BlockingIOError):
                        self._lock = self._locks.enter_context(_locked(self._folder / f"{number}.lock"))
                        self._number = number
                        break
        except OSError as error:
            raise ConfigError(
                f"The executor cannot keep its index in {self._folder}: {error.strerror}. Set TOOLBUS_DIR."
            ) from None
        return self._folder / f"{self._number}.sqlite"

    def close(self) -> None:
        self._locks.close()
