"""Getting erased bytes out of the files.

A commit holds many people's records, and the journal can lose only its oldest part. So all that is kept is written
again, and everything before that is cut off. nats-server keeps a stream in files of up to 8 MiB and deletes only whole
ones, so the cut must lie that far past the last erased byte. Each executor then writes its index anew.
"""

import logging
import os

import anyio
from msgspec.structs import replace

from toolbus_actors.executor.retention import Retention
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.jetstream import RAFT_LOG_BYTES
from toolbus_actors.runtime.link import decode_done
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts import subjects
from toolbus_contracts.erasure import ScrubArtifacts, Scrubbed, Scrubbing, ScrubNow
from toolbus_contracts.errors import BusUnavailable, Forbidden, RequestRejected
from toolbus_contracts.lifecycle.bus_records import Padding, Scrub
from toolbus_contracts.settings import KIB
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import Decoder

log = logging.getLogger("toolbus.executor")

_decode_scrubbed: Decoder[Scrubbed] = Decoder(Scrubbed)

_FILE_BYTES = 8 * KIB * KIB
_PADDING_BYTES = 256 * KIB
_ANSWER_WITHIN = 2.0
# How long the other executors get to say how far they are.
_GATHER = 0.3
_TRY_AGAIN_AFTER = 60.0


class Scrubber:
    def __init__(self, term: Term, retention: Retention) -> None:
        self._term, self._retention = term, retention
        self._facts, self._writer = term.ledger.facts, term.writer
        # Somebody waits for what was erased up to this position.
        self._wanted = 0
        self._failures = 0
        self._work = Signal()

    def note_erasure(self) -> None:
        scrub, now = self._facts.scrub, self._term.ledger.now()
        since = scrub.since if scrub.due > scrub.done else now
        self._writer.add(Scrub(at=now, due=self._writer.next_position, done=scrub.done, since=since))
        self._work.set()

    async def scrub_now(self, peer: Peer, request: ScrubNow) -> Scrubbing:
        if peer.role not in ("app", "operator"):
            raise Forbidden("This needs an app's or an operator's credentials.")
        through = int(request.through) if request.through else self._facts.scrub.due
        self._wanted, failures = max(self._wanted, min(through, self._facts.scrub.due)), self._failures
        self._work.set()
        with anyio.move_on_after(_ANSWER_WITHIN):
            while self._facts.scrub.done < min(through, self._facts.scrub.due) or not await self._indexes_are(through):
                if self._failures > failures:
                    raise RequestRejected("The erased bytes could not be removed yet. The executor's log says why.")
                await anyio.sleep(0.1)
            return Scrubbing(through=str(through), done=True)
        return Scrubbing(through=str(through), done=False)

    async def _indexes_are(self, through: int) -> bool:
        """Whether every running executor has scrubbed its index that far."""
        if self._term.ledger.index.scrubbed < through:
            return False
        with self._term.link.exchange() as exchange:
            exchange.send(subjects.SCRUBBED, b"")
            while answer := await exchange.receive(_GATHER):
                if _decode_scrubbed(answer).position < through:
                    return False
        return True

    async def run(self) -> None:
        # Half of the time is left for the work itself, and for an executor that is away.
        patience = self._term.settings.erase_within / 2
        while True:
            scrub = self._facts.scrub
            # A clock that is wrong, either way, only makes it sooner.
            left = patience - abs(self._term.ledger.now() - scrub.since)
            if scrub.due > scrub.done and (left <= 0 or self._wanted > scrub.done):
                if await self._scrub():
                    continue
                self._failures, self._wanted, left = self._failures + 1, 0, _TRY_AGAIN_AFTER
            with anyio.move_on_after(min(left, _TRY_AGAIN_AFTER) if scrub.due > scrub.done else None):
                await self._work.wait()

    async def _scrub(self) -> bool:
        journal, ledger = self._term.journal, self._term.ledger
        due, began = self._facts.scrub.due, self._term.ledger.now()
        await self._writer.stored()
        if journal.replicated and not await self._scrub_artifacts():
            return False
        written = journal.written_bytes
        while journal.written_bytes - written < (RAFT_LOG_BYTES if journal.replicated else _FILE_BYTES):
            if self._term.budget.to_note(2 * _PADDING_BYTES, 0):
                self._writer.add(Padding(at=self._term.ledger.now(), data=os.urandom(_PADDING_BYTES)))
                await self._writer.stored()
            elif not await self._retention.prune(through=ledger.position, mark=True):
                return False
        if not await self._retention.prune(through=ledger.position, mark=True):
            return False
        self._writer.add(replace(self._facts.scrub, at=self._term.ledger.now(), done=due, since=began))
        log.info("What was erased has left the journal.")
        return True

    async def _scrub_artifacts(self) -> bool:
        patience = self._term.settings.unavailable_after
        try:
            await self._term.link.ask(CORE, subjects.ERASE_ARTIFACTS, ScrubArtifacts(), decode_done, patience, 5)
        except BusUnavailable:
            log.warning("The artifact store does not answer, so erased artifacts may still be in NATS's logs.")
            return False
        return True
