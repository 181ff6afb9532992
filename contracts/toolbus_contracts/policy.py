"""The question that a policy is asked, and its answer."""

from typing import Any, Literal

import msgspec

from toolbus_contracts.calls import Approver, Component, Provenance
from toolbus_contracts.limits import Share
from toolbus_contracts.models.estimates import Estimate
from toolbus_contracts.tools import Effect
from toolbus_contracts.wire import NULL, Message, Part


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
    # For a model call: the most that it can use.
    estimate: Estimate | None = None


class Verdict(Message, frozen=True, kw_only=True):
    """`rule` names what decided and `detail` holds the raw error. Both are for operators only."""

    decision: Literal["allow", "ask", "deny", "error"]
    rule: str
    approver: Approver = "operator"
    detail: str | None = None
    # What the call takes from each limit that applies, and the `Terms` of its tool's limits. Those seldom change, so
    # they are encoded once and decoded only when they differ.
    shares: tuple[Share, ...] = ()
    terms: msgspec.Raw = NULL
    # The value of `fair_by`.
    group: str | None = None


class Recheck(Message, frozen=True, kw_only=True):
    """Ask the policy about a call that is already stored. The answer is a `Verdict`."""

    question: Question
