"""Durable handlers: sharing events among the copies of a worker, at least once each.

Only a cursor is stored. What lies between it and the events already read is in memory, and comes again under a new
leader. An event that keeps failing is put off with a record of its own, so that the cursor can pass it.
"""

import logging
import time
from dataclasses import dataclass, field
from typing import Any

import anyio
from msgspec.structs import replace

from toolbus_actors.executor.events.feed import Feed
from toolbus_actors.executor.events.retries import Rounds, pause_after
from toolbus_actors.executor.store.event_queries import deliveries
from toolbus_actors.executor.store.tables import DeliveryRow
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts import keys
from toolbus_contracts.errors import Forbidden, RequestRejected
from toolbus_contracts.events import EVENT_TYPES, EVENTS_PER_RECORD, CallEvent, ReadEvents
from toolbus_contracts.lifecycle.bus_records import Subscribed
from toolbus_contracts.lifecycle.records import Delivered, Retrying, SetAside
from toolbus_contracts.queries import Redeliver, Redelivered
from toolbus_contracts.settings import KIB
from toolbus_contracts.subjects import ALL_TOOLS, Peer
from toolbus_contracts.wire import in_batches
from toolbus_contracts.work import EventBatch, Subscribe, TakeEvents

log = logging.getLogger("toolbus.executor")

_MAX_HANDLERS = 2000
_MAX_OPEN_EVENTS = 10_000
_LONGEST_WAIT = 1.0
# Events that were put off and are being handled at one time, so that slow failures leave room for new events.
_RETRIES_AT_ONCE = 8
# Once only copies with another definition of a handler have asked for so long, theirs counts. Giving up a type loses
# its waiting events, so if they lack nothing, a copy that has it gets longer to come back.
_WIDEN_AFTER, _NARROW_AFTER = 10.0, 300.0


@dataclass(slots=True)
class _Open:
    event: CallEvent
    # Set if it has been put off.
    delivery: DeliveryRow | None = None
    holder: str | None = None
    failures: int = 0
    not_before: float = 0


@dataclass
class _Window:
    """The events of one handler that are in memory."""

    name: tuple[str, str]
    read_to: int
    rounds: Rounds
    # In the order of their ids.
    events: dict[str, _Open] = field(default_factory=dict)
    # Those that were put off, and are due.
    retries: dict[str, _Open] = field(default_factory=dict)
    reading: anyio.Lock = field(default_factory=anyio.Lock)

    def drop(self, opened: _Open) -> None:
        (self.retries if opened.delivery else self.events).pop(opened.event.id)

    def about(self, opened: _Open, now: float) -> dict[str, Any]:
        """The fields that every record about the event's delivery has."""
        event, (worker, handler) = opened.event, self.name
        event_id = opened.delivery.event_id if opened.delivery else int(event.id)
        names = {"call_id": event.call_id, "worker": worker, "handler": handler, "event": event.event}
        return {"at": now, "event_id": event_id, **names}


@dataclass(slots=True)
class _Claim:
    """The cursor at which a copy with a handler's stored definition was last heard."""

    cursor: int
    # When a copy with another definition first asked since then, on the monotonic clock.
    disputed_at: float | None = None


def _about(row: DeliveryRow) -> dict[str, Any]:
    return {name: getattr(row, name) for name in ("call_id", "worker", "handler", "event", "event_id")}


def _lacks(subscribed: Subscribed, tool: str | None, request: TakeEvents) -> bool:
    """Whether the copy wants events that are not kept for the handler."""
    return bool(request.types) and (tool != subscribed.tool or not set(request.types) <= set(subscribed.types))


class Subscriptions:
    def __init__(self, term: Term, roster: Roster, feed: Feed) -> None:
        self._term, self._ledger, self._facts, self._writer = term, term.ledger, term.ledger.facts, term.writer
        self._budget, self._settings, self._roster, self._feed = term.budget, term.settings, roster, feed
        self._windows: dict[tuple[str, str], _Window] = {}
        self._term_start = self._next_cursor
        self._claims = {name: _Claim(self._term_start) for name in self._facts.handlers}
        self._retired: set[tuple[str, str]] = set()

    @property
    def _next_cursor(self) -> int:
        return self._writer.next_position * EVENTS_PER_RECORD

    def subscribe(self, worker: str, tool: str | None, request: Subscribe) -> None:
        self._define(worker, tool, request, self._next_cursor)
        self._claims[worker, request.handler] = _Claim(self._next_cursor)

    def _define(self, worker: str, tool: str | None, request: Subscribe, start: int) -> None:
        """What is new to the handler, it gets from the cursor `start` on."""
        if unknown := set(request.types) - set(EVENT_TYPES):
            raise RequestRejected(f"No event has the type {min(unknown)!r}.")
        earlier = self._facts.handlers.get((worker, request.handler))
        if earlier is None and len(self._facts.handlers) >= _MAX_HANDLERS:
            raise RequestRejected(f"A bus holds at most {_MAX_HANDLERS:,} handlers.")
        if earlier and (earlier.tool, earlier.types) == (tool, request.types):
            return
        if not self._budget.to_work(KIB):
            raise RequestRejected("The store is too full to record a handler. Raise TOOLBUS_STORE_BYTES.")
        name, types = (worker, request.handler), request.types
        if earlier is None or earlier.tool != tool:
            # A handler for another tool is a new one: it is not given the past.
            self._windows.pop(name, None)
            self._writer.add(
                Subscribed(
                    at=self._ledger.now(), worker=worker, handler=request.handler, types=types, tool=tool, cursor=start
                )
            )
        else:
            # It keeps its place for the types that it had, and gets the others from `start` on.
            since = earlier.since | dict.fromkeys(set(types) - set(earlier.types), start)
            self._writer.add(replace(earlier, at=self._ledger.now(), types=types, since=since))

    def hear(self, worker: str, request: TakeEvents) -> None:
        """Call it as the request arrives. `take` runs later, perhaps after the copy's goodbye."""
        if (worker, request.handler) in self._facts.handlers:
            self._roster.hear(worker, request.instance).handlers.add(request.handler)

    def _follow_copies(self, worker: str, tool: str | None, request: TakeEvents) -> None:
        """A copy subscribes only as it starts, and may outlast one that did so later, or the journal that knew it."""
        name, now = (worker, request.handler), time.monotonic()
        subscribed, claim = self._facts.handlers[name], self._claims[name]
        if (tool, set(request.types)) == (subscribed.tool, set(subscribed.types)) or not request.types:
            self._claims[name] = _Claim(self._next_cursor)
        elif claim.disputed_at is None:
            claim.disputed_at = now
        elif now - claim.disputed_at >= (_WIDEN_AFTER if _lacks(subscribed, tool, request) else _NARROW_AFTER):
            self._define(worker, tool, Subscribe(handler=request.handler, types=request.types), claim.cursor)
            self._claims[name] = _Claim(self._next_cursor)

    async def take(self, worker: str, granted: str | None, request: TakeEvents) -> EventBatch:
        """`granted` is the tool in the request's subject, which shows that the worker may still have its events."""
        name = (worker, request.handler)
        if name not in self._facts.handlers:
            if name in self._retired or not request.types:
                raise RequestRejected("This handler has not subscribed.")
            # The copy has outlasted the journal that knew it. Subscribing again would skip the events so far.
            self._define(worker, granted, Subscribe(handler=request.handler, types=request.types), self._term_start)
            self._claims[name] = _Claim(self._next_cursor)
        # A copy that is busy counts too, but not one that is stopping.
        if (request.room or request.held) and self._budget.to_work(KIB):
            self._follow_copies(worker, granted, request)
        if (window := self._windows.get(name)) is None:
            window = self._windows[name] = _Window(name, self._facts.handlers[name].cursor, Rounds(self._term, *name))
        self._settle(window, request)
        # A copy that is busy comes back soon, to report. One that is idle and wants nothing is stopping.
        give_up = time.monotonic() + (0.05 if request.held else _LONGEST_WAIT if request.room else 0)
        while (left := give_up - time.monotonic()) > 0 and self._roster.get(worker, request.instance):
            if await self._fill(window, granted, request, left):
                break
        # An event that went to a copy which has left would lose one of its attempts.
        ready = self._ready(window, granted, request) if self._roster.get(worker, request.instance) else []
        events = next(in_batches(each.event for each in ready), [])
        for opened in ready[: len(events)]:
            opened.holder = request.instance
        return EventBatch(events=events)

    async def _fill(self, window: _Window, granted: str | None, request: TakeEvents, wait: float) -> bool:
        """Read more, or wait a while. Returns whether there are events to give."""
        subscribed = self._facts.handlers.get(window.name)
        # Reading for a copy that wants other events would pass over those.
        can_read = (
            request.room and not window.reading.locked() and not (subscribed and _lacks(subscribed, granted, request))
        )
        if can_read and not window.retries and window.rounds.due:
            async with window.reading:
                await self._read_retries(window)
        ready = self._ready(window, granted, request)
        if any(each.delivery is None for each in ready):
            return True
        if can_read and len(window.events) < _MAX_OPEN_EVENTS:
            others_soon = window.events or window.retries or window.rounds.due
            async with window.reading:
                await self._read_more(
                    window, request.instance, 0 if ready else min(wait, 0.05) if others_soon else wait
                )
        elif not ready:
            await anyio.sleep(0.05)
        return bool(self._ready(window, granted, request))

    async def redeliver(self, peer: Peer, request: Redeliver) -> Redelivered:
        if peer.role != "operator":
            raise Forbidden("This needs an operator's credentials.")
        name, count, after = (request.worker, request.handler), 0, 0
        if name not in self._facts.handlers:
            raise RequestRejected(f"The worker {request.worker!r} has no handler {request.handler!r}.")
        await self._writer.stored()
        while page := await self._term.queries.run(deliveries, *name, "SetAside", after, request.call_id):
            if not self._budget.to_note(len(page) * KIB // 4, 0):
                raise RequestRejected("The store is too full to record this. Raise TOOLBUS_STORE_BYTES.")
            for row in page:
                self._writer.add(
                    Retrying(at=self._ledger.now(), **_about(row), since=self._ledger.age, via=f"operator {peer.name}")
                )
            count, after = count + len(page), page[-1].event_id
            if window := self._windows.get(name):
                window.rounds.expect_more()
        return Redelivered(events=count)

    async def forget(self, worker: str, handler: str) -> None:
        self._windows.pop((worker, handler), None)
        self._claims.pop((worker, handler), None)
        self._retired.add((worker, handler))
        # The events that it failed on are kept with their calls, where a new handler of this name would find them.
        end = self._next_cursor
        await self._writer.stored()
        for status in ("Retrying", "SetAside"):
            after = 0
            while page := await self._term.queries.run(deliveries, worker, handler, status, after):
                if not self._budget.to_note(len(page) * KIB // 4, 0):
                    return
                now, after = self._ledger.now(), page[-1].event_id
                self._writer.add_all([Delivered(at=now, **_about(row)) for row in page if row.event_id < end])

    def _settle(self, window: _Window, request: TakeEvents) -> None:
        for handled in request.handled:
            if (opened := window.events.get(handled.event) or window.retries.get(handled.event)) is None:
                continue
            if handled.error is None:
                self._close(window, opened)
            elif opened.holder == request.instance:
                self._fail(window, opened, handled.error)
        held = set(request.held)
        for opened in [each for each in (*window.events.values(), *window.retries.values()) if each.holder]:
            if opened.holder == request.instance and opened.event.id not in held:
                opened.holder = None
            elif opened.holder and self._roster.get(window.name[0], opened.holder) is None:
                self._fail(window, opened, "The worker was lost while it handled the event.")
        subscribed = self._facts.handlers[window.name]
        cursor = int(next(iter(window.events))) - 1 if window.events else window.read_to
        if cursor > subscribed.cursor + (0 if request.handled else 100_000) and self._budget.to_work(KIB):
            self._writer.add(replace(subscribed, at=self._ledger.now(), cursor=cursor))

    def _close(self, window: _Window, opened: _Open) -> None:
        window.drop(opened)
        if opened.delivery and self._budget.to_work(KIB):
            self._writer.add(Delivered(**window.about(opened, self._ledger.now())))

    def _fail(self, window: _Window, opened: _Open, error: str) -> None:
        settings, age = self._settings, self._ledger.age
        opened.failures += 1
        opened.holder, opened.not_before = None, time.monotonic() + pause_after(opened.failures, settings)
        has_room = self._budget.to_note(len(error) + KIB, 0)
        if not opened.delivery and (opened.failures < settings.handler_attempts or not has_room):
            return
        window.drop(opened)
        if has_room and age - (opened.delivery.since if opened.delivery else age) >= settings.handler_retry_for:
            worker, handler = window.name
            log.warning(
                "Handler %r of %s keeps failing on call %s; the event is set aside.",
                handler,
                worker,
                opened.event.call_id,
            )
            self._writer.add(SetAside(**window.about(opened, self._ledger.now()), detail=error))
        elif not opened.delivery:
            self._writer.add(Retrying(**window.about(opened, self._ledger.now()), since=age, detail=error))
            window.rounds.expect_more()

    def _ready(self, window: _Window, granted: str | None, request: TakeEvents) -> list[_Open]:
        if (subscribed := self._facts.handlers.get(window.name)) is None:
            raise RequestRejected("This handler has been retired.")
        now, types, worker = time.monotonic(), request.types or EVENT_TYPES, subscribed.worker
        more_retries = max(0, _RETRIES_AT_ONCE - sum(1 for each in window.retries.values() if each.holder))
        ready: list[_Open] = []
        unwanted: list[_Open] = []
        for source, most in ((window.retries, min(more_retries, request.room)), (window.events, request.room)):
            for opened in source.values():
                event = opened.event
                if len(ready) >= most:
                    break
                if opened.holder or opened.not_before > now:
                    continue
                if not self._still_wants(subscribed, event):
                    unwanted.append(opened)
                elif (
                    event.event in types and request.tool in (None, event.tool) and self._covers(worker, granted, event)
                ):
                    ready.append(opened)
        for opened in unwanted:
            self._close(window, opened)
        return ready

    def _still_wants(self, subscribed: Subscribed, event: CallEvent) -> bool:
        before_erasure = int(event.id) < self._facts.scrub.due * EVENTS_PER_RECORD
        if before_erasure and self._ledger.entry(keys.position_of(event.call_id) or 0) is None:
            return False
        return event.event in subscribed.types and self._covers(subscribed.worker, subscribed.tool, event)

    def _covers(self, worker: str, tool: str | None, event: CallEvent) -> bool:
        """`tool` is a name, ALL_TOOLS, or None for the worker's own."""
        if tool is None:
            return (known := self._facts.tools.get(event.tool)) is not None and known.worker == worker
        return tool in (ALL_TOOLS, event.tool)

    async def _read_retries(self, window: _Window) -> None:
        # One that is still in the window has come again under a new leader, and is tried from there.
        due = [each for each in await window.rounds.next_page() if each.event.id not in window.events]
        window.retries.update((event.id, _Open(event, delivery)) for delivery, event in due)

    async def _read_more(self, window: _Window, copy_id: str, wait: float) -> None:
        if (subscribed := self._facts.handlers.get(window.name)) is None:
            raise RequestRejected("This handler has been retired.")
        tools = self._tools_of(subscribed)
        page = await self._feed.read(ReadEvents(after=str(window.read_to), types=subscribed.types), tools, wait)
        # If what the handler wants has changed meanwhile, this page has passed over some of it. It may also be about
        # to change, if the copy has left.
        current = self._facts.handlers.get(window.name) if self._roster.get(subscribed.worker, copy_id) else None
        if current and (current.types, self._tools_of(current)) == (subscribed.types, tools):
            wanted = [event for event in page.events if int(event.id) > current.since.get(event.event, 0)]
            window.events.update((event.id, _Open(event)) for event in wanted if event.id not in window.retries)
            window.read_to = int(page.cursor)

    def _tools_of(self, subscribed: Subscribed) -> list[str] | None:
        """None stands for all tools."""
        if subscribed.tool is None:
            return [name for name, tool in self._facts.tools.items() if tool.worker == subscribed.worker]
        return None if subscribed.tool == ALL_TOOLS else [subscribed.tool]
