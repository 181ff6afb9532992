"""Messages between a worker and the executor.

A copy of a worker says `Hello`, registers its tools, and then sends `Report`s and
obeys `Orders`. Any of these may be lost: the worker repeats a result until it is acknowledged, and the executor takes
back a job that a later report shows did not arrive.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from toolbus_contracts.artifacts import ArtifactId
from toolbus_contracts.errors import MAX_DETAIL_CHARS, MAX_MESSAGE_CHARS, Code
from toolbus_contracts.events import CallEvent, Cursor
from toolbus_contracts.steps import StepId, WantedCall
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import NULL, Answer, AnswerPart, Message, Part, Text, Token

Detail = Annotated[str, Meta(max_length=MAX_DETAIL_CHARS)]
# (epoch, number): orders are totally ordered, across changes of the leading executor too.
Mark = tuple[int, int]

MAX_PROGRESS_BYTES = 16 * 1024
MAX_CONCURRENCY = 10_000
MAX_PRODUCED = 200


class Register(Message, frozen=True, kw_only=True):
    """Announce one tool. The answer is `Done` or `Rejected`."""

    instance: Token
    spec: ToolSpec
    # The copy has been up for a while, so its version of the tool is not news.
    again: bool = False


class RegisterModel(Message, frozen=True, kw_only=True):
    """Announce a model for the capability in the subject. The answer is `Done` or `Rejected`."""

    instance: Token
    # A `ModelSpec`. Its `spec_version` is read first, since another version may have other fields.
    spec: dict[str, Any]


class Hello(Message, frozen=True, kw_only=True):
    """Introduce a copy, at its start and whenever `Orders.stranger` is set."""

    instance: Token
    concurrency: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)]
    host: Annotated[str, Meta(max_length=256)] = ""


class Welcome(Answer, frozen=True, kw_only=True):
    """The copy must now `Register` each of its tools, and report at least five times a `lease`."""

    lease: float


class FlowJob(AnswerPart, frozen=True, kw_only=True):
    """What a flow's run needs besides. Its code may start once its log has been read up to position `head`."""

    head: int = 0
    max_steps: int
    max_children: int


class Job(AnswerPart, frozen=True, kw_only=True):
    """One run of a call. `run` names it in reports."""

    run: str
    call_id: str
    tool: str
    input: msgspec.Raw
    app: str
    principal: str
    session: str
    key: str
    attempt: int
    # Seconds from now. After `timeout` the run is told to stop; after `interrupt_after` it is interrupted.
    timeout: float
    interrupt_after: float
    max_output_bytes: int
    claims: dict[str, Any] = {}
    traceparent: str | None = None
    parent: str | None = None
    flow: FlowJob | None = None
    # For a capability: which model to use, as `provider/model`, and the host's options under its provider key.
    model: str | None = None
    provider_options: dict[str, dict[str, Any]] = {}


class Orders(Answer, frozen=True, kw_only=True):
    """What the executor wants of a copy. Drop any whose `mark` is not above the last one obeyed."""

    mark: Mark
    jobs: list[Job] = []
    # On the worker's own clock (see `Report.clock`). Later than this, hand the jobs back `unstarted`.
    start_by: float = 0
    # Runs to signal, and to interrupt if they are repeatable.
    stop: list[str] = []
    # Runs whose results are stored, and may be forgotten.
    acknowledged: list[str] = []
    # Send a report now.
    probe: bool = False
    # Send `Hello` again.
    stranger: bool = False


class RunResult(Part, frozen=True, kw_only=True):
    """How a run ended. `code`, `message` and `retryable` belong to `error`; only operators see `detail`."""

    run: Text
    ended: Literal[
        "returned",
        "error",
        "raised",
        "unknown",
        "invalid-output",
        "too-large",
        "interrupted",
        "unstarted",
        "bad-input",
        "model-failed",
        "suspended",
        "diverged",
        "cancelled",
    ]
    output: msgspec.Raw = NULL
    projected: bool = False
    model_output: msgspec.Raw = NULL
    code: Code = "tool-error"
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARS)] = ""
    retryable: bool = False
    # With `error`: the tool does not vouch that nothing changed.
    may_have_acted: bool = False
    detail: Detail | None = None
    # Files that the run stored; each gets an event. With `too-large`, `kept` is the one that holds the output.
    produced: Annotated[list[ArtifactId], Meta(max_length=MAX_PRODUCED)] = []
    kept: ArtifactId | None = None
    # With `error`: the least pause before another try. With `model-failed`, whose `code` is one of the model codes:
    # the seconds that the provider asked to be left alone.
    retry_after: Annotated[float, Meta(ge=0)] | None = None
    # With `model-failed`: this one input may be the cause, so it does not yet show that the model is unhealthy.
    may_be_input: bool = False
    # From a model that `returned`: what it needs back in later turns, such as signed reasoning.
    provider_state: str = ""
    # For a flow: how far it has read its log.
    cursor: int = 0
    # For one that has `diverged`: the recorded writes that it did not ask for, and some calls that it did.
    missing: list[StepId] = []
    wanted: Annotated[list[WantedCall], Meta(max_length=10)] = []


class RunProgress(Part, frozen=True, kw_only=True):
    """What a tool passed to `ctx.progress`."""

    run: Text
    index: Annotated[int, Meta(ge=0)]
    data: msgspec.Raw


class Report(Message, frozen=True, kw_only=True):
    """A copy is alive and able to take orders."""

    instance: Token
    # Any steady clock of the worker's, in seconds.
    clock: float
    progress: list[RunProgress] = []
    results: list[RunResult] = []
    # Sent together, now and then: the last orders obeyed, and every run received and not yet acknowledged.
    obeyed: Mark | None = None
    held: list[Text] = []
    # Give this copy no more jobs.
    draining: bool = False


class Beat(Message, frozen=True, kw_only=True):
    """A copy is alive, though perhaps too busy to report. The answer is `Renewed`."""

    instance: Token


class Renewed(Answer, frozen=True, kw_only=True):
    """The copy's claims hold for another lease. `stop` repeats the runs that should stop."""

    stop: list[str] = []


class Goodbye(Message, frozen=True, kw_only=True):
    """The copy has stopped, and will start nothing after the orders that it last obeyed."""

    instance: Token
    held: list[Text] = []


class TakeInquiries(Message, frozen=True, kw_only=True):
    """Ask for up to `room` of a tool's `unknown` calls, to find out how they ended. The answer is `Inquiries`."""

    tool: Text
    room: Annotated[int, Meta(ge=1, le=100)]


class Inquiries(Answer, frozen=True, kw_only=True):
    """For the tool's `reconcile` function. The tool itself must not be run. Send `Reconciled` for each."""

    jobs: list[Job]
    # On a clock of the executor's. Send it back as it is.
    asked_at: float


class Reconciled(Message, frozen=True, kw_only=True):
    """`returned` says that the call succeeded, and an `error` that is not retryable that it had no effect.

    Else it is asked again later.
    """

    finding: RunResult
    # As in `Inquiries`.
    asked_at: float


class Subscribe(Message, frozen=True, kw_only=True):
    """Keep events for a handler from now on: the subject's tool's, or on the `work` subject the worker's own tools'."""

    handler: Text
    types: Annotated[list[Text], Meta(min_length=1, max_length=32)]


class FetchResult(Message, frozen=True, kw_only=True):
    """Read the result of a call to the subject's tool."""

    call_id: Text


class FetchInput(Message, frozen=True, kw_only=True):
    """Read the input of a call to the subject's tool. The answer is `CallInput`."""

    call_id: Text


class Handled(Part, frozen=True, kw_only=True):
    """A handler has finished with an event; with `error`, it failed."""

    event: Cursor
    error: Detail | None = None


class TakeEvents(Message, frozen=True, kw_only=True):
    """Report on events and ask for up to `room` more. `held` lists those still being handled."""

    instance: Token
    handler: Text
    room: Annotated[int, Meta(ge=0, le=256)]
    handled: list[Handled] = []
    held: list[Cursor] = []
    # What this copy's code expects, if it is to be given nothing else: copies differ during a deploy.
    types: Annotated[list[Text], Meta(max_length=32)] = []
    tool: Text | None = None


class EventBatch(Answer, frozen=True, kw_only=True):
    """Events for a handler. If there are none, the answer may take a second."""

    events: list[CallEvent]
