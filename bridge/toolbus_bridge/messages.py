"""The bodies of the HTTP API. The OpenAPI file is generated from them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from toolbus_contracts.calls import Approver
from toolbus_contracts.errors import Failure, State
from toolbus_contracts.tools import Effect
from toolbus_contracts.wire import Part, Text, Token

MAX_COMPONENTS = 64
MAX_TOOLS = 256
MAX_ID_CHARS = 200

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARS)]
UNFINISHED: tuple[State, ...] = ("awaiting-approval", "queued", "running", "waiting", "paused")
Runs = Literal["worker", "browser"]


class ManifestComponent(Part, frozen=True, kw_only=True):
    """A mounted component and the keys of its tools."""

    id: Id
    tools: Annotated[list[Id], Meta(max_length=MAX_TOOLS)]


class Manifest(Part, frozen=True, kw_only=True):
    """What a page has mounted: addresses only, with at most 256 tools in all."""

    version: Id
    components: Annotated[list[ManifestComponent], Meta(max_length=MAX_COMPONENTS)]


class Address(Part, frozen=True, kw_only=True):
    """One tool of one component."""

    component: str
    tool: str


class ModelTool(Part, frozen=True, kw_only=True):
    """A tool as a model sees it. A default tool has no address."""

    name: str
    description: str
    effect: Effect
    input_schema: dict[str, Any]
    address: Address | None = None


class ToolList(Part, frozen=True, kw_only=True):
    """The tools of a manifest, then the default tools."""

    tools: list[ModelTool]


class NewCall(Part, frozen=True, kw_only=True):
    """A model's tool call. `turn`, `step`, `position` and `tool_call_id` are its identity within the chat."""

    manifest: Manifest | None = None
    name: Text
    input: Annotated[dict[str, Any] | str, Meta(description="An object, or the JSON text that the model wrote.")] = {}
    turn: Text
    step: Annotated[int, Meta(ge=0, le=2**31)]
    position: Annotated[int, Meta(ge=0, le=2**31)] = 0
    tool_call_id: Annotated[str, Meta(max_length=512)] = ""


class Waiting(Part, frozen=True, kw_only=True):
    """One thing that a flow waits for. If the end user can answer it, `id` is for the approve, deny or reply route."""

    kind: Literal["approval", "question", "signal", "timer", "operator", "call"]
    id: str | None = None
    name: Annotated[str, Meta(description="The tool of the parked call, or the question's name.")] = ""
    approver: Approver | None = None
    input: Annotated[dict[str, Any] | None, Meta(description="Of a parked call that the user may approve.")] = None
    prompt: Annotated[str, Meta(description="The question, or the message of the policy rule that asks.")] = ""
    schema: Annotated[dict[str, Any] | None, Meta(description="The JSON Schema of a question's answer.")] = None
    until: Annotated[float | None, Meta(description="When the wait ends, as Unix time.")] = None


class Call(Part, frozen=True, kw_only=True):
    """Where a call stands. Only `for_model` may enter a transcript; `output` is for the component at `address`."""

    id: str
    name: Annotated[str, Meta(description="The tool, as the model knows it.")]
    order: Annotated[int, Meta(description="A later call has a higher one.")]
    state: State
    for_model: Any
    address: Address | None = None
    runs: Runs = "worker"
    output: Any = None
    error: Failure | None = None
    approver: Approver | None = None
    input: Annotated[dict[str, Any] | None, Meta(description="Only while the call awaits approval.")] = None
    approval_message: Annotated[str, Meta(description="The message of the policy rule that asks.")] = ""
    edited_input: Annotated[dict[str, Any] | None, Meta(description="If an approver changed the input.")] = None
    waiting_for: Annotated[list[Waiting], Meta(description="While a flow is `waiting`.")] = []
    replayed: bool = False

    @property
    def finished(self) -> bool:
        """It has an outcome, which may be `unknown`."""
        return self.state not in UNFINISHED

    @property
    def final(self) -> bool:
        """It has an outcome that cannot change any more."""
        return self.finished and self.state != "unknown"

    @property
    def asks_the_user(self) -> bool:
        """It is parked until the end user approves or denies it."""
        return self.state == "awaiting-approval" and self.approver == "principal"


class Approval(Part, frozen=True, kw_only=True):
    """With `input`, the tool gets that whole input instead. It is checked and judged as a new one would be."""

    input: dict[str, Any] | None = None


class Denial(Part, frozen=True, kw_only=True):
    """The model is told `message`."""

    message: Annotated[str, Meta(max_length=1000)] = ""


class Reply(Part, frozen=True, kw_only=True):
    """The answer to a flow's question."""

    value: Any = None


class Stop(Part, frozen=True, kw_only=True):
    """A turn of the chat endpoint is named in its answer's `x-toolbus-turn` header."""

    turn: Text


class Stopped(Part, frozen=True, kw_only=True):
    """The turn's calls that were unfinished, as they now stand."""

    calls: list[Call]


class Claim(Part, frozen=True, kw_only=True):
    """`claim` is a random text that the tab makes for this try. Sending it again is safe."""

    claim: Token


class Job(Part, frozen=True, kw_only=True):
    """The tab holds the call for as long as it sends a heartbeat every `lease` seconds."""

    input: dict[str, Any]
    attempt: int
    lease: float


class Heartbeat(Part, frozen=True, kw_only=True):
    """The calls that a tab is running, as a map from call id to claim."""

    claims: Annotated[dict[Token, Token], Meta(max_length=MAX_TOOLS)]


class Orders(Part, frozen=True, kw_only=True):
    """The ids of the calls that were cancelled, or are no longer this tab's."""

    stop: list[str]


class Returned(Part, frozen=True, kw_only=True, tag="returned"):
    """The tool returned."""

    output: Any = None


class Declined(Part, frozen=True, kw_only=True, tag="declined"):
    """The tool changed nothing, and says why in words that the model may see."""

    code: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+$", max_length=64)]
    message: Annotated[str, Meta(max_length=2000)]


class Threw(Part, frozen=True, kw_only=True, tag="threw"):
    """The tool failed unexpectedly. Only the server's callback and operators see `detail`."""

    detail: Annotated[str, Meta(max_length=4000)] = ""


class Left(Part, frozen=True, kw_only=True, tag="left"):
    """The tab is closing, or has given the call up midway."""


Ending = Returned | Declined | Threw | Left


class Answer(Part, frozen=True, kw_only=True):
    """How a claimed call ended in the tab."""

    claim: Token
    ending: Ending


class UIMessage(msgspec.Struct, frozen=True, kw_only=True):
    """A message of the AI SDK. Only a user's text is taken as it stands."""

    id: Annotated[str, Meta(max_length=512)] = ""
    role: str
    parts: list[dict[str, Any]] = []


class ChatRequest(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """What the AI SDK's `useChat` posts, with the page's manifest. The token names the chat, whatever `id` says."""

    messages: Annotated[list[UIMessage], Meta(min_length=1)]
    message_id: str | None = None
    trigger: str | None = None
    manifest: Manifest | None = None


class Received(msgspec.Struct, frozen=True, kw_only=True):
    """What a page has of a stream that broke off: its `x-toolbus-run`, the reply that it continued, and its chunks."""

    run: Text
    reply: UIMessage | None = None
    chunks: list[dict[str, Any]] = []


class Problem(Part, frozen=True, kw_only=True):
    """Why a request was refused."""

    code: str
    message: str


class TurnState(Part, frozen=True, kw_only=True):
    """A question and its reply so far, as messages of the AI SDK. Regenerating makes another run of the same turn."""

    run: str
    turn: str
    state: Literal["running", "awaiting-approval", "finished", "stopped", "failed"]
    question: dict[str, Any]
    reply: dict[str, Any]
    calls: Annotated[list[Call], Meta(description="Those of the reply's tool parts, without their outputs.")]
    error: Problem | None = None
    draft: Annotated[str, Meta(description="Names the response that the model is writing, if it is.")] = ""
    final: Annotated[bool, Meta(description="Nothing in it can change any more.")] = False


class TurnList(Part, frozen=True, kw_only=True):
    """The chat's latest turns, oldest first."""

    turns: list[TurnState]


class Health(Part, frozen=True, kw_only=True):
    """This copy is connected to NATS."""

    status: Literal["ok"]
