"""Running one durable event handler."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
import msgspec

from toolbus_actors.client.event import Event
from toolbus_actors.client.result import Result
from toolbus_actors.runtime.link import Link, decode_done
from toolbus_actors.worker.run import describe
from toolbus_actors.worker.tools import signatures
from toolbus_actors.worker.user_tasks import UserTasks, raise_if_stopping
from toolbus_contracts import subjects
from toolbus_contracts.calls import CallInput, CallResult, Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden, RequestRejected
from toolbus_contracts.events import CallEvent
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import ALL_TOOLS, Peer
from toolbus_contracts.wire import Decoder
from toolbus_contracts.work import EventBatch, FetchInput, FetchResult, Handled, Subscribe, TakeEvents

log = logging.getLogger("toolbus.worker")

_decode_batch: Decoder[EventBatch] = Decoder(EventBatch | Rejected | Retry)
_decode_input: Decoder[CallInput] = Decoder(CallInput | Rejected)
_decode_result: Decoder[CallResult] = Decoder(CallResult | Rejected)

# Few enough that their errors fit one message.
_EVENTS_AT_ONCE = 16
_ASK_AGAIN_AFTER = 10.0
# How often a copy that has no room is heard from.
_BUSY_PAUSE = 1.0


@dataclass(frozen=True)
class EventHandler:
    name: str
    types: list[str]
    # A name, ALL_TOOLS, or None for the worker's own.
    tool: str | None
    function: Callable[[Event], object]
    timeout: float


class Subscriber:
    def __init__(
        self, link: Link, peer: Peer, copy_id: str, handler: EventHandler, tool: str | None, settings: Settings
    ) -> None:
        self._link = link
        self._peer = peer
        self._copy_id = copy_id
        self._handler = handler
        self._tool = tool
        # NATS checks the grant for this subject at each request, so one that is taken away counts from the next.
        self._subject = subjects.listen(peer.name, tool) if tool else subjects.work(peer.name)
        self._settings = settings
        self._held: set[str] = set()
        self._handled: list[Handled] = []
        self._finished_one = anyio.Event()
        self._polling = anyio.CancelScope()

    async def subscribe(self, patience: float) -> None:
        worker, handler = self._peer.name, self._handler
        try:
            await self._link.ask(
                self._peer, self._subject, Subscribe(handler=handler.name, types=handler.types), decode_done, patience
            )
        except Forbidden:
            wanted = "all tools" if self._tool == ALL_TOOLS else repr(self._tool)
            raise ConfigError(
                f"Handler {handler.name!r}: the credentials of {worker!r} do not grant the events of {wanted}. "
                "Grant them with `toolbus init`."
            ) from None
        except RequestRejected as error:
            raise ConfigError(f"Handler {handler.name!r}: {error}") from None

    def drain(self) -> None:
        self._polling.cancel()

    async def run(self) -> None:
        """Returns once drained."""
        async with UserTasks() as tasks:
            with self._polling:
                while True:
                    for event in await self._take(_EVENTS_AT_ONCE - len(self._held)):
                        if event.id not in self._held:
                            self._held.add(event.id)
                            tasks.start(self._handle(event))
                    # Quick handlers are reported with the next request, and do not count as held in it.
                    if self._held:
                        with anyio.move_on_after(0.02 if len(self._held) < _EVENTS_AT_ONCE else _BUSY_PAUSE):
                            await self._finished_one.wait()
                        self._finished_one = anyio.Event()
        if self._handled:
            await self._take(0)

    async def _take(self, room: int) -> list[CallEvent]:
        handled = self._handled[:_EVENTS_AT_ONCE]
        held = [*self._held, *(each.event for each in self._handled[_EVENTS_AT_ONCE:])]
        request = TakeEvents(
            instance=self._copy_id,
            handler=self._handler.name,
            room=room,
            handled=handled,
            held=held,
            types=self._handler.types,
            tool=None if self._tool == ALL_TOOLS else self._tool,
        )
        try:
            batch = await self._link.ask(self._peer, self._subject, request, _decode_batch, 3, 3)
        except BusUnavailable:
            return []
        except Forbidden:
            log.error("Handler %r gets no events, as its credentials no longer grant them.", self._handler.name)
            await anyio.sleep(_ASK_AGAIN_AFTER if room else 0)
            return []
        except RequestRejected:
            # The store was replaced, and has never heard of this handler.
            await anyio.sleep(1)
            await self.subscribe(float("inf"))
            return []
        del self._handled[: len(handled)]
        return batch.events

    async def _handle(self, sent: CallEvent) -> None:
        event = Event(sent, partial(self._result_of, sent), partial(self._input_of, sent))
        function, error = self._handler.function, None
        try:
            async with asyncio.timeout(self._handler.timeout):
                value = (
                    function(event)
                    if signatures.is_async(function)
                    else await anyio.to_thread.run_sync(function, event, abandon_on_cancel=True)
                )
                if inspect.isawaitable(value):
                    await value
        except BaseException as raised:
            raise_if_stopping()
            log.warning(
                "Handler %s raised %s on call %s.",
                self._handler.name,
                type(raised).__name__,
                sent.call_id,
                extra={"call_id": sent.call_id},
            )
            error = describe(raised)
        self._held.remove(sent.id)
        self._handled.append(Handled(event=sent.id, error=error))
        self._finished_one.set()

    async def _result_of(self, event: CallEvent) -> Result:
        subject = subjects.listen(self._peer.name, self._tool or event.tool)
        request = FetchResult(call_id=event.call_id)
        return Result.of(
            await self._link.ask(self._peer, subject, request, _decode_result, self._settings.unavailable_after)
        )

    async def _input_of(self, event: CallEvent) -> dict[str, Any]:
        subject = subjects.listen(self._peer.name, self._tool or event.tool)
        request = FetchInput(call_id=event.call_id)
        answer = await self._link.ask(self._peer, subject, request, _decode_input, self._settings.unavailable_after)
        return msgspec.json.decode(answer.input, type=dict[str, Any])
