"""Sending what the flows of one worker copy ask for."""

import logging
import math
from collections.abc import Callable, Container

import anyio
from msgspec.structs import replace

from toolbus_actors.client.window import SendWindow
from toolbus_actors.runtime.link import RESEND_AFTER, Link
from toolbus_actors.runtime.throttle import Throttle
from toolbus_contracts import subjects
from toolbus_contracts.calls import CallRequest, Rejected, Retry
from toolbus_contracts.errors import ConfigError, Forbidden
from toolbus_contracts.flows import ChildCall, FlowReport, Guarded, ReadLog, StepAsk
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder, encode, in_batches

log = logging.getLogger("toolbus.worker")

_decode_answer: Decoder[Guarded | Retry | Rejected] = Decoder(Guarded | Retry | Rejected)


class Post:
    def __init__(self, link: Link, peer: Peer, own_tools: Container[str], report_soon: Callable[[], None]) -> None:
        self._link, self._peer, self._own_tools, self._report_soon = link, peer, own_tools, report_soon
        self._window, self._throttle = SendWindow(), Throttle(link, peer)
        self._unsent: list[StepAsk | ReadLog | str] = []

    def ask(self, item: StepAsk | ReadLog | str) -> None:
        """A text names a run that is to be woken. All that is asked in one turn of the loop shares a message."""
        if not self._unsent:
            self._link.loop.call_soon(self._report)
        self._unsent.append(item)

    def _report(self) -> None:
        items, self._unsent = self._unsent, []
        for batch in in_batches(items) if len(items) > 1 else [items]:
            report = FlowReport(
                instance=self._link.id,
                asks=[each for each in batch if isinstance(each, StepAsk)],
                logs=[each for each in batch if isinstance(each, ReadLog)],
                woken=[each for each in batch if isinstance(each, str)],
            )
            self._link.send(subjects.work(self._peer.name), report)

    async def call(self, app: str, request: CallRequest) -> None:
        """Send a child call until this is cancelled. Returns only if the guard holds the call."""
        worker, tool = self._peer.name, request.tool
        # The subject of another worker's tool is what the credentials grant. A tool out of scope is refused anyway.
        foreign = tool in request.scope and tool not in self._own_tools
        subject = subjects.child_call(worker, tool) if foreign else subjects.own_child_call(worker)
        with self._link.exchange(self._peer) as exchange:
            while True:
                # Taken for each send, so that calls which wait for room in the store do not hold up others.
                await self._window.enter()
                sent, line = encode(ChildCall(app=app, request=request)), (request.principal, request.session)
                free_bytes = len(sent) if self._throttle.take_free(len(sent), line) else 0
                try:
                    if free_bytes or await self._throttle.wait_for_credit(exchange, len(sent), math.inf, line):
                        if not foreign:
                            # A write starts only on a copy that has just spoken. This goes out right behind the call.
                            self._report_soon()
                        exchange.send(subject, sent)
                    data = await exchange.receive(RESEND_AFTER * (1 + (request.send > 3)))
                except Forbidden:
                    problem = (
                        f"The credentials of {worker!r} do not let its flows call {tool!r}. "
                        f"Grant it with `toolbus init --calls {worker}={tool}`."
                    )
                    log.warning("%s", problem)
                    raise ConfigError(problem) from None
                finally:
                    self._throttle.give_back(free_bytes)
                    self._window.leave()
                answer = _decode_answer(data) if data else None
                if isinstance(answer, Guarded):
                    return
                if isinstance(answer, Rejected):
                    raise ConfigError(answer.message)
                if answer:
                    await anyio.sleep(min(0.005 * request.send, 0.2))
                request = replace(request, send=request.send + 1)
