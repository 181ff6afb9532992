"""Erasing a principal's calls. A call goes whole, and only the hashes of its keys stay.

An unfinished call cannot go, since its worker may still report and a flow needs its children to go on. It is cancelled
and marked, and goes with its children when it is done.
"""

import logging
import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import anyio

from toolbus_actors.executor.erasure.scrubber import Scrubber
from toolbus_actors.executor.store import erasure_queries
from toolbus_actors.executor.store.entries import Entry, LedgerCall
from toolbus_actors.executor.store.sleepers import of_principal
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts import keys, subjects
from toolbus_contracts.artifacts import ARTIFACT_ID
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.erasure import MAX_NAMED, ArtifactsErased, Erase, EraseArtifacts, Erasure
from toolbus_contracts.errors import BusUnavailable, Forbidden, RequestRejected
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.bus_records import Erased, Memo, Remembered
from toolbus_contracts.lifecycle.records import Aliased, EraseRequested
from toolbus_contracts.settings import KIB
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import Decoder, encode

log = logging.getLogger("toolbus.executor")

_decode_erased: Decoder[ArtifactsErased] = Decoder(ArtifactsErased | Rejected | Retry)

_AT_ONCE = 200
_ARTIFACT_PATIENCE = 20.0
_TRY_AGAIN_AFTER = 5.0


class _Asker(NamedTuple):
    by: str
    via: str


class _Made(NamedTuple):
    """The erased calls that have changed after a position, and the artifacts that they have named since."""

    after: int
    calls: list[str]
    artifacts: set[str]


def _app_of(peer: Peer, request: Erase) -> str:
    if peer.role == "operator":
        if request.app is None:
            raise RequestRejected("An operator must name the app whose principal is to be erased.")
        return request.app
    if peer.role != "app" or request.app not in (None, peer.name):
        raise Forbidden("An app erases only its own principals. For another's, this needs an operator's credentials.")
    return peer.name


def _used_keys(entry: Entry) -> list[bytes]:
    """A business id that the call has freed stays free."""
    call = entry.call
    freed = call and call.accepted.once is not None and call.frees_business_id
    return [entry.keys[0], *entry.keys[2:]] if freed else entry.keys


class Eraser:
    def __init__(self, term: Term, scrubber: Scrubber) -> None:
        self._term, self._scrubber = term, scrubber
        self._ledger, self._writer, self._queries = term.ledger, term.writer, term.queries
        # Marked calls that may be done.
        self._ended: set[int] = set()
        self._work = Signal()
        # So that a call which ends as it is cancelled is counted by the request that cancelled it.
        self._erasing = anyio.Lock()

    async def erase(self, peer: Peer, request: Erase) -> Erasure:
        app, principal = _app_of(peer, request), request.principal
        # Who asked stays on record, but not under the name that is to go.
        asker = _Asker("the principal" if request.by == principal else request.by, f"{peer.role} {peer.name}")
        made = _Made(self._writer.next_position - 1, [], set())
        # First, so that nothing is half done if the artifact store is away.
        artifacts = await self._erase_all_artifacts(app, principal)
        async with self._erasing:
            count, left = await self._erase_principal(app, principal, asker, made)
        aliases = await self._queries.run(erasure_queries.aliases_of, app, principal)
        for start in range(0, len(aliases), _AT_ONCE):
            self._erase_aliases(aliases[start : start + _AT_ONCE], asker)
        # Also with no call: the files may still hold one that has been pruned.
        self._scrubber.note_erasure()
        # Only those of calls that ended meanwhile: a flow that has begun to undo its work still needs its own.
        artifacts += await self._erase_artifacts_of(app, principal, made.calls, sorted(made.artifacts))
        log.info("The %s erased a principal of %s, with %d calls and %d artifacts.", asker.via, app, count, artifacts)
        return Erasure(
            calls=count,
            artifacts=artifacts,
            # A child goes with its flow.
            unfinished=[call.id for call in left if call.state != "unknown" and not call.accepted.parent][:MAX_NAMED],
            unknown=[call.id for call in left if call.state == "unknown"][:MAX_NAMED],
        )

    async def _erase_principal(
        self, app: str, principal: str, asker: _Asker, made: _Made
    ) -> tuple[int, list[LedgerCall]]:
        active = [each for each in of_principal(self._ledger.calls.values(), principal) if each.active]
        self._need_room(len(active))
        for call in active:
            if call.accepted.app == app:
                self._mark(call, asker)
        await self._writer.stored()
        count, before, left = 0, self._writer.next_position, list[LedgerCall]()
        while page := await self._queries.run(erasure_queries.calls_of, app, principal, before):
            erased, marked = self._erase_calls(page, asker, made)
            count, before, left = count + erased, page[-1], left + marked
        if self._ledger.index_failing:
            raise RequestRejected("The executor cannot write its index. Free its disk, and erase again.")
        return count, left

    def _mark(self, call: LedgerCall, asker: _Asker) -> None:
        if not call.erasing:
            now = self._ledger.now()
            requested = EraseRequested(call_id=call.id, at=now, by=asker.by, via=asker.via)
            self._writer.add(requested)
            # A flow cancels its own children, and must be let to make calls that undo its work.
            if call.accepted.parent is None:
                self._writer.add_all(rules.cancel(call, now, asker.by))

    def _erase_calls(
        self, positions: Sequence[int], asker: _Asker, made: _Made | None = None
    ) -> tuple[int, list[LedgerCall]]:
        """Returns how many were erased, and those that are not done."""
        self._need_room(len(positions))
        gone: list[Entry] = []
        left: list[LedgerCall] = []
        for entry in filter(None, map(self._ledger.entry, positions)):
            if entry.call and entry.call.done_at is None:
                self._mark(entry.call, asker)
            if entry.call and entry.call.done_at is None:
                left.append(entry.call)
            elif not self._is_needed_by_a_flow(entry):
                gone.append(entry)
                if made and entry.last > made.after:
                    made.calls.append(entry.first.call_id)
                    for _, record in self._ledger.records_of(entry.position, made.after):
                        made.artifacts.update(ARTIFACT_ID.findall(encode(record).decode(errors="replace")))
        if gone:
            self._record(
                (key for entry in gone for key in _used_keys(entry)), [entry.position for entry in gone], [], asker
            )
        return len(gone), left

    def _erase_aliases(self, aliases: list[tuple[int, int]], asker: _Asker) -> None:
        self._need_room(len(aliases))
        found = []
        for call, position in aliases:
            _, alias = next(self._ledger.records_of(call, position - 1), (0, None))
            if isinstance(alias, Aliased) and (entry := self._ledger.entry(call)):
                found.append(entry.key_of(alias))
        self._record(found, [], aliases, asker)

    def _record(self, used: Iterable[bytes], calls: list[int], aliases: list[tuple[int, int]], asker: _Asker) -> None:
        settings, now = self._term.settings, self._ledger.now()
        until = self._ledger.age + max(settings.business_id_retention, settings.retention)
        self._writer.add(Remembered(at=now, memos=[Memo(key=keys.gone(key), until=until) for key in used]))
        self._writer.add(Erased(at=now, calls=calls, aliases=aliases, by=asker.by, via=asker.via))
        self._scrubber.note_erasure()

    def _is_needed_by_a_flow(self, entry: Entry) -> bool:
        parent = entry.first.parent
        while parent and (flow := self._ledger.find(parent)):
            if flow.done_at is None:
                return True
            parent = flow.accepted.parent
        return False

    def _goes_later(self, call_id: str | None) -> bool:
        """Whether an earlier erasure has marked this call or a flow above it, and waits for that to end."""
        while call_id and (call := self._ledger.find(call_id)):
            if call.erasing and call.done_at is None:
                return True
            call_id = call.accepted.parent
        return False

    def _need_room(self, calls: int) -> None:
        if not self._term.budget.to_work(KIB + calls * KIB // 4):
            raise RequestRejected("The store is too full to record this. Raise TOOLBUS_STORE_BYTES on the executor.")

    async def _erase_all_artifacts(self, app: str, principal: str) -> int:
        """All but what calls have stored since an earlier erasure cancelled them, or are storing now.

        An undo needs its files, and a write that has started is not to be broken off.
        """
        count, after = 0, ""
        while True:
            erased, calls = await self._erase_artifacts(EraseArtifacts(app=app, principal=principal, after=after))
            due = [each for each in calls if not self._goes_later(each)]
            count += erased + await self._erase_artifacts_of(app, principal, due, [])
            if not calls:
                return count
            after = calls[-1]

    async def _erase_artifacts_of(self, app: str, principal: str, calls: list[str], named: list[str]) -> int:
        count, active = 0, self._ledger.calls
        for start in range(0, max(len(calls), len(named)), MAX_NAMED):
            part = slice(start, start + MAX_NAMED)
            unfinished = [each for each in calls[part] if each in active and active[each].done_at is None]
            request = EraseArtifacts(
                app=app, principal=principal, ids=named[part], calls=calls[part], unfinished=unfinished
            )
            count += (await self._erase_artifacts(request))[0]
        return count

    async def _erase_artifacts(self, request: EraseArtifacts) -> tuple[int, list[str]]:
        count, more = 0, True
        while more:
            try:
                answer = await self._term.link.ask(
                    CORE, subjects.ERASE_ARTIFACTS, request, _decode_erased, _ARTIFACT_PATIENCE
                )
            except BusUnavailable:
                raise RequestRejected("The artifact store does not answer. Start it, and erase again.") from None
            count, more = count + answer.count, answer.more
        return count, answer.calls

    def update(self, call: LedgerCall) -> None:
        if call.erasing and call.done_at is not None:
            self._ended.add(call.position)
            self._work.set()

    async def run(self) -> None:
        """Erase the marked calls as they end."""
        inherited = False
        while True:
            try:
                if not inherited:
                    self._ended.update(await self._queries.run(erasure_queries.being_erased))
                    inherited = True
                while self._ended:
                    await self._erase_ended(self._ended.pop())
            except (RequestRejected, sqlite3.OperationalError) as error:
                log.warning("A call that has ended cannot be erased yet: %s", error)
                inherited = False
                await anyio.sleep(_TRY_AGAIN_AFTER)
                continue
            await self._work.wait()

    async def _erase_ended(self, position: int) -> None:
        await self._writer.stored()
        entry = self._ledger.entry(position)
        if not (entry and entry.call) or entry.call.done_at is None or self._is_needed_by_a_flow(entry):
            return
        records = (record for _, record in self._ledger.records_of(position))
        asker = next(_Asker(each.by, each.via) for each in records if isinstance(each, EraseRequested))
        family, ids, artifacts = await self._queries.run(erasure_queries.family_of, position)
        await self._erase_artifacts_of(entry.first.app, entry.first.principal, ids, artifacts)
        # The marked call is last, so a new leader can take this up again.
        for start in range(0, len(family), _AT_ONCE):
            async with self._erasing:
                self._erase_calls(family[start : start + _AT_ONCE], asker)
