"""The sender's side of flow control. `toolbus_contracts.credit` says why there is any."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable
from itertools import islice

from toolbus_actors.runtime.link import Exchange, Link, rejection
from toolbus_contracts import credit
from toolbus_contracts.calls import Rejected
from toolbus_contracts.credit import ASK_EVERY, FREE_BYTES, FREE_MESSAGE_BYTES, AskCredit, Credit
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import MAX_MESSAGE_BYTES, Decoder, encode

_decode_credit: Decoder[Credit | Rejected] = Decoder(Credit | Rejected)

# The executor serves a peer's requests in order, so this is also how far one of its connections can get ahead.
_MAX_ASKING = 16
# Fewer for one line, so that it leaves room for the others.
_MAX_ASKING_IN_LINE = 12


class Throttle:
    """Decides when a peer may send a message to the core over one link.

    Messages of one `line` keep their order. Those of other lines may overtake one that waits.
    """

    def __init__(self, link: Link, peer: Peer) -> None:
        self._link = link
        self._peer = peer
        self._free_bytes = FREE_BYTES
        self._asking = asyncio.Semaphore(_MAX_ASKING)
        # For each message that waits in a line, whether it may ask.
        self._lines: dict[Hashable, deque[asyncio.Event]] = {}
        # A long wait for credit is no outage while the executor answers.
        self._heard_at = 0.0

    def take_free(self, size: int, line: Hashable = None) -> bool:
        """Whether a message may go without credit. If so, call `give_back` once it has been answered."""
        if size > min(self._free_bytes, FREE_MESSAGE_BYTES) or line in self._lines:
            return False
        self._free_bytes -= size
        return True

    def give_back(self, size: int) -> None:
        """Undo `take_free`."""
        self._free_bytes += size

    async def wait_for_credit(self, exchange: Exchange, size: int, patience: float, line: Hashable = None) -> bool:
        """True means that the message must be sent on `exchange` at once.

        False means that an earlier copy of it has been answered, or that the bus was silent for `patience` seconds.
        """
        began, may_ask, waiting = time.monotonic(), asyncio.Event(), self._lines.setdefault(line, deque())
        waiting.append(may_ask)
        if len(waiting) <= _MAX_ASKING_IN_LINE:
            may_ask.set()
        try:
            while True:
                await may_ask.wait()
                async with self._asking:
                    granted = await self._ask(exchange, min(size, MAX_MESSAGE_BYTES), began, patience)
                # Grants that came together may wake their tasks in any order.
                first = None
                while granted and waiting[0] not in (may_ask, first):
                    first = waiting[0]
                    await asyncio.sleep(0)
                if not granted or waiting[0] is may_ask:
                    return granted
                # Credit comes in order unless a request or a grant was lost. Then it goes back, until the line moves.
                self._withdraw(exchange)
                may_ask.clear()
        finally:
            waiting.remove(may_ask)
            for each in islice(waiting, _MAX_ASKING_IN_LINE):
                each.set()
            if not waiting:
                del self._lines[line]

    def _withdraw(self, exchange: Exchange) -> None:
        self._link.send(credit.subject(self._peer), AskCredit(reply=exchange.reply, size=0))

    async def _ask(self, exchange: Exchange, size: int, began: float, patience: float) -> bool:
        subject, request = credit.subject(self._peer), encode(AskCredit(reply=exchange.reply, size=size))
        granted = False
        with self._link.exchange(self._peer) as asking:
            try:
                while not exchange.answered and (left := max(began, self._heard_at) + patience - time.monotonic()) > 0:
                    asking.send(subject, request)
                    while data := await asking.receive(min(ASK_EVERY, left)):
                        if isinstance(answer := _decode_credit(data), Rejected):
                            raise rejection(answer)
                        self._heard_at = time.monotonic()
                        if granted := answer.granted:
                            return True
                return False
            finally:
                if asking.subject and not granted:
                    self._withdraw(exchange)
