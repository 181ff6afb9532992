"""Putting a streamed response together, so that each of its tool calls is there once."""

import inspect
import json
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass, field
from typing import Any

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseOutputItem, ResponseStreamEvent

from toolbus.adapters.provider import as_data
from toolbus_contracts.errors import ToolbusError

OnText = Callable[[str], object]

_BROKE_OFF = "The stream ended before the response did, so none of its tool calls was run."


@dataclass
class _StreamedCall:
    index: int | None
    id: str = ""
    name: str = ""
    arguments: str = ""
    # Some providers attach a signature that the next request must carry.
    extra: dict[str, Any] = field(default_factory=dict)

    def goes_on_with(self, id: str, name: str, arguments: str) -> bool:
        if (id and self.id and id != self.id) or (name and self.name and name != self.name):
            return False
        starts_anew = arguments.lstrip().startswith("{") or bool(name and not arguments)
        return not (starts_anew and _value(self.arguments) is not None)

    def repeats(self, earlier: "_StreamedCall") -> bool:
        """Some servers send a call in pieces and then again whole, or close it with its name alone."""
        same_call = self.id == earlier.id if self.id else self.index == earlier.index
        if not same_call or self.name not in ("", earlier.name):
            return False
        if not self.name and _value(self.arguments) == {}:
            return True
        return not self.arguments or _value(self.arguments) == (_value(earlier.arguments) or {})


def _value(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None


def _add(calls: list[_StreamedCall], delta: dict[str, Any]) -> None:
    function = delta.pop("function", None) or {}
    index, id = delta.pop("index", None), delta.pop("id", None) or ""
    name, arguments = function.get("name") or "", function.get("arguments") or ""
    call = next((call for call in reversed(calls) if call.index == index), None)
    if call and not name and id in ("", call.id) and arguments.strip() and _value(call.arguments) == {}:
        # Some servers open a call with an empty object, and send its real arguments after that.
        call.arguments = ""
    if call is None or not call.goes_on_with(id, name, arguments):
        calls.append(call := _StreamedCall(index))
    call.id, call.name = call.id or id, call.name or name
    call.arguments += arguments
    call.extra |= {key: value for key, value in delta.items() if value is not None}


async def _tell(on_text: OnText | None, text: str) -> None:
    if on_text and inspect.isawaitable(told := on_text(text)):
        await told


async def collect_completion(
    stream: AsyncIterable[ChatCompletionChunk], on_text: OnText | None = None
) -> ChatCompletion:
    """The completion that a stream adds up to, with its first choice. `on_text` gets the text as it comes."""
    head: dict[str, Any] = {}
    texts: dict[str, str] = {}
    calls: list[_StreamedCall] = []
    finish_reason = None
    async for chunk in stream:
        head |= {name: value for name, value in as_data(chunk).items() if value}
        for choice in head.pop("choices", []):
            if choice.get("index"):
                continue
            finish_reason, delta = choice.get("finish_reason") or finish_reason, choice.get("delta") or {}
            for name in ("content", "refusal", "reasoning_content"):
                if delta.get(name):
                    texts[name] = texts.get(name, "") + delta[name]
            if delta.get("content"):
                await _tell(on_text, delta["content"])
            for piece in delta.get("tool_calls") or []:
                _add(calls, piece)
    if finish_reason is None:
        raise ToolbusError(_BROKE_OFF)
    made = [
        call.extra | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for position, call in enumerate(calls)
        if not any(call.repeats(earlier) for earlier in calls[:position])
    ]
    message = {"role": "assistant", **texts, **({"tool_calls": made} if made else {})}
    head |= {"object": "chat.completion", "choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]}
    return ChatCompletion.construct(**head)


async def collect_response(stream: AsyncIterable[ResponseStreamEvent], on_text: OnText | None = None) -> Response:
    """The response that a stream ends with. `on_text` gets the text as it comes."""
    items: dict[int, ResponseOutputItem] = {}
    response = None
    async for event in stream:
        if event.type == "response.output_text.delta":
            await _tell(on_text, event.delta)
        elif event.type == "response.output_item.done":
            items[event.output_index] = event.item
        elif event.type == "response.completed" or event.type == "response.incomplete":
            response = event.response
    if response is None:
        raise ToolbusError(_BROKE_OFF)
    # Some servers leave the output out of the last event.
    response.output = response.output or [items[index] for index in sorted(items)]
    return response
