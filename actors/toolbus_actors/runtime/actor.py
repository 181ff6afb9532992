"""What the core actors have in common."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from toolbus_actors.runtime.connection import Handler
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected
from toolbus_contracts.core import Alive
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import BadMessage

log = logging.getLogger("toolbus.actor")


def rejected(error: BadMessage | RequestRejected) -> Rejected:
    return Rejected(code=error.code if isinstance(error, RequestRejected) else RequestRejected.code, message=str(error))


def from_peers(link: Link, handle: Callable[[Peer, str, str, bytes], None]) -> Handler:
    """Guard a handler of (peer, subject, reply, data) on a `toolbus.<role>.<name>.…` subject.

    The handler gets a reply address that is the sender's own, or an empty one. What it raises as BadMessage or
    RequestRejected goes back to the sender.
    """

    def guarded(subject: str, reply: str, data: bytes | None) -> None:
        peer = subjects.sender(subject)
        if peer is None or data is None or (reply and not peer.owns(reply)):
            log.debug("Dropped a message on %r with the reply address %r.", subject[:200], reply[:200])
            return
        try:
            handle(peer, subject, reply, data)
        except (BadMessage, RequestRejected) as error:
            if reply:
                link.send(reply, rejected(error))

    return guarded


def from_core(handle: Callable[[str, bytes], None]) -> Handler:
    """Guard a handler of (reply, data) on a `toolbus.core.…` subject."""

    def guarded(subject: str, reply: str, data: bytes | None) -> None:
        if data is None or (reply and not CORE.owns(reply)):
            return
        try:
            handle(reply, data)
        except BadMessage as error:
            log.warning("Dropped a bad message on %s: %r", subject, str(error))

    return guarded


def answering_pings(
    link: Link, actor: str, leading: Callable[[], bool] = lambda: False, policy: Callable[[], str] = str
) -> AbstractAsyncContextManager[None]:
    def answer(reply: str, _data: bytes) -> None:
        if reply:
            link.send(reply, Alive(actor=actor, instance=link.id, at=time.time(), leading=leading(), policy=policy()))

    return link.listen(subjects.ping(actor), from_core(answer))
