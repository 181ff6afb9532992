"""Messages between the core actors."""

import msgspec

from toolbus_contracts.calls import CallRequest
from toolbus_contracts.errors import Failure
from toolbus_contracts.models.conversations import Extent
from toolbus_contracts.models.estimates import Estimate
from toolbus_contracts.models.specs import ModelOffer
from toolbus_contracts.policy import Question, Verdict
from toolbus_contracts.subjects import Role
from toolbus_contracts.tools import Effect, RetrySpec, ToolSpec
from toolbus_contracts.wire import Answer, Message, Part


class Route(Part, frozen=True, kw_only=True):
    """What acceptance fixes about a call, from the version of the tool that its input fits."""

    version: str
    effect: Effect
    repeatable: bool
    timeout: float | None = None
    lane: str | None = None
    once: str | None = None
    flow: bool = False
    retry: RetrySpec | None = None
    # For a capability: the ids of the offers that can honour the call.
    models: list[str] = []
    # For a capability: the most that the call can use, for limits.
    estimate: Estimate | None = None
    # For text-generation: the call that this one continues, and all that the model will read.
    after: str | None = None
    extent: Extent | None = None


class Routed(Message, frozen=True, kw_only=True):
    """A call on its way from router to executor, with a route or a refusal. The authorizer adds the verdict.

    A refusal travels on because only the executor knows whether the key belongs to a call that was accepted before.
    """

    app: str
    reply: str
    # The input is now the one that the tool will get, and the scope has been dropped.
    request: CallRequest
    fingerprint: str | None = None
    # Which state of the catalog the router judged by; None if it did not matter.
    revision: str | None = None
    route: Route | None = None
    refusal: Failure | None = None
    verdict: Verdict | None = None

    def question(self, effect: Effect, input: msgspec.Raw) -> Question:
        request = self.request
        return Question(
            app=self.app,
            principal=request.principal,
            session=request.session,
            tool=request.tool,
            effect=effect,
            input=input,
            claims=request.claims,
            provenance=request.provenance,
            component=request.component,
            needs_approval=request.needs_approval,
            parent=request.origin.flow if request.origin else None,
            estimate=self.route.estimate if self.route else None,
        )


class CheckInput(Message, frozen=True, kw_only=True):
    """The executor has a router check an approver's input as that of a new call. The answer is `Routed`."""

    app: str
    request: CallRequest


class Command(Message, frozen=True, kw_only=True):
    """Any other request from a caller, with the identity that its subject proved."""

    role: Role
    name: str
    reply: str
    request: msgspec.Raw


class Lookup(Message, frozen=True, kw_only=True):
    """A router asks for a tool's entry."""

    tool: str


class CatalogEntry(Answer, frozen=True, kw_only=True):
    """The versions of a tool that new calls may use, newest first. Empty if it was never registered."""

    revision: str
    versions: list[ToolSpec]
    # For a capability: the live models.
    models: list[ModelOffer] = []


class CatalogChanged(Message, frozen=True, kw_only=True):
    """Routers must forget what they know of this tool."""

    tool: str


class WhoRuns(Message, frozen=True, kw_only=True):
    """The artifact store asks whose call a worker is running. The answer is `RunOwner` or `Rejected`."""

    worker: str
    run: str


class RunOwner(Answer, frozen=True, kw_only=True):
    """The run may reach the artifacts of this app and principal."""

    app: str
    principal: str


class WhichNamed(Message, frozen=True, kw_only=True):
    """Which of these artifacts, each as (id, app, principal), does a kept call of its owner name?"""

    artifacts: list[tuple[str, str, str]]
    # By an artifact's id, the call that stored it. That counts as naming it, though its worker may never say so.
    stored_by: dict[str, str] = {}


class Named(Answer, frozen=True, kw_only=True):
    """These artifacts must stay."""

    ids: list[str]


class Alive(Answer, frozen=True, kw_only=True):
    """A core actor's answer to a ping."""

    actor: str
    instance: str
    at: float
    leading: bool = False
    # For an authorizer: the name and version of its policy.
    policy: str = ""
