"""Calls that run in a browser.

To the bus, the bridge is a worker and these are its tools. The copy that is given a run offers it, and a tab claims
it, keeps it with heartbeats and answers. The tab may reach any copy, so all three travel over NATS to the holder.
"""

import itertools
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import anyio

from toolbus_actors.runtime.link import Exchange, Link
from toolbus_actors.worker.context import Context, control_of
from toolbus_bridge.errors import Incident, Incidents, PageError
from toolbus_bridge.limits import Limits
from toolbus_bridge.messages import Declined, Ending, Job, Left, Returned, Threw
from toolbus_contracts import subjects
from toolbus_contracts.errors import RunLost, RunNotStarted, ToolError
from toolbus_contracts.wire import BadMessage, Decoder, Message, encode

log = logging.getLogger("toolbus.bridge")

# An offer that nobody takes goes back to the queue, so that waiting for a tab uses little of the tool's timeout.
_LONGEST_OFFER = 5.0
_LATEST_ANSWER = 600
_RESEND_AFTER = 0.1
_WATCH_EVERY = 0.1


class FromTab(Message, frozen=True, kw_only=True):
    """A claim if `take` is set, an answer if `ending` is, else a heartbeat."""

    call_id: str
    principal: str
    chat: str
    claim: str
    take: bool = False
    ending: Ending | None = None


class Held(Message, frozen=True, kw_only=True):
    """The holder's word. `yours` is false if the run has another claim."""

    yours: bool
    cancelled: bool = False
    job: Job | None = None


_decode_from_tab: Decoder[FromTab] = Decoder(FromTab)
_decode_held: Decoder[Held] = Decoder(Held)


@dataclass
class _Offer:
    input: dict[str, Any]
    context: Context
    claim: str | None = None
    heard_at: float = field(default_factory=time.monotonic)
    ending: Ending | None = None
    answered: anyio.Event = field(default_factory=anyio.Event)


class Tabs:
    def __init__(self, link: Link, name: str, limits: Limits, incidents: Incidents) -> None:
        self._link = link
        self._runs = f"{subjects.bridge(name)}.runs"
        self._replies = f"{subjects.bridge(name)}.replies"
        self._lease = limits.tab_lease
        self._most_offers = limits.browser_calls
        self._incidents = incidents
        self._offers: dict[str, _Offer] = {}
        self._numbers = itertools.count()
        self._stopping = False

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[Self]:
        link = self._link
        async with link.listen(self._runs, self._on_tab), link.listen(f"{self._replies}.{link.id}.*", self._on_reply):
            await link.settle()
            yield self

    def stop_offering(self) -> None:
        """Give unclaimed runs back, for another copy to offer."""
        self._stopping = True

    async def run(self, input: dict[str, Any], context: Context, *, repeatable: bool) -> Any:
        """The tool behind every address that runs in a browser."""
        offer = self._offers[context.call_id] = _Offer(input, context)
        try:
            ending = await self._ending_of(offer)
        finally:
            self._withdraw(offer)
        if ending is None:
            # A call that is run again has no use for an earlier tab's answer.
            awaited = not repeatable and len(self._offers) < self._most_offers
            late = partial(self._late_answer, offer) if awaited else None
            raise RunLost(f"The tab that held the call was silent for {self._lease:g} s.", late=late)
        return await self._outcome(ending, context)

    async def _late_answer(self, offer: _Offer) -> Any:
        """A tab that was only asleep or offline can still settle the call."""
        self._offers[offer.context.call_id] = offer
        control_of(offer.context).stop()
        try:
            with anyio.move_on_after(_LATEST_ANSWER):
                await offer.answered.wait()
        finally:
            self._withdraw(offer)
        return await self._outcome(offer.ending or Left(), offer.context)

    def _withdraw(self, offer: _Offer) -> None:
        if self._offers.get(offer.context.call_id) is offer:
            del self._offers[offer.context.call_id]

    async def _outcome(self, ending: Ending, context: Context) -> Any:
        if isinstance(ending, Returned):
            return ending.output
        if isinstance(ending, Declined):
            raise ToolError(ending.message, code=ending.code)
        if isinstance(ending, Threw):
            error = PageError(ending.detail)
            incident = Incident("tool-failed", error, context.principal, context.session, context.call_id)
            await self._incidents.report(incident)
            raise error
        raise RunLost("The tab left while it held the call.")

    async def _ending_of(self, offer: _Offer) -> Ending | None:
        """None if the tab that claimed it falls silent."""
        offered_for = min(_LONGEST_OFFER, (offer.context.deadline - time.time()) / 4)
        while offer.ending is None:
            silent_for = time.monotonic() - offer.heard_at
            if offer.claim is None and (self._stopping or offer.context.cancelled or silent_for > offered_for):
                if self._stopping:
                    # Time for the executor to hear that this copy takes no more work.
                    await anyio.sleep(_WATCH_EVERY)
                raise RunNotStarted("No tab claimed the call.")
            if offer.claim is not None and silent_for > self._lease:
                return None
            with anyio.move_on_after(_WATCH_EVERY):
                await offer.answered.wait()
        return offer.ending

    async def tell_holder(self, message: FromTab, patience: float) -> Held | None:
        """None if no copy holds the run. A claim may come just before the run does, so it is sent until one answers."""
        data = encode(message)
        reply = f"{self._replies}.{self._link.id}.{next(self._numbers)}"
        with anyio.move_on_after(patience), Exchange(self._link, reply) as exchange:
            for tries in itertools.count(1):
                exchange.send(self._runs, data)
                if answer := await exchange.receive(_RESEND_AFTER * tries):
                    return _decode_held(answer)
        return None

    def _on_reply(self, subject: str, _reply: str, data: bytes | None) -> None:
        if exchange := self._link.exchanges.get(subject):
            exchange.deliver(data)

    def _on_tab(self, _subject: str, reply: str, data: bytes | None) -> None:
        try:
            message = _decode_from_tab(data or b"")
        except BadMessage as error:
            log.warning("Dropped a bad message from a copy of the bridge: %r", str(error))
            return
        offer = self._offers.get(message.call_id)
        if offer is None or not reply.startswith(f"{self._replies}."):
            return
        context = offer.context
        if (context.principal, context.session) != (message.principal, message.chat):
            return
        if message.take and offer.claim is None:
            if context.cancelled or self._stopping:
                return
            offer.claim = message.claim
        if offer.claim != message.claim:
            self._link.send(reply, Held(yours=False))
            return
        offer.heard_at = time.monotonic()
        if message.ending is not None and offer.ending is None:
            offer.ending = message.ending
            offer.answered.set()
        job = Job(input=offer.input, attempt=context.attempt, lease=self._lease) if message.take else None
        self._link.send(reply, Held(yours=True, cancelled=context.cancelled, job=job))
