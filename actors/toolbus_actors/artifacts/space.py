"""Creating the bucket, at a size that leaves room for the journal.

NATS sets a stream's whole size aside when it is created, and tells no client how much it has. So the room is found by
trying: the bucket is created as large as will fit, with a mark, and whoever sees that mark cuts it to its share.
"""

from typing import Any

from toolbus_actors.artifacts.bucket import NO_STREAM, STREAM, Bucket, TryAgain, error_code
from toolbus_actors.artifacts.record import ALL_CHUNKS, ALL_RECORDS
from toolbus_actors.runtime.actor import JetStreamWait
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import GIB, Settings

MIN_BYTES = 1024 * 1024
_DEFAULT_BYTES = 8 * GIB
# The bucket takes a quarter of a small server.
_SHARES = 4
# A server with less room than this is the journal's first.
_MIN_SHARED_BYTES = 16 * MIN_BYTES
_MEASURING = "Artifacts of toolbus (being sized)"
_SIZED = "Artifacts of toolbus"
_NO_ROOM, _NO_PEERS = 10047, 10005


async def reserve_space(link: Link, settings: Settings) -> bool:
    """Create the bucket if it is missing and there is room, and apply the settings. Waits while JetStream is away.

    Call it before an executor starts, as a new journal may take all that the server has.
    """
    if 0 < settings.artifact_store_bytes < MIN_BYTES:
        raise ConfigError(f"TOOLBUS_ARTIFACT_STORE_BYTES must be at least {MIN_BYTES}.")
    waiting = JetStreamWait()
    while True:
        try:
            return await _reserve(Bucket(link), settings, clustered=link.connection.clustered)
        except TryAgain as error:
            await waiting.pause(str(error) or "no answer")


async def _reserve(bucket: Bucket, settings: Settings, *, clustered: bool) -> bool:
    answer = await bucket.api(f"STREAM.INFO.{STREAM}")
    if error_code(answer) == NO_STREAM:
        for size, description in await _sizes_to_try(bucket, settings):
            config = _config(size, description, settings.replicas or (3 if clustered else 1))
            answer = await bucket.api(f"STREAM.CREATE.{STREAM}", config)
            if settings.artifact_store_bytes or not _no_room(answer):
                break
        else:
            return False
    config = _checked(answer)["config"]
    changed = dict(config, num_replicas=settings.replicas or config["num_replicas"])
    if config.get("description") == _MEASURING:
        changed |= {"description": _SIZED, "max_bytes": config["max_bytes"] // _SHARES}
    if size := settings.artifact_store_bytes:
        # NATS would make the data fit by dropping the oldest.
        if size < (used := answer["state"]["bytes"]):
            raise ConfigError(f"TOOLBUS_ARTIFACT_STORE_BYTES is less than the {used:,} bytes that artifacts now take.")
        changed["max_bytes"] = size
    if changed != config:
        _checked(await bucket.api(f"STREAM.UPDATE.{STREAM}", changed))
    return True


async def _sizes_to_try(bucket: Bucket, settings: Settings) -> list[tuple[int, str]]:
    if settings.artifact_store_bytes:
        return [(settings.artifact_store_bytes, _SIZED)]
    journals = _checked(await bucket.api("STREAM.NAMES", {"subject": subjects.JOURNAL}))
    if journals.get("streams"):
        return [(size, _SIZED) for size in _halves(_DEFAULT_BYTES, MIN_BYTES)]
    if settings.store_bytes:
        # A journal of a stated size goes first, and the bucket gets what is left.
        return []
    return [(size, _MEASURING) for size in _halves(_DEFAULT_BYTES * _SHARES, _MIN_SHARED_BYTES)]


def _halves(largest: int, smallest: int) -> list[int]:
    return [largest >> times for times in range((largest // smallest).bit_length())]


def _config(size: int, description: str, replicas: int) -> dict[str, Any]:
    return {
        "name": STREAM,
        "description": description,
        "subjects": [ALL_CHUNKS, ALL_RECORDS],
        "storage": "file",
        "max_bytes": size,
        "discard": "new",
        "allow_rollup_hdrs": True,
        "allow_direct": True,
        "num_replicas": replicas,
    }


def _no_room(answer: dict[str, Any]) -> bool:
    code = error_code(answer)
    return code == _NO_ROOM or (code == _NO_PEERS and "storage" in answer["error"].get("description", ""))


def _checked(answer: dict[str, Any]) -> dict[str, Any]:
    if "error" not in answer:
        return answer
    cause = answer["error"].get("description", "")
    if _no_room(answer) or (answer["error"].get("code") == 500 and "replicas" in cause):
        raise ConfigError(
            f"NATS cannot hold the artifact store: {cause}. See TOOLBUS_ARTIFACT_STORE_BYTES and TOOLBUS_REPLICAS."
        )
    raise TryAgain(cause)
