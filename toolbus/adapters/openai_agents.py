"""toolbus tools for the OpenAI Agents SDK."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

require("agents", extra="openai-agents")

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from copy import copy
from functools import partial
from itertools import count
from typing import Any, TypeVar, Unpack, cast

from agents import (
    Agent,
    AgentHookContext,
    AgentHooks,
    FunctionTool,
    Model,
    ModelResponse,
    OpenAIResponsesWSModel,
    RunContextWrapper,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from toolbus.adapters.provider import CUT_OFF, UNPARSED, input_of, offered_schema
from toolbus_actors.client.scope import ScopeOptions, ToolCall, ToolScope, parsed_input
from toolbus_actors.client.session import Session
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.inputs import to_json
from toolbus_contracts.policy import MAX_VERDICT_MESSAGE_CHARS, Deny

T = TypeVar("T")
Context = RunContextWrapper[Any]


class ToolbusTools:
    """The session's tools for one turn: `agent = await ToolbusTools(session, turn=...).add_to(agent)`.

    The options are those of `toolbus.ToolScope`.
    """

    def __init__(self, session: Session, *, turn: str, **options: Unpack[ScopeOptions]) -> None:
        self.scope = ToolScope(session, turn=turn, **options)
        self._asks_by_itself = "approve" in options
        # A call's id is unique in a run and is saved in its `RunState`, so a key needs no step and no position.
        self._ids: set[str] = set()
        # The last response's calls as the model wrote them. `needs_approval` gets their numbers rounded.
        self._written: dict[str, ResponseFunctionToolCall] = {}
        # By the id of a rejected call: what the model must hear instead, if someone else had approved it.
        self._rejected: dict[str, str | None] = {}
        # Whether each call of the last response was parked, if that was found out beforehand.
        self._parked: dict[str, bool] = {}

    async def add_to(self, agent: Agent[T]) -> Agent[T]:
        """A copy of the agent that also has the session's tools. Its own tools and hooks stay."""
        if twice := [tool.name for tool in agent.tools if tool.name in self.scope.routes]:
            raise ConfigError(f"{twice[0]!r} is both a tool of the agent and a tool of the session. Rename one.")
        tools = [
            FunctionTool(
                spec.name,
                spec.description,
                offered_schema(spec.input_schema),
                partial(self._invoke, spec.name),
                strict_json_schema=False,
                needs_approval=False if self._asks_by_itself else partial(self._needs_approval, spec.name),
            )
            for spec in await self.scope.definitions()
        ]
        made = agent.clone(tools=[*agent.tools, *tools], hooks=_Hooks(self, agent.hooks or AgentHooks()))
        # A model over a WebSocket holds its connection, which a copy must not share. It is OpenAI's, with good ids.
        if isinstance(agent.model, Model) and not isinstance(agent.model, OpenAIResponsesWSModel):
            made.model = _mending(agent.model, self._mend)
        return made

    async def _needs_approval(self, name: str, _: Context, arguments: dict[str, Any], id: str) -> bool:
        # This starts nothing, because the SDK's guardrails have yet to see the call.
        text = (id in self._written and self._written[id].arguments) or to_json(arguments).decode()
        return await self._park(_call(name, text, id))

    async def _park(self, call: ToolCall) -> bool:
        known = self._parked.pop(call.id or "", None)
        return await self.scope.park(call, step=0, position=0) if known is None else known

    async def _after_model(self, context: Context, response: ModelResponse) -> None:
        calls = [item for item in response.output if isinstance(item, ResponseFunctionToolCall)]
        self._written, self._parked = {call.call_id: call for call in calls}, {}
        ours = [
            (call, context.is_tool_approved(call.name, call.call_id))
            for call in calls
            if call.name in self.scope.routes
        ]
        # After `always_approve`, the SDK asks about only some calls, and the others would overtake those.
        if any(approved for _, approved in ours):
            for call, approved in ours:
                if approved is not False:
                    self._parked[call.call_id] = await self._park(_call(call.name, call.arguments, call.call_id))

    async def _invoke(self, name: str, context: ToolContext[Any], arguments: str) -> str:
        call = _call(name, arguments, context.tool_call_id)
        # After `always_approve`, the SDK does not ask `needs_approval`, so the call may not be parked yet.
        if context.is_tool_approved(name, context.tool_call_id) and await self._park(call):
            result = await self.scope.resume(call, step=0, position=0, approved=True)
        else:
            result = await self.scope.call(call, step=0, position=0)
        return self.scope.text_for_model(call, result)

    async def _pass_on_rejections(self, context: Context, items: list[Any]) -> None:
        """The SDK does not tell a tool of a rejection. Left parked, the call could still be approved elsewhere."""
        # After `always_reject`, the calls of earlier turns count as rejected too.
        earlier: list[Any] = list(context.turn_input)
        # A provider that keeps the conversation is sent the calls' outputs, but not the calls again.
        for item in [*(call.model_dump() for call in self._written.values()), *items]:
            if not isinstance(item, dict) or not (id := item.get("call_id")):
                continue
            self._ids.add(id)
            if item in earlier:
                earlier.remove(item)
            elif item.get("type") == "function_call" and item["name"] in self.scope.routes and id not in self._rejected:
                if context.is_tool_approved(item["name"], id) is False:
                    self._rejected[id] = await self._deny(context, _call(item["name"], item["arguments"], id))
            elif item.get("type") == "function_call_output" and (truth := self._rejected.get(id)):
                item["output"] = truth

    async def _deny(self, context: Context, call: ToolCall) -> str | None:
        message = context.get_rejection_message(call.name, call.id or "") or ""
        result = await self.scope.resume(call, step=0, position=0, approved=Deny(message[:MAX_VERDICT_MESSAGE_CHARS]))
        return None if result.error and result.error.ran == "no" else self.scope.text_for_model(call, result)

    def _mend(self, output: Sequence[Any]) -> None:
        """The SDK raises for an id that is empty or reused, and asks the user about arguments that it cannot read."""
        for item in output:
            if not isinstance(item, ResponseFunctionToolCall):
                continue
            if not item.call_id or item.call_id in self._ids:
                names = (f"{(item.call_id or 'call')[:30]}_{number}" for number in count(len(self._ids)))
                item.call_id = next(name for name in names if name not in self._ids)
            self._ids.add(item.call_id)
            if item.name in self.scope.routes:
                text = item.arguments.strip() or (CUT_OFF if item.status == "incomplete" else "{}")
                item.arguments = to_json({UNPARSED: text}).decode() if parsed_input(text) is None else text


def _call(name: str, arguments: str, id: str) -> ToolCall:
    parsed = parsed_input(arguments) if UNPARSED in arguments else None
    return ToolCall(name, arguments if parsed is None else input_of(parsed), id)


class _Hooks(AgentHooks[Any]):
    """Shows each model request and response to the tools, and passes every event on to the agent's own hooks."""

    def __init__(self, tools: ToolbusTools, own: AgentHooks[Any]) -> None:
        self._tools, self._own = tools, own
        for name in dir(AgentHooks):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(own, name))

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        await self._tools._pass_on_rejections(context, input_items)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        await self._tools._after_model(context, response)
        await self._own.on_llm_end(context, agent, response)

    async def on_handoff(self, context: Context, agent: Agent[Any], source: Agent[Any]) -> None:
        await self._tools._pass_on_rejections(context, [])
        await self._own.on_handoff(context, agent=agent, source=source)

    async def on_end(self, context: AgentHookContext[Any], agent: Agent[Any], output: Any) -> None:
        await self._tools._pass_on_rejections(context, [])
        await self._own.on_end(context, agent, output)


def _mending(model: Model, mend: Callable[[Sequence[Any]], None]) -> Model:
    """The model, with each response's output passed to `mend`. No hook sees a response before the SDK judges it."""
    # A copy and not a wrapper, because the SDK looks at a model's class.
    mended = copy(model)
    get_response, stream_response = mended.get_response, mended.stream_response

    async def get(*args: Any, **options: Any) -> ModelResponse:
        response = await get_response(*args, **options)
        mend(response.output)
        return response

    async def stream(*args: Any, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(cast(AsyncGenerator[Any], stream_response(*args, **options))) as events:
            async for event in events:
                if event.type in ("response.completed", "response.incomplete"):
                    mend(event.response.output)
                yield event

    vars(mended).update(get_response=get, stream_response=stream)
    return mended
