"""Putting a backup on a bus.

The journal comes back under another subject, where no executor can write to it and so none can lead. It gets its own
subject as the last step. So a restore that is cut short runs none of the backup's calls, and can be run again.
"""

from collections import Counter
from collections.abc import AsyncIterator

from toolbus import jetstream
from toolbus.backups.archive import Backup
from toolbus.backups.rehearsal import clear_rehearsal, rehearse
from toolbus.backups.sizes import fitting_limits
from toolbus.backups.snapshots import replicated, upload
from toolbus.core import ACTORS
from toolbus.presence import find_actors
from toolbus_actors.executor.store.journal import STREAM as JOURNAL
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.labels import Labels, next_generation
from toolbus_actors.executor.store.ledger import decode_commit, decode_record
from toolbus_actors.executor.store.recovery import end_unfinished
from toolbus_actors.runtime.jetstream import Json
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.servers import server_reports
from toolbus_contracts import subjects
from toolbus_contracts.errors import State, ToolbusError, WrongState
from toolbus_contracts.lifecycle.bus_records import AnyRecord, Carried, Remembered
from toolbus_contracts.lifecycle.records import CallRecord, Opening
from toolbus_contracts.settings import Settings

_CLOSED_SUBJECT = "toolbus.core.restoring"
_STATELESS = ("router", "authorizer")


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
    if resume and JOURNAL in present and await _has_gone_on(link, present[JOURNAL], saved[JOURNAL].state, settings):
        raise WrongState(
            "This bus has gone on with calls that are unfinished in the backup, and --resume could run them again. "
            "Leave it out."
        )
    await clear_rehearsal(link)
    reports = await server_reports(link)
    limits = fitting_limits(saved, reports, present.values())
    replicas = settings.replicas or (3 if link.connection.clustered else 1)
    fitted = {name: {"max_bytes": limits[name], "num_replicas": replicas, "placement": None} for name in saved}
    if present:
        await rehearse(link, backup, present, reports, replicas)
    try:
        for name in present:
            await jetstream.request(link, f"STREAM.DELETE.{name}")
        config = await _put(link, backup, JOURNAL, fitted.pop(JOURNAL) | {"subjects": [_CLOSED_SUBJECT]})
        for name, changes in fitted.items():
            await _put(link, backup, name, changes)
        ended = Counter[State]() if resume else await end_unfinished(Journal(link, settings, _CLOSED_SUBJECT))
        # This tells executors that the journal is meant to have gone back.
        configs = [config, present.get(JOURNAL, {}).get("config", {})]
        labels = next_generation(*(Labels.of(each.get("metadata")).generation for each in configs))
        opened = {"subjects": [subjects.JOURNAL], "metadata": labels.put_in(config.get("metadata"))}
        await jetstream.request(link, f"STREAM.UPDATE.{JOURNAL}", config | opened)
    except ToolbusError as error:
        raise type(error)(f"{error} The restore is unfinished: run it again before you start the core.") from None
    return ended


async def _holdings(link: Link, streams: dict[str, Json], settings: Settings) -> str | None:
    """What would be lost. An unfinished restore holds nothing that its backup does not."""
    if JOURNAL in streams:
        if jetstream.is_half_restored(streams[JOURNAL]):
            return None
        async for record in _records(Journal(link, settings)):
            # A memo outlasts its call, and may be all that keeps a business id from running again.
            if isinstance(record, CallRecord | Carried | Remembered):
                return "calls"
    others = (info for name, info in streams.items() if name != JOURNAL)
    return "artifacts" if any(info["state"]["messages"] for info in others) else None


async def _has_gone_on(link: Link, journal: Json, saved: Json, settings: Settings) -> bool:
    """Whether this is the journal that was backed up in the state `saved`, and has news of a call from before then."""
    end = saved["last_seq"]
    if jetstream.is_half_restored(journal) or not journal["state"]["first_seq"] <= end < journal["state"]["last_seq"]:
        return False
    last_saved = await jetstream.request(link, f"STREAM.MSG.GET.{JOURNAL}", {"seq": end})
    if last_saved["message"]["time"] != saved["last_ts"]:
        return False
    later: set[str] = set()
    async for record in _records(Journal(link, settings), after=end):
        if isinstance(record, Opening):
            later.add(record.call_id)
        elif isinstance(record, CallRecord) and record.call_id not in later:
            return True
    return False


async def _records(journal: Journal, after: int = 0) -> AsyncIterator[AnyRecord]:
    first, last = await journal.extent()
    async for commit, _ in journal.read(max(first, after + 1), last):
        for raw in decode_commit(commit).records:
            yield decode_record(bytes(raw))


async def _put(link: Link, backup: Backup, name: str, changes: Json) -> Json:
    """Returns the restored stream's config."""
    saved = backup.manifest.streams[name]
    with backup.snapshot(name) as snapshot:
        await upload(link, saved.config | changes, saved.state, snapshot)
    info = await replicated(link, name)
    if info["state"]["last_seq"] < saved.state["last_seq"]:
        raise ToolbusError(f"The snapshot of {name} is incomplete. Use another backup.")
    config: Json = info["config"]
    return config
