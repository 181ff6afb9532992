"""Proving that these servers can load a backup, before anything is erased for it.

Each snapshot is restored under another name, beside the streams that it is to replace, and deleted again.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import anyio

from toolbus import jetstream
from toolbus.backups.archive import Backup
from toolbus.backups.sizes import least_limit, limits_beside
from toolbus.backups.snapshots import upload
from toolbus_actors.runtime.jetstream import JetStreamRefused, Json
from toolbus_actors.runtime.link import Link
from toolbus_contracts.errors import BusUnavailable, ConfigError, ToolbusError

_STREAM = "TOOLBUS_REHEARSAL"
_SUBJECT = "toolbus.core.rehearsal"
# A snapshot from before 2.15 holds its stream's name. The server says this only after it has unpacked all of one.
_UNPACKED = "stream names do not match"


async def rehearse(link: Link, backup: Backup, present: dict[str, Json], reports: list[Json], replicas: int) -> None:
    """Raises unless every snapshot loads. Either way the `present` streams keep all that they hold."""
    versions = sorted({each["version"] for each in reports} or {link.connection.info.version})
    if len({version.rpartition(".")[0] for version in versions}) > 1:
        # Any node may be the one that loads it.
        raise ConfigError(f"The nodes run nats-server {' and '.join(versions)}. Finish the upgrade, then restore.")
    saved = backup.manifest.streams
    size = max(least_limit(each.state) for each in saved.values())
    own = {"name": _STREAM, "subjects": [_SUBJECT], "max_bytes": size, "num_replicas": replicas, "placement": None}
    async with _lowered(link, present, limits_beside(size, present, reports)):
        for name, stream in saved.items():
            try:
                with backup.snapshot(name) as snapshot:
                    await upload(link, stream.config | own, stream.state, snapshot)
            except ToolbusError as error:
                if _UNPACKED not in str(error):
                    unreachable = isinstance(error, BusUnavailable) and not isinstance(error, JetStreamRefused)
                    raise (BusUnavailable if unreachable else ToolbusError)(
                        _refusal(backup, versions[0], error)
                    ) from None
            finally:
                await clear_rehearsal(link)


async def clear_rehearsal(link: Link) -> None:
    """Delete the trial copy, which a restore that was killed may have left too."""
    with anyio.CancelScope(shield=True):
        try:
            await jetstream.request(link, f"STREAM.DELETE.{_STREAM}")
        except JetStreamRefused as error:
            if not error.absent:
                raise


def _refusal(backup: Backup, version: str, error: ToolbusError) -> str:
    made_on = backup.manifest.nats_server
    advice = (
        "" if made_on == version else f" It was made on {made_on or 'an unknown version'}: use that or a later one."
    )
    return f"Nothing was erased, since nats-server {version} cannot load this backup.{advice} {error}"


@asynccontextmanager
async def _lowered(link: Link, present: dict[str, Json], limits: dict[str, int]) -> AsyncIterator[None]:
    """A stream reserves its whole limit, so on a small server the trial copy has to borrow from those."""

    async def set_limit(name: str, limit: int) -> None:
        with anyio.CancelScope(shield=True):
            await jetstream.request(link, f"STREAM.UPDATE.{name}", present[name]["config"] | {"max_bytes": limit})

    async with AsyncExitStack() as stack:
        for name, limit in limits.items():
            if limit < (before := present[name]["config"]["max_bytes"]):
                await set_limit(name, limit)
                stack.push_async_callback(set_limit, name, before)
        yield
