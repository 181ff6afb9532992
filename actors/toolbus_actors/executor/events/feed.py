"""Reading stored events, and waiting for new ones.

A reader that has caught up is served from a watch, which collects the new events that match its filter. Watches are
found by the event's own names. So a reader costs nothing until an event is its own, and then needs no query.
"""

import bisect
import time
from collections import Counter
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from toolbus_actors.executor.store.event_queries import read_events
from toolbus_actors.executor.term import Term
from toolbus_contracts.events import EVENTS_PER_RECORD, IDLE_WAIT, CallEvent, EventPage, ReadEvents
from toolbus_contracts.wire import in_batches

_WAIT = 2.0
# Under load, which a commit with this many events shows, a reader is better served by one answer for many commits.
_BUSY_FROM, _GATHER = 16, 0.01
# A watch keeps events for at least this long, and outlives its last reader by as much.
_KEEP_FOR = 5.0
# A reader that falls further behind than this goes back to the index.
_MOST_KEPT_BYTES = 2 * 1024 * 1024
_EVENT_BYTES = 300
# The most telling first.
_FILTERS = ("call_id", "session", "principal", "tool", "app")


class _Watch:
    def __init__(self, request: ReadEvents, tools: Sequence[str] | None, start: int) -> None:
        self._wanted: dict[str, set[object]] = {
            name: {value} for name in _FILTERS if (value := getattr(request, name)) is not None
        }
        if tools is not None:
            self._wanted["tool"] = self._wanted.get("tool", set(tools)) & set(tools)
        if request.types:
            self._wanted["event"] = set(request.types)
        # The field and the values by which it is found. Every event has the same `v`.
        self.found_by = next(iter(self._wanted.items()), ("v", set[object]([1])))
        # It has every matching event after this cursor.
        self.start = start
        self.events: list[CallEvent] = []
        self.readers = 0
        self.used = True
        self.bell = anyio.Event()
        self._bytes = 0

    def offer(self, event: CallEvent) -> None:
        if all(getattr(event, name) in values for name, values in self._wanted.items()):
            self.events.append(event)
            self._bytes += _EVENT_BYTES + len(event.data)
            if self._bytes > _MOST_KEPT_BYTES:
                self.drop_through(int(self.events[len(self.events) // 2].id))
            self.bell.set()

    def after(self, cursor: int) -> list[CallEvent]:
        return self.events[bisect.bisect_right(self.events, cursor, key=lambda event: int(event.id)) :]

    def drop_through(self, cursor: int) -> None:
        if self.events and int(self.events[0].id) <= cursor:
            kept = self.after(cursor)
            self.start = int(self.events[-len(kept) - 1].id)
            self.events, self._bytes = kept, sum(_EVENT_BYTES + len(event.data) for event in kept)


class Feed:
    def __init__(self, term: Term) -> None:
        self._ledger, self._writer, self._queries = term.ledger, term.writer, term.queries
        self._watches: dict[tuple[object, ...], _Watch] = {}
        self._by_name: dict[str, dict[object, set[_Watch]]] = {}
        self._idle: Counter[str] = Counter()
        self._busy = False

    @property
    def _end(self) -> int:
        return (self._ledger.stored_position + 1) * EVENTS_PER_RECORD - 1

    def ring(self, events: list[CallEvent]) -> None:
        self._busy = len(events) >= _BUSY_FROM
        for name, watches in self._by_name.items():
            for event in events:
                for watch in watches.get(getattr(event, name), ()):
                    watch.offer(event)

    async def answer(self, request: ReadEvents) -> EventPage:
        if request.idle is None:
            return await self.read(request)
        if request.after is None:
            return EventPage(events=[], cursor=str(self._end), idle_readers=self._idle[request.idle])
        self._idle[request.idle] += 1
        try:
            return await self.read(request, wait=IDLE_WAIT)
        finally:
            self._idle[request.idle] -= 1
            if not self._idle[request.idle]:
                del self._idle[request.idle]

    async def read(self, request: ReadEvents, tools: Sequence[str] | None = None, wait: float = _WAIT) -> EventPage:
        """`tools` is one more filter."""
        if request.after is None:
            return EventPage(events=[], cursor=str(self._end))
        watch, after, give_up = self._watch(request, tools), int(request.after), time.monotonic() + wait
        watch.readers += 1
        try:
            while True:
                if (erased := self._ledger.facts.scrub.due) > self._ledger.stored_position:
                    await self._writer.stored()
                watch.drop_through(erased * EVENTS_PER_RECORD)
                if after < watch.start:
                    page, at_end = await self._queries.run(read_events, replace(request, after=str(after)), tools)
                    if at_end and int(page.cursor) < watch.start:
                        # The index cannot be written.
                        await anyio.sleep(0.1)
                else:
                    page = self._page(watch, after)
                if page.events or time.monotonic() >= give_up:
                    return page
                after = int(page.cursor)
                if after >= watch.start and not watch.after(after):
                    if watch.bell.is_set():
                        watch.bell = anyio.Event()
                    with anyio.move_on_after(give_up - time.monotonic()):
                        await watch.bell.wait()
                        if self._busy:
                            await anyio.sleep(_GATHER)
        finally:
            watch.readers -= 1
            watch.used = True

    def _page(self, watch: _Watch, after: int) -> EventPage:
        waiting = watch.after(after)
        events = next(in_batches(waiting), [])
        return EventPage(
            events=events, cursor=events[-1].id if len(events) < len(waiting) else str(max(after, self._end))
        )

    def _watch(self, request: ReadEvents, tools: Sequence[str] | None) -> _Watch:
        key = (*(getattr(request, name) for name in _FILTERS), tuple(request.types), tools is None, *(tools or ()))
        if (watch := self._watches.get(key)) is None:
            watch = self._watches[key] = _Watch(request, tools, self._end)
            name, values = watch.found_by
            for value in values:
                self._by_name.setdefault(name, {}).setdefault(value, set()).add(watch)
        return watch

    async def keep_tidy(self) -> None:
        while True:
            old = self._end
            await anyio.sleep(_KEEP_FOR)
            for key, watch in list(self._watches.items()):
                if watch.readers or watch.used:
                    watch.used = False
                    watch.drop_through(old)
                else:
                    self._forget(self._watches.pop(key))

    def _forget(self, watch: _Watch) -> None:
        name, values = watch.found_by
        for value in values:
            self._by_name[name][value].remove(watch)
            if not self._by_name[name][value]:
                del self._by_name[name][value]
        if values and not self._by_name[name]:
            del self._by_name[name]
