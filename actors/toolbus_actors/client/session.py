"""A session: one chat or agent run, with the tools that it may use."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.client.caller import Caller, OnProgress
from toolbus_actors.client.result import Result
from toolbus_actors.runtime.tracing import traced_call
from toolbus_contracts.calls import (
    MAX_CLAIMS_BYTES,
    CallRequest,
    Cancel,
    Component,
    Decide,
    Provenance,
    Rejected,
    Retry,
    Until,
    Wait,
)
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.inputs import InputProblem, canonical, parse_json, to_json, whole_json_text
from toolbus_contracts.models.specs import MAX_OPTIONS_BYTES, ModelChoice
from toolbus_contracts.queries import ListTools, ToolInfo, ToolPage
from toolbus_contracts.settings import KIB
from toolbus_contracts.subjects import NAME, NAME_RULE
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import NULL, Decoder

_decode_tools: Decoder[ToolPage] = Decoder(ToolPage | Rejected | Retry)

# The most that any router can be set to take. Its own limits are usually lower.
_SENDABLE_BYTES = 768 * KIB
_SENDABLE_DEPTH = 100
_SENDABLE_SCOPE = 2048
_CHOICES = frozenset(ModelChoice.__struct_fields__)

Input = Mapping[str, Any] | str | bytes | None


class CallOptions(TypedDict, total=False):
    # The same key and input give one run and the same result. Without a key, each call is a new one.
    key: str | None
    # Seconds from the start of an attempt. It can only shorten the tool's own.
    timeout: float | None
    # Seconds that the call may wait in queue and lane.
    start_within: float | None
    max_output_bytes: int | None
    provenance: Provenance | Mapping[str, str | None] | None
    # Ask for approval even if policy would allow the call.
    needs_approval: bool
    component: Component | None
    # Why the input breaks a narrower schema than the tool's. The bus logs and refuses the call, unless it is a replay.
    invalid: str | None
    on_progress: OnProgress | None
    # For a capability: pin a model, or narrow the choice. Every tag must be present.
    model: str | None
    provider: str | None
    tier: str | None
    tags: Iterable[str] | None
    # For a capability: options by provider key, such as {"openai": {"seed": 1}}.
    provider_options: Mapping[str, Mapping[str, Any]] | None


def checked_text(what: str, text: str) -> str:
    if not isinstance(text, str) or not 1 <= len(text) <= 512:
        raise ValueError(f"{what} must be a text of 1 to 512 characters.")
    return text


async def list_tools(caller: Caller, names: Iterable[str] | None) -> list[ToolInfo]:
    found: list[ToolInfo] = []
    wanted = None if names is None else list(names)
    while True:
        page = await caller.ask(ListTools(names=wanted, after=found[-1].spec.name if found else ""), _decode_tools)
        found += page.tools
        if not page.more:
            return found


class Session:
    """Made by `Bus.session`. It is cheap, and holds no state: make one for each turn whose scope differs."""

    def __init__(
        self, caller: Caller, id: str, principal: str, tools: Iterable[str], claims: Mapping[str, Any] | None
    ) -> None:
        if isinstance(tools, str):
            raise TypeError("tools must be a list of names, not one text.")
        self._caller = caller
        self.id = checked_text("A session id", id)
        self.principal = checked_text("A principal", principal)
        self.tools = list(dict.fromkeys(tools))
        if bad := [name for name in self.tools if not isinstance(name, str) or not NAME.fullmatch(name)]:
            raise ValueError(f"A scope lists each tool by name, and {bad[0]!r} is none: a name has {NAME_RULE}.")
        if len(self.tools) > _SENDABLE_SCOPE:
            raise ValueError(f"A scope of {len(self.tools):,} tools is too large.")
        encoded = to_json(claims or {})
        if len(encoded) > MAX_CLAIMS_BYTES:
            raise ValueError(f"The claims are over {MAX_CLAIMS_BYTES:,} bytes.")
        self.claims: dict[str, Any] = parse_json(encoded, 32)

    @property
    def artifacts(self) -> Artifacts:
        """This principal's artifacts. They are not tied to the session."""
        caller = self._caller
        return Artifacts(caller.link, caller.app or caller.peer, caller.settings, principal=self.principal)

    def narrowed(self, tools: Iterable[str]) -> "Session":
        """The same session, with only those of `tools` that are in its scope."""
        kept = Session(self._caller, self.id, self.principal, tools, self.claims)
        kept.tools = [name for name in kept.tools if name in self.tools]
        return kept

    async def definitions(self) -> list[ToolSpec]:
        """The tools in scope, in its order. One that no worker has ever registered is left out."""
        found = {info.spec.name: info.spec for info in await list_tools(self._caller, self.tools)}
        return [found[name] for name in self.tools if name in found]

    async def call(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> Result:
        """Run a tool, and return when it has an outcome or is parked for approval.

        `input` is a mapping, or the JSON text that a model wrote.

        If the task that awaits this is cancelled, a read or an unstarted call is dropped and its key is free again. A
        write that has started goes on, and the same key gets its result. To stop a call for good, use `cancel`.
        """
        send = partial(self._caller.call, on_progress=options.get("on_progress"))
        return await traced_call(self._request(tool, input, "parked", options), send)

    async def submit(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> Result:
        """Like `call`, but return once the call is accepted or refused."""
        send = partial(self._caller.call, on_progress=None)
        return await traced_call(self._request(tool, input, "accepted", options), send)

    async def look_up(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> Result:
        """The call that has this key or business id. If there is none, the key is recorded as cancelled.

        It never starts a tool, so it is safe for a call from a transcript that cannot be trusted.
        """
        request = replace(self._request(tool, input, "accepted", options), if_new="cancel")
        return await traced_call(request, partial(self._caller.call, on_progress=None))

    async def leave(self, call_id: str) -> Result:
        """Go away from a call made with `submit`, as cancelling a task that awaits `call` does."""
        return await self._caller.act(Cancel(call_id=call_id, principal=self.principal, leaving=True))

    async def wait(
        self,
        call_id: str,
        timeout: float | None = None,
        *,
        until: Until = "outcome",
        on_progress: OnProgress | None = None,
    ) -> Result:
        """As `Bus.wait`, for this principal's calls."""
        wait = Wait(call_id=call_id, principal=self.principal, until=until, progress=bool(on_progress))
        return await self._caller.wait(wait, timeout, on_progress)

    async def approve(self, call_id: str, *, input: Input = None) -> Result:
        """As `Bus.approve`, but as the end user. That works only where policy lets the principal approve."""
        return await self._caller.act(answer(call_id, True, self.principal, input, principal=self.principal))

    async def deny(self, call_id: str, *, message: str = "") -> Result:
        """As `Bus.deny`, but as the end user."""
        return await self._caller.act(answer(call_id, False, self.principal, principal=self.principal, message=message))

    async def cancel(self, call_id: str) -> Result:
        """As `Bus.cancel`, for this principal's calls."""
        return await self._caller.act(Cancel(call_id=call_id, principal=self.principal))

    async def input(self, call_id: str) -> Any:
        """As `Bus.input`, for this principal's calls."""
        return await self._caller.input(call_id, self.principal)

    def _request(self, tool: str, input: Input, until: Until, options: CallOptions) -> CallRequest:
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
            session=self.id,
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
) -> Decide:
    """The request that approves or denies a call."""
    try:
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
        request_id=os.urandom(12).hex(),
    )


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
    is_text = isinstance(input, str | bytes)
    if isinstance(input, str | bytes):
        data = whole_json_text(input).strip() or b"{}"
    else:
        data = to_json({} if input is None else input)
    if len(data) > _SENDABLE_BYTES:
        raise InputProblem(f"The input has {len(data):,} bytes, which is over the limit.", "input-too-large")
    # It is placed in the request as it is, so it must be exactly one JSON value.
    if is_text or data.count(b"[") + data.count(b"{") > _SENDABLE_DEPTH:
        canonical(parse_json(data, _SENDABLE_DEPTH))
    return msgspec.Raw(data)
