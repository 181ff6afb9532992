"""The AI SDK's UI message stream, as its versions 6 and 7 both read it. A `null` in an optional field breaks them."""

import itertools
from collections.abc import Sequence
from typing import Any

from toolbus.adapters.vercel.history import Tracked, seal_of, wrap
from toolbus.adapters.vercel.model import Kind, Words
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
        self._open: dict[int, tuple[Kind, str]] = {}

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

    async def say(self, text: str, kind: Kind = "text", index: int = 0) -> None:
        if index not in self._open:
            self._open[index] = (kind, f"part-{next(self._ids)}")
            await self._send(f"{kind}-start", id=self._open[index][1])
        if text:
            kind, id = self._open[index]
            await self._send(f"{kind}-delta", id=id, delta=text)

    async def end_words(self, words: Sequence[Words]) -> None:
        """Only the whole response has the signatures that a provider wants back."""
        if not self._open:
            for index, part in enumerate(words):
                await self.say(part.text, part.kind, index)
        streamed = [self._open.pop(index) for index in sorted(self._open)]
        matches = [kind for kind, _ in streamed] == [part.kind for part in words]
        for place, (kind, id) in enumerate(streamed):
            provider = words[place].provider if matches else None
            kept = {"providerMetadata": {"toolbus": {"provider": wrap(self._chat, kind, provider)}}} if provider else {}
            await self._send(f"{kind}-end", id=id, **kept)

    async def announce(self, tracked: Tracked) -> None:
        """A call is announced only once the bus has it."""
        exchange, call = tracked.exchange, tracked.call
        ours: dict[str, Any] = {"order": call.order}
        if call.address:
            ours["address"] = call.address
        if exchange.provider:
            ours["provider"] = wrap(self._chat, "call", exchange.provider)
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

    async def conclude(self, tracked: Tracked) -> None:
        """A part must always get a result: the client posts again without end for an approved call that has none."""
        exchange, call = tracked.exchange, tracked.call
        if tracked.denied_by_user and call.error and call.error.code == "approval-denied":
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

    async def _send(self, type: str, **fields: Any) -> None:
        await self._emit({"type": type, **fields})
