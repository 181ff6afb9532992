"""A backup: a zip file with a manifest, and a JetStream snapshot of each stream."""

import os
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import msgspec

from toolbus import jetstream
from toolbus.backups.snapshots import download
from toolbus.deploy.files import explained
from toolbus_actors.executor.store.journal import STREAM as JOURNAL
from toolbus_actors.runtime.link import Link
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.lifecycle.records import FORMAT

_MANIFEST = "toolbus-backup.json"


class SavedStream(msgspec.Struct, frozen=True):
    config: dict[str, Any]
    state: dict[str, Any]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    # Of the stored data.
    format: int
    toolbus: str
    # The version that made the snapshots. An earlier one may not load them.
    nats_server: str | None = None
    # The backup holds everything that was stored before this moment.
    made_at: float
    streams: dict[str, SavedStream]


class Backup:
    def __init__(self, archive: zipfile.ZipFile, manifest: Manifest) -> None:
        self._archive = archive
        self.manifest = manifest

    def snapshot(self, stream: str) -> IO[bytes]:
        return self._archive.open(_member(stream))


def _member(stream: str) -> str:
    return f"{stream}.tar.s2"


async def write_backup(link: Link, path: Path) -> Manifest:
    """The file appears only once it is whole and on disk. Only its owner can read it."""
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists. Give the backup a new name.")
    streams = await jetstream.own_streams(link)
    if (journal := streams.get(JOURNAL)) is None:
        raise ConfigError("This bus has no journal, so there is nothing to back up. Has an executor ever run on it?")
    if jetstream.is_half_restored(journal):
        raise ConfigError("A restore on this bus has not finished, so there is nothing to back up.")
    manifest = Manifest(
        format=FORMAT,
        toolbus=version("toolbus"),
        nats_server=link.connection.info.version,
        made_at=time.time(),
        streams={},
    )
    with explained(f"write {path}"), _new_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        # An artifact is stored before any call names it, so with the journal first none is missed.
        for stream in streams:
            with archive.open(_member(stream), "w", force_zip64=True) as member:
                described = await download(link, stream, member)
            manifest.streams[stream] = SavedStream(described["config"], described["state"])
        archive.writestr(_MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


@contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    handle, unfinished = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".part")
    try:
        with open(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        os.replace(unfinished, path)
        # The new name is on disk only once its folder is.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    finally:
        Path(unfinished).unlink(missing_ok=True)


@contextmanager
def open_backup(path: Path) -> Iterator[Backup]:
    """Reads the whole file first, so that damage shows before anything is changed."""
    with explained(f"read {path}"):
        file = path.open("rb")
    with file:
        try:
            archive = zipfile.ZipFile(file)
            manifest = msgspec.json.decode(archive.read(_MANIFEST), type=Manifest)
            for stream in {JOURNAL, *manifest.streams}:
                archive.getinfo(_member(stream))
            damaged = archive.testzip()
        except (zipfile.BadZipFile, KeyError, EOFError, OSError, NotImplementedError, msgspec.DecodeError):
            raise ConfigError(f"{path} is not a toolbus backup, or is cut short or damaged.") from None
        if damaged:
            raise ConfigError(f"{path} is damaged: the checksum of {damaged} does not match.")
        if manifest.format > FORMAT:
            raise ConfigError(
                f"{path} has format {manifest.format}, and this toolbus reads up to {FORMAT}. "
                f"Use toolbus {manifest.toolbus} or later."
            )
        yield Backup(archive, manifest)
