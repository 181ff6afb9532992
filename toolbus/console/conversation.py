"""`text-generation` calls, read as a conversation."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from toolbus.console.story import Story, read_stories
from toolbus_actors.client.bus import Bus
from toolbus_contracts.models.conversations import image_parts

TEXT = "text-generation"
# Each turn costs a request.
MAX_TURNS = 200

Json = dict[str, Any]


class Message(NamedTuple):
    """`calls` has the name and arguments of each tool that an assistant asks for, and `images` artifact ids."""

    role: str
    text: str
    calls: list[tuple[str, str]]
    images: list[str]


class Turn:
    """One model call: the messages that it adds to the turn `before` it, and the reply."""

    def __init__(self, story: Story, before: "Turn | None") -> None:
        self.call = story.call
        self.error = ending.error if (ending := story.outcome or story.refusal) else None
        input: Json = msgspec.json.decode(story.accepted.input) if story.accepted else {}
        output: Json = (story.outcome and msgspec.json.decode(story.outcome.output)) or {}
        self._sent = list(_messages_of(input))
        self.reply = None
        if output:
            calls = [(each["name"], each["arguments"]) for each in output.get("tool_calls", [])]
            self.reply = Message("assistant", output["text"], calls, [])
        self.messages = self._sent
        # A caller that does not use `after` sends all the earlier messages again, and so does a retry.
        if before and not (before.reply and "after" in input) and self._sent[: len(before._sent)] == before._sent:
            rest = self._sent[len(before._sent) :]
            if not before.reply or rest[:1] == [before.reply]:
                self.messages = rest[1:] if before.reply else rest
        self.model = "/".join(output[name] for name in ("provider", "model") if name in output)
        self.cut_off = output.get("finish_reason") == "length"
        self.usage: dict[str, int] | None = output.get("usage")
        self.cost = None if output.get("cost") is None else Decimal(str(output["cost"]))


def _messages_of(input: Json) -> Iterator[Message]:
    if "system" in input:
        yield Message("system", input["system"], [], [])
    for each in input.get("messages", []):
        content = each.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in each.get("tool_calls") or []]
        yield Message(each["role"], text, calls, [image["url"] for image in image_parts([each])])
    if "prompt" in input:
        yield Message("user", input["prompt"], [], [])


class Conversation:
    """The model calls among some calls, oldest first, and what they used. `partial` says that there are more."""

    def __init__(self, stories: list[Story], *, partial: bool = False) -> None:
        self.partial = partial
        self.turns: dict[str, Turn] = {}
        turn = None
        for story in stories:
            if story.call.tool == TEXT:
                turn = self.turns[story.call.call_id] = Turn(story, turn)
        answered = [each for each in self.turns.values() if each.reply]
        self.input_tokens = sum(each.usage["input_tokens"] for each in answered if each.usage)
        self.output_tokens = sum(each.usage["output_tokens"] for each in answered if each.usage)
        self.cost = sum((each.cost for each in answered if each.cost), Decimal(0))
        # A sum that lacks some replies must not pass for the whole.
        self.answered = len(answered)
        self.uncounted = sum(each.usage is None for each in answered)
        self.unpriced = sum(each.cost is None for each in answered)


async def read_conversation(bus: Bus, last: Story) -> Conversation:
    """The call, and those that it continues."""
    stories = [last]
    while (after := stories[-1].accepted and stories[-1].accepted.after) and len(stories) < MAX_TURNS:
        if not (earlier := await read_stories(bus, [after])):
            break
        stories += earlier
    return Conversation(stories[::-1], partial=bool(after))
