"""JetStream's API, for operators' commands. Unlike an actor, a command gives up when JetStream stays away."""

import time
from typing import Any

import anyio
import msgspec

from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import BusUnavailable, ToolbusError
from toolbus_contracts.wire import encode

Json = dict[str, Any]

PATIENCE = 15.0
_NO_STREAM, _UNAVAILABLE = 10059, 10008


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
    reads = operation.startswith(("STREAM.INFO", "STREAM.NAMES"))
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
            if error.code != _UNAVAILABLE:
                raise
            await anyio.sleep(0.2)
    raise BusUnavailable("JetStream does not answer. Is it enabled, and are most of its nodes up?")


async def stream_info(link: Link, stream: str, patience: float = PATIENCE) -> Json | None:
    try:
        return await request(link, f"STREAM.INFO.{stream}", patience=patience)
    except JetStreamRefused as error:
        if error.code != _NO_STREAM:
            raise
        return None


async def own_streams(link: Link, patience: float = PATIENCE) -> list[str]:
    """toolbus's streams and buckets. Others may share its account."""
    names = (await request(link, "STREAM.NAMES", patience=patience))["streams"] or []
    return sorted(name for name in names if name.startswith(("TOOLBUS_", "OBJ_TOOLBUS_", "KV_TOOLBUS_")))


def lagging_replicas(info: Json) -> list[str]:
    return [each["name"] for each in info.get("cluster", {}).get("replicas", ()) if not each.get("current")]


def is_half_restored(journal: Json) -> bool:
    """A restore gives the journal its subject only as its last step."""
    return bool(journal["config"]["subjects"] != [subjects.JOURNAL])
