"""Conversations: how much a model has to read, and the turns that `after` chains together."""

from collections.abc import Iterator
from typing import Any

from toolbus_contracts.inputs import to_json
from toolbus_contracts.wire import AnswerPart

Json = dict[str, Any]


class Extent(AnswerPart, frozen=True, kw_only=True):
    """What a model has to read for a call, earlier turns included."""

    # In bytes of JSON.
    size: int = 0
    images: int = 0
    # Tools have been offered or called, so only a model that takes tools can go on.
    tools: bool = False


def image_parts(messages: list[Json]) -> Iterator[Json]:
    """The `image_url` object of each image in the messages. Its `url` is an artifact id."""
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from (part["image_url"] for part in content if part["type"] == "image_url")


def extent_of(input: Json, earlier: Extent | None = None) -> Extent:
    """The extent of a valid input that follows the `earlier` turns."""
    earlier, messages = earlier or Extent(), input.get("messages", [])
    files = sum(map(len, input.get("references", {}).values())) + sum(1 for _ in image_parts(messages))
    called = any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
    return Extent(
        size=earlier.size + len(to_json(input)),
        images=earlier.images + files,
        tools=earlier.tools or called or bool(input.get("tools")),
    )
