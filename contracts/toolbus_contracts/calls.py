"""What an app sends to make a call or act on one, and what it gets back."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from toolbus_contracts.errors import Failure, Ran, State
from toolbus_contracts.models.specs import ModelAttempt, ModelChoice
from toolbus_contracts.steps import MAX_NAME_CHARS, StepId
from toolbus_contracts.wire import NULL, Answer, AnswerPart, Message, Part, Seconds, Text, Token

Approver = Literal["operator", "principal"]
# `accepted` answers at once; `outcome` at an outcome or a paused flow; `parked` also at a wait that may be long.
Until = Literal["accepted", "parked", "outcome"]
# What becomes of a request whose key and business id no call has yet.
# `ask` makes the call only if it then waits for the principal's approval; if not, nothing is stored and the answer is
# `Done`. `cancel` records the call as cancelled. Neither can start a tool, so both serve to look a call up.
IfNew = Literal["accept", "ask", "cancel"]
Note = Annotated[str, Meta(max_length=1000)]

MAX_CLAIMS_BYTES = 16 * 1024
# A result holds it beside the largest output.
MAX_EDITED_INPUT_BYTES = 64 * 1024


class Provenance(Part, frozen=True, kw_only=True):
    """Which model asked for a call."""

    provider: Text | None = None
    model: Text | None = None
    tool_call_id: Annotated[str, Meta(max_length=512)] | None = None


class Component(Part, frozen=True, kw_only=True):
    """The address in a page that a call is for, and its approval rule."""

    id: Text
    tool: Text
    approval: Text | None = None


class StepOrigin(Part, frozen=True, kw_only=True):
    """The step of a flow that makes a call."""

    run: Text
    step: StepId
    # The position of the latest result that the flow's code had been given when it asked.
    seen: int = 0
    # Its code has been told of a cancel.
    undoing: bool = False
    # It has yet to ask again for some of its recorded writes, so the call is made only if it is a read.
    guarded: bool = False
    # The router sets these, from the subject: the worker, and whether its credentials grant the tool.
    worker: str = ""
    granted: bool = False

    @property
    def flow(self) -> str:
        return self.run.partition(".")[0]


class WaitingFor(AnswerPart, frozen=True, kw_only=True):
    """One thing that a flow waits for. `call_id` is the call to act on: to signal, approve, resolve or resume."""

    kind: Literal["signal", "timer", "approval", "unknown", "paused", "call"]
    call_id: str
    # Of the signal, or of the child's tool.
    name: str = ""
    # For a signal: the question for a person, and the JSON Schema of its value.
    prompt: str | None = None
    schema: dict[str, Any] | None = None
    # For a signal: tells this wait from others of its name. A signal with it as its key answers only this wait, once.
    wait_id: str | None = None
    # When the timer ends, or the wait runs out.
    until: float | None = None
    approver: Approver | None = None


class CallRequest(Message, frozen=True, kw_only=True):
    """Run a tool. Send it again, with `send` one higher, until an answer comes."""

    request_id: Token
    send: Annotated[int, Meta(ge=1)] = 1
    principal: Text
    session: Text
    scope: list[str]
    tool: Annotated[str, Meta(max_length=512)]
    key: Text
    input: msgspec.Raw = NULL
    # Why the input was left out: it is not JSON, or too large to send. The refusal is still logged.
    unsendable: Note | None = None
    too_large: bool = False
    # Why the input breaks a schema of the caller's own. The call is refused with this, unless it is a replay.
    invalid: Note | None = None
    claims: dict[str, Any] = {}
    provenance: Provenance | None = None
    component: Component | None = None
    needs_approval: bool = False
    if_new: IfNew = "accept"
    choice: ModelChoice | None = None
    timeout: Seconds | None = None
    start_within: Seconds | None = None
    max_output_bytes: Annotated[int, Meta(ge=1)] | None = None
    until: Until = "parked"
    progress: bool = False
    traceparent: Annotated[str, Meta(max_length=128)] | None = None
    # Only inside a `ChildCall`.
    origin: StepOrigin | None = None


class CallResult(Answer, frozen=True, kw_only=True):
    """A call as its caller may see it."""

    call_id: str
    tool: str
    key: str
    state: State
    # A later call of the same app has a higher one.
    order: int = 0
    output: msgspec.Raw = NULL
    # Set when the tool chose something other than its output for the model to see.
    projected: bool = False
    model_output: msgspec.Raw = NULL
    error: Failure | None = None
    replayed: bool = False
    repeatable: bool = False
    # It did not succeed, but may have changed something all the same.
    effect_possible: bool = False
    # What the tool gets in place of the input that was sent, if an approver changed it.
    edited_input: msgspec.Raw = NULL
    attempts: int = 0
    approver: Approver | None = None
    approval_message: str = ""
    # While it waits for approval: the limits that it would pass.
    parked_by: tuple[str, ...] = ()
    # While it waits for approval: 1, and one more each time that it is parked again after an approval.
    parking: int = 0
    tried: list[ModelAttempt] = []
    session: str = ""
    component: Component | None = None
    provenance: Provenance | None = None
    # For a flow that is `waiting`.
    waiting_for: list[WaitingFor] = []
    # True for a refusal of the first send only. A caller that has sent again must wait for the next answer.
    provisional: bool = False


class Pending(Answer, frozen=True, kw_only=True):
    """The call is on disk and not yet where the caller wants it. Send `Wait` every few seconds to keep listening."""

    result: CallResult


class Progress(Answer, frozen=True, kw_only=True):
    """What a tool reported while it ran. `index` counts from 0 in each attempt."""

    attempt: int
    index: int
    data: msgspec.Raw


class Retry(Answer, frozen=True, kw_only=True):
    """Send the same request again."""


class Done(Answer, frozen=True, kw_only=True):
    """The request was carried out."""


class Rejected(Answer, frozen=True, kw_only=True):
    """The request is malformed, or may not be carried out."""

    code: str
    message: str


class AboutCall(Message, frozen=True, kw_only=True):
    """With `principal`, the sender acts for that end user: only on their calls, and only with their rights."""

    call_id: Text
    principal: Text | None = None


class Wait(AboutCall, frozen=True, kw_only=True):
    """Read a call's result, now or when it gets as far as `until`."""

    until: Until = "outcome"
    progress: bool = False


class ReadInput(AboutCall, frozen=True, kw_only=True):
    """Read a call's input, as an approver may have changed it. The answer is `CallInput`."""


class CallInput(Answer, frozen=True, kw_only=True):
    """Exactly what the tool gets."""

    input: msgspec.Raw


class Decide(AboutCall, frozen=True, kw_only=True):
    """Approve or deny a parked call. Only operators see `reason`."""

    approve: bool
    by: Text
    reason: Note = ""
    # With an approval: the whole input that the tool is to get instead.
    input: msgspec.Raw = NULL
    # With a denial: what the caller and the model are told.
    message: Note = ""
    # The `parking` of the result that the approver read. Without it, an approval passes only what the first one showed.
    parking: Annotated[int, Meta(ge=1)] | None = None
    # Tells a resend from a second answer.
    request_id: Token | None = None

    @property
    def has_input(self) -> bool:
        return self.input != NULL


class Cancel(AboutCall, frozen=True, kw_only=True):
    """Stop a call, as far as that is safe."""

    by: Text | None = None
    # The caller that made it is only going away, and may come back with the same key. See `rules.leave`.
    leaving: bool = False
    # From an operator: a flow ends without its undo.
    force: bool = False


class Signal(AboutCall, frozen=True, kw_only=True):
    """Give a flow a value that it waits for, or will. A `key` counts once."""

    name: Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
    value: msgspec.Raw = NULL
    key: Text


class Resume(AboutCall, frozen=True, kw_only=True):
    """Let a paused flow try again. With `skip`, it need not ask for the writes that it missed. For operators."""

    request_id: Token
    by: Text
    skip: bool = False
    # The `at` of the `Paused` record that the operator read. No other pause is then ended.
    paused_at: float | None = None


class Resolve(AboutCall, frozen=True, kw_only=True):
    """Settle an `unknown` call, or say that a failed one had no effect. For operators."""

    state: Literal["succeeded", "failed"]
    by: Text
    output: msgspec.Raw = NULL
    ran: Ran = "maybe"
    reason: Note = ""
    force: bool = False
    # The operator knows that the call, once `unknown`, has been settled as failed, and says that it had no effect.
    overrule: bool = False


class Abandon(Message, frozen=True, kw_only=True):
    """The sender of a request is going away. It leaves the call that the request made, and no late copy makes one."""

    request_id: Token
    principal: Text
    session: Text
    tool: Annotated[str, Meta(max_length=512)]
    key: Text
