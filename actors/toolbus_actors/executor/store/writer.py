"""The leader's pen. It gathers records into commits, and holds back every message until what led to it is stored.

While one commit is being flushed the next one fills, so the busier the bus, the more records share a flush.
"""

import time
from collections.abc import Callable, Iterable

import anyio

from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts import subjects
from toolbus_contracts.events import events_of, note_of
from toolbus_contracts.lifecycle.records import AnyRecord, CallRecord, Elected, Opening, Refused
from toolbus_contracts.wire import Message, encode

# While the journal is away, peers keep asking. Answers past this are dropped, and asked for again.
_MAX_HELD_BYTES = 64 * 1024 * 1024
_MESSAGE_OVERHEAD = 300
# JetStream's nodes wait at least 4 s before they replace a leader, so none has been replaced this soon after a write.
_WRITE_PROVES_FOR = 2.0


class Writer:
    def __init__(self, link: Link, journal: Journal, ledger: Ledger) -> None:
        self._link = link
        self._journal = journal
        self._ledger = ledger
        self._bodies: list[bytes] = []
        self._messages: list[tuple[str, bytes, str]] = []
        self._held_bytes = 0
        self._callbacks: list[Callable[[], None]] = []
        self._work = Signal()
        self._end = 0
        self._written_at = 0.0
        self._proof_wanted = False
        self._failure: Exception | None = None
        # Positions follow the clock from one leader to the next, so they rise even across a restored backup.
        self.epoch = self.next_position = max(ledger.position + 1, time.time_ns() // 1000)
        self.unstored_bytes = 0
        self.confirmed_at = time.monotonic()
        # Told of each call that has changed.
        self.observers: list[Callable[[LedgerCall], None]] = []
        # Told of each commit that held events, with their sessions.
        self.on_events: Callable[[set[str]], None] = lambda _: None
        self.before_commit: Callable[[], None] = lambda: None
        self._event_sources: set[str] = set()

    async def take_lead(self, journal_end: int) -> None:
        """The end may lie past the ledger's bookmark, if the last leader died in the middle of a commit."""
        self._end = journal_end
        self.add(Elected(at=time.time(), executor=self._link.id))
        await self._commit()

    def add(self, record: AnyRecord) -> LedgerCall | None:
        return self.add_all((record,))

    def add_all(self, records: Iterable[AnyRecord]) -> LedgerCall | None:
        """Add records about at most one call, and return that call."""
        entry = None
        for record in records:
            position, body = self.next_position, encode(record)
            entry, events = self._ledger.apply(position, record, body)
            self.next_position += 1
            self._bodies.append(body)
            self.unstored_bytes += len(body)
            self._work.set()
            first = record if isinstance(record, Refused) else entry and entry.accepted
            if events and first and isinstance(record, CallRecord):
                self._publish_events(position, record, first, events)
        if entry is not None:
            for observer in self.observers:
                observer(entry)
        return entry

    def _publish_events(self, position: int, record: CallRecord, first: Opening, types: tuple[str, ...]) -> None:
        identity = (first.call_id, first.app, first.principal, first.session, first.tool, first.key, first.parent)
        self._event_sources.add(first.session)
        for event in events_of(position, record.at, types, note_of(record), identity):
            self.send(subjects.event(first.app, first.tool, event.event), event)

    def send(self, subject: str, message: Message, reply: str = "") -> None:
        """Send once all records so far are stored, and this executor is known to lead still."""
        if self._held_bytes < _MAX_HELD_BYTES:
            data = encode(message)
            self._messages.append((subject, data, reply))
            self._held_bytes += len(data) + _MESSAGE_OVERHEAD
        self._work.set()

    def prove_lead(self) -> None:
        """For a message that would do harm if another executor had taken over, such as that a call does not exist."""
        self._proof_wanted = True

    async def stored(self) -> None:
        """Return at that same point."""
        done = anyio.Event()
        self._callbacks.append(done.set)
        self._work.set()
        await done.wait()

    def wake(self) -> None:
        self._work.set()

    def abort(self, failure: Exception) -> None:
        """Store and send nothing more. `run` raises the failure, which ends the term."""
        self._failure = self._failure or failure
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            if self._failure:
                raise self._failure
            self.before_commit()
            if self._bodies or self._messages or self._callbacks:
                await self._commit()

    async def _commit(self) -> None:
        ledger = self._ledger
        bodies, messages, callbacks, sources = self._bodies, self._messages, self._callbacks, self._event_sources
        self._bodies, self._messages, self._callbacks, self._event_sources = [], [], [], set()
        self._held_bytes, now = 0, time.monotonic()
        # Only a write needs the word of most nodes, so a commit without records serves as proof.
        in_doubt = self._proof_wanted and self._journal.replicated and now - self._written_at > _WRITE_PROVES_FOR
        self._proof_wanted = False
        if bodies or in_doubt:
            size, changes = self.unstored_bytes, ledger.seal()
            commit = b'{"position":%d,"records":[%b]}' % (self.next_position - len(bodies), b",".join(bodies))
            ledger.stored(changes, await self._journal.append(commit, self._end))
            self._end, self._written_at = ledger.bookmark.sequence, now
            self.unstored_bytes -= size
        else:
            await self._journal.confirm(self._end)
        self.confirmed_at = time.monotonic()
        post = self._link.connection.post
        for message in messages:
            post(*message)
        for callback in callbacks:
            callback()
        if sources:
            self.on_events(sources)
