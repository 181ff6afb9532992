"""A pydantic-ai model behind the chat endpoint."""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelRequestRejectedError
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from toolbus.adapters.provider import CUT_OFF
from toolbus.adapters.pydantic_ai.endings import broke_off, is_cut_off
from toolbus.adapters.vercel.model import Asked, Exchange, Kind, Prompt, Question, Response, Say, Step, Words
from toolbus_actors.client.scope import ToolCall

_WANTED_BACK = ("id", "tool_call_id", "signature", "provider_name", "provider_details")
_LEFT_OUT = "(The files of this message could not be read.)"


class PydanticModel:
    def __init__(self, model: Model | str, settings: ModelSettings | None = None) -> None:
        self._model = infer_model(model)
        self._settings = settings

    async def respond(self, prompt: Prompt, say: Say) -> Response:
        try:
            return await self._respond(prompt, say)
        except ModelRequestRejectedError:
            # A file that the model does not take stays in the transcript, and would fail each later turn too.
            if (history := _without_unanswered_files(prompt.history)) == prompt.history:
                raise
        return await self._respond(replace(prompt, history=history), say)

    async def _respond(self, prompt: Prompt, say: Say) -> Response:
        tools = [
            ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.input_schema)
            for tool in prompt.tools
        ]
        async with model_request_stream(
            self._model,
            _messages(prompt),
            model_settings=self._settings,
            model_request_parameters=ModelRequestParameters(function_tools=tools),
        ) as stream:
            async for event in stream:
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart | ThinkingPart):
                    await say(event.part.content, _kind(event.part), event.index)
                elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta | ThinkingPartDelta):
                    await say(event.delta.content_delta or "", _kind(event.delta), event.index)
            response = stream.get()
        if broke_off(self._model, response) or response.finish_reason == "error":
            raise EOFError("The stream ended before the reply did.")
        return _response(self._model, response)


def _without_unanswered_files(history: list[Question | Step]) -> list[Question | Step]:
    kept = [
        Question(f"{item.text}\n{_LEFT_OUT}")
        if isinstance(item, Question) and item.files and isinstance(following, Question)
        else item
        for item, following in pairwise(history)
    ]
    return [*kept, history[-1]]


def _kind(part: object) -> Kind:
    return "text" if isinstance(part, TextPart | TextPartDelta) else "reasoning"


def _response(model: Model, response: ModelResponse) -> Response:
    parts: list[Words | Asked] = []
    for part in response.parts:
        provider = {name: value for name in _WANTED_BACK if (value := getattr(part, name, None))}
        if isinstance(part, TextPart | ThinkingPart):
            parts.append(Words(part.content, _kind(part), provider))
        elif isinstance(part, ToolCallPart):
            input = CUT_OFF if is_cut_off(model, response, part.tool_call_id) else part.args
            call = ToolCall(part.tool_name, input, part.tool_call_id, response.provider_name, response.model_name)
            parts.append(Asked(call, provider))
    if response.finish_reason == "content_filter":
        return Response(parts, "content-filter")
    return Response(parts, "length" if response.finish_reason == "length" else "stop")


def _messages(prompt: Prompt) -> list[ModelMessage]:
    used_ids: set[str] = set()
    messages: list[ModelMessage] = []
    for item in prompt.history:
        messages += [_question(item)] if isinstance(item, Question) else _step(item, used_ids)
    *earlier, last = messages
    assert isinstance(last, ModelRequest)
    return [*earlier, replace(last, instructions=prompt.instructions)]


def _question(question: Question) -> ModelRequest:
    files: list[UserContent] = []
    for url in question.files:
        with suppress(ValueError):
            files.append(BinaryContent.from_data_uri(url))
    # Providers refuse an empty text.
    text = question.text or "(no text)"
    return ModelRequest([UserPromptPart([text, *files] if files else text)])


def _step(step: Step, used_ids: set[str]) -> list[ModelMessage]:
    said: list[ModelResponsePart] = []
    results: list[ToolReturnPart] = []
    for part in step:
        if isinstance(part, Exchange):
            fields: dict[str, Any] = {**part.provider, "tool_call_id": _unused(part.provider, used_ids)}
            said.append(ToolCallPart(part.name, part.input, **fields))
            results.append(ToolReturnPart(part.name, part.result, fields["tool_call_id"]))
        else:
            said.append((TextPart if part.kind == "text" else ThinkingPart)(part.text, **part.provider))
    return [ModelResponse(said), *([ModelRequest(results)] if results else [])]


def _unused(provider: dict[str, Any], used_ids: set[str]) -> str:
    """Some providers reuse ids or send none, and others refuse a history in which two calls share one."""
    id, number = str(provider.get("tool_call_id", "")), len(used_ids)
    while not id or id in used_ids:
        id, number = f"toolbus_{number}", number + 1
    used_ids.add(id)
    return id
