"""The question that a policy is asked, and its answer."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from toolbus_contracts.calls import Approver, Component, Provenance
from toolbus_contracts.errors import Failure
from toolbus_contracts.limits import Share, Terms
from toolbus_contracts.models.estimates import Estimate
from toolbus_contracts.tools import Effect
from toolbus_contracts.wire import NULL, Answer, Message, Part

# The label of an authorizer that was started without a policy.
NO_POLICY = "no policy"
POLICY_MISSING = (
    "This bus has been served with a policy, so an authorizer that was started without one allows nothing. "
    "Start it with --policy FILE, or with --policy default if that is what you want."
)


class Question(Part, frozen=True, kw_only=True):
    """A call as policy sees it. `input` is exactly what the tool will get."""

    app: str
    principal: str
    session: str
    tool: str
    effect: Effect
    input: msgspec.Raw
    claims: dict[str, Any] = {}
    provenance: Provenance | None = None
    component: Component | None = None
    needs_approval: bool = False
    # The flow that made the call, by its call id.
    parent: str | None = None
    # For a model call: the most that it can use.
    estimate: Estimate | None = None


class Verdict(Message, frozen=True, kw_only=True):
    """`rule` names what decided and `detail` holds the raw error. Both are for operators only."""

    decision: Literal["allow", "ask", "deny", "error"]
    rule: str
    approver: Approver = "operator"
    detail: str | None = None
    # With `deny` or `ask`: what the caller and the model are told.
    message: str = ""
    # Its authorizer was started without a policy. On a bus that has had one, the verdict does not count.
    no_policy: bool = False
    # What the call takes from each limit that applies, and the `Terms` of its tool's limits. Those seldom change, so
    # they are encoded once and decoded only when they differ.
    shares: tuple[Share, ...] = ()
    terms: msgspec.Raw = NULL
    # The value of `fair_by`.
    group: str | None = None
    # A limit that cannot tell what the call takes. `detail` says why. A new call is then refused, and a replay is not.
    unmeasured: str | None = None
    # Set by the executor: what a limit that denies the call tells its caller, or the limits that want an approval.
    refusal: Failure | None = None
    parked_by: tuple[str, ...] = ()


class Recheck(Message, frozen=True, kw_only=True):
    """Ask the policy about a call that is already stored. The answer is a `Verdict`."""

    question: Question


class AskTerms(Message, frozen=True, kw_only=True):
    """The executor asks an authorizer for its limits. The answer is `TermsInForce`."""


class TermsInForce(Answer, frozen=True, kw_only=True):
    """Every limit of the policy file."""

    limits: list[Terms]


class PolicyLookup(Message, frozen=True, kw_only=True):
    """An authorizer asks for a version of a tool, by default the newest, and whether some names or patterns fit any."""

    tool: str
    version: str | None = None
    names: list[str] = []


class PolicyFacts(Answer, frozen=True, kw_only=True):
    """The version that was found, if any, and those of the names that fit no registered tool."""

    version: str | None = None
    input_schema: dict[str, Any] = {}
    unknown: list[str] = []


MAX_VERDICT_MESSAGE_CHARS = 1000


@dataclass(frozen=True)
class Deny:
    """Says no, with a message for the caller and the model. Return it from a policy function or a scope's `approve`."""

    message: str = ""

    def __post_init__(self) -> None:
        check_message(self.message)

    def __bool__(self) -> bool:
        return False


def check_message(message: object) -> None:
    if not isinstance(message, str) or len(message) > MAX_VERDICT_MESSAGE_CHARS:
        raise ValueError(f"message must be a text of at most {MAX_VERDICT_MESSAGE_CHARS:,} characters")


class RequirePolicy(Message, frozen=True, kw_only=True):
    """Asks whether the bus has been served with a policy. With `from_now_on`, says that it is."""

    from_now_on: bool = False


class PolicyRequired(Answer, frozen=True, kw_only=True):
    """If `required`, the verdicts of an authorizer that was started without a policy do not count."""

    required: bool
