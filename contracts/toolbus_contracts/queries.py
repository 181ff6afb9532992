"""Reading the bus: tools for any caller, an app's own calls, and everything for operators."""

from typing import Annotated

from msgspec import Meta

from toolbus_contracts.calls import Abandon, Approver, Cancel, Decide, ReadInput, Resolve, Wait
from toolbus_contracts.errors import State
from toolbus_contracts.events import Cursor, ReadEvents
from toolbus_contracts.records import AnyCallRecord
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import Message, Part, Text


class ListTools(Message, frozen=True, kw_only=True):
    """Describe the named tools, or all, in order of name."""

    names: Annotated[list[Text], Meta(max_length=2048)] | None = None
    after: str = ""


class ToolInfo(Part, frozen=True, kw_only=True):
    """A tool and its queue. `copies` counts live instances of its worker; `oldest` is when that call was accepted."""

    spec: ToolSpec
    worker: str
    copies: int
    parked: int
    queued: int
    running: int
    oldest: float | None = None


class ToolPage(Message, frozen=True, kw_only=True):
    """With `more`, ask again after the last name."""

    tools: list[ToolInfo]
    more: bool = False


class ListCalls(Message, frozen=True, kw_only=True):
    """Calls and refusals, newest first. An app sees only its own."""

    app: Text | None = None
    principal: Text | None = None
    session: Text | None = None
    tool: Text | None = None
    state: State | None = None
    before: Cursor | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class CallSummary(Part, frozen=True, kw_only=True):
    """One line of a list of calls. Pass `cursor` as `before` to get those after it."""

    cursor: str
    call_id: str
    app: str
    principal: str
    session: str
    tool: str
    key: str
    state: State
    created_at: float
    finished_at: float | None
    code: str | None
    approver: Approver | None
    attempts: int
    refused: bool


class CallPage(Message, frozen=True, kw_only=True):
    """With `more`, there may be older calls."""

    calls: list[CallSummary]
    more: bool = False


class ReadHistory(Message, frozen=True, kw_only=True):
    """A call's records from number `skip` on, raw errors included. For operators."""

    call_id: Text
    skip: Annotated[int, Meta(ge=0, le=2**31)] = 0


class HistoryPage(Message, frozen=True, kw_only=True):
    """With `more`, ask again and skip what has come."""

    call: CallSummary
    records: list[AnyCallRecord]
    more: bool = False


class ReadStatus(Message, frozen=True, kw_only=True):
    """Workers, handlers and the store. For operators."""


class WorkerInfo(Part, frozen=True, kw_only=True):
    """One instance of a worker. `silent_for` is the seconds since it was last heard."""

    worker: str
    instance: str
    host: str
    concurrency: int
    running: int
    draining: bool
    silent_for: float


class HandlerInfo(Part, frozen=True, kw_only=True):
    """A durable event handler, and how many events it has failed on for good."""

    worker: str
    handler: str
    types: list[str]
    tool: str | None
    set_aside: int
    # The calls of the latest such events. Their histories hold the errors.
    set_aside_calls: list[str]


class Status(Message, frozen=True, kw_only=True):
    """The bus as the leading executor sees it at `at`."""

    at: float
    executor: str
    workers: list[WorkerInfo]
    handlers: list[HandlerInfo]
    store_used_bytes: int
    store_limit_bytes: int
    accepting: bool


Request = (
    Wait
    | ReadInput
    | Decide
    | Cancel
    | Resolve
    | Abandon
    | ReadEvents
    | ListTools
    | ListCalls
    | ReadHistory
    | ReadStatus
)
