"""One request to Chat Completions: a prompt, a look at images, or the next step of a conversation."""

import base64
from typing import Any

from openai import AsyncOpenAI, AsyncStream

from toolbus.adapters.model_requests import free_options, picked, system_text
from toolbus.adapters.openai.streams import add_up
from toolbus.adapters.provider import offered_schema
from toolbus_actors.worker.models.model import FinishReason, Media, ModelError, ModelReply, ModelRequest, ModelToolCall

Json = dict[str, Any]

_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "content_filter": "content-filter",
    "tool_calls": "tool-calls",
    # Gateways send it when the provider behind them fails in mid-stream.
    "error": "error",
}
# Any other field of a reply is the provider's own, such as its reasoning, and goes back to it with the next step.
_NOT_SENT_BACK = ("role", "content", "tool_calls", "refusal", "annotations", "audio", "images", "function_call")


async def chat(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
    body = _body(client, name, request)
    sampling = picked(request.input, "top_k")
    extra = free_options(request, [*body, *sampling, "stream", "n", "n_cmpl", "tools", "functions"]) | sampling
    response = await client.chat.completions.with_raw_response.create(**body, stream=True, extra_body=extra)
    # As plain data: making the SDK's object of each token would cost more than all else that is done with it.
    async with response.parse(to=AsyncStream[object]) as stream:
        completion = await add_up(stream, request.stream)
    choice = completion["choices"][0]
    message, usage = choice["message"], completion.get("usage") or {}
    if message.get("refusal"):
        raise ModelError("model-refused")
    if not choice.get("finish_reason"):
        raise ModelError("model-unavailable") from EOFError("The stream ended before the reply did.")
    calls = [call for call in message.get("tool_calls", ()) if "function" in call]
    return ModelReply(
        text=message.get("content", ""),
        tool_calls=[ModelToolCall(id=call["id"], **call["function"]) for call in calls],  # type: ignore[typeddict-item]
        provider_state=_state_of(choice, calls),
        finish_reason=_FINISH_REASONS.get(choice["finish_reason"], "other"),
        input_tokens=usage.get("prompt_tokens"),
        output_tokens=usage.get("completion_tokens"),
        # Gateways such as OpenRouter add it.
        cost=usage.get("cost"),
    )


def _body(client: AsyncOpenAI, name: str, request: ModelRequest) -> Json:
    given = request.input
    messages = [{"role": "system", "content": system}] if (system := system_text(given)) else []
    body: Json = {
        "model": name,
        "messages": messages + [_as_sent(message, request.images) for message in request.messages],
        "stream_options": {"include_usage": True},
        **picked(given, "temperature", "top_p", "tool_choice"),
    }
    if "tools" in given:
        body["tools"] = [tool | {"function": _portable(tool["function"])} for tool in given["tools"]]
    if "max_output_tokens" in given:
        # OpenAI's newer models refuse the old name, and some other servers ignore the new one.
        official = client.base_url.host.endswith((".openai.com", ".azure.com"))
        body["max_completion_tokens" if official else "max_tokens"] = given["max_output_tokens"]
    if "stop_sequences" in given:
        body["stop"] = given["stop_sequences"]
    if "json_schema" not in given:
        return body | ({"response_format": {"type": "json_object"}} if "response_format" in given else {})
    # The API takes only an object at the root. Any other schema is in the system text, and toolbus checks the reply.
    if given["json_schema"].get("type") == "object":
        reply = {"name": "reply", "schema": given["json_schema"]}
        body["response_format"] = {"type": "json_schema", "json_schema": reply}
    return body


def _portable(function: Json) -> Json:
    if function.get("strict") or "parameters" not in function:
        return function
    return function | {"parameters": offered_schema(function["parameters"])}


def _as_sent(message: Json, images: dict[str, Media]) -> Json:
    sent = {name: value for name, value in message.items() if name != "provider_state"}
    if isinstance(sent["content"], list):
        sent["content"] = [_with_data(part, images) if "image_url" in part else part for part in sent["content"]]
    state = message.get("provider_state") or {}
    for call, extra in zip(sent.get("tool_calls", ()), state.get("calls", ()), strict=False):
        call.update(extra)
    if "parts" in state:
        sent["content"] = state["parts"] + ([{"type": "text", "text": sent["content"]}] if sent["content"] else [])
    return sent | state.get("fields", {})  # type: ignore[no-any-return]


def _with_data(part: Json, images: dict[str, Media]) -> Json:
    image = images[part["image_url"]["url"]]
    url = f"data:{(image.media_type or '').partition(';')[0]};base64,{base64.b64encode(image.data).decode()}"
    return part | {"image_url": part["image_url"] | {"url": url}}


def _state_of(choice: Json, calls: list[Json]) -> Json | None:
    fields = {name: value for name, value in choice["message"].items() if name not in _NOT_SENT_BACK}
    if "reasoning_details" in fields:
        # The same text again.
        fields.pop("reasoning", None)
    extras = [{name: call[name] for name in call.keys() - {"id", "type", "function"}} for call in calls]
    parts = [part for part in choice.get("content_parts", ()) if isinstance(part, dict) and "text" not in part]
    state = {"fields": fields, "calls": extras if any(extras) else [], "parts": parts}
    return {name: value for name, value in state.items() if value} or None
