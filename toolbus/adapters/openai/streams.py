"""Putting a streamed response together, so that each of its tool calls is there once."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Callable
from typing import Any

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseOutputItem, ResponseStreamEvent

from toolbus.adapters.openai.deltas import StreamedChoice
from toolbus.adapters.provider import as_data
from toolbus_contracts.errors import ToolbusError

OnText = Callable[[str], object]

_BROKE_OFF = "The stream ended before the response did, so none of its tool calls was run."


async def _tell(on_text: OnText | None, text: str) -> None:
    if on_text and inspect.isawaitable(told := on_text(text)):
        await told


async def add_up(stream: AsyncIterable[object], on_text: OnText | None) -> dict[str, Any]:
    """The completion as plain data. A choice that the stream broke off has no `finish_reason`."""
    head: dict[str, Any] = {}
    choices = {0: StreamedChoice()}
    async for chunk in stream:
        # Gateways send such things as `null` to keep a connection open.
        if not isinstance(data := as_data(chunk), dict):
            continue
        for choice in filter(None, data.pop("choices", None) or ()):
            if (index := choice.get("index") or 0) not in choices:
                choices[index] = StreamedChoice()
            if (text := choices[index].add(choice)) and index == 0:
                await _tell(on_text, text)
                # Chunks that have arrived together are read without a pause, and the first would wait for the last.
                await asyncio.sleep(0)
        head |= {name: value for name, value in data.items() if value}
    return head | {"object": "chat.completion", "choices": [choices[index].whole() for index in sorted(choices)]}


async def collect_completion(
    stream: AsyncIterable[ChatCompletionChunk], on_text: OnText | None = None
) -> ChatCompletion:
    """The completion that a stream adds up to. `on_text` gets the text of its first choice as it comes.

    Fields that only this provider has, such as `reasoning_details`, are kept, so the message can go back to it.
    """
    completion = await add_up(stream, on_text)
    if not all(choice.get("finish_reason") for choice in completion["choices"]):
        raise ToolbusError(_BROKE_OFF)
    return ChatCompletion.construct(**completion)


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
