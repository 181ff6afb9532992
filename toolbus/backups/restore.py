"""Putting a backup on a bus.

The journal comes back under another subject, where no executor can write to it and so none can lead. It gets its own
subject as the last step. A restore that is cut short therefore leaves a bus that does nothing, and can be run again.
"""

from collections import Counter

import anyio

from toolbus import jetstream
from toolbus.backups.archive import Backup, SavedStream
from toolbus.backups.snapshots import upload
from toolbus.backups.unfinished import end_unfinished
from toolbus.core import ACTORS
from toolbus.jetstream import JetStreamRefused, Json
from toolbus.presence import find_actors
from toolbus_actors.executor.journal import STREAM as JOURNAL
from toolbus_actors.executor.journal import Journal
from toolbus_actors.executor.ledger import decode_record
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import ConfigError, State, ToolbusError, WrongState
from toolbus_contracts.records import CallRecord, Carried, Commit
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import Decoder

_decode_commit: Decoder[Commit] = Decoder(Commit)

_CLOSED_SUBJECT = "toolbus.core.restoring"
_STATELESS = ("router", "authorizer")
_NO_ROOM, _NO_PEERS = 10047, 10005
# For the records that end unfinished calls, and for new calls to be accepted afterwards.
_LEAST_ROOM_FACTOR = 1.5
_LEAST_BYTES = 8 * 1024 * 1024


async def restore(
    link: Link, backup: Backup, settings: Settings, *, replace: bool = False, resume: bool = False
) -> Counter[State]:
    """Returns how many unfinished calls were given each outcome. With `resume` they stay as they were."""
    running = await find_actors(link, [actor for actor in ACTORS if actor not in _STATELESS])
    if names := [actor for actor, presence in running.items() if presence.subscribed]:
        raise WrongState(f"Stop every copy of these core actors before restoring: {', '.join(names)}.")
    present = await jetstream.own_streams(link)
    if not replace and (held := await _holdings(link, present, settings)):
        raise WrongState(
            f"This bus already holds {held}, which a restore would erase. Back it up, then add --replace to do so."
        )
    saved = backup.manifest.streams
    try:
        await _delete(link, [name for name in present if name == JOURNAL])
        config = await _put(link, backup, saved[JOURNAL], settings, {"subjects": [_CLOSED_SUBJECT]})
        await _delete(link, [name for name in present if name != JOURNAL])
        for name in saved.keys() - {JOURNAL}:
            await _put(link, backup, saved[name], settings, {})
        ended = Counter[State]() if resume else await end_unfinished(Journal(link, settings, _CLOSED_SUBJECT))
        await jetstream.request(link, f"STREAM.UPDATE.{JOURNAL}", config | {"subjects": [subjects.JOURNAL]})
    except ToolbusError as error:
        raise type(error)(f"{error} The restore is unfinished: run it again before you start the core.") from None
    return ended


async def _holdings(link: Link, streams: list[str], settings: Settings) -> str | None:
    """What would be lost. An unfinished restore holds nothing that its backup does not."""
    infos = {name: info for name in streams if (info := await jetstream.stream_info(link, name))}
    if (journal_info := infos.pop(JOURNAL, None)) is not None:
        if jetstream.is_half_restored(journal_info):
            return None
        journal = Journal(link, settings)
        async for commit, _ in journal.read(*await journal.extent()):
            records = (decode_record(bytes(raw)) for raw in _decode_commit(commit).records)
            if any(isinstance(record, CallRecord | Carried) for record in records):
                return "calls"
    return "artifacts" if any(info["state"]["messages"] for info in infos.values()) else None


async def _delete(link: Link, streams: list[str]) -> None:
    for name in streams:
        await jetstream.request(link, f"STREAM.DELETE.{name}")


async def _put(link: Link, backup: Backup, saved: SavedStream, settings: Settings, changes: Json) -> Json:
    """Returns the stream's config, which is fitted to these servers: they may be fewer or smaller than the old."""
    name = saved.config["name"]
    config = saved.config | changes | {"num_replicas": settings.replicas or (3 if link.connection.clustered else 1)}
    config.pop("placement", None)
    config["max_bytes"] = await _size_that_fits(link, config, saved.state["bytes"])
    with backup.snapshot(name) as snapshot:
        info = await upload(link, config, saved.state, snapshot)
    if info["state"]["last_seq"] < saved.state["last_seq"]:
        raise ToolbusError(f"The snapshot of {name} is incomplete. Use another backup.")
    restored: Json = info["config"]
    return restored


async def _size_that_fits(link: Link, config: Json, used: int) -> int:
    """Tried with an empty stream, since a cluster finds out too late that a snapshot does not fit."""
    size: int = config["max_bytes"]
    give_up = anyio.current_time() + jetstream.PATIENCE
    while True:
        try:
            await jetstream.request(link, f"STREAM.CREATE.{config['name']}", config | {"max_bytes": size})
        except JetStreamRefused as error:
            if error.code == _NO_ROOM or (error.code == _NO_PEERS and "storage" in str(error)):
                size //= 2
                if size < max(used * _LEAST_ROOM_FACTOR, _LEAST_BYTES):
                    raise ConfigError(f"{error} Give the servers more room.") from None
            elif error.code == _NO_PEERS and anyio.current_time() < give_up:
                # A cluster that has just started does not know all its nodes yet.
                await anyio.sleep(0.3)
            else:
                raise
        else:
            await _delete(link, [config["name"]])
            return size
