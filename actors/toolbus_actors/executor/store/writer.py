"""The leader gathers records into commits, and holds back every message until what led to it is stored.

While one commit is being flushed the next one fills, so the busier the bus, the more records share a flush.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import anyio
import msgspec

from toolbus_actors.executor.store.catching_up import next_epoch
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_actors.executor.store.outbox import Outbox
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts import subjects
from toolbus_contracts.credit import FREE_MESSAGE_BYTES, is_large
from toolbus_contracts.events import CallEvent, events_of, note_of
from toolbus_contracts.lifecycle.bus_records import AnyRecord, Commit, Elected
from toolbus_contracts.lifecycle.records import LogRecord, Opening
from toolbus_contracts.wire import Message, encode

# While the journal is away, peers keep asking. Answers past this are dropped, and asked for again.
_MAX_HELD_BYTES = 64 * 1024 * 1024
_MESSAGE_OVERHEAD = 300
# JetStream's nodes wait at least 4 s before they replace a leader, so none has been replaced this soon after a write.
_WRITE_PROVES_FOR = 2.0
# An idle leader makes sure of its lead more often than this.
_TRUSTED_FOR = 1.0
_LINGER = 0.002

# A record that causes events: its position, itself, its call's first record, and the types of the events.
_Eventful = tuple[int, Any, Opening, tuple[str, ...]]


class Writer:
    def __init__(self, link: Link, journal: Journal, ledger: Ledger) -> None:
        self._link = link
        self._journal = journal
        self._ledger = ledger
        self.now = ledger.now
        self._bodies: list[msgspec.Raw] = []
        self._messages: list[tuple[str, bytes, str]] = []
        self._held_bytes = 0
        self.outbox = Outbox(link)
        self._callbacks: list[Callable[[], None]] = []
        self._work = Signal()
        self._end = 0
        self._written_at = 0.0
        self._proof_wanted = False
        self._lingering = False
        self._failure: Exception | None = None
        self.epoch = self.next_position = next_epoch(ledger)
        self.unstored_bytes = 0
        self.confirmed_at = time.monotonic()
        # Told of each call that has changed.
        self.observers: list[Callable[[LedgerCall], None]] = []
        # Told of the events of each commit, once it is stored.
        self.on_events: Callable[[list[CallEvent]], None] = lambda _: None
        # Told of each record that is added to a flow's log, with its position.
        self.on_log_record: Callable[[LedgerCall, int, LogRecord], None] = lambda *_: None
        self.before_commit: Callable[[], None] = lambda: None
        # Adds what must be stored together with all that came before it.
        self.last_in_commit: Callable[[], None] = lambda: None
        self._eventful: list[_Eventful] = []

    async def take_lead(self, journal_end: int) -> None:
        """The end may lie past the ledger's bookmark, if the last leader died in the middle of a commit."""
        self._end = journal_end
        self._ledger.start_aging()
        self.add(Elected(at=self.now(), executor=self._link.id))
        await self._commit()

    def add(self, record: AnyRecord) -> LedgerCall | None:
        return self.add_all((record,))

    def add_all(self, records: Iterable[AnyRecord]) -> LedgerCall | None:
        """Add records about at most one call, and return that call."""
        call = None
        for record in records:
            position, body = self.next_position, msgspec.Raw(encode(record))
            entry, types = self._ledger.apply(position, record, body)
            call = entry.call if entry else None
            self.next_position += 1
            self._bodies.append(body)
            self.unstored_bytes += len(body)
            self._work.set()
            if call and call.flow and isinstance(record, LogRecord):
                self.on_log_record(call, position, record)
            if entry and types:
                self._eventful.append((position, record, entry.first, types))
        if call is not None:
            for observer in self.observers:
                observer(call)
        return call

    def send(self, subject: str, message: Message, reply: str = "") -> None:
        """Send once all records so far are stored, and this executor is known to lead still."""
        if self._held_bytes < _MAX_HELD_BYTES and is_large(message):
            self._callbacks.append(partial(self.outbox.send, subject, message))
            self._held_bytes += FREE_MESSAGE_BYTES
        elif self._held_bytes < _MAX_HELD_BYTES:
            data = encode(message)
            self._messages.append((subject, data, reply))
            self._held_bytes += len(data) + _MESSAGE_OVERHEAD
        self._work.set()

    def send_final(self, reply: str, message: Message) -> None:
        """For what is stored and only an erasure can change. It waits only if this executor's lead is in doubt."""
        if time.monotonic() - self.confirmed_at < _TRUSTED_FOR:
            self.outbox.send(reply, message)
        else:
            self.send(reply, message)

    def prove_lead(self) -> None:
        """For a message that would do harm if another executor had taken over, such as that a call does not exist."""
        self._proof_wanted = True

    def when_stored(self, callback: Callable[[], None]) -> None:
        """Call back once all records so far are stored, and this executor is known to lead still."""
        self._callbacks.append(callback)
        self._work.set()

    async def stored(self) -> None:
        """Return when `when_stored` would call back."""
        done = anyio.Event()
        self.when_stored(done.set)
        await done.wait()

    def wake(self) -> None:
        self._work.set()

    def linger(self) -> None:
        """For `before_commit`: more is about to come, so wait a moment for it. `before_commit` then runs again."""
        self._lingering = True

    def abort(self, failure: Exception) -> None:
        """Store and send nothing more. `run` raises the failure, which ends the term."""
        self._failure = self._failure or failure
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._gather()
            if self._lingering and self._bodies:
                # What was just gathered has set it too.
                self._work.clear()
                with anyio.move_on_after(_LINGER):
                    await self._work.wait()
                self._gather()
            self.last_in_commit()
            if self._bodies or self._messages or self._callbacks:
                await self._commit()

    def _gather(self) -> None:
        if self._failure:
            raise self._failure
        self._lingering = False
        self.before_commit()

    async def _commit(self) -> None:
        ledger = self._ledger
        bodies, messages, callbacks, eventful = self._bodies, self._messages, self._callbacks, self._eventful
        self._bodies, self._messages, self._callbacks, self._eventful = [], [], [], []
        self._held_bytes, now = 0, time.monotonic()
        # Only a write needs the word of most nodes, so a commit without records serves as proof.
        in_doubt = self._proof_wanted and self._journal.replicated and now - self._written_at > _WRITE_PROVES_FOR
        self._proof_wanted = False
        if bodies or in_doubt:
            position = self.next_position - len(bodies)
            size, changes = self.unstored_bytes, ledger.seal(position)
            commit = encode(Commit(position=position, records=bodies, age=changes.age))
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
        # Workers and callers go on while the events are made.
        self._link.connection.send_now()
        if eventful:
            self._publish_events(eventful)

    def _publish_events(self, eventful: list[_Eventful]) -> None:
        events: list[CallEvent] = []
        for position, record, first, types in eventful:
            identity = (first.call_id, first.app, first.principal, first.session, first.tool, first.key, first.parent)
            events += events_of(position, record.at, types, note_of(record), identity)
        post = self._link.connection.post
        for event in events:
            post(subjects.event(event.app, event.tool, event.event), encode(event))
        self.on_events(events)
