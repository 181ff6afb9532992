"""The one table of error codes, and the exceptions that users meet."""

import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, structs

from toolbus_contracts.wire import AnswerPart

State = Literal[
    "awaiting-approval",
    "queued",
    "running",
    "waiting",
    "paused",
    "succeeded",
    "failed",
    "denied",
    "cancelled",
    "unknown",
]
Ran = Literal["no", "yes", "maybe"]

MAX_MESSAGE_CHARS = 2000
MAX_DETAIL_CHARS = 8000
Code = Annotated[str, Meta(min_length=1, max_length=64)]


class Failure(AnswerPart, frozen=True, kw_only=True):
    """Why a call did not succeed. Safe to show to callers and models."""

    code: Code
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARS)]
    retryable: bool
    ran: Ran
    # Where an output that was over its budget has been kept.
    artifact: str | None = None
    # For `limit-exceeded`: the limit's name, and the seconds until the call would fit. None if it never would.
    limit: str | None = None
    # Also that of a ToolError.
    retry_after: float | None = None

    def __iter__(self) -> Iterator[tuple[str, object]]:
        """So that `dict(failure)` works, which is how web frameworks turn it into JSON."""
        return iter(structs.asdict(self).items())


class Meaning(NamedTuple):
    state: State
    ran: Ran
    retryable: bool
    message: str


CODES: dict[str, Meaning] = {
    "out-of-scope": Meaning("failed", "no", False, "This tool is not available in this turn."),
    "unknown-tool": Meaning("failed", "no", False, "No worker has registered this tool."),
    "invalid-input": Meaning("failed", "no", False, "The input is not JSON or does not match the tool's schema."),
    "input-too-large": Meaning("failed", "no", False, "The input is past a size limit."),
    "overloaded": Meaning("failed", "no", True, "The queue or the store is full. Try again later."),
    "key-conflict": Meaning("failed", "no", False, "This key was already used with other input."),
    "result-gone": Meaning("failed", "maybe", False, "This call was made before, and its result is no longer kept."),
    "policy-denied": Meaning("denied", "no", False, "The policy does not allow this call."),
    "policy-error": Meaning("denied", "no", True, "The policy could not decide, so the call was not run."),
    "limit-exceeded": Meaning("denied", "no", True, "This call would pass a limit, so it was not run."),
    "replay-denied": Meaning("denied", "maybe", False, "This call was made before; its result may no longer be seen."),
    "approval-denied": Meaning("denied", "no", False, "The approver denied this call."),
    "approval-expired": Meaning("denied", "no", False, "Nobody approved this call in time."),
    "timeout": Meaning("failed", "no", True, "The call did not start or finish in time."),
    "cancelled": Meaning("cancelled", "no", False, "The call was cancelled."),
    "tool-failed": Meaning("failed", "yes", False, "The tool failed unexpectedly."),
    "invalid-output": Meaning("failed", "yes", False, "The tool ran, but its output is not JSON or breaks its schema."),
    "output-too-large": Meaning("failed", "yes", False, "The tool ran, but its output is over the budget."),
    "worker-lost": Meaning("failed", "maybe", True, "The worker was lost on every attempt."),
    "outcome-unknown": Meaning("unknown", "maybe", False, "The tool started, and nobody knows how it ended."),
    "resolved-failed": Meaning("failed", "maybe", False, "An operator recorded this call as failed."),
    "flow-error": Meaning("paused", "maybe", False, "The flow's code failed after a write, and waits for a fix."),
    "flow-diverged": Meaning("paused", "maybe", False, "The flow's code no longer asks for writes that it has made."),
    "flow-restored": Meaning("paused", "maybe", False, "The flow comes from a backup, and may have gone on since."),
    "flow-too-deep": Meaning("failed", "no", False, "Flows are nested too deeply."),
    "no-model": Meaning("failed", "no", True, "No live model matches the capability and the selector."),
    "asset-slot-not-supported": Meaning("failed", "no", False, "No matching model takes media in this slot."),
    "parameter-not-supported": Meaning("failed", "no", False, "No matching model honours this parameter."),
    "model-rate-limited": Meaning("failed", "yes", True, "The model's provider is limiting requests."),
    "model-unavailable": Meaning("failed", "maybe", True, "The model's provider is down or cannot be reached."),
    "model-timeout": Meaning("failed", "maybe", True, "The model did not answer in time."),
    "model-failed": Meaning("failed", "yes", True, "The model failed unexpectedly."),
    "model-rejected-input": Meaning("failed", "yes", False, "The model's provider did not accept the input."),
    "model-refused": Meaning("failed", "yes", False, "The model or its provider refused this content."),
    "model-output-invalid": Meaning("failed", "yes", True, "The model's reply is cut off or not what was asked for."),
    "artifact-not-found": Meaning("failed", "yes", False, "There is no such artifact, or it is someone else's."),
    "asset-id-invalid": Meaning("failed", "yes", False, "The host's store gave an empty or over-long artifact id."),
}


def failure(code: str, message: str = "", *, ran: Ran | None = None, retryable: bool | None = None) -> Failure:
    """A failure with the table's values, except those given."""
    meaning = CODES[code]
    return Failure(
        code=code,
        message=(message or meaning.message)[:MAX_MESSAGE_CHARS],
        ran=ran or meaning.ran,
        retryable=meaning.retryable if retryable is None else retryable,
    )


class ToolbusError(Exception):
    """The base of what toolbus raises. Its text is one line that says what went wrong."""


class ConfigError(ToolbusError):
    """A setting, a file, a tool's definition or the server is not usable. The text says what to change."""


class ModelSpecUnsupported(ConfigError):
    """A model's spec has a version that this toolbus does not know."""

    code = "model-spec-version-unsupported"


class BusUnavailable(ToolbusError):
    """The bus did not answer. If `key` is set, that call may still run: send it again with this key."""

    def __init__(self, message: str, *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class RequestRejected(ToolbusError):
    """The bus understood a request and would not do it."""

    code = "bad-request"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class CallNotFound(RequestRejected):
    """No call has this id, or it is not the caller's."""

    code = "call-not-found"


class AlreadyDecided(RequestRejected):
    """Someone or something else came first, so nothing was recorded. The text says who, and what they did."""

    code = "already-decided"


class WrongState(RequestRejected):
    """The call is not in a state where this can be done."""

    code = "wrong-state"


class Forbidden(RequestRejected):
    """The credentials lack the right to do this."""

    code = "forbidden"


class ToolError(Exception):
    """Raise this in a tool to fail with a message that callers and models may see. It says that nothing changed.

    Args:
        code: Up to 64 characters, for programs to tell errors apart.
        retryable: Trying again may help. The bus does so itself if the tool has `retry=`.
        retry_after: The least seconds to wait before that. It implies `retryable`.
        may_have_acted: Something may have changed after all. The call then keeps its business id and its share of
            each limit, and is not retried.
    """

    # A subclass may set its own.
    code = "tool-error"
    retryable = False
    retry_after: float | None = None
    may_have_acted = False

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        may_have_acted: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = self.code if code is None else code
        self.retry_after = self.retry_after if retry_after is None else max(float(retry_after), 0)
        self.retryable = (self.retryable or self.retry_after is not None) if retryable is None else retryable
        self.may_have_acted = self.may_have_acted if may_have_acted is None else may_have_acted
        if not isinstance(self.code, str) or not 1 <= len(self.code) <= 64:
            raise ValueError("An error code is a text of 1 to 64 characters.")
        if not math.isfinite(self.retry_after or 0):
            raise ValueError("retry_after is a number of seconds.")


class FlowCancelled(Exception):
    """Raised where a flow waits, when it is cancelled or runs out of time. Catch it to undo, then raise it again."""


class OutcomeUnknown(Exception):
    """Raise this in a tool that cannot tell whether its effect happened. Only operators see the text."""


class RunLost(Exception):
    """Raise this in a tool that handed its call to something that vanished. The rules for a lost worker apply.

    `late` waits for a result that may still come, and returns or raises as the tool would. That settles an `unknown`.
    """

    def __init__(self, message: str = "", *, late: Callable[[], Awaitable[object]] | None = None) -> None:
        super().__init__(message)
        self.late = late


class RunNotStarted(Exception):
    """Raise this in a tool that has done nothing at all. The call is queued again, until its time to start ends."""
