"""A session: one chat or agent run, with the tools that it may use."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from msgspec.structs import replace

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.client.caller import Caller, OnProgress
from toolbus_actors.client.requests import CallOptions, Input, Requester, answer, checked_text, signal_request
from toolbus_actors.client.result import Result
from toolbus_actors.runtime.tracing import traced_call
from toolbus_contracts.calls import (
    MAX_CLAIMS_BYTES,
    CallRequest,
    Cancel,
    Rejected,
    Retry,
    Until,
    Wait,
)
from toolbus_contracts.inputs import parse_json, to_json
from toolbus_contracts.queries import ListTools, ToolInfo, ToolPage
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import NAME, NAME_RULE
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import Decoder

_decode_tools: Decoder[ToolPage] = Decoder(ToolPage | Rejected | Retry)

_SENDABLE_SCOPE = 2048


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
    def settings(self) -> Settings:
        """The settings of its connection."""
        return self._caller.settings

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

    async def definition_of(self, tool: str) -> ToolSpec | None:
        """Any registered tool, such as one that a flow of this session waits to have approved."""
        return next((info.spec for info in await list_tools(self._caller, [tool])), None)

    async def call(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> Result:
        """Run a tool, and return when it has an outcome or may have to wait long.

        That is so when it is parked for approval, or is a flow that is `paused`, or `waiting` for a person, a signal
        or a timer of over 10 s.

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

    async def park(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> bool:
        """Make the call only if it then waits for this principal's approval, and say whether it does.

        It never starts a tool. It is for frameworks that want to know before a call whether to ask the user.
        """
        request = replace(self._request(tool, input, "accepted", options), if_new="ask")
        result = await self._caller.call_if_made(request, None)
        return result is not None and result.state == "awaiting-approval" and result.approver == "principal"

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

    async def signal(self, call_id: str, name: str, value: Any = None, key: str | None = None) -> Result:
        """As `Bus.signal`, for this principal's flows."""
        return await self._caller.act(signal_request(call_id, name, value, key, self.principal))

    async def input(self, call_id: str) -> Any:
        """As `Bus.input`, for this principal's calls."""
        return await self._caller.input(call_id, self.principal)

    def _like(self, maker: Any) -> "Session":
        """The same session, on the connection of another bus or session. A blocking twin needs that after a fork."""
        return Session(maker._caller, self.id, self.principal, self.tools, self.claims)

    def _request(self, tool: str, input: Input, until: Until, options: CallOptions) -> CallRequest:
        return Requester(self.id, self.principal, self.tools, self.claims).request(tool, input, until, options)
