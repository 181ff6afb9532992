"""Making the request for a call, from its input and options."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import msgspec

from toolbus_actors.client.caller import OnProgress
from toolbus_contracts.calls import (
    CallRequest,
    Component,
    Decide,
    Provenance,
    Signal,
    Until,
)
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.inputs import InputProblem, check_depth, parse_json, to_json, whole_json_text
from toolbus_contracts.models.specs import MAX_OPTIONS_BYTES, ModelChoice
from toolbus_contracts.settings import KIB
from toolbus_contracts.steps import MAX_NAME_CHARS
from toolbus_contracts.wire import NULL

# The most that any router can be set to take. Its own limits are usually lower.
_SENDABLE_BYTES = 768 * KIB
_SENDABLE_DEPTH = 100
_CHOICES = frozenset(ModelChoice.__struct_fields__)

Input = Mapping[str, Any] | str | bytes | None


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `Session.call` and `Session.submit`."""

    key: str | None
    """The same key and input give one run and the same result. Without a key, each call is a new one."""
    timeout: float | None
    """Seconds from the start of an attempt. It can only shorten the tool's own."""
    start_within: float | None
    """Seconds that the call may wait in queue and lane."""
    max_output_bytes: int | None
    """A budget below that of the bus. A larger output gives `output-too-large`, never a cut one."""
    provenance: Provenance | Mapping[str, str | None] | None
    """Which model asked for the call, for policy and the history."""
    needs_approval: bool
    """Ask for approval even if policy would allow the call."""
    component: Component | None
    """The address in a page that the call is for. The bridge sets it."""
    invalid: str | None
    """Why the input breaks a narrower schema than the tool's. The bus logs and refuses the call, unless it is a
    replay.
    """
    on_progress: OnProgress | None
    """A plain or async function that gets each `ProgressUpdate`."""
    model: str | None
    """For a capability: only this model."""
    provider: str | None
    """For a capability: only models of this provider."""
    tier: str | None
    """For a capability: only models of this tier."""
    tags: Iterable[str] | None
    """For a capability: only models that have all these tags."""
    provider_options: Mapping[str, Mapping[str, Any]] | None
    """For a capability: options by provider key, such as {"openai": {"seed": 1}}."""


def checked_text(what: str, text: str) -> str:
    if not isinstance(text, str) or not 1 <= len(text) <= 512:
        raise ValueError(f"{what} must be a text of 1 to 512 characters.")
    return text


@dataclass
class Requester:
    """Who makes calls, and with which scope: a session or a flow."""

    session: str
    principal: str
    tools: list[str]
    claims: dict[str, Any]

    def request(self, tool: str, input: Input, until: Until, options: CallOptions) -> CallRequest:
        if unknown := options.keys() - CallOptions.__optional_keys__:
            raise TypeError(f"A call has no option {min(unknown)!r}.")
        for name in ("timeout", "start_within", "max_output_bytes"):
            if isinstance(value := options.get(name), int | float) and not value > 0:
                raise ValueError(f"{name} must be above 0.")
        request_id, key, provenance = os.urandom(12).hex(), options.get("key"), options.get("provenance")
        try:
            data, problem = _encoded(input), None
        except InputProblem as error:
            data, problem = NULL, error.failure
        return CallRequest(
            request_id=request_id,
            principal=self.principal,
            session=self.session,
            scope=self.tools,
            # A model may have made the name up.
            tool=tool[:512].encode(errors="replace").decode(),
            key=request_id if key is None else checked_text("A key", key),
            input=data,
            unsendable=problem.message[:1000] if problem else None,
            too_large=problem is not None and problem.code == "input-too-large",
            invalid=reason[:1000] if (reason := options.get("invalid")) else None,
            claims=self.claims,
            provenance=msgspec.convert(provenance, Provenance) if isinstance(provenance, Mapping) else provenance,
            component=options.get("component"),
            needs_approval=bool(options.get("needs_approval")),
            choice=None if options.keys().isdisjoint(_CHOICES) else _choice(options),
            timeout=options.get("timeout"),
            start_within=options.get("start_within"),
            max_output_bytes=options.get("max_output_bytes"),
            until=until,
            progress=options.get("on_progress") is not None,
        )


def answer(
    call_id: str,
    approve: bool,
    by: str,
    input: Input = None,
    *,
    principal: str | None = None,
    reason: str = "",
    message: str = "",
    parking: int | None = None,
) -> Decide:
    """The request that approves or denies a call."""
    try:
        # A model's empty text means `{}`. From an approver, it would set every field to its default.
        if isinstance(input, str | bytes) and not input.strip():
            raise InputProblem("It is empty.")
        edit = NULL if input is None else _encoded(input)
        if input is not None and not bytes(edit).startswith(b"{"):
            raise InputProblem("$: the input must be a JSON object.")
    except InputProblem as problem:
        said = f"The changed input cannot be used, so the call was not approved. {problem}"
        raise RequestRejected(said, code=problem.failure.code) from None
    return Decide(
        call_id=call_id,
        principal=principal,
        approve=approve,
        by=by,
        reason=reason,
        input=edit,
        message=message,
        # A result that was not parked has 0.
        parking=parking or None,
        request_id=os.urandom(12).hex(),
    )


def signal_request(call_id: str, name: str, value: Any, key: str | None, principal: str | None = None) -> Signal:
    if not isinstance(name, str) or not 1 <= len(name) <= MAX_NAME_CHARS:
        raise ValueError(f"The name of a signal is a text of 1 to {MAX_NAME_CHARS} characters.")
    if len(data := to_json(value)) > _SENDABLE_BYTES:
        raise ValueError(f"The signal's value has {len(data):,} bytes, which is over the limit.")
    # Without a key of the caller's, this one makes the request's own resends count once.
    key = os.urandom(12).hex() if key is None else checked_text("A key", key)
    return Signal(call_id=call_id, principal=principal, name=name, value=msgspec.Raw(data), key=key)


def _choice(options: Mapping[str, Any]) -> ModelChoice | None:
    given = {name: options[name] for name in _CHOICES if options.get(name) not in (None, [], (), {})}
    if isinstance(given.get("tags"), str):
        raise TypeError("tags must be a list, not one text.")
    if "tags" in given:
        given["tags"] = sorted(given["tags"])
    if len(to_json(given.get("provider_options"))) > MAX_OPTIONS_BYTES:
        raise ValueError(f"The provider options are over {MAX_OPTIONS_BYTES:,} bytes.")
    return msgspec.json.decode(to_json(given), type=ModelChoice) if given else None


def _encoded(input: Input) -> msgspec.Raw:
    if isinstance(input, str | bytes):
        data = whole_json_text(input).strip() or b"{}"
    else:
        data = to_json({} if input is None else input)
    if len(data) > _SENDABLE_BYTES:
        raise InputProblem(f"The input has {len(data):,} bytes, which is over the limit.", "input-too-large")
    # It is placed in the request as it is, so it must be exactly one JSON value.
    if isinstance(input, str | bytes):
        parse_json(data, _SENDABLE_DEPTH)
    else:
        check_depth(data, _SENDABLE_DEPTH)
    return msgspec.Raw(data)
