"""What a caller gets back."""

from dataclasses import InitVar, dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec.structs import asdict

from toolbus_contracts.calls import Approver, CallResult, Component, Provenance, WaitingFor
from toolbus_contracts.errors import Failure, State, ToolbusError
from toolbus_contracts.models.specs import ModelAttempt
from toolbus_contracts.wire import NULL

_UNFINISHED = {
    "awaiting-approval": "This call waits for a person's approval and has not run. Do not call it again.",
    "queued": "This call was accepted and has not started yet. Do not call it again.",
    "running": "This call is still running. Do not call it again.",
    "waiting": "This work has begun and goes on by itself. It is waiting for {}. Do not call it again.",
    "paused": "This work has begun, and is paused until an operator has looked at it. Do not call it again.",
}
_WAITS_FOR = {
    "signal": "an answer",
    "timer": "a set time",
    "approval": "a person's approval",
    "unknown": "an operator",
    "paused": "an operator",
    "call": "one of its steps",
}
_MAY_HAVE_HAPPENED = "Its effect may have happened, and must not be repeated. Do not try again; tell the user."
_EDITED = "An approver changed the input. This call has edited_input, and not the input that you sent."


@dataclass(frozen=True)
class Result:
    """Where a call stands. A failure is a result too. A FastAPI route may return one: it gives its fields as JSON."""

    call_id: str
    """Pass it to `wait`, `cancel` or `approve`."""
    tool: str
    """The tool's name."""
    key: str
    """The idempotency key. Send it again with the same input to get this call again."""
    state: State
    """How far the call has got."""
    output: Any
    """What the tool returned, as JSON values. None unless the call has succeeded."""
    error: Failure | None
    """Why the call did not succeed, or why a flow is paused."""
    replayed: bool
    """An earlier request with this key or business id made the call."""
    attempts: int
    """How often the tool has been started."""
    approver: Approver | None
    """Who may answer, while the state is `awaiting-approval`."""
    edited_input: dict[str, Any] | None
    """What the tool gets in place of the input that was sent, if an approver changed it."""
    waiting_for: list[WaitingFor]
    """While a flow is `waiting`: each thing that it waits for, with the id of the call to signal or approve."""
    if TYPE_CHECKING:
        _sent: CallResult
    else:
        # No field, so that `dataclasses.asdict` leaves it out. The default lets `dataclasses.replace` carry it over.
        _sent: InitVar[CallResult] = None

        def __post_init__(self, sent):
            object.__setattr__(self, "_sent", sent)

    @classmethod
    def of(cls, sent: CallResult, *, replayed: bool = False) -> Self:
        """Make one from the bus's answer. Only a client of your own needs this."""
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
            None if sent.edited_input == NULL else msgspec.json.decode(sent.edited_input),
            sent.waiting_for,
            sent,
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields, as JSON values."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {
            "error": self.error and dict(self.error),
            "waiting_for": [asdict(each) for each in self.waiting_for],
        }

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """So that a route or a pydantic model can name this type."""
        from pydantic_core import core_schema

        as_json = core_schema.dict_schema(core_schema.str_schema())
        to_json = core_schema.plain_serializer_function_ser_schema(cls.to_dict, return_schema=as_json)
        instance = core_schema.is_instance_schema(cls)
        return core_schema.json_or_python_schema(
            core_schema.chain_schema([as_json, instance]), instance, serialization=to_json
        )

    @property
    def ok(self) -> bool:
        """It has succeeded."""
        return self.state == "succeeded"

    @property
    def order(self) -> int:
        """A later call of the same app has a higher one."""
        return self._sent.order

    @property
    def tried(self) -> list[ModelAttempt]:
        """For a capability: each request to a provider, in order."""
        return self._sent.tried

    @property
    def parked_by(self) -> tuple[str, ...]:
        """While the state is `awaiting-approval`: the names of the limits that the call would pass."""
        return self._sent.parked_by

    @property
    def parking(self) -> int:
        """While the state is `awaiting-approval`: 1, and one more each time it is parked again. `approve` takes it."""
        return self._sent.parking

    @property
    def approval_message(self) -> str:
        """While the state is `awaiting-approval`: the `message` of the policy rule that asks, if it has one."""
        return self._sent.approval_message

    @property
    def session(self) -> str:
        """The session that made the call. For a replay through a business id, the session that asked."""
        return self._sent.session

    @property
    def component(self) -> Component | None:
        """The address in a page that the call is for."""
        return self._sent.component

    @property
    def provenance(self) -> Provenance | None:
        """Which model asked for the call. None for a replay through a business id."""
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
            return self.with_edit(msgspec.json.decode(self._sent.model_output) if self._sent.projected else self.output)
        error = self.error
        if error is None or not self.finished:
            reasons = " and ".join(dict.fromkeys(_WAITS_FOR[each.kind] for each in self.waiting_for))
            message = (
                f"{_UNFINISHED[self.state].format(reasons or _WAITS_FOR['call'])} {self.approval_message}".rstrip()
            )
            return self.with_edit({"status": self.state, "message": message})
        risky = self._sent.effect_possible or self.state == "unknown"
        message = f"{error.message} {_MAY_HAVE_HAPPENED}" if risky else error.message
        shown = {"code": error.code, "message": message, "retryable": error.retryable, "ran": error.ran}
        if error.retry_after is not None:
            shown["retry_after"] = error.retry_after
        return self.with_edit({"status": self.state, "error": shown})

    def with_edit(self, for_model: Any) -> Any:
        """Add to what a model is told of this call that an approver changed its input, if one did."""
        if self.edited_input is None:
            return for_model
        told = {"status": self.state, "output": for_model} if self.ok else for_model
        return told | {"note": _EDITED, "edited_input": self.edited_input}


class CallFailed(ToolbusError):
    """`unwrap` found no output. `result` says why."""

    def __init__(self, result: Result) -> None:
        error = result.error
        super().__init__(
            f"{result.tool}: {error.code}: {error.message}" if error else f"{result.tool} is {result.state}."
        )
        self.result = result
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        # Celery and multiprocessing pickle what a task raises, and the default would pass the text as the result.
        return type(self), (self.result,), self.__dict__
