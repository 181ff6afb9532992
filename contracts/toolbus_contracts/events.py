"""Events: the redacted view of a call's records."""

from typing import Annotated

import msgspec
from msgspec import Meta

from toolbus_contracts.wire import NULL, Message, Text

EVENT_TYPES = (
    "call.accepted",
    "call.awaiting-approval",
    "call.queued",
    "call.running",
    "call.progress",
    "call.succeeded",
    "call.failed",
    "call.denied",
    "call.cancelled",
    "call.unknown",
    "call.refused",
    "call.contradicted",
    "artifact.created",
)

Cursor = Annotated[str, Meta(pattern=r"^[0-9]{1,18}$")]
# A record causes at most this many events, so a record's position and an event's place in it make one number.
EVENTS_PER_RECORD = 4


class CallEvent(Message, frozen=True, kw_only=True, tag="Event"):
    """One step of a call. `id` is also the cursor to resume after it. `data` is progress, never input or output."""

    id: str
    event: str
    at: float
    call_id: str
    app: str
    principal: str
    session: str
    tool: str
    key: str
    code: str | None = None
    message: str | None = None
    data: msgspec.Raw = NULL


class ReadEvents(Message, frozen=True, kw_only=True):
    """Read stored events after a cursor (None: from now on). If there are none, the answer may take two seconds."""

    after: Cursor | None = "0"
    app: Text | None = None
    principal: Text | None = None
    session: Text | None = None
    tool: Text | None = None
    call_id: Text | None = None
    types: Annotated[list[Text], Meta(max_length=32)] = []


class EventPage(Message, frozen=True, kw_only=True):
    """Events in order, and the cursor for the next read."""

    events: list[CallEvent]
    cursor: str
