"""Durable handlers: sharing events among the copies of a worker, at least once each.

Only a cursor is stored. What lies between it and the events already read is in memory, and comes again under a new
leader.
"""

import itertools
import logging
import time
from dataclasses import dataclass, field

import anyio
from msgspec.structs import replace

from toolbus_actors.executor.events.feed import Feed
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.events import EVENT_TYPES, EVENTS_PER_RECORD, CallEvent, ReadEvents
from toolbus_contracts.lifecycle.records import SetAside, Subscribed
from toolbus_contracts.settings import KIB
from toolbus_contracts.subjects import ALL_TOOLS
from toolbus_contracts.wire import in_batches
from toolbus_contracts.work import EventBatch, Subscribe, TakeEvents

log = logging.getLogger("toolbus.executor")

_MAX_HANDLERS = 2000
_MAX_OPEN_EVENTS = 10_000
_LONGEST_WAIT = 1.0
_MAX_DOUBLINGS = 10


@dataclass(slots=True)
class _Open:
    event: CallEvent
    holder: str | None = None
    failures: int = 0
    not_before: float = 0


@dataclass
class _Window:
    read_to: int
    # In the order of their ids.
    events: dict[str, _Open] = field(default_factory=dict)
    reading: anyio.Lock = field(default_factory=anyio.Lock)


class Subscriptions:
    def __init__(self, term: Term, roster: Roster, feed: Feed) -> None:
        self._facts, self._writer, self._budget, self._settings = (
            term.ledger.facts,
            term.writer,
            term.budget,
            term.settings,
        )
        self._roster, self._feed = roster, feed
        self._windows: dict[tuple[str, str], _Window] = {}

    def subscribe(self, worker: str, tool: str | None, request: Subscribe) -> None:
        if unknown := set(request.types) - set(EVENT_TYPES):
            raise RequestRejected(f"No event has the type {min(unknown)!r}.")
        earlier = self._facts.handlers.get((worker, request.handler))
        if earlier is None and len(self._facts.handlers) >= _MAX_HANDLERS:
            raise RequestRejected(f"A bus holds at most {_MAX_HANDLERS:,} handlers.")
        name, types, now = (worker, request.handler), request.types, self._writer.next_position * EVENTS_PER_RECORD
        if earlier is None or earlier.tool != tool:
            # A handler for another tool is a new one: it is not given the past.
            self._windows.pop(name, None)
            self._writer.add(
                Subscribed(at=time.time(), worker=worker, handler=request.handler, types=types, tool=tool, cursor=now)
            )
        elif earlier.types != types:
            # It keeps its place for the types that it had, and gets the others from now on.
            since = earlier.since | dict.fromkeys(set(types) - set(earlier.types), now)
            self._writer.add(replace(earlier, at=time.time(), types=types, since=since))
            if window := self._windows.get(name):
                window.events = {id: each for id, each in window.events.items() if each.event.event in types}

    def hear(self, worker: str, request: TakeEvents) -> None:
        """Call it as the request arrives. `take` runs later, perhaps after the instance's goodbye."""
        if (worker, request.handler) in self._facts.handlers:
            self._roster.hear(worker, request.instance).handlers.add(request.handler)

    async def take(self, worker: str, request: TakeEvents) -> EventBatch:
        name = (worker, request.handler)
        if name not in self._facts.handlers:
            raise RequestRejected("This handler has not subscribed.")
        window = self._windows.setdefault(name, _Window(self._facts.handlers[name].cursor))
        self._settle(name, window, request)
        # An instance that is busy comes back soon, to report. One that is idle and wants nothing is stopping.
        give_up = time.monotonic() + (0.05 if request.held else _LONGEST_WAIT if request.room else 0)
        while not (ready := self._ready(window, request)) and (left := give_up - time.monotonic()) > 0:
            if not request.room or len(window.events) >= _MAX_OPEN_EVENTS or window.reading.locked():
                await anyio.sleep(0.05)
                continue
            async with window.reading:
                await self._read_more(name, window, min(left, 0.1) if window.events else left)
        # An event that went to an instance which has left would lose one of its attempts.
        events = next(in_batches(ready), []) if self._roster.get(worker, request.instance) else []
        for event in events:
            window.events[event.id].holder = request.instance
        return EventBatch(events=events)

    def forget(self, worker: str, handler: str) -> None:
        self._windows.pop((worker, handler), None)

    def _settle(self, name: tuple[str, str], window: _Window, request: TakeEvents) -> None:
        for handled in request.handled:
            if (opened := window.events.get(handled.event)) is None:
                continue
            if handled.error is None:
                del window.events[handled.event]
            elif opened.holder == request.instance:
                self._fail(name, window, opened, handled.error)
        held = set(request.held)
        for opened in [each for each in window.events.values() if each.holder]:
            if opened.holder == request.instance and opened.event.id not in held:
                opened.holder = None
            elif opened.holder and self._roster.get(name[0], opened.holder) is None:
                self._fail(name, window, opened, "The worker was lost while it handled the event.")
        subscribed = self._facts.handlers[name]
        cursor = int(next(iter(window.events))) - 1 if window.events else window.read_to
        if cursor > subscribed.cursor + (0 if request.handled else 100_000) and self._budget.to_work(KIB):
            self._writer.add(replace(subscribed, at=time.time(), cursor=cursor))

    def _fail(self, name: tuple[str, str], window: _Window, opened: _Open, error: str) -> None:
        event = opened.event
        pause = self._settings.handler_backoff * 2 ** min(opened.failures, _MAX_DOUBLINGS)
        opened.holder, opened.not_before = None, time.monotonic() + pause
        opened.failures += 1
        if opened.failures >= self._settings.handler_attempts and self._budget.to_work(len(error) + KIB):
            log.warning(
                "Handler %r of %s keeps failing on call %s; the event is set aside.", name[1], name[0], event.call_id
            )
            del window.events[event.id]
            self._writer.add(
                SetAside(
                    call_id=event.call_id,
                    at=time.time(),
                    worker=name[0],
                    handler=name[1],
                    event=event.event,
                    event_id=int(event.id),
                    detail=error,
                )
            )

    @staticmethod
    def _ready(window: _Window, request: TakeEvents) -> list[CallEvent]:
        now, types = time.monotonic(), request.types or EVENT_TYPES
        free = (each.event for each in window.events.values() if not each.holder and each.not_before <= now)
        wanted = (event for event in free if event.event in types and request.tool in (None, event.tool))
        return list(itertools.islice(wanted, request.room))

    async def _read_more(self, name: tuple[str, str], window: _Window, wait: float) -> None:
        if (subscribed := self._facts.handlers.get(name)) is None:
            raise RequestRejected("This handler has been retired.")
        tools = self._tools_of(subscribed)
        page = await self._feed.read(ReadEvents(after=str(window.read_to), types=subscribed.types), tools, wait)
        # If what the handler wants has changed meanwhile, this page has passed over some of it.
        current = self._facts.handlers.get(name)
        if current and (current.types, self._tools_of(current)) == (subscribed.types, tools):
            wanted = [event for event in page.events if int(event.id) > current.since.get(event.event, 0)]
            window.events.update((event.id, _Open(event)) for event in wanted)
            window.read_to = int(page.cursor)

    def _tools_of(self, subscribed: Subscribed) -> list[str] | None:
        """None stands for all tools."""
        if subscribed.tool is None:
            return [name for name, tool in self._facts.tools.items() if tool.worker == subscribed.worker]
        return None if subscribed.tool == ALL_TOOLS else [subscribed.tool]
