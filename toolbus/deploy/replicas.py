"""Whether each node really holds a stream.

The leader's `current` flag for a replica can be true before that replica has begun to catch up. So each node is asked.
"""

from contextlib import suppress
from typing import NamedTuple

import anyio
import msgspec

from toolbus import jetstream
from toolbus.deploy.config import STREAM_REPORTS
from toolbus_actors.runtime.jetstream import Json
from toolbus_actors.runtime.link import Link
from toolbus_contracts.errors import Forbidden

_REPORT_SECONDS = 1
# On a busy bus a follower is often a message or two behind the leader's last answer.
_LOOKS, _BETWEEN_LOOKS = 4, 0.1


class Replication(NamedTuple):
    """How far a stream's replicas are."""

    # The nodes that are away, or that lack some of the stream.
    behind: list[str]
    # False if no node shows its own state to this account, so that there is only the leader's word.
    proven: bool = True


async def replication(link: Link, info: Json) -> Replication:
    """`info` describes the stream, and is its leader's. `link` is the core's."""
    name, behind = info["config"]["name"], None
    if not info.get("cluster", {}).get("replicas"):
        return Replication([])
    for _ in range(_LOOKS):
        states = await _own_states(link, name, len(info["cluster"]["replicas"]) + 1)
        lacking = set(lacking_nodes(info, states))
        behind = lacking if behind is None else behind & lacking
        if not behind or states is None:
            break
        await anyio.sleep(_BETWEEN_LOOKS)
        if (later := await jetstream.stream_info(link, name)) and later["cluster"].get("leader"):
            info = later
    return Replication(sorted(behind or ()), proven=states is not None)


def lacking_nodes(info: Json, states: dict[str, Json] | None) -> list[str]:
    """The followers that have less than the leader had. `states` is each node's own view, by its name."""

    def progress(state: Json) -> tuple[int, int]:
        return state.get("last_seq", -1), state.get("messages", 0)

    return [
        each["name"]
        for each in info["cluster"].get("replicas", ())
        if not each.get("current")
        or (states is not None and progress(states.get(each["name"], {})) < progress(info["state"]))
    ]


async def _own_states(link: Link, stream: str, expected: int) -> dict[str, Json] | None:
    """None if no node answers."""
    states: dict[str, Json] | None = None
    with link.exchange() as exchange, suppress(Forbidden):
        exchange.send(STREAM_REPORTS, b'{"streams": true}')
        while len(states or ()) < expected and (data := await exchange.receive(_REPORT_SECONDS)):
            answer, states = msgspec.json.decode(data), states or {}
            for detail in answer.get("data", {}).get("stream_detail", ()):
                if detail["name"] == stream:
                    states[answer["server"]["name"]] = detail["state"]
    return states
