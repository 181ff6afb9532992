"""Fetching the earlier turns of a conversation from the executor, and keeping the latest ones at hand."""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from toolbus_actors.worker.context import RunControl
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, RequestRejected, RunNotStarted
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.conversations import NO_SUCH_TURN, PARTS_OF_A_TURN, ReadTurns, TurnPage
from toolbus_contracts.wire import Decoder

_decode_page: Decoder[TurnPage] = Decoder(TurnPage | Rejected | Retry)

_KEPT_BYTES = 64 * 1024 * 1024
_KEPT_SECONDS = 600
_MOST_TURNS = 32


class Turn(NamedTuple):
    """An earlier call. Its texts are JSON, so that each request decodes a copy of its own."""

    input: bytes
    reply: bytes
    # None if another model wrote the reply.
    provider_state: str | None
    after: str | None

    @property
    def size(self) -> int:
        return len(self.input) + len(self.reply) + len(self.provider_state or "") + 500


class _Link(msgspec.Struct):
    after: str | None = None


class TurnCache:
    """The turns that one model has read lately. With them, a step fetches only the step before it."""

    def __init__(self) -> None:
        # By app, principal and call id, with the time of the latest use. The oldest comes first.
        self._kept: OrderedDict[tuple[str, str, str], tuple[Turn, float]] = OrderedDict()
        self._bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    async def up_to(self, last: str | None, control: RunControl) -> list[Turn]:
        """The conversation that ends with the call `last`, oldest first."""
        job, turns = control.job, []
        fetched: dict[str, list[bytes]] = {}
        while last is not None:
            if kept := self._kept.get(key := (job.app, job.principal, last)):
                turn = kept[0]
            else:
                turn = await _fetch(last, fetched, control)
            self._keep(key, turn)
            turns.append(turn)
            last = turn.after
        return turns[::-1]

    def _keep(self, key: tuple[str, str, str], turn: Turn) -> None:
        self._bytes += 0 if self._kept.pop(key, None) else turn.size
        self._kept[key] = (turn, time.monotonic())
        self._let_go()

    def _let_go(self) -> None:
        """A timer does this too, so that an idle worker does not keep the words of someone who has been erased."""
        stale = time.monotonic() - _KEPT_SECONDS
        while self._kept and (self._bytes > _KEPT_BYTES or next(iter(self._kept.values()))[1] < stale):
            self._bytes -= self._kept.popitem(last=False)[1][0].size
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_KEPT_SECONDS / 10, self._let_go) if self._kept else None


async def _fetch(call_id: str, fetched: dict[str, list[bytes]], control: RunControl) -> Turn:
    """A page may hold earlier turns too, which are left in `fetched`."""
    while len(fetched.get(call_id, ())) < PARTS_OF_A_TURN:
        most, skip = _MOST_TURNS if fetched else 1, len(fetched.get(call_id, ()))
        request = ReadTurns(run=control.job.run, call_id=call_id, skip=skip, most=most)
        try:
            page = await control.ask(request, _decode_page, control.job.timeout / 2)
        except RequestRejected as error:
            raise InputProblem(NO_SUCH_TURN) from error
        except BusUnavailable as error:
            raise RunNotStarted("The earlier turns could not be read.") from error
        for owner, part in page.parts:
            fetched.setdefault(owner, []).append(bytes(part))
    input, reply, state = fetched[call_id][:PARTS_OF_A_TURN]
    return Turn(input, reply, msgspec.json.decode(state), msgspec.json.decode(input, type=_Link).after)
