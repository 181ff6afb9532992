"""A conversation in the shape of Chat Completions, as pydantic-ai's messages for one of its models."""

from dataclasses import replace
from typing import Any

from pydantic_ai import messages

from toolbus_actors.worker.models.model import Media

Json = dict[str, Any]

# What a provider needs to know a reply for its own.
_ORIGIN = {"parts", "kind", "model_name", "provider_name", "provider_url", "provider_response_id", "canonical_system"}


def history_of(chat: list[Json], images: dict[str, Media], system: str) -> list[messages.ModelMessage]:
    history: list[messages.ModelMessage] = []
    parts: list[messages.ModelRequestPart] = [messages.SystemPromptPart(system)] if system else []
    names: dict[str, str] = {}
    for message in chat:
        match message["role"]:
            case "assistant":
                history += [messages.ModelRequest(parts)] if parts else []
                history.append(response := _response(message))
                parts, names = [], {call.tool_call_id: call.tool_name for call in response.tool_calls}
            case "tool":
                id = message["tool_call_id"]
                parts.append(messages.ToolReturnPart(names[id], _text(message["content"]), id))
            case "user":
                parts.append(messages.UserPromptPart(_user_content(message["content"], images)))
            case _:
                parts.append(messages.SystemPromptPart(_text(message["content"])))
    return [*history, messages.ModelRequest(parts)] if parts else history


def _text(content: str | list[Json] | None) -> str:
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _user_content(content: str | list[Json], images: dict[str, Media]) -> str | list[messages.UserContent]:
    def image(named: Json) -> messages.BinaryContent:
        data, media_type = images[named["url"]]
        detail = {"detail": named["detail"]} if "detail" in named else None
        return messages.BinaryContent(data, media_type=(media_type or "").partition(";")[0], vendor_metadata=detail)

    if isinstance(content, str):
        return content
    return [part["text"] if part["type"] == "text" else image(part["image_url"]) for part in content]


def state_of(response: messages.ModelResponse) -> Json | None:
    """The reply without its text and arguments, which the output has. None if there is no more to it than those."""
    plain = (messages.TextPart, messages.ToolCallPart)
    if all(isinstance(part, plain) and not (part.id or part.provider_details) for part in response.parts):
        return None
    hollow = [
        replace(part, content="")
        if isinstance(part, messages.TextPart)
        else replace(part, args=None)
        if isinstance(part, messages.ToolCallPart)
        else part
        for part in response.parts
    ]
    [saved] = messages.ModelMessagesTypeAdapter.dump_python([replace(response, parts=hollow)], mode="json")
    lengths = [len(part.content) for part in response.parts if isinstance(part, messages.TextPart)]
    return {"response": {name: saved[name] for name in _ORIGIN & saved.keys()}, "lengths": lengths}


def _response(message: Json) -> messages.ModelResponse:
    text = _text(message["content"])
    calls = [
        messages.ToolCallPart(call["function"]["name"], call["function"]["arguments"], call["id"])
        for call in message.get("tool_calls", ())
    ]
    if "response" not in (state := message.get("provider_state", {})):
        return messages.ModelResponse([messages.TextPart(text), *calls] if text else calls)
    [response] = messages.ModelMessagesTypeAdapter.validate_python([state["response"]])
    assert isinstance(response, messages.ModelResponse)
    # JSON mode may have written the text anew, so the last part takes whatever is left.
    lengths = iter([*state["lengths"][:-1], len(text)])
    for part in response.parts:
        if isinstance(part, messages.TextPart):
            part.content, text = text[: (length := next(lengths))], text[length:]
    for part, call in zip(response.tool_calls, calls, strict=True):
        part.tool_name, part.args, part.tool_call_id = call.tool_name, call.args, call.tool_call_id
    return response
