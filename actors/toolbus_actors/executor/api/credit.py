"""The receiver's side of flow control. `toolbus_contracts.credit` says why there is any.

Credit is lent for one message, and comes back once what that message led to is stored. So large messages arrive as fast
as the core gets them done, and no faster.
"""

import math
import time
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import anyio

from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.actor import from_peers
from toolbus_contracts import credit
from toolbus_contracts.credit import ASK_EVERY, AskCredit, Credit
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import BadMessage, Decoder

_decode_ask: Decoder[AskCredit] = Decoder(AskCredit)

# What all peers together may have on its way. A small message waits behind at most this much.
_TOTAL_BYTES = 2 * 1024 * 1024
# A message that has not come by then was lost or refused on the way, or its sender has gone.
_LENT_FOR = 1.0
_FORGET_AFTER = 3 * ASK_EVERY
_MAX_REQUESTS_PER_PEER = 10_000


class _Request(NamedTuple):
    answer_to: str
    size: int
    asked_at: float


class _Loan(NamedTuple):
    size: int
    until: float


class Credits:
    """Peers take turns, and each one's requests are served in order. A message is known by its reply address."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._requests: OrderedDict[Peer, OrderedDict[str, _Request]] = OrderedDict()
        self._loans: dict[str, _Loan] = {}
        self._free_bytes = _TOTAL_BYTES
        door = from_peers(term.link, self._on_ask)
        self.handlers = {credit.subject(Peer("app", "*")): door, credit.subject(Peer("worker", "*")): door}

    def arrived(self, reply: str) -> None:
        """A call or report with this reply address has been dealt with."""
        if (loan := self._loans.get(reply)) and loan.until != math.inf:
            self._loans[reply] = loan._replace(until=math.inf)
            self._term.writer.when_stored(partial(self._repay, reply))

    async def run(self) -> None:
        """Take back credit that was not used."""
        while True:
            await anyio.sleep(_LENT_FOR / 4)
            now = time.monotonic()
            for reply in [reply for reply, loan in self._loans.items() if loan.until < now]:
                self._repay(reply)

    def _on_ask(self, peer: Peer, _subject: str, answer_to: str, data: bytes) -> None:
        ask = _decode_ask(data)
        if not peer.owns(ask.reply):
            raise BadMessage("Credit is only for a message with one of the sender's own reply addresses.")
        if not ask.size:
            self._withdraw(peer, ask.reply)
        elif not answer_to:
            return
        elif (loan := self._loans.get(ask.reply)) and loan.until != math.inf:
            # The grant was lost, or the message was.
            self._term.link.send(answer_to, Credit(granted=True))
        else:
            requests = self._requests.setdefault(peer, OrderedDict())
            if ask.reply in requests or len(requests) < _MAX_REQUESTS_PER_PEER:
                requests[ask.reply] = _Request(answer_to, ask.size, time.monotonic())
                self._lend()
            if ask.reply in requests:
                self._term.link.send(answer_to, Credit(granted=False))

    def _withdraw(self, peer: Peer, reply: str) -> None:
        if peer in self._requests:
            self._requests[peer].pop(reply, None)
        if (loan := self._loans.get(reply)) and loan.until != math.inf:
            self._repay(reply)

    def _lend(self) -> None:
        now = time.monotonic()
        while self._requests:
            peer, requests = next(iter(self._requests.items()))
            if not requests:
                del self._requests[peer]
                continue
            reply, request = next(iter(requests.items()))
            if now - request.asked_at < _FORGET_AFTER:
                # A message that is sent again waits for its first copy to be stored.
                if request.size > self._free_bytes or reply in self._loans:
                    return
                self._free_bytes -= request.size
                self._loans[reply] = _Loan(request.size, now + _LENT_FOR)
                self._term.link.send(request.answer_to, Credit(granted=True))
                self._requests.move_to_end(peer)
            del requests[reply]

    def _repay(self, reply: str) -> None:
        self._free_bytes += self._loans.pop(reply).size
        self._lend()
