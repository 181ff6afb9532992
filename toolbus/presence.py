"""Which core actors are up."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import anyio

from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.core import Alive
from toolbus_contracts.wire import Decoder

_decode_alive: Decoder[Alive] = Decoder(Alive)

_FIRST_ANSWER_SECONDS = 3
_OTHER_ANSWERS_SECONDS = 0.5


class Copy(NamedTuple):
    alive: Alive
    # The least by which its clock differs from ours.
    skew: float


class Presence(NamedTuple):
    copies: list[Copy]
    # A copy is connected, though it may be frozen and not have answered.
    subscribed: bool


def skew(their_time: float, asked_at: float, answered_at: float) -> float:
    """An answer was made at some moment between the two, so only a time outside them proves a difference."""
    return their_time - min(max(their_time, asked_at), answered_at)


async def find_actors(link: Link, actors: Iterable[str]) -> dict[str, Presence]:
    found = dict.fromkeys(actors, Presence([], False))

    async def ping(actor: str) -> None:
        copies: list[Copy] = []
        with link.exchange() as exchange:
            asked_at = time.time()
            exchange.send(subjects.ping(actor), b"")
            while data := await exchange.receive(_OTHER_ANSWERS_SECONDS if copies else _FIRST_ANSWER_SECONDS):
                alive = _decode_alive(data)
                copies.append(Copy(alive, skew(alive.at, asked_at, time.time())))
            if not copies and not exchange.unheard:
                # The ping may have gone to a copy that was just stopping. NATS now says whether it is still there.
                exchange.send(subjects.ping(actor), b"")
                await exchange.receive(_OTHER_ANSWERS_SECONDS)
            found[actor] = Presence(copies, not exchange.unheard)

    async with anyio.create_task_group() as tasks:
        for actor in found:
            tasks.start_soon(ping, actor)
    return found
