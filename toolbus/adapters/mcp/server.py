"""An MCP server whose tools run on the bus."""

import logging
import os
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp_types.version import MODERN_PROTOCOL_VERSIONS, is_version_at_least

from toolbus.adapters.mcp import shapes
from toolbus.adapters.mcp.resources import Resources
from toolbus_actors.client.caller import ProgressUpdate
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import ToolCall, ToolScope
from toolbus_actors.client.session import Session
from toolbus_contracts.errors import ToolbusError
from toolbus_contracts.inputs import to_json
from toolbus_contracts.settings import KIB
from toolbus_contracts.tools import ToolSpec

log = logging.getLogger("toolbus.mcp")

Context = ServerRequestContext[Any, Any]

_QUESTION = "approval"
_FIRST_WITH_LINKS = "2025-06-18"
_NO_ANSWER = "The bus did not answer, and the call may still run. Do not call it again; tell the user."


def mcp_server(session: Session, *, max_output_bytes: int = 32 * KIB) -> Server[Any]:
    """Serves the session's tools, on behalf of its principal."""
    resources = Resources(session)
    tools = _Tools(session, resources, max_output_bytes)
    return Server(
        "toolbus",
        version=version("toolbus"),
        on_list_tools=tools.list,
        on_call_tool=tools.call,
        on_list_resources=resources.listed,
        on_list_resource_templates=resources.templates,
        on_read_resource=resources.read,
    )


class _Tools:
    def __init__(self, session: Session, resources: Resources, max_output_bytes: int) -> None:
        self._session = session
        self._resources = resources
        self._max_output_bytes = max_output_bytes

    async def list(self, _ctx: Context, _params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[shapes.tool_of(spec) for spec in await self._session.definitions()])

    async def call(
        self, ctx: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        call = ToolCall(params.name, params.arguments, str(ctx.request_id), "mcp", key=_key_of(params))
        scope = ToolScope(
            self._session,
            turn="mcp",
            tools=[call.name] if call.name in self._session.tools else [],
            max_output_bytes=self._max_output_bytes,
            approve=partial(_ask_now, ctx),
            on_progress=_ProgressRelay(ctx),
        )
        try:
            spec = next(iter(await scope.definitions()), None)
            result = await _run(ctx, params, scope, call)
        except ToolbusError as error:
            log.error("A call to %.80r got no answer: %s", call.name, error)
            advice = types.TextContent(text=_NO_ANSWER)
            return types.CallToolResult(content=[advice], is_error=True, _meta={shapes.CALL: {"key": call.key}})
        if isinstance(result, types.InputRequiredResult):
            return result
        text = scope.text_for_model(call, result)
        if result.state == "awaiting-approval":
            text = to_json(result.for_model() | {"call_id": result.call_id}).decode()
        answer = shapes.result_of(result, spec, text)
        if result.ok and is_version_at_least(ctx.protocol_version, _FIRST_WITH_LINKS):
            answer.content += await self._resources.links_in(text)
        return answer


async def _run(
    ctx: Context, params: types.CallToolRequestParams, scope: ToolScope, call: ToolCall
) -> Result | types.InputRequiredResult:
    """Since 2026 a question is a result, and its answer comes with the request when that is sent again."""
    reply = (params.input_responses or {}).get(_QUESTION)
    if params.request_state is not None and (approved := shapes.answer_in(reply)) is not None:
        return await scope.resume(call, step=0, position=0, approved=approved)
    [result] = await scope.run([call], step=0)
    for_the_user = result.state == "awaiting-approval" and result.approver == "principal"
    if not for_the_user or reply or ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS or not _can_ask(ctx):
        return result
    # The state is only the key. The bus holds the call, so an answer fits no other input and counts once.
    asked = types.ElicitRequest(params=shapes.question_of(call.name, await scope.session.input(result.call_id)))
    return types.InputRequiredResult(input_requests={_QUESTION: asked}, request_state=call.key)


async def _ask_now(ctx: Context, tool: ToolSpec, input: dict[str, Any]) -> bool | None:
    """In the older protocols the server asks while the request is open."""
    if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS or not _can_ask(ctx):
        return None
    question = shapes.question_of(tool.name, input)
    try:
        reply = await ctx.session.elicit_form(question.message, question.requested_schema, ctx.request_id)
    except MCPError:
        return None
    return shapes.answer_in(reply)


def _key_of(params: types.CallToolRequestParams) -> str:
    given: dict[str, Any] = dict(params.meta or {})
    key = given.get(shapes.KEY, params.request_state or os.urandom(16).hex())
    if not isinstance(key, str) or not 1 <= len(key) <= 512:
        raise MCPError(code=types.INVALID_PARAMS, message=f"{shapes.KEY} must be a text of 1 to 512 characters.")
    return key


def _can_ask(ctx: Context) -> bool:
    capabilities = ctx.session.client_capabilities
    asks = capabilities.elicitation if capabilities else None
    # An empty capability means forms.
    return asks is not None and (asks.form is not None or asks.url is None)


class _ProgressRelay:
    """MCP wants a number that only grows, and a tool may send any JSON."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._reached = -1.0

    async def __call__(self, _call: ToolCall, update: ProgressUpdate) -> None:
        data = update.data
        if isinstance(data, dict) and _is_number(data.get("progress")):
            progress, total, message = data["progress"], data.get("total"), data.get("message")
        else:
            progress, total = max(self._reached, 0) + 1, None
            message = data if isinstance(data, str) else to_json(data).decode()
        if progress > self._reached:
            self._reached = progress
            await self._ctx.session.report_progress(
                progress, total if _is_number(total) else None, message if isinstance(message, str) else None
            )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
