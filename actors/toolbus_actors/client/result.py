"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from toolbus_contracts.calls import Approver, CallResult, Component, Provenance
from toolbus_contracts.errors import Failure, State, ToolbusError
from toolbus_contracts.models.specs import ModelAttempt

_UNFINISHED = {
    "awaiting-approval": "This call waits for a person's approval and has not run. Do not call it again.",
    "queued": "This call was accepted and has not started yet. Do not call it again.",
    "running": "This call is still running. Do not call it again.",
}
_MAY_HAVE_HAPPENED = "Its effect may have happened, and must not be repeated. Do not try again; tell the user."
_AFTER_THE_EFFECT = ("tool-failed", "invalid-output", "output-too-large")


@dataclass(frozen=True, slots=True)
class Result:
    """Where a call stands. A failure is a result too."""

    call_id: str
    tool: str
    key: str
    state: State
    output: Any
    error: Failure | None
    # An earlier request with this key or business id made the call.
    replayed: bool
    attempts: int
    # Who may answer, while the state is `awaiting-approval`.
    approver: Approver | None
    _sent: CallResult = field(repr=False, compare=False)

    @classmethod
    def of(cls, sent: CallResult, *, replayed: bool = False) -> Self:
        output = msgspec.json.decode(sent.output)
        return cls(
            sent.call_id,
            sent.tool,
            sent.key,
            sent.state,
            output,
            sent.error,
            sent.replayed or replayed,
            sent.attempts,
            sent.approver,
            sent,
        )

    @property
    def ok(self) -> bool:
        return self.state == "succeeded"

    @property
    def tried(self) -> list[ModelAttempt]:
        """For a capability: each request to a provider, in order."""
        return self._sent.tried

    @property
    def parked_by(self) -> tuple[str, ...]:
        """While the state is `awaiting-approval`: the names of the limits that the call would pass."""
        return self._sent.parked_by

    @property
    def session(self) -> str:
        """Of the request that made the call. Through a business id, that may be another session than the caller's."""
        return self._sent.session

    @property
    def component(self) -> Component | None:
        return self._sent.component

    @property
    def provenance(self) -> Provenance | None:
        return self._sent.provenance

    @property
    def finished(self) -> bool:
        """It has an outcome, which may be `unknown`."""
        return self.state not in _UNFINISHED

    def unwrap(self) -> Any:
        """The output. Raises CallFailed unless the call has succeeded."""
        if not self.ok:
            raise CallFailed(self)
        return self.output

    def for_model(self) -> Any:
        """A JSON value that may enter a transcript: the output or its projection, else the state and safe error."""
        if self.ok:
            return msgspec.json.decode(self._sent.model_output) if self._sent.projected else self.output
        error = self.error
        if error is None:
            return {"status": self.state, "message": _UNFINISHED[self.state]}
        risky = not self._sent.repeatable and (error.ran == "maybe" or error.code in _AFTER_THE_EFFECT)
        message = f"{error.message} {_MAY_HAVE_HAPPENED}" if risky or self.state == "unknown" else error.message
        return {
            "status": self.state,
            "error": {"code": error.code, "message": message, "retryable": error.retryable, "ran": error.ran},
        }


class CallFailed(ToolbusError):
    """`unwrap` found no output. `result` says why."""

    def __init__(self, result: Result) -> None:
        error = result.error
        super().__init__(
            f"{result.tool}: {error.code}: {error.message}" if error else f"{result.tool} is {result.state}."
        )
        self.result = result
        self.error = error
