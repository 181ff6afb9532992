"""What a tool scope is given: a model's calls, the routes to their tools, its options and the end user's answers."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

from toolbus_actors.client.caller import ProgressUpdate
from toolbus_actors.client.requests import Input
from toolbus_actors.client.result import Result
from toolbus_contracts.calls import Component
from toolbus_contracts.policy import Deny
from toolbus_contracts.tools import ToolSpec

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One tool call as a model made it. Providers may reuse an `id`, or send none."""

    name: str
    input: Input = None
    id: str | None = None
    provider: str | None = None
    model: str | None = None
    # A key that the caller chose, in place of the scope's.
    key: str | None = None


@dataclass(frozen=True, slots=True)
class ToolRoute:
    """The tool behind a name that a model sees. What is left out here is taken from the tool."""

    tool: str
    description: str | None = None
    component: Component | None = None
    needs_approval: bool = False
    # What the model gets for a success, in place of the output.
    for_model: Callable[[Result], Any] | None = None


@dataclass(frozen=True, slots=True)
class Approve:
    """An end user's yes, from a scope's `approve` function. With `input`, the tool gets that whole input instead."""

    input: Input = None


UserAnswer = bool | Approve | Deny

# A function of a tool's definition and a call's input. It may be async.
OfCall = Callable[[ToolSpec, dict[str, Any]], T | Awaitable[T]]


class ScopeOptions(TypedDict, total=False):
    """The keyword arguments of a tool scope, and of the adapters that make one. The functions may be async."""

    tools: Iterable[str] | Mapping[str, str | ToolRoute]
    """Offer only these of the session's tools. A mapping gives them other names for the model."""
    key: OfCall[str | None]
    """`key(tool, input)` gives the key for a call, or None for the default one."""
    needs_approval: OfCall[bool]
    """`needs_approval(tool, input)` parks the call if it is true, even if policy would allow it."""
    approve: OfCall[UserAnswer | None]
    """`approve(tool, input)` asks the end user about a parked call that they may approve, also a flow's child.

    It gives True, False, `Approve(input)` to change the input, `Deny(message)` to tell the model why not, or None to
    leave the call parked.
    """
    wait_for_approval: bool
    """Wait for the outcome of a parked call or a waiting flow, instead of telling the model that it waits."""
    errors: Literal["return", "raise"]
    """By default a failure is a result for the model. "raise" raises `CallFailed` once all calls have ended."""
    timeout: float | None
    """Seconds from the start of an attempt. It can only shorten the tool's own."""
    start_within: float | None
    """Seconds that each call may wait in queue and lane."""
    max_output_bytes: int
    """The output budget of each call. A larger output gives `output-too-large`, never a cut one."""
    on_progress: Callable[[ToolCall, ProgressUpdate], object]
    """`on_progress(call, update)` gets what a tool reports while it runs."""
