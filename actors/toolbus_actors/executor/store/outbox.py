"""Sending large answers a few at a time.

A small request, such as a replay, can have a large answer. Sent at once, many would hold up all that follows them.
"""

from collections import OrderedDict

from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts.credit import carried_bytes, is_large
from toolbus_contracts.wire import Message

_ROUND_BYTES = 1024 * 1024
# Answers past these bytes are dropped, and asked for again. Half are kept for connections with few answers waiting.
_MAX_ANSWERS, _MAX_BYTES = 128, 256 * 1024 * 1024


class Outbox:
    """The connections that wait for answers take turns."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # By connection, then by reply address.
        self._waiting: OrderedDict[str, dict[str, Message]] = OrderedDict()
        self._bytes = 0
        self._work = Signal()

    def send(self, reply: str, message: Message) -> None:
        if not is_large(message):
            self._link.send(reply, message)
        elif self._bytes < _MAX_BYTES:
            answers = self._waiting.setdefault(reply.rpartition(".")[0], {})
            if reply not in answers and (len(answers) < _MAX_ANSWERS or self._bytes < _MAX_BYTES / 2):
                answers[reply] = message
                self._bytes += carried_bytes(message)
                self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            while self._waiting:
                self._send_round()
                await self._link.connection.flush()

    def _send_round(self) -> None:
        enough = self._bytes - _ROUND_BYTES
        while self._waiting and self._bytes > enough:
            connection, answers = self._waiting.popitem(last=False)
            message = answers.pop(reply := next(iter(answers)))
            self._bytes -= carried_bytes(message)
            self._link.send(reply, message)
            if answers:
                self._waiting[connection] = answers
