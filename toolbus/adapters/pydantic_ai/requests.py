"""A pydantic-ai agent's request, as the input of a call to `text-generation`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_ai import ToolDefinition, messages
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.settings import ModelSettings, ToolOrOutput

Json = dict[str, Any]

# By the name of each input, the model setting that it stands for.
SETTINGS = {"max_output_tokens": "max_tokens"} | {
    name: name for name in ("stop_sequences", "temperature", "top_p", "top_k")
}


def chat_messages(message: messages.ModelMessage) -> list[Json]:
    """In the shape of Chat Completions. Until `with_artifacts`, an image holds its `BinaryContent`."""
    if isinstance(message, messages.ModelResponse):
        calls = [
            {"id": call.tool_call_id, "function": {"name": call.tool_name, "arguments": call.args_as_json_str()}}
            for call in message.tool_calls
        ]
        return [{"role": "assistant", "content": message.text or ""} | ({"tool_calls": calls} if calls else {})]
    answers: list[Json] = []
    others: list[Json] = []
    for part in message.parts:
        if isinstance(part, messages.SystemPromptPart):
            others.append({"role": "system", "content": part.content})
        elif isinstance(part, messages.UserPromptPart):
            others.append(_user_message(part.content))
        elif isinstance(part, messages.BaseToolReturnPart):
            text, files = part.model_response_str_and_user_content()
            answers.append({"role": "tool", "tool_call_id": part.tool_call_id, "content": text})
            others += [_user_message(files)] if files else []
        else:
            raise UserError(f"A model on the bus takes no {type(part).__name__}.")
    return answers + others


def _user_message(content: str | Sequence[messages.UserContent]) -> Json:
    if isinstance(content, str):
        return {"role": "user", "content": content}
    parts: list[Json] = []
    for item in content:
        if isinstance(item, str | messages.TextContent):
            parts.append({"type": "text", "text": item if isinstance(item, str) else item.content})
        elif isinstance(item, messages.BinaryContent) and item.is_image:
            parts.append({"type": "image_url", "image_url": item})
        elif not isinstance(item, messages.CachePoint):
            raise UserError(f"A model on the bus takes text and BinaryContent images, but no {type(item).__name__}.")
    return {"role": "user", "content": parts}


async def with_artifacts(message: Json, store: Callable[[messages.BinaryContent], Awaitable[str]]) -> Json:
    if isinstance(message["content"], str):
        return message
    parts = [
        part | {"image_url": {"url": await store(part["image_url"])}} if "image_url" in part else part
        for part in message["content"]
    ]
    return message | {"content": parts}


def function_tool(tool: ToolDefinition) -> Json:
    function: Json = {"name": tool.name, "parameters": tool.parameters_json_schema}
    function |= {"description": tool.description} if tool.description else {}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def tools_and_choice(settings: ModelSettings, parameters: ModelRequestParameters) -> tuple[list[Json], str]:
    """A choice of some tools is made by offering only those, which every provider understands."""
    choice, offered = settings.get("tool_choice"), parameters.declared_tool_defs
    outputs = [tool.name for tool in parameters.output_tools]
    mode = "auto" if parameters.allow_text_output else "required"
    names = list(offered)
    if isinstance(choice, ToolOrOutput):
        names = [*choice.function_tools, *outputs]
    elif choice in ("none", []):
        names, mode = (outputs, mode) if outputs else (names, "none")
    elif choice not in (None, "auto"):
        names, mode = choice if isinstance(choice, list) else names, "required"
    tools = [function_tool(tool) for name, tool in offered.items() if name in names]
    return tools, mode if tools else "auto"


def reply_shape(settings: ModelSettings, parameters: ModelRequestParameters) -> Json:
    given: Json = dict(settings)
    shape = {name: given[setting] for name, setting in SETTINGS.items() if given.get(setting) is not None}
    if parameters.output_mode == "native" and parameters.output_object:
        shape["json_schema"] = parameters.output_object.json_schema
    return shape
