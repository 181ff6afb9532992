"""Events: the redacted view of a call's records."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from toolbus_contracts.lifecycle.records import CallRecord, Finished, LateResult, Paused, Produced, Progressed, Refused
from toolbus_contracts.wire import NULL, Answer, Message, Part, Text, Token

EVENT_TYPES = (
    "call.accepted",
    "call.awaiting-approval",
    "call.queued",
    "call.running",
    "call.progress",
    "call.waiting",
    "call.paused",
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
# The seconds for which an idle reader's request stays open.
IDLE_WAIT = 50.0


# Plain NATS clients read events by field name, so every field is sent.
class CallEvent(Answer, frozen=True, kw_only=True, tag="Event", omit_defaults=False):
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
    artifact: str | None = None
    parent: str | None = None


class EventNote(Part, frozen=True, kw_only=True):
    """All that an event may show of its record."""

    code: str | None = None
    message: str | None = None
    data: msgspec.Raw = NULL
    artifact: str | None = None


_NO_NOTE = EventNote()
_NOTED = (Progressed, Produced, Finished, Refused, LateResult, Paused)


def note_of(record: CallRecord) -> EventNote:
    if not isinstance(record, _NOTED):
        return _NO_NOTE
    if isinstance(record, Progressed):
        return EventNote(data=record.data)
    if isinstance(record, Produced):
        return EventNote(artifact=record.artifact)
    return EventNote(code=record.error.code, message=record.error.message) if record.error else _NO_NOTE


def events_of(
    position: int, at: float, types: Iterable[str], note: EventNote, identity: Sequence[Any]
) -> list[CallEvent]:
    """`identity` is the call's id, app, principal, session, tool, key and parent."""
    call_id, app, principal, session, tool, key, parent = identity
    return [
        CallEvent(
            id=str(number),
            event=event_type,
            at=at,
            call_id=call_id,
            app=app,
            principal=principal,
            session=session,
            tool=tool,
            key=key,
            code=note.code,
            message=note.message,
            data=note.data,
            artifact=note.artifact,
            parent=parent,
        )
        for number, event_type in enumerate(types, position * EVENTS_PER_RECORD)
    ]


class ReadEvents(Message, frozen=True, kw_only=True):
    """Read stored events after a cursor (None: from now on). If there are none, the answer may take two seconds.

    With a token in `idle` it may take 50, so that a reader need not poll. The same token with no cursor asks how many
    such requests are open, which shows whether one was lost.
    """

    after: Cursor | None = "0"
    app: Text | None = None
    principal: Text | None = None
    session: Text | None = None
    tool: Text | None = None
    call_id: Text | None = None
    types: Annotated[list[Text], Meta(max_length=32)] = []
    idle: Token | None = None


class EventPage(Answer, frozen=True, kw_only=True):
    """Events in order, and the cursor for the next read."""

    events: list[CallEvent]
    cursor: str
    idle_readers: int = 0
