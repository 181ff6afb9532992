"""JetStream's API, for operators' commands. Unlike an actor, a command gives up when JetStream stays away."""

import time

import anyio

from toolbus_actors.artifacts.bucket import STREAM as ARTIFACTS
from toolbus_actors.executor.store.journal import STREAM as JOURNAL
from toolbus_actors.runtime.jetstream import JetStream, JetStreamRefused, Json, Unanswered
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects

PATIENCE = 40.0
# A request that changes nothing is sent again after this long.
_READ_PATIENCE = 2.0


async def request(link: Link, operation: str, body: Json | None = None, patience: float = PATIENCE) -> Json:
    """Sends again only if it is safe: the request changes nothing, or JetStream has not taken it."""
    give_up = time.monotonic() + patience
    reads = operation.startswith("STREAM.INFO")
    while True:
        left = give_up - time.monotonic()
        try:
            return await JetStream(link, min(left, _READ_PATIENCE) if reads else left).api(operation, body)
        except Unanswered as error:
            if not (reads or error.unheard) or time.monotonic() >= give_up:
                raise
        except JetStreamRefused as error:
            if not error.passing or left < 1:
                raise
            await anyio.sleep(0.2)


async def stream_info(link: Link, stream: str, patience: float = PATIENCE) -> Json | None:
    """None if there is no such stream."""
    try:
        return await request(link, f"STREAM.INFO.{stream}", patience=patience)
    except JetStreamRefused as error:
        if not error.absent:
            raise
        return None


async def own_streams(link: Link, patience: float = PATIENCE) -> dict[str, Json]:
    """Those of toolbus's streams that exist, the journal first."""
    return {name: info for name in (JOURNAL, ARTIFACTS) if (info := await stream_info(link, name, patience))}


def is_half_restored(journal: Json) -> bool:
    """A restore gives the journal its subject only as its last step."""
    return bool(journal["config"]["subjects"] != [subjects.JOURNAL])
