"""toolbus tools for the Anthropic Messages API."""

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

from toolbus.adapters.extras import require
from toolbus.adapters.provider import CUT_OFF, ProviderTools, as_data, offered_schema
from toolbus_actors.client.scope import ToolCall

if TYPE_CHECKING:
    from anthropic.types import Message, MessageParam, ToolParam

require("anthropic", extra="anthropic")

_FINISHED = ("tool_use", "end_turn", "pause_turn")


class MessagesTools(ProviderTools):
    """A session's tools for one turn, in the shapes of Anthropic's Messages API."""

    async def definitions(self) -> "list[ToolParam]":
        """The value for `tools=`."""
        return [
            {"name": spec.name, "description": spec.description, "input_schema": offered_schema(spec.input_schema)}
            for spec in await self.scope.definitions()
        ]

    async def run(
        self, message: "Message | Mapping[str, Any]", *, step: int | str, leave: Container[str] = ()
    ) -> "list[MessageParam]":
        """Run the message's tool calls, but for the tools in `leave`. Gives the user message that answers them, if any.

        `step` tells the turn's responses apart. The same message under the same step is a replay.
        """
        saved = as_data(message)
        blocks = saved["content"] if isinstance(saved["content"], list) else []
        # The SDK makes an object out of half an input, and that may well be valid.
        cut = None if saved.get("stop_reason", "tool_use") in _FINISHED or not blocks else blocks[-1]
        calls = [
            ToolCall(
                block["name"],
                CUT_OFF if block is cut else block.get("input"),
                block.get("id"),
                "anthropic",
                saved.get("model"),
            )
            for block in blocks
            if block["type"] == "tool_use"
        ]
        if not (answers := await self._answer(calls, step, leave)):
            return []
        return [
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": id, "content": text, "is_error": failed}
                    for id, text, failed in answers
                ],
            }
        ]
