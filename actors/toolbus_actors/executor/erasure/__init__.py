"""Erasure: taking a principal's calls out of sight at once, and their bytes out of the files soon after."""

from toolbus_actors.executor.erasure.eraser import Eraser
from toolbus_actors.executor.erasure.scrubber import Scrubber
from toolbus_actors.executor.retention import Retention
from toolbus_actors.executor.term import Term
from toolbus_contracts.erasure import Erase, Erasure, Scrubbing, ScrubNow
from toolbus_contracts.subjects import Peer


class Erasing:
    def __init__(self, term: Term, retention: Retention) -> None:
        self._tasks = term.tasks
        self._scrubber = Scrubber(term, retention)
        self._eraser = Eraser(term, self._scrubber)
        term.writer.observers.append(self._eraser.update)

    async def answer(self, peer: Peer, request: Erase | ScrubNow) -> Erasure | Scrubbing:
        if isinstance(request, Erase):
            return await self._eraser.erase(peer, request)
        return await self._scrubber.scrub_now(peer, request)

    async def run(self) -> None:
        self._tasks.start_soon(self._scrubber.run)
        await self._eraser.run()
