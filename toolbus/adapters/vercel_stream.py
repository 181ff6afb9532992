"""The AI SDK's UI message stream, as its versions 6 and 7 both read it. A `null` in an optional field breaks them."""

import itertools
from collections.abc import Sequence
from typing import Any

from pydantic_ai.messages import (
    ModelResponsePart,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
)

from toolbus.adapters.vercel_history import Exchange, seal_of, wrap
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Call
from toolbus_bridge.streams import Emit
from toolbus_contracts.inputs import to_json

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


class Writer:
    """A tool part's `toolCallId`, and its approval's id, is the call's id on the bus."""

    def __init__(self, emit: Emit, chat: Chat) -> None:
        self._emit = emit
        self._chat = chat
        self._ids = itertools.count()
        # By a part's index in the model's response: its kind and its id in the stream.
        self._open: dict[int, tuple[str, str]] = {}

    async def start(self, message_id: str) -> None:
        await self._send("start", messageId=message_id)

    async def start_step(self) -> None:
        await self._send("start-step")

    async def finish_step(self) -> None:
        await self._send("finish-step")

    async def finish(self, reason: str) -> None:
        await self._send("finish", finishReason=reason)
        await self._emit(b"[DONE]")

    async def fail(self, error: BridgeError) -> None:
        await self._send("error", errorText=to_json({"code": error.code, "message": error.message}).decode())
        await self._emit(b"[DONE]")

    async def relay(self, event: ModelResponseStreamEvent) -> None:
        """Pass on the model's words. Its tool calls are announced only once the bus has them."""
        text = None
        if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart | ThinkingPart):
            kind, id = "text" if isinstance(event.part, TextPart) else "reasoning", f"part-{next(self._ids)}"
            if event.index in self._open:
                await self._end(event.index, None)
            self._open[event.index] = (kind, id)
            await self._send(f"{kind}-start", id=id)
            text = event.part.content
        elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta | ThinkingPartDelta):
            text = event.delta.content_delta
        if text and isinstance(event, PartStartEvent | PartDeltaEvent) and event.index in self._open:
            kind, id = self._open[event.index]
            await self._send(f"{kind}-delta", id=id, delta=text)

    async def end_parts(self, parts: Sequence[ModelResponsePart]) -> None:
        """Only the whole response has the signatures that a provider wants back."""
        written = [part for part in parts if isinstance(part, TextPart | ThinkingPart)]
        matched = written if len(written) == len(self._open) else []
        for index, part in itertools.zip_longest(sorted(self._open), matched):
            await self._end(index, part)

    async def announce(self, exchange: Exchange) -> None:
        call = exchange.call
        assert call is not None
        ours: dict[str, Any] = {"order": call.order}
        if call.address:
            ours["address"] = call.address
        if exchange.provider:
            ours["provider"] = wrap(self._chat, {"kind": "ToolCallPart", **exchange.provider})
        await self._send(
            "tool-input-available",
            toolCallId=call.id,
            toolName=exchange.name,
            input=exchange.input,
            dynamic=True,
            providerMetadata={"toolbus": ours},
        )

    async def ask(self, call: Call) -> None:
        await self._send("tool-approval-request", toolCallId=call.id, approvalId=call.id)

    async def conclude(self, exchange: Exchange, call: Call) -> None:
        """A part must always get a result: the client posts again without end for an approved call that has none."""
        if exchange.denied_by_user and call.error and call.error.code == "approval-denied":
            await self._send("tool-output-denied", toolCallId=call.id)
            return
        fields: dict[str, Any] = {"toolCallId": call.id, "dynamic": True}
        # Anything else may yet change, and is read from the bus each time.
        if call.finished and call.state != "unknown":
            seal = seal_of(self._chat, call.id, exchange.name, exchange.input, call.for_model)
            fields["providerMetadata"] = {"toolbus": {"seal": seal}}
        if call.error:
            await self._send("tool-output-error", errorText=to_json(call.for_model).decode(), **fields)
        else:
            await self._send("tool-output-available", output=call.for_model, **fields)

    async def reject(self, part_id: str, error: BridgeError) -> None:
        told = {"status": "failed", "error": {"code": error.code, "message": error.message}}
        await self._send("tool-output-error", toolCallId=part_id, errorText=to_json(told).decode())

    async def _end(self, index: int, part: TextPart | ThinkingPart | None) -> None:
        kind, id = self._open.pop(index)
        fields = {name: getattr(part, name, None) for name in ("id", "signature", "provider_name", "provider_details")}
        if any(fields.values()):
            wrapped = wrap(self._chat, {"kind": type(part).__name__, **fields})
            await self._send(f"{kind}-end", id=id, providerMetadata={"toolbus": {"provider": wrapped}})
        else:
            await self._send(f"{kind}-end", id=id)

    async def _send(self, type: str, **fields: Any) -> None:
        await self._emit({"type": type, **fields})
