"""Following one call for an MCP request: asking the user about what is parked, and knowing when to stop waiting."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from toolbus.adapters.mcp import shapes
from toolbus_actors.client.caller import OnProgress
from toolbus_actors.client.result import Result
from toolbus_actors.client.session import Session
from toolbus_contracts.errors import AlreadyDecided, Forbidden, ToolbusError

Context = ServerRequestContext[Any, Any]

_QUESTION = "approval"
_QUESTIONS_AT_ONCE = 16
_LEAVE_PATIENCE = 10


class Following:
    """`patience` is how many seconds to wait in all for a call that goes on by itself. None waits for its outcome."""

    def __init__(
        self,
        ctx: Context,
        params: types.CallToolRequestParams,
        session: Session,
        on_progress: OnProgress,
        patience: float | None,
    ) -> None:
        self._ctx, self._session, self._on_progress, self._patience = ctx, session, on_progress, patience
        # Since 2026 a question is a result, and its answer comes with the request when that is sent again.
        self._replies = (params.input_responses or {}) if params.request_state is not None else {}
        self._asked: set[str] = set()

    async def follow(self, first: Result, key: str) -> Result | types.InputRequiredResult:
        """Return at an outcome, a wait that may be long, or questions for the client to bring back."""
        try:
            answer = await self._follow(first, key)
        except anyio.get_cancelled_exc_class():
            if not first.replayed:
                with anyio.move_on_after(_LEAVE_PATIENCE, shield=True), suppress(ToolbusError):
                    await self._session.leave(first.call_id)
            raise
        return replace(answer, replayed=first.replayed) if isinstance(answer, Result) else answer

    async def _follow(self, result: Result, key: str) -> Result | types.InputRequiredResult:
        if result.state in ("queued", "running", "waiting"):
            result = await self._wait(result)
        while parked := self._open_questions(result):
            unasked: dict[str, str] = {}
            for name, call_id in parked.items():
                if name in self._replies:
                    await self._decide(call_id, shapes.answer_in(self._replies[name]))
                elif not _can_ask(self._ctx):
                    self._asked.add(call_id)
                elif self._ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
                    await self._decide(call_id, await self._ask_now(call_id))
                elif len(unasked) < _QUESTIONS_AT_ONCE:
                    unasked[name] = call_id
            if unasked and not self._dismissed_one:
                # The state is only the key. The bus holds the call, so an answer fits no other input and counts once.
                asks = {name: types.ElicitRequest(params=await self._question(id)) for name, id in unasked.items()}
                return types.InputRequiredResult(input_requests=dict(asks), request_state=key)
            self._asked.update(unasked.values())
            result = await self._wait(result)
        return result

    @property
    def _dismissed_one(self) -> bool:
        """The next request would not say so, and the user would be asked the same again."""
        return any(shapes.answer_in(reply) is None for reply in self._replies.values())

    def _open_questions(self, result: Result) -> dict[str, str]:
        """The calls that the principal may approve, by the name of their question: this one, or a flow's children."""
        if result.state == "awaiting-approval":
            parked = {_QUESTION: result.call_id} if result.approver == "principal" else {}
        else:
            children = [each for each in result.waiting_for if each.kind == "approval" and each.approver == "principal"]
            parked = {f"{_QUESTION}-{child.call_id}": child.call_id for child in children}
        return {name: call_id for name, call_id in parked.items() if call_id not in self._asked}

    async def _wait(self, result: Result) -> Result:
        began = anyio.current_time()
        result = await self._session.wait(result.call_id, self._patience, until="parked", on_progress=self._on_progress)
        if self._patience is not None:
            self._patience = max(0, self._patience - (anyio.current_time() - began))
        return result

    async def _question(self, call_id: str) -> types.ElicitRequestFormParams:
        parked = await self._session.wait(call_id, 0)
        return shapes.question_of(parked.tool, await self._session.input(call_id), parked.approval_message)

    async def _ask_now(self, call_id: str) -> bool | None:
        """In the older protocols the server asks while the request is open."""
        ctx, question = self._ctx, await self._question(call_id)
        try:
            reply = await ctx.session.elicit_form(question.message, question.requested_schema, ctx.request_id)
        except MCPError:
            return None
        return shapes.answer_in(reply)

    async def _decide(self, call_id: str, approved: bool | None) -> None:
        self._asked.add(call_id)
        if approved is not None:
            # Another answer may have come first, after which the call may wait for an operator.
            with suppress(AlreadyDecided, Forbidden):
                await (self._session.approve if approved else self._session.deny)(call_id)


def _can_ask(ctx: Context) -> bool:
    capabilities = ctx.session.client_capabilities
    asks = capabilities.elicitation if capabilities else None
    # An empty capability means forms.
    return asks is not None and (asks.form is not None or asks.url is None)
