"""Messages between a flow's worker and the core.

The worker asks for steps, and the executor answers by adding to the flow's log and sending what it has added. Any
message may be lost: the worker asks until the log shows the step, and asks for the log when it finds a gap in it.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from toolbus_contracts.calls import CallRequest, Note, Progress
from toolbus_contracts.lifecycle.records import LogRecord
from toolbus_contracts.steps import StepId
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import NULL, Answer, AnswerPart, Message, Part, Text, Token


class ChildCall(Message, frozen=True, kw_only=True):
    """A flow calls a tool, as its own app and principal. The log shows the call, unless the answer is `Guarded`."""

    app: Token
    # With its `origin`.
    request: CallRequest


class Guarded(Answer, frozen=True, kw_only=True):
    """The call is no read, and its flow said that it may only read for now. Nothing was stored."""


class StepAsk(Part, frozen=True, kw_only=True):
    """Record a step that is not a call or, with `drop`, that the flow no longer waits for a step."""

    run: Text
    step: StepId
    # As in `StepOrigin`.
    seen: int = 0
    undoing: bool = False
    drop: bool = False
    # The value of `flow.step`. With `drop`, that of a signal which the wait took, and whose key is `signal`.
    value: msgspec.Raw = NULL
    value_type: Token | None = None
    signal: Text | None = None
    # When a sleep or a wait ends: this many seconds from now, or at that time.
    seconds: Annotated[float, Meta(ge=0)] | None = None
    until: float | None = None
    prompt: Note | None = None
    schema: dict[str, Any] | None = None


class ReadLog(Part, frozen=True, kw_only=True):
    """Send a page of the flow's log, from after this position."""

    run: Text
    after: Annotated[int, Meta(ge=0, lt=2**62)]


class FlowReport(Message, frozen=True, kw_only=True):
    """What the flows on one copy of a worker ask for. It gets no answer but `FlowNews`."""

    instance: Token
    asks: list[StepAsk] = []
    logs: list[ReadLog] = []
    # Suspended runs whose code has gone on by itself, and that need a new job.
    woken: list[Text] = []


class LogPage(AnswerPart, frozen=True, kw_only=True):
    """The records of a flow's log that follow position `after`, each with its position. The log ends at `head`."""

    call_id: str
    after: int
    head: int
    records: list[tuple[int, LogRecord]]


class ChildProgress(AnswerPart, frozen=True, kw_only=True):
    """Progress of a child that was called with `progress`."""

    call_id: str
    step: str
    progress: Progress


class FlowNews(Answer, frozen=True, kw_only=True):
    """For the copy that ran these flows last."""

    pages: list[LogPage] = []
    progress: list[ChildProgress] = []


class ListFlowTools(Message, frozen=True, kw_only=True):
    """Describe the tools that a running flow may call. The answer is `FlowTools`."""

    run: Text


class FlowTools(Answer, frozen=True, kw_only=True):
    """In the order of the flow's list. One that no worker has ever registered is left out."""

    tools: list[ToolSpec]
