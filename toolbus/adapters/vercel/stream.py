"""The AI SDK's UI message stream, as its versions 6 and 7 both read it. A `null` in an optional field breaks them.

A stream is the difference between a turn and what a page has of it. So one writer serves a new turn, a reply that goes
on after an approval, a replay, and a stream that broke off.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from toolbus.adapters.vercel.drafts import Draft
from toolbus.adapters.vercel.history import Tracked, ours, seal_of, wrap
from toolbus.adapters.vercel.model import Words
from toolbus.adapters.vercel.reading import TurnView
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import UIMessage
from toolbus_bridge.streams import Emit
from toolbus_contracts.inputs import to_json

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}

Json = dict[str, Any]

# The id of a text or reasoning part: its place in the step, and how much of it earlier parts have shown.
_PART_ID = re.compile(r"([0-9]{1,6})-([0-9]{1,9})")
_OPEN = ("input-streaming", "input-available", "approval-requested", "approval-responded")


def reply_id(turn: str) -> str:
    return f"reply-{turn}"


def words_metadata(chat: Chat, words: Words) -> Json:
    """Only the whole response has the signatures that a provider wants back."""
    return (
        {"providerMetadata": {"toolbus": {"provider": wrap(chat, words.kind, words.provider)}}}
        if words.provider
        else {}
    )


def call_metadata(chat: Chat, tracked: Tracked) -> Json:
    known: Json = {"order": tracked.call.order}
    if tracked.call.address:
        known["address"] = tracked.call.address
    if tracked.exchange.provider:
        known["provider"] = wrap(chat, "call", tracked.exchange.provider)
    return {"toolbus": known}


def result_of(chat: Chat, tracked: Tracked) -> tuple[str, Json, Json]:
    """The state of a call's part, its result, and the metadata of that."""
    exchange, call = tracked.exchange, tracked.call
    # Anything else may yet change, and is read from the bus each time.
    sealed = {"seal": seal_of(chat, call.id, exchange.name, exchange.input, call.for_model)} if call.final else {}
    if call.error and call.finished:
        return "output-error", {"errorText": to_json(call.for_model).decode()}, {"toolbus": sealed}
    return "output-available", {"output": call.for_model}, {"toolbus": sealed}


def has_result(view: TurnView, tracked: Tracked) -> bool:
    """It has an outcome, or the model is told that the work goes on."""
    in_last_step = any(tracked is other for other in view.steps[-1].calls)
    waited_for = in_last_step and not (view.run.finished or view.writing or view.asks_the_user)
    return tracked.call.finished or not (tracked.call.asks_the_user or waited_for)


@dataclass
class _Shown:
    kind: str
    text: str
    # While the part is open in this stream.
    id: str | None = None
    ended: bool = False


class Writer:
    """A tool part's `toolCallId`, and its approval's id, is the call's id on the bus."""

    def __init__(self, emit: Emit, chat: Chat, reply: UIMessage | None, received: Iterable[Json] = ()) -> None:
        self._emit, self._chat = emit, chat
        self._reply_id = reply.id if reply else ""
        # What the page has: its steps, the words of the last one by place, and how far each tool part is.
        self._started = self._in_step = False
        self._steps = 0
        self._words: dict[int, _Shown] = {}
        self._calls: dict[str, str] = {}
        self._provisional: dict[str, Any] = {}
        for part in reply.parts if reply else ():
            self._note_part(part)
        for chunk in received:
            self._note_chunk(chunk)

    async def show(self, view: TurnView, draft: Draft | None) -> bool:
        """Send what the page lacks. Returns true when the stream has ended."""
        await self.start(view.input.turn)
        for number, step in enumerate(view.steps, view.input.first):
            if number >= self._steps and (step.words or step.calls):
                await self._start_step()
            if number == self._steps - 1:
                await self._show_words(step.words, whole=True)
            for tracked in step.calls:
                if tracked.call.id not in self._calls:
                    await self._announce(tracked)
            for tracked in step.calls:
                await self._show_call(view, tracked)
        if draft and draft.words:
            if view.input.first + len(view.steps) >= self._steps:
                await self._start_step()
            await self._show_words(draft.words, whole=False)
        await self._end_others(view)
        if view.run.finished or view.asks_the_user:
            await self._end(view)
            return True
        return False

    async def start(self, turn: str) -> None:
        if not self._started:
            await self._send("start", messageId=self._reply_id or reply_id(turn))

    async def reject(self, part_id: str, error: BridgeError) -> None:
        told = {"status": "failed", "error": {"code": error.code, "message": error.message}}
        await self._send("tool-output-error", toolCallId=part_id, errorText=to_json(told).decode())

    async def fail(self, error: BridgeError) -> None:
        await self._send("error", errorText=to_json({"code": error.code, "message": error.message}).decode())
        await self._emit(b"[DONE]")

    async def _end(self, view: TurnView) -> None:
        await self._withdraw(0)
        if self._in_step:
            await self._send("finish-step")
        if error := view.error:
            return await self.fail(error)
        await self._send("finish", finishReason=(view.run.output or "other") if view.run.finished else "tool-calls")
        await self._emit(b"[DONE]")

    async def _start_step(self) -> None:
        if self._in_step:
            await self._send("finish-step")
        await self._send("start-step")

    async def _show_words(self, parts: Sequence[Words], *, whole: bool) -> None:
        for place, words in enumerate(parts):
            shown = self._words.get(place)
            same_kind = shown is not None and shown.kind == words.kind
            if shown and same_kind and not whole and shown.text.startswith(words.text):
                continue
            goes_on = shown is not None and same_kind and words.text.startswith(shown.text)
            if shown and goes_on and shown.text == words.text and not shown.id and (shown.ended or not words.provider):
                continue
            if shown and not goes_on:
                await self._withdraw(place)
            if not (shown and goes_on and shown.id):
                # A part from an earlier stream cannot be added to. A signature holds only for the whole of its text.
                offset = len(shown.text) if shown and goes_on and words.kind == "text" else 0
                id = f"{place}-{offset}"
                placed = {"providerMetadata": {"toolbus": {"part": id}}} if shown and not shown.id else {}
                await self._send(f"{words.kind}-start", id=id, **placed)
            shown = self._words[place]
            if delta := words.text[len(shown.text) :]:
                await self._send(f"{words.kind}-delta", id=shown.id, delta=delta)
            if whole:
                await self._send(f"{words.kind}-end", id=shown.id, **words_metadata(self._chat, words))
        if whole:
            await self._withdraw(len(parts))

    async def _withdraw(self, first: int) -> None:
        """These words are of a response that was never stored. Version 6 has no way to take them back."""
        for place, shown in list(self._words.items()):
            if place >= first and shown.id:
                await self._send(f"{shown.kind}-end", id=shown.id, providerMetadata={"toolbus": {"withdrawn": True}})

    async def _announce(self, tracked: Tracked) -> None:
        await self._send(
            "tool-input-available",
            toolCallId=tracked.call.id,
            toolName=tracked.exchange.name,
            input=tracked.exchange.input,
            dynamic=True,
            providerMetadata=call_metadata(self._chat, tracked),
        )

    async def _show_call(self, view: TurnView, tracked: Tracked) -> None:
        call, shown = tracked.call, self._calls[tracked.call.id]
        if shown == "final":
            return
        if has_result(view, tracked):
            await self._conclude(tracked)
        elif call.asks_the_user and shown != "approval-requested":
            await self._send("tool-approval-request", toolCallId=call.id, approvalId=call.id)

    async def _conclude(self, tracked: Tracked) -> None:
        call = tracked.call
        if self._calls[call.id] == "denied" and call.error and call.error.code == "approval-denied":
            await self._send("tool-output-denied", toolCallId=call.id)
        elif call.final or self._provisional.get(call.id) != call.for_model:
            self._provisional[call.id] = call.for_model
            state, result, metadata = result_of(self._chat, tracked)
            await self._send(f"tool-{state}", toolCallId=call.id, dynamic=True, providerMetadata=metadata, **result)

    async def _end_others(self, view: TurnView) -> None:
        """A part must always get a result: the client posts again without end for an approved call that has none."""
        known = {call.id for call in view.calls}
        for id in [id for id, shown in self._calls.items() if id not in known and shown not in ("final", "told")]:
            if call := await self._chat.find(id):
                await self._conclude(Tracked.of(call, await self._chat.input(call)))
            else:
                await self.reject(id, BridgeError("call-not-found"))

    async def _send(self, type: str, **fields: Any) -> None:
        chunk = {"type": type, **fields}
        self._note_chunk(chunk)
        await self._emit(chunk)

    def _note_part(self, part: Json) -> None:
        kind, id, state = part.get("type"), part.get("toolCallId"), part.get("state")
        if kind == "step-start" or not self._steps:
            self._steps, self._words = self._steps + 1, {}
        if kind in ("text", "reasoning") and not (known := ours(part, "providerMetadata")).get("withdrawn"):
            shown = self._note_start(kind, str(known.get("part", f"{len(self._words)}-0")))
            shown.text, shown.id, shown.ended = shown.text + str(part.get("text")), None, state != "streaming"
        elif isinstance(id, str) and state in _OPEN:
            denied = isinstance(approval := part.get("approval"), dict) and approval.get("approved") is False
            self._calls[id] = "denied" if denied else state
        elif isinstance(id, str):
            sealed = state == "output-denied" or ours(part, "resultProviderMetadata").get("seal")
            self._calls[id] = "final" if sealed else "told"

    def _note_start(self, kind: str, id: str) -> _Shown:
        found = _PART_ID.fullmatch(id)
        place, offset = map(int, found.groups()) if found else (0, 0)
        before = self._words.get(place)
        self._words[place] = _Shown(kind, before.text[:offset] if before else "", id)
        return self._words[place]

    def _note_chunk(self, chunk: Json) -> None:
        type, id, call_id = str(chunk.get("type")), str(chunk.get("id")), str(chunk.get("toolCallId"))
        kind, _, event = type.partition("-")
        if type == "start":
            self._started = True
        elif type == "start-step":
            self._steps, self._words, self._in_step = self._steps + 1, {}, True
        elif type == "finish-step":
            self._in_step = False
        elif type in ("tool-input-available", "tool-approval-request"):
            self._calls[call_id] = "input-available" if type == "tool-input-available" else "approval-requested"
        elif kind == "tool":
            provisional = "providerMetadata" in chunk and not ours(chunk, "providerMetadata").get("seal")
            self._calls[call_id] = "told" if provisional else "final"
        elif event == "start":
            self._note_start(kind, id)
        elif (found := _PART_ID.fullmatch(id)) and (shown := self._words.get(int(found[1]))):
            if event == "delta":
                shown.text += str(chunk.get("delta"))
            elif ours(chunk, "providerMetadata").get("withdrawn"):
                del self._words[int(found[1])]
            else:
                shown.id, shown.ended = None, True
