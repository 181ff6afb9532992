"""toolbus tools for Chat Completions and Responses."""

from collections.abc import Container, Mapping
from typing import Any

from openai.types.chat import (
    ChatCompletion,
    ChatCompletionFunctionToolParam,
    ChatCompletionMessage,
    ChatCompletionToolMessageParam,
)
from openai.types.responses import FunctionToolParam, Response
from openai.types.responses.response_input_param import FunctionCallOutput

from toolbus.adapters.openai.strict import strict_schema
from toolbus.adapters.provider import CUT_OFF, ProviderTools, as_data, is_cut_short, offered_schema
from toolbus_actors.client.scope import ToolCall
from toolbus_contracts.tools import ToolSpec


def _function(spec: ToolSpec, strict: bool) -> Any:
    tight = strict_schema(spec.input_schema) if strict else None
    parameters = tight or offered_schema(spec.input_schema)
    return {"name": spec.name, "description": spec.description, "parameters": parameters, "strict": tight is not None}


class ChatTools(ProviderTools):
    """A session's tools for one turn, in the shapes of OpenAI's Chat Completions API."""

    async def definitions(self, *, strict: bool = True) -> list[ChatCompletionFunctionToolParam]:
        """The value for `tools=`. Each tool whose schema allows it is strict."""
        return [{"type": "function", "function": _function(spec, strict)} for spec in await self.scope.definitions()]

    async def run(
        self,
        response: ChatCompletion | ChatCompletionMessage | Mapping[str, Any],
        *,
        step: int | str,
        leave: Container[str] = (),
    ) -> list[ChatCompletionToolMessageParam]:
        """Run the tool calls of a completion or of its message, but for the tools in `leave`. Gives a message for each.

        `step` tells the turn's responses apart. The same response under the same step is a replay.
        """
        saved = as_data(response)
        choice = saved["choices"][0] if "choices" in saved else {"message": saved}
        made = choice["message"].get("tool_calls") or []
        calls = []
        for call in made:
            function = call.get("function") or call.get("custom") or {}
            arguments = function.get("arguments", CUT_OFF if call.get("custom") else None)
            # No text at all would pass for a call without arguments.
            if call is made[-1] and is_cut_short(choice.get("finish_reason")) and not str(arguments or "").strip():
                arguments = CUT_OFF
            calls.append(ToolCall(function.get("name") or "", arguments, call.get("id"), "openai", saved.get("model")))
        answers = await self._answer(calls, step, leave)
        return [{"role": "tool", "tool_call_id": answer.id, "content": answer.text} for answer in answers]


class ResponsesTools(ProviderTools):
    """A session's tools for one turn, in the shapes of OpenAI's Responses API."""

    async def definitions(self, *, strict: bool = True) -> list[FunctionToolParam]:
        """The value for `tools=`. Each tool whose schema allows it is strict."""
        return [_function(spec, strict) | {"type": "function"} for spec in await self.scope.definitions()]

    async def run(
        self, response: Response | Mapping[str, Any], *, step: int | str, leave: Container[str] = ()
    ) -> list[FunctionCallOutput]:
        """Run the response's function calls, but for the tools in `leave`. Gives an input item for each.

        `step` tells the turn's responses apart. The same response under the same step is a replay.
        """
        saved = as_data(response)
        calls = [
            ToolCall(
                item["name"],
                item.get("arguments") if item.get("status") in (None, "completed") else CUT_OFF,
                item.get("call_id"),
                "openai",
                saved.get("model"),
            )
            for item in saved["output"]
            if item.get("type") == "function_call"
        ]
        answers = await self._answer(calls, step, leave)
        return [{"type": "function_call_output", "call_id": answer.id, "output": answer.text} for answer in answers]
