"""JetStream's API, for operators' commands. Unlike an actor, a command gives up when JetStream stays away."""

import time
from typing import Any

import anyio
import msgspec

from toolbus_actors.artifacts.bucket import STREAM as ARTIFACTS
from toolbus_actors.executor.store.journal import STREAM as JOURNAL
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import BusUnavailable, ToolbusError
from toolbus_contracts.wire import encode

Json = dict[str, Any]

PATIENCE = 40.0
NO_STREAM = 10059
# A cluster says that it has no suitable peers until it has heard from its nodes, or of the room that they have freed.
_PASSING = _UNAVAILABLE, _NO_PEERS = 10008, 10005


class JetStreamRefused(ToolbusError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


def answer_of(operation: str, data: bytes) -> Json:
    answer = msgspec.json.decode(data, type=Json)
    if error := answer.get("error"):
        raise JetStreamRefused(f"NATS refused {operation}: {error.get('description')}.", error.get("err_code", 0))
    return answer


async def request(link: Link, operation: str, body: Json | None = None, patience: float = PATIENCE) -> Json:
    """Sends again only if it is safe: the request changes nothing, or JetStream has not taken it."""
    give_up = time.monotonic() + patience
    reads = operation.startswith("STREAM.INFO")
    while (left := give_up - time.monotonic()) > 0:
        with link.exchange() as exchange:
            exchange.send(f"$JS.API.{operation}", encode(body) if body else b"")
            data = await exchange.receive(min(left, 2) if reads else left)
        try:
            if data is not None:
                return answer_of(operation, data)
            if not (reads or exchange.unheard):
                break
        except JetStreamRefused as error:
            if error.code not in _PASSING or (error.code == _NO_PEERS and left < 1):
                raise
            await anyio.sleep(0.2)
    raise BusUnavailable("JetStream does not answer. Is it enabled, and are most of its nodes up?")


async def stream_info(link: Link, stream: str, patience: float = PATIENCE) -> Json | None:
    try:
        return await request(link, f"STREAM.INFO.{stream}", patience=patience)
    except JetStreamRefused as error:
        if error.code != NO_STREAM:
            raise
        return None


async def own_streams(link: Link, patience: float = PATIENCE) -> dict[str, Json]:
    """Those of toolbus's streams that exist, the journal first."""
    return {name: info for name in (JOURNAL, ARTIFACTS) if (info := await stream_info(link, name, patience))}


def is_half_restored(journal: Json) -> bool:
    """A restore gives the journal its subject only as its last step."""
    return bool(journal["config"]["subjects"] != [subjects.JOURNAL])
