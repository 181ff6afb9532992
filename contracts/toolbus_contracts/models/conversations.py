"""Conversations: how much a model has to read, and the turns that `after` chains together."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from toolbus_contracts.inputs import to_json
from toolbus_contracts.wire import MAX_LIST_BYTES, Answer, AnswerPart, Message, Text

Json = dict[str, Any]

# In place of the input of a tool call that the model did not finish writing, so that the bus refuses it.
CUT_OFF = "{"
NO_SUCH_TURN = "$.after: no text-generation call of this principal succeeded under that id, or it is no longer kept."
# Its input, its output and its provider state.
PARTS_OF_A_TURN = 3


class Extent(AnswerPart, frozen=True, kw_only=True):
    """What a model has to read for a call, earlier turns included."""

    # In bytes of JSON.
    size: int = 0
    images: int = 0
    # Tools have been offered or called, so only a model that takes tools can go on.
    tools: bool = False


class LookupTurn(Message, frozen=True, kw_only=True):
    """A router asks about the call that another names in `after`. The answer is `Earlier` or `Rejected`."""

    app: str
    principal: str
    call_id: str


class Earlier(Answer, frozen=True, kw_only=True):
    """The conversation up to and including that call's reply."""

    extent: Extent


class ReadTurns(Message, frozen=True, kw_only=True):
    """A worker asks for up to `most` turns, from `call_id` backwards, without the first `skip` parts.

    They must be calls of the principal for whom it holds `run`. The answer is `TurnPage` or `Rejected`.
    """

    run: Text
    call_id: Text
    skip: Annotated[int, Meta(ge=0, lt=PARTS_OF_A_TURN)] = 0
    most: Annotated[int, Meta(ge=1, le=32)] = 1


class TurnPage(Answer, frozen=True, kw_only=True):
    """As many parts as fit one message, each with its call's id.

    A turn has three: its input, its output, and its provider state as a string, or null if another model wrote it.
    """

    parts: list[tuple[str, msgspec.Raw]]


def state_fits(provider_state: str, output_bytes: int, max_output_bytes: int) -> bool:
    """A provider's state is stored with the output, in the room that the store sets aside for a running call."""
    return output_bytes + len(to_json(provider_state)) <= min(2 * max_output_bytes + 32 * 1024, MAX_LIST_BYTES)


def is_conversation(input: Json) -> bool:
    """Whether the input needs a model that takes messages."""
    return any(input.get(name) for name in ("messages", "after", "tools")) or input.get("tool_choice", "auto") != "auto"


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
