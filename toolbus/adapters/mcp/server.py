"""An MCP server whose tools run on the bus."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import mcp_types as types
from mcp import MCPError
from mcp.server.lowlevel import Server

from toolbus.adapters.mcp import shapes
from toolbus.adapters.mcp.arguments import decoded_arguments
from toolbus.adapters.mcp.following import Context, Following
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

# A flow may run for days. MCP clients give up after 60 s by default, and their model would then start it again.
FLOW_PATIENCE = 45.0
# The seconds for which a definition is used without asking the bus again. The bus checks each call by the newest.
_BELIEVED_FOR = 0.5

_NO_ANSWER = "The bus did not answer, and the call may still run. Do not call it again; tell the user."


def mcp_server(session: Session, *, max_output_bytes: int = 32 * KIB) -> Server[Any]:
    """Serves the session's tools, on behalf of its principal. `max_output_bytes` is each call's output budget."""
    return server_for(lambda _ctx: session, max_output_bytes)


def server_for(session_of: Callable[[Context], Session], max_output_bytes: int) -> Server[Any]:
    """A server in which each request has a session of its own."""
    resources = Resources(session_of)
    tools = _Tools(session_of, resources, max_output_bytes)
    return Server(
        "toolbus",
        version=version("toolbus"),
        on_list_tools=tools.list,
        on_call_tool=tools.call,
        on_list_resources=resources.listed,
        on_list_resource_templates=resources.templates,
        on_read_resource=resources.read,
    )


class _Defined(NamedTuple):
    spec: ToolSpec
    listed: types.Tool
    until: float


class _Tools:
    def __init__(self, session_of: Callable[[Context], Session], resources: Resources, max_output_bytes: int) -> None:
        self._session_of = session_of
        self._resources = resources
        self._max_output_bytes = max_output_bytes
        self._known: dict[str, _Defined] = {}

    async def list(self, ctx: Context, _params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[each.listed for each in await self._defined(self._session_of(ctx))])

    async def _defined(self, session: Session) -> Sequence[_Defined]:
        """Each call needs its tool's definition, and over HTTP the SDK lists all tools before it."""
        now, known = time.monotonic(), self._known
        if stale := [name for name in session.tools if name not in known or known[name].until < now]:
            specs = {spec.name: spec for spec in await session.narrowed(stale).definitions()}
            for name in stale:
                if spec := specs.get(name):
                    known[name] = _Defined(spec, shapes.tool_of(spec), now + _BELIEVED_FOR)
                else:
                    known.pop(name, None)
        return [known[name] for name in session.tools if name in known]

    async def call(
        self, ctx: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        session, key, relay = self._session_of(ctx), _key_of(params), _ProgressRelay(ctx)
        call = ToolCall(params.name, params.arguments, str(ctx.request_id), "mcp", key=key)
        scope = ToolScope(
            session,
            turn="mcp",
            tools=[call.name] if call.name in session.tools else [],
            max_output_bytes=self._max_output_bytes,
            on_progress=relay,
        )
        try:
            spec = next((each.spec for each in await self._defined(scope.session)), None)
            if spec is None and scope.session.tools:
                log.warning("No worker has registered %s.", call.name)
            if spec and params.arguments:
                call = replace(call, input=decoded_arguments(params.arguments, spec))
            first = await _start(scope, call, spec, brings_answers=params.request_state is not None)
            following = Following(ctx, params, session, partial(relay, call), FLOW_PATIENCE if _is_flow(spec) else None)
            result = await following.follow(first, key)
        except ToolbusError as error:
            log.error("A call to %.80r got no answer: %s", call.name, error)
            advice = types.TextContent(text=_NO_ANSWER)
            return types.CallToolResult(content=[advice], is_error=True, _meta={shapes.CALL: {"key": key}})
        if isinstance(result, types.InputRequiredResult):
            return result
        text = scope.text_for_model(call, result) if result.finished else shapes.standing_of(result)
        answer = shapes.result_of(result, spec, text)
        answer.content += await self._resources.attachments(ctx, result, text)
        return answer


def _is_flow(spec: ToolSpec | None) -> bool:
    return spec is not None and spec.calls is not None


async def _start(scope: ToolScope, call: ToolCall, spec: ToolSpec | None, *, brings_answers: bool) -> Result:
    if brings_answers:
        # It starts nothing: a call that nobody was asked about is cancelled.
        found = await scope.session.look_up(call.name, call.input, key=call.key)
        # Only a call's maker is shown its provenance.
        return replace(found, replayed=found.replayed and found.provenance is None)
    if _is_flow(spec):
        return await scope.submit(call, step=0, position=0)
    [result] = await scope.run([call], step=0)
    return result


def _key_of(params: types.CallToolRequestParams) -> str:
    given: dict[str, Any] = dict(params.meta or {})
    key = given.get(shapes.KEY, params.request_state or os.urandom(16).hex())
    if not isinstance(key, str) or not 1 <= len(key) <= 512:
        raise MCPError(code=types.INVALID_PARAMS, message=f"{shapes.KEY} must be a text of 1 to 512 characters.")
    return key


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
