"""The names of a flow's steps.

A step is known by what it is, and by how often the flow has asked for that. Its place in the code does not matter, so
steps that run in parallel, or that a deploy has moved, still find their recorded results.
"""

import hashlib
import re
from typing import Annotated, Literal, cast

from msgspec import Meta

from toolbus_contracts.wire import Part

StepKind = Literal["call", "step", "sleep", "wait"]
StepId = Annotated[str, Meta(max_length=240, pattern=r"^(call|step|sleep|wait):[0-9]{1,9}:")]

MAX_NAME_CHARS = 128
# The `value_type` of a `flow.step` whose value is the error that its function raised.
RAISED = "raised"
SHOWN_INPUT_BYTES = 16 * 1024
# A report names at most this many recorded writes that a flow did not ask for, so that it fits a message.
MAX_MISSING = 4000
_DIGEST_CHARS = 24
_WAIT_ID = re.compile(r"wait:[0-9]{1,9}:")


class WantedCall(Part, frozen=True, kw_only=True):
    """A call that a flow's code asked for and the guard held back. `input` is the start of its JSON."""

    tool: Annotated[str, Meta(max_length=512)]
    input: Annotated[str, Meta(max_length=SHOWN_INPUT_BYTES)]


def call_name(tool: str, canonical_input: bytes) -> str:
    digest = hashlib.sha256(b"%b %b" % (tool.encode(), canonical_input)).hexdigest()
    return f"{tool[:MAX_NAME_CHARS]}:{digest[:_DIGEST_CHARS]}"


def step_id(kind: StepKind, name: str, count: int) -> str:
    return f"{kind}:{count}:{name}"


def describe(step: str) -> tuple[StepKind, str]:
    """The kind of a step, and its tool, its signal or the name that the flow gave it."""
    kind, _, name = step.split(":", 2)
    return cast(StepKind, kind), name[: -_DIGEST_CHARS - 1] if kind == "call" else name


def is_wait_id(key: str) -> bool:
    return bool(_WAIT_ID.match(key))


def takes_signal(step: str, name: str, key: str) -> bool:
    """A signal whose key is the id of a wait answers that wait, and no other of its name."""
    return describe(step) == ("wait", name) and (key == step or not is_wait_id(key))


def child_key(flow_id: str, step: str) -> str:
    return f"{flow_id}/{step}"


def step_of(child_key: str) -> str:
    return child_key.partition("/")[2]
