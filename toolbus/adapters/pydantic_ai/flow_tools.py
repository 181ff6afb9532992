"""A pydantic-ai toolset whose tools are the calls of a flow."""

from collections.abc import Iterable
from typing import Any

from pydantic_ai import RunContext, ToolFailed
from pydantic_ai.messages import ModelResponse
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from toolbus.adapters.provider import CUT_OFF, input_of
from toolbus.adapters.pydantic_ai.endings import is_cut_off
from toolbus.adapters.pydantic_ai.tools import bus_tool
from toolbus_actors.worker.flows.agent import TEXT, output_budget
from toolbus_actors.worker.flows.flow import Flow
from toolbus_contracts.calls import Provenance
from toolbus_contracts.inputs import to_json
from toolbus_contracts.tools import ToolSpec


class FlowToolset(AbstractToolset[Any]):
    """A flow's tools for an agent: `agent.run(prompt, model=ToolbusModel(flow), toolsets=[FlowToolset(flow)])`.

    Each call is a step of the flow, so it runs once, and the agent waits through its approval. `tools` offers only some
    of the flow's tools; by default, all but `text-generation`.
    """

    def __init__(self, flow: Flow, *, tools: Iterable[str] | None = None) -> None:
        self._flow = flow
        self._names = set(flow.tools) - {TEXT} if tools is None else set(tools)
        if others := self._names - set(flow.tools):
            raise ValueError(f"{min(others)!r} is not among the flow's tools.")
        self._specs: list[ToolSpec] | None = None

    @property
    def id(self) -> str | None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if self._specs is None:
            self._specs = [spec for spec in await self._flow.definitions() if spec.name in self._names]
        return {spec.name: bus_tool(self, spec, ctx, {}) for spec in self._specs}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        response = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), ModelResponse([]))
        result = await self._flow.call(
            name,
            CUT_OFF if is_cut_off(ctx.model, response, ctx.tool_call_id) else input_of(tool_args),
            provenance=Provenance(
                provider=response.provider_name, model=response.model_name, tool_call_id=ctx.tool_call_id
            ),
            max_output_bytes=output_budget(len(response.tool_calls)),
        )
        if result.error:
            raise ToolFailed(to_json(result.for_model()).decode())
        return result.for_model()
