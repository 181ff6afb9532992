"""A pydantic-ai toolset whose tools run on the bus."""

from dataclasses import replace
from typing import Any, Unpack

from pydantic_ai import ApprovalRequired, RunContext, ToolDefinition, ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from toolbus.adapters.provider import CUT_OFF, UNPARSED, has_failed, input_of, offered_schema
from toolbus.adapters.pydantic_ai.endings import is_cut_off
from toolbus_actors.client.requests import Input
from toolbus_actors.client.scope import Approve, ScopeOptions, ToolCall, ToolScope, parsed_input, waits_for_the_user
from toolbus_actors.client.session import Session
from toolbus_contracts.errors import ToolbusError
from toolbus_contracts.policy import MAX_VERDICT_MESSAGE_CHARS, Deny
from toolbus_contracts.tools import ToolSpec

_STEP = "toolbus_step"
_PARKED_WITH = "toolbus_parked_with"
_ORIGIN = "toolbus_tool"


class _LeaveItToTheBus:
    """The bus judges each input and words the refusal. pydantic would let the last of two equal keys win."""

    def validate_json(self, input: str | bytes | bytearray, **_: Any) -> dict[str, Any]:
        text = input if isinstance(input, str) else input.decode(errors="replace")
        arguments = parsed_input(text)
        return {UNPARSED: text} if arguments is None else arguments

    def validate_python(self, input: Any, **_: Any) -> Any:
        return input


class ToolbusToolset(AbstractToolset[Any]):
    """The session's tools for one turn: `agent.run(..., toolsets=[ToolbusToolset(session, turn=...)])`.

    The options are those of `toolbus.ToolScope`.
    """

    def __init__(self, session: Session, *, turn: str, **options: Unpack[ScopeOptions]) -> None:
        self.scope = ToolScope(session, turn=turn, **options)
        self._next_step: dict[str | None, int] = {}

    @property
    def id(self) -> str | None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        await self._pass_on_denials(ctx)
        return {
            spec.name: bus_tool(self, spec, ctx, {_ORIGIN: [self.scope.session.id, self.scope.turn, spec.name]})
            for spec in await self.scope.definitions()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        call, step, position = self._locate(ctx, ctx.tool_call_id, name, input_of(tool_args))
        if ctx.tool_call_approved:
            # After `ToolApproved(override_args=...)`, pydantic-ai passes only the new arguments.
            parked = _as_parked(ctx, call)
            changed = parsed_input(parked.input) != parsed_input(call.input)
            answer = Approve(call.input if changed else None)
            result = await self.scope.resume(parked, step=step, position=position, approved=answer)
        else:
            call = replace(call, input=CUT_OFF) if is_cut_off(ctx.model, _response_of(ctx), call.id) else call
            result = await self.scope.call(call, step=step, position=position, asks=waits_for_the_user)
        if waits_for_the_user(result):
            if not ctx.tool_call_approved:
                _note_parked(ctx, call)
            raise ApprovalRequired(metadata={"call_id": result.call_id})
        if has_failed(result):
            raise ToolFailed(self.scope.text_for_model(call, result))
        return self.scope.for_model(call, result)

    def step_of(self, ctx: RunContext[Any], response: ModelResponse, earlier: list[ModelMessage]) -> int:
        """The number of responses before this one. `run_step` would not do: it starts again when a run resumes."""
        response.metadata = response.metadata or {}
        if _STEP not in response.metadata:
            # A history that is being shortened gives one count twice, so each response keeps the step that it got.
            responses = [message for message in earlier if isinstance(message, ModelResponse)]
            taken = ((message.metadata or {}).get(_STEP, -1) for message in responses)
            step = max(len(responses), max(taken, default=-1) + 1, self._next_step.get(ctx.run_id, 0))
            response.metadata[_STEP], self._next_step = step, {ctx.run_id: step + 1}
        return int(response.metadata[_STEP])

    def _locate(self, ctx: RunContext[Any], id: str | None, name: str, input: Input) -> tuple[ToolCall, int, int]:
        if (index := _last_response(ctx.messages)) is None:
            raise ToolbusError("A toolbus tool can be called only for a model's response.")
        response = ctx.messages[index]
        assert isinstance(response, ModelResponse)
        ids = [part.tool_call_id for part in response.tool_calls]
        call = ToolCall(name, input, id, response.provider_name, response.model_name)
        # A call that another tool makes is in no response, and has only its id to tell it apart.
        return call, self.step_of(ctx, response, ctx.messages[:index]), ids.index(id) if id in ids else len(ids)

    async def _pass_on_denials(self, ctx: RunContext[Any]) -> None:
        """pydantic-ai does not tell a toolset of a denial. Left parked, the call could still be approved elsewhere."""
        if (index := _last_response(ctx.messages)) is None:
            return
        response, *requests = ctx.messages[index:]
        assert isinstance(response, ModelResponse)
        denials = {
            part.tool_call_id: part
            for request in requests
            for part in request.parts
            if isinstance(part, ToolReturnPart) and part.outcome == "denied"
        }
        for made in response.tool_calls:
            if (denial := denials.get(made.tool_call_id)) and (name := self._own_name(ctx, made.tool_name)):
                call, step, position = self._locate(ctx, made.tool_call_id, name, made.args)
                answer = Deny(denial.content[:MAX_VERDICT_MESSAGE_CHARS] if isinstance(denial.content, str) else "")
                result = await self.scope.resume(_as_parked(ctx, call), step=step, position=position, approved=answer)
                if result.error is None or result.error.ran != "no":
                    # Someone else approved it first.
                    denial.content = self.scope.for_model(call, result)
                    denial.outcome = "failed" if result.error else "success"

    def _own_name(self, ctx: RunContext[Any], shown: str) -> str | None:
        """Wrappers such as `.prefixed()` change the name that the model sees, but keep a tool's metadata."""
        if (tool := ctx.tools.get(shown)) is None:
            return shown if shown in self.scope.routes else None
        *maker, name = (tool.metadata or {}).get(_ORIGIN, [None])
        return name if maker == [self.scope.session.id, self.scope.turn] and name in self.scope.routes else None


def _as_parked(ctx: RunContext[Any], call: ToolCall) -> ToolCall:
    """The call with the input that the bus first got."""
    response = _response_of(ctx)
    if (noted := (response.metadata or {}).get(_PARKED_WITH, {}).get(call.id)) is not None:
        return replace(call, input=noted)
    return next((replace(call, input=part.args) for part in response.tool_calls if part.tool_call_id == call.id), call)


def _note_parked(ctx: RunContext[Any], call: ToolCall) -> None:
    """A hook or a wrapping toolset may have changed the model's arguments. The history then keeps the new ones."""
    if parsed_input(_as_parked(ctx, call).input) != (sent := parsed_input(call.input)):
        response = _response_of(ctx)
        response.metadata = response.metadata or {}
        response.metadata.setdefault(_PARKED_WITH, {})[call.id] = sent


def _response_of(ctx: RunContext[Any]) -> ModelResponse:
    return next(message for message in reversed(ctx.messages) if isinstance(message, ModelResponse))


def _last_response(messages: list[ModelMessage]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if isinstance(messages[index], ModelResponse)), None)


def bus_tool(
    toolset: AbstractToolset[Any], spec: ToolSpec, ctx: RunContext[Any], metadata: dict[str, Any]
) -> ToolsetTool[Any]:
    definition = ToolDefinition(
        name=spec.name,
        description=spec.description,
        parameters_json_schema=offered_schema(spec.input_schema),
        metadata=metadata,
        annotations=ToolAnnotations(
            read_only=spec.effect == "read", destructive=spec.effect == "destructive", idempotent=spec.repeatable
        ),
    )
    return ToolsetTool(
        toolset=toolset, tool_def=definition, max_retries=ctx.max_retries, args_validator=_LeaveItToTheBus()
    )
