"""Reading the bus: tools for any caller, an app's own calls, and everything for operators."""

from typing import Annotated, Literal

from msgspec import Meta

from toolbus_contracts.calls import Abandon, Approver, Cancel, Decide, ReadInput, Resolve, Resume, Signal, Wait
from toolbus_contracts.erasure import Erase, ScrubNow
from toolbus_contracts.errors import State
from toolbus_contracts.events import Cursor, ReadEvents
from toolbus_contracts.lifecycle.records import AnyCallRecord
from toolbus_contracts.limits import LimitInfo
from toolbus_contracts.models.specs import ModelInfo
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import Answer, AnswerPart, Message, Text


class ListTools(Message, frozen=True, kw_only=True):
    """Describe the named tools, or all, in order of name."""

    names: Annotated[list[Text], Meta(max_length=2048)] | None = None
    after: str = ""


class ListedTool(ToolSpec, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """A tool's definition inside an answer, where it may have fields that its reader does not know."""


class ToolInfo(AnswerPart, frozen=True, kw_only=True):
    """A tool and its queue. `copies` counts live copies of its worker; `oldest` is as in `QueueInfo`."""

    spec: ListedTool
    worker: str
    copies: int
    parked: int
    queued: int
    running: int
    oldest: float | None = None


class ToolPage(Answer, frozen=True, kw_only=True):
    """With `more`, ask again after the last name."""

    tools: list[ToolInfo]
    more: bool = False


class RetireTool(Message, frozen=True, kw_only=True):
    """Take a tool that nothing serves or waits for out of the catalog, if it is there. For operators."""

    tool: Text


class RetireHandler(Message, frozen=True, kw_only=True):
    """Forget a durable handler that no live worker runs, if there is one. For operators."""

    worker: Text
    handler: Text


class Redeliver(Message, frozen=True, kw_only=True):
    """Give a durable handler the events that were set aside, or those of one call, again. For operators."""

    worker: Text
    handler: Text
    call_id: Text | None = None


class Redelivered(Answer, frozen=True, kw_only=True):
    """How many events will be delivered again."""

    events: int


class ListModels(Message, frozen=True, kw_only=True):
    """Describe the live models."""


class ModelPage(Answer, frozen=True, kw_only=True):
    """In order of rank."""

    models: list[ModelInfo]


class ListCalls(Message, frozen=True, kw_only=True):
    """Calls and refusals that match every filter, newest first. An app sees only its own.

    Each word of `search` must be a part of the principal, session, tool, key, business id or lane, in any letter case.
    `since` and `until` bound the time at which a call was made. In the order `expiry` it lists only parked calls, the
    one that expires soonest first.
    """

    app: Text | None = None
    principal: Text | None = None
    session: Text | None = None
    tool: Text | None = None
    state: State | None = None
    parent: Text | None = None
    once: Text | None = None
    lane: Text | None = None
    search: Annotated[str, Meta(max_length=128)] | None = None
    since: float | None = None
    until: float | None = None
    order: Literal["newest", "expiry"] = "newest"
    before: Cursor | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


GLIMPSE_CHARS = 120


class CallSummary(AnswerPart, frozen=True, kw_only=True):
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
    parent: str | None = None
    once: str | None = None
    # Unless it is that of its session.
    lane: str | None = None
    # While it is parked.
    expires_at: float | None = None
    # The start of the input's JSON text. A refusal has none.
    glimpse: str | None = None


class CallPage(Answer, frozen=True, kw_only=True):
    """With `more`, there may be older calls."""

    calls: list[CallSummary]
    more: bool = False


class ReadHistory(Message, frozen=True, kw_only=True):
    """A call's records from number `skip` on, raw errors included. For operators."""

    call_id: Text
    skip: Annotated[int, Meta(ge=0, le=2**31)] = 0


class HistoryPage(Answer, frozen=True, kw_only=True):
    """With `more`, ask again and skip what has come."""

    call: CallSummary
    records: list[AnyCallRecord]
    more: bool = False


class ReadStatus(Message, frozen=True, kw_only=True):
    """Workers, handlers and the store. For operators."""


class WorkerInfo(AnswerPart, frozen=True, kw_only=True):
    """One copy of a worker. `silent_for` is the seconds since it was last heard."""

    worker: str
    instance: str
    host: str
    concurrency: int
    running: int
    draining: bool
    silent_for: float


class HandlerInfo(AnswerPart, frozen=True, kw_only=True):
    """A durable event handler, the live copies that run it, and how many of its events are set aside."""

    worker: str
    handler: str
    types: list[str]
    tool: str | None
    copies: int
    set_aside: int
    # The calls of the latest such events. Their histories hold the errors.
    set_aside_calls: list[str]


class QueueInfo(AnswerPart, frozen=True, kw_only=True):
    """The unfinished calls of one tool or capability. `oldest` is when its oldest queued call began to wait."""

    tool: str
    parked: int
    queued: int
    running: int
    oldest: float | None
    # Of a flow.
    waiting: int = 0
    paused: int = 0


class Status(Answer, frozen=True, kw_only=True):
    """The bus as the leading executor sees it at `at`."""

    at: float
    executor: str
    workers: list[WorkerInfo]
    handlers: list[HandlerInfo]
    store_used_bytes: int
    store_limit_bytes: int
    accepting: bool
    # Only those that are not empty.
    queues: list[QueueInfo]
    unknown_calls: int
    # When the next sleep, deadline or wait of any call runs out.
    next_timer: float | None = None


Period = Literal["15m", "1h", "24h", "7d"]
# The upper ends, in seconds, of the bands that latencies are counted in. One more band takes the rest.
# From 0.1 ms to a day, none is more than a tenth above the one before it.
_HUNDREDTHS = (*range(100, 200, 10), 200, 220, 240, 250, 270, 290, 300, 330, 360, 390, 420, 460, *range(500, 1000, 50))
LATENCY_BANDS = tuple(float(f"{each}e{power}") for power in range(-6, 3) for each in _HUNDREDTHS)


class ReadActivity(Message, frozen=True, kw_only=True):
    """Outcomes and latencies over the last `period`, of one tool or all. For operators."""

    period: Period = "1h"
    tool: Text | None = None


class OutcomeCount(AnswerPart, frozen=True, kw_only=True):
    """`outcome` is a final state or `refused`. All codes that tools choose themselves count as `tool-error`."""

    outcome: str
    code: str
    count: int


class Tally(AnswerPart, frozen=True, kw_only=True):
    """Calls that ended. Latency runs from joining the queue to the outcome, for the calls that were started."""

    outcomes: list[OutcomeCount]
    # One count for each of LATENCY_BANDS and one for the rest, and the sum of these latencies.
    latencies: list[int]
    seconds: float


class Activity(Answer, frozen=True, kw_only=True):
    """One tally for each `step` seconds from `start`. The last step is still under way at `at`."""

    start: float
    step: int
    at: float
    tallies: list[Tally]


class ReadTotals(Message, frozen=True, kw_only=True):
    """Each tool's tally since the leader's index was built, in order of name. For operators."""

    after: Text | None = None


class TotalsPage(Answer, frozen=True, kw_only=True):
    """Refusals for names that are no tool are under `@none`. With `more`, ask again after the last name."""

    tools: list[tuple[str, Tally]]
    more: bool = False


MOST_COUNTS = 100


class ReadLimits(Message, frozen=True, kw_only=True):
    """The limits in force, each with its `top` fullest counts or the one for `per`. An app sees only its own counts."""

    name: Text | None = None
    app: Text | None = None
    per: Annotated[str, Meta(max_length=512)] | None = None
    top: Annotated[int, Meta(ge=1, le=MOST_COUNTS)] = 10
    after: str = ""


class LimitPage(Answer, frozen=True, kw_only=True):
    """In order of name. With `more`, ask again after the last name."""

    limits: list[LimitInfo]
    more: bool = False


Request = (
    Wait
    | ReadInput
    | Decide
    | Cancel
    | Resolve
    | Signal
    | Resume
    | Abandon
    | ReadEvents
    | ListTools
    | RetireTool
    | RetireHandler
    | Redeliver
    | Erase
    | ScrubNow
    | ListModels
    | ListCalls
    | ReadHistory
    | ReadStatus
    | ReadActivity
    | ReadTotals
    | ReadLimits
)
