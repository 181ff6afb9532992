"""Answering requests that have to wait, and turning requests down."""

import logging
import sqlite3
from collections.abc import Awaitable, Callable

from toolbus_actors.executor.quarantine import name_of
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.actor import rejected
from toolbus_contracts.calls import Retry
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.events import EventPage
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Message

log = logging.getLogger("toolbus.executor")

_MAX_OPEN_QUERIES_PER_PEER = 20_000


class Replies:
    def __init__(self, term: Term) -> None:
        self._term, self._writer, self._tasks = term, term.writer, term.tasks
        self._open: dict[Peer, set[str]] = {}

    def reject(self, reply: str, error: RequestRejected) -> None:
        """A deposed leader could be wrong about this, so it first makes sure that it still leads."""
        self._writer.prove_lead()
        self._writer.send(reply, rejected(error))

    def later(self, peer: Peer, reply: str, query: Callable[[], Awaitable[Message | None]]) -> None:
        """Run the query in a task, unless it is a resend of one that is under way. None sends no answer."""
        replies, request = self._open.setdefault(peer, set()), self._term.quarantine.handling

        async def answer() -> None:
            try:
                message = await query()
                if isinstance(message, EventPage) and message.events:
                    self._writer.send_final(reply, message)
                elif message is not None:
                    self._writer.send(reply, message)
            except RequestRejected as error:
                self.reject(reply, error)
            except sqlite3.OperationalError:
                log.exception("A query of the index failed.")
                self._writer.send(reply, Retry())
            except Exception as error:
                self._term.fail_on(name_of(*request), error)
            finally:
                replies.remove(reply)

        if reply not in replies and len(replies) < _MAX_OPEN_QUERIES_PER_PEER:
            replies.add(reply)
            self._tasks.start_soon(answer)
