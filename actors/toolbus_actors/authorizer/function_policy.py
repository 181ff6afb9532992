"""A Python function that stands in for a policy file."""

import asyncio
import copy
import hashlib
import inspect
import operator
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import anyio
import anyio.lowlevel
import msgspec

from toolbus_actors.authorizer.rules import Decision, Explanation, error_verdict, verdict_of
from toolbus_actors.authorizer.threads import Threads
from toolbus_actors.runtime.modules import load_module
from toolbus_contracts.calls import Approver, Component, Provenance
from toolbus_contracts.errors import MAX_DETAIL_CHARS, ConfigError
from toolbus_contracts.models.estimates import Estimate
from toolbus_contracts.policy import Deny, Question, Verdict, check_message
from toolbus_contracts.tools import Effect


@dataclass(frozen=True, kw_only=True)
class PolicyRequest:
    """A call as a policy function sees it. `input` is exactly what the tool will get."""

    app: str
    principal: str
    claims: dict[str, Any]
    session: str
    tool: str
    effect: Effect
    provenance: Provenance | None
    needs_approval: bool
    component: Component | None
    input: dict[str, Any]
    # The flow that made the call, by its call id.
    parent: str | None = None
    # For a model call: the most tokens and cost that it can use.
    estimate: Estimate | None = None


@dataclass(frozen=True)
class Ask:
    """A policy function's answer that says who may approve. A plain "ask" is for an operator."""

    approver: Approver = "operator"
    message: str = ""
    """Why the call needs approval. The caller, the model and the approver see it."""

    def __post_init__(self) -> None:
        check_message(self.message)
        if self.approver not in get_args(Approver):
            raise ValueError(f'approver must be "operator" or "principal", not {self.approver!r}')


class FunctionPolicy:
    """Calls the function for each question, with a time limit."""

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._label = f"policy function {getattr(function, '__name__', type(function).__name__)}"
        try:
            inspect.signature(function).bind("request")
        except (TypeError, ValueError):
            raise ConfigError(f"The {self._label} must take one argument, the request.") from None
        self.label = f"the {self._label}{_digest_of_source(function)}"
        self._function = function
        self._timeout = timeout
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = Threads()

    async def decide(self, question: Question) -> Verdict:
        try:
            with anyio.move_on_after(self._timeout):
                return self._verdict(question, await self._answer(question))
        except (Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup):
            # The function may let out the cancellation of a task of its own. Only ours may pass.
            await anyio.lowlevel.checkpoint_if_cancelled()
            return error_verdict(self._label, traceback.format_exc()[-MAX_DETAIL_CHARS:])
        return error_verdict(self._label, f"It did not answer within {self._timeout:g} s.")

    async def _answer(self, question: Question) -> Any:
        fields = msgspec.structs.asdict(question)
        # Copies, so that the function cannot change what is stored or run.
        fields.update(input=msgspec.json.decode(question.input), claims=copy.deepcopy(question.claims))
        request = PolicyRequest(**fields)
        if self._is_async:
            return await self._function(request)
        answer = await self._threads.run(question.app, question.principal, partial(self._function, request))
        return await answer if inspect.isawaitable(answer) else answer

    def _verdict(self, question: Question, answer: Any) -> Verdict:
        if isinstance(answer, Ask):
            return verdict_of(question, "ask", self._label, answer.approver, answer.message)
        if isinstance(answer, Deny):
            return verdict_of(question, "deny", self._label, message=answer.message)
        for decision in get_args(Decision):
            if isinstance(answer, str) and answer == decision:
                return verdict_of(question, decision, self._label)
        return error_verdict(
            self._label, f'It returned {answer!r:.200}, not "allow", "ask", "deny", Ask(...) or Deny(...).'
        )

    async def watch(self) -> None:
        """Code is loaded once."""

    def explain(self, question: Question) -> Explanation:
        raise ConfigError(f"The {self._label} has no rules to explain.")


def _digest_of_source(function: Callable[..., Any]) -> str:
    try:
        source = inspect.getsource(inspect.getmodule(function) or function)
    except (OSError, TypeError):
        return ""
    return f" with the digest {hashlib.sha256(source.encode()).hexdigest()[:12]}"


def import_function(where: str, name: str) -> Callable[..., Any]:
    """`where` is a file that ends in `.py`, or a module."""
    try:
        function: Callable[..., Any] = operator.attrgetter(name)(load_module(where, may_shadow=False))
    except (Exception, SystemExit) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ConfigError(f"The policy {where}:{name} cannot be loaded: {cause}") from error
    return function
