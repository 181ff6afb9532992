"""Creating the bucket, at a size that leaves room for the journal.

NATS sets a stream's whole size aside when it is created. Unless a setting gives the bucket's size, it takes a share of
the storage that the servers are configured with. Where they do not show that, the journal goes first.
"""

from toolbus_actors.artifacts.bucket import STREAM
from toolbus_actors.artifacts.record import ALL_CHUNKS, ALL_RECORDS
from toolbus_actors.runtime.jetstream import JetStream, JetStreamRefused, Json
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.servers import configured_storage
from toolbus_contracts import subjects
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import GIB, Settings

MIN_BYTES = 1024 * 1024
_DEFAULT_BYTES = 8 * GIB
# The bucket takes a quarter of a small server.
_SHARES = 4
# A server with less room than this is the journal's first.
_MIN_SHARED_BYTES = 16 * MIN_BYTES
_PATIENCE = 3.0


async def reserve_space(link: Link, settings: Settings) -> None:
    """Create the bucket if it is missing and there is room, and apply the settings. Waits while JetStream is away.

    Call it before an executor starts, as a new journal may take all that the server has.
    """
    if 0 < settings.artifact_store_bytes < MIN_BYTES:
        raise ConfigError(f"TOOLBUS_ARTIFACT_STORE_BYTES must be at least {MIN_BYTES}.")
    jetstream = JetStream(link, _PATIENCE)

    async def reserve() -> None:
        try:
            if info := await jetstream.info(STREAM, from_leader=False):
                await _apply_settings(jetstream, info, settings)
            else:
                await _create(link, jetstream, settings)
        except JetStreamRefused as error:
            if error.cannot_hold:
                advice = "See TOOLBUS_ARTIFACT_STORE_BYTES and TOOLBUS_REPLICAS."
                raise ConfigError(f"NATS cannot hold the artifact store: {error.cause}. {advice}") from None
            raise

    await jetstream.persistently(reserve)


async def _apply_settings(jetstream: JetStream, info: Json, settings: Settings) -> None:
    config, size = info["config"], settings.artifact_store_bytes
    # NATS would make the data fit by dropping the oldest.
    if 0 < size < (used := info["state"]["bytes"]):
        raise ConfigError(f"TOOLBUS_ARTIFACT_STORE_BYTES is less than the {used:,} bytes that artifacts now take.")
    wanted = {"max_bytes": size, "num_replicas": settings.replicas}
    if (changed := config | {name: value for name, value in wanted.items() if value}) != config:
        await jetstream.api(f"STREAM.UPDATE.{STREAM}", changed)


async def _create(link: Link, jetstream: JetStream, settings: Settings) -> None:
    replicas = settings.replicas or jetstream.default_replicas
    size = settings.artifact_store_bytes or await _default_size(link, jetstream, settings, replicas)
    while size >= MIN_BYTES:
        try:
            await jetstream.api(f"STREAM.CREATE.{STREAM}", _config(size, replicas))
            return
        except JetStreamRefused as error:
            if settings.artifact_store_bytes or not error.no_room:
                raise
        # Other streams hold some of the room.
        size //= 2


async def _default_size(link: Link, jetstream: JetStream, settings: Settings, replicas: int) -> int:
    """0 if the bucket must wait for the journal, and take what that leaves."""
    if (await jetstream.api("STREAM.NAMES", {"subject": subjects.JOURNAL})).get("streams"):
        return _DEFAULT_BYTES
    storage = None if settings.store_bytes else await configured_storage(link, replicas)
    return min(storage // _SHARES, _DEFAULT_BYTES) if storage and storage >= _MIN_SHARED_BYTES else 0


def _config(size: int, replicas: int) -> Json:
    return {
        "name": STREAM,
        "description": "Artifacts of toolbus",
        "subjects": [ALL_CHUNKS, ALL_RECORDS],
        "storage": "file",
        "max_bytes": size,
        "discard": "new",
        "allow_rollup_hdrs": True,
        "allow_direct": True,
        "num_replicas": replicas,
    }
