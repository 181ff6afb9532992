"""Following events. Readers that get none stop polling: one request for all of them checks that the bus is there."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio
from msgspec.structs import replace

from toolbus_actors.client.caller import Caller
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, ToolbusError
from toolbus_contracts.events import IDLE_WAIT, CallEvent, EventPage, ReadEvents
from toolbus_contracts.wire import Decoder

_decode_page: Decoder[EventPage] = Decoder(EventPage | Rejected | Retry)

_RESEND_AFTER = 3.0
_CHECK_EVERY = 2.0
# Time for a request, or an answer, that is on its way.
_UNDER_WAY = 0.25


class EventReader:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        # The readers that wait without polling, and since when. The executor counts them under the token.
        self._idle: dict[anyio.CancelScope, float] = {}
        self._token = ""
        self._checking: asyncio.Task[None] | None = None

    async def cursor(self) -> str:
        return (await self._caller.ask(ReadEvents(after=None), _decode_page)).cursor

    async def follow(self, request: ReadEvents) -> AsyncIterator[CallEvent]:
        while True:
            page = await self._caller.ask(request, _decode_page, _RESEND_AFTER)
            while not page.events and (later := await self._wait_idly(replace(request, after=page.cursor))):
                page = later
            for event in page.events:
                yield event
            request = replace(request, after=page.cursor)

    async def _wait_idly(self, request: ReadEvents) -> EventPage | None:
        """None if the request may have been lost."""
        if self._checking is None:
            self._token, self._checking = os.urandom(8).hex(), asyncio.create_task(self._check())
        with anyio.move_on_after(IDLE_WAIT + 5) as scope, suppress(BusUnavailable):
            self._idle[scope] = time.monotonic()
            try:
                return await self._caller.ask(replace(request, idle=self._token), _decode_page, 2 * IDLE_WAIT)
            finally:
                del self._idle[scope]
                if not self._idle and self._checking:
                    self._checking.cancel()
                    self._checking = None
        return None

    async def _check(self) -> None:
        while True:
            await anyio.sleep(_CHECK_EVERY)
            asked, known = time.monotonic() - _UNDER_WAY, -1
            with anyio.move_on_after(_RESEND_AFTER), suppress(ToolbusError):
                known = (await self._caller.ask(ReadEvents(after=None, idle=self._token), _decode_page)).idle_readers
            await anyio.sleep(_UNDER_WAY)
            if known < sum(since < asked for since in self._idle.values()):
                self._token = os.urandom(8).hex()
                for scope in self._idle:
                    scope.cancel()
