"""A log line for each step of a call. It is made from the published events, so it is off the path of the call."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import open_link
from toolbus_contracts.events import EVENT_TYPES, CallEvent
from toolbus_contracts.subjects import NO_TOOL
from toolbus_contracts.wire import Decoder

log = logging.getLogger("toolbus.calls")

_decode_event: Decoder[CallEvent] = Decoder(CallEvent)

_LEVELS = dict.fromkeys(EVENT_TYPES, logging.DEBUG) | {
    "call.awaiting-approval": logging.INFO,
    "call.paused": logging.WARNING,
    "call.failed": logging.INFO,
    "call.denied": logging.INFO,
    "call.cancelled": logging.INFO,
    "call.refused": logging.INFO,
    "call.unknown": logging.WARNING,
    "call.contradicted": logging.WARNING,
}


def _write_line(subject: str, _reply: str, data: bytes | None) -> None:
    event = _decode_event(data or b"")
    # The event's message may quote the input, and a name outside the scope is a model's own text.
    tool = NO_TOOL if event.code == "out-of-scope" else subject.split(".")[3]
    log.log(
        _LEVELS[event.event],
        "%s %s %s%s",
        event.event,
        tool,
        event.call_id,
        f" ({event.code})" if event.code else "",
        extra={"call_id": event.call_id, "event": event.event, "app": event.app, "tool": tool, "code": event.code},
    )


@asynccontextmanager
async def logging_calls(core: Credentials) -> AsyncIterator[None]:
    """The processes that do this share the events, so each is logged once."""
    async with AsyncExitStack() as stack:
        link = await stack.enter_async_context(open_link(core, "call log"))
        for event, level in _LEVELS.items():
            if log.isEnabledFor(level):
                await stack.enter_async_context(link.listen(f"toolbus.events.*.*.{event}", _write_line, queue="log"))
        await link.settle()
        yield
