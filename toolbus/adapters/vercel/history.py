"""Reading a transcript that a browser posted.

Its text is taken as it stands. A tool call counts only if it bears the server's seal, or the bus knows it as this
chat's; the bus then gives its name, input and result. Everything else, system messages included, is left out.
"""

import hmac
import json
from dataclasses import dataclass, field
from typing import Any, Self

from toolbus.adapters.vercel.model import Exchange, Kind, Question, Step, Words
from toolbus_bridge.chat import Chat
from toolbus_bridge.messages import Call, UIMessage
from toolbus_contracts.inputs import to_json
from toolbus_contracts.subjects import NAME

# Of calls without a seal, which cost a read of the bus each.
_MAX_LOOKUPS = 512
_OPEN = ("input-streaming", "input-available", "approval-requested", "approval-responded")


def _as_javascript_has_it(value: Any) -> bytes:
    """One spelling for a value, whose numbers may have been rounded to doubles in a browser."""
    return json.dumps(json.loads(to_json(value), parse_int=float), sort_keys=True).encode()


def same_json(one: Any, other: Any) -> bool:
    return _as_javascript_has_it(one) == _as_javascript_has_it(other)


def seal_of(chat: Chat, call_id: str, name: object, input: object, result: object) -> str:
    return chat.seal(_as_javascript_has_it(["call", call_id, name, input, result]))


def wrap(chat: Chat, kind: str, provider: dict[str, Any]) -> str:
    """A provider's fields for a part of this kind, in a form that a browser cannot change."""
    text = to_json(provider)
    return f"{chat.seal(kind.encode() + text)}.{text.decode()}"


def _unwrap(chat: Chat, kind: str, wrapped: object) -> dict[str, Any]:
    seal, _, text = str(wrapped).partition(".")
    return json.loads(text) if hmac.compare_digest(seal.encode(), chat.seal((kind + text).encode()).encode()) else {}


@dataclass
class Tracked:
    """An exchange, with its call on the bus."""

    exchange: Exchange
    call: Call

    @classmethod
    def of(cls, call: Call, input: dict[str, Any] | None, provider: dict[str, Any] | None = None) -> Self:
        # A provider refuses a history with a name that no tool could have.
        name = call.name if NAME.fullmatch(call.name) else "unknown_tool"
        return cls(Exchange(name, input or {}, call.for_model, provider or {}), call)

    def update(self, call: Call) -> None:
        self.call, self.exchange.result = call, call.for_model


@dataclass
class OpenPart:
    """A tool part that has no result in the browser. `tracked` is None if the server does not know its call."""

    id: str
    input: Any
    # The user's answer, if the part has one.
    approval: dict[str, Any] | None
    tracked: Tracked | None


@dataclass
class PostedReply:
    steps: list[Step] = field(default_factory=list)
    open: list[OpenPart] = field(default_factory=list)


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def ours(part: dict[str, Any], metadata: str) -> dict[str, Any]:
    return _table(_table(part.get(metadata)).get("toolbus"))


class Reader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._lookups = _MAX_LOOKUPS

    async def history(self, messages: list[UIMessage]) -> list[Question | Step]:
        history: list[Question | Step] = []
        # Newest first, so that it is the oldest calls that go without when the lookups are used up.
        for message in reversed(messages):
            if message.role == "user":
                history.append(question_of(message))
            else:
                history += filter(None, reversed((await self.reply(message)).steps))
        while not isinstance(history[-1], Question):
            history.pop()
        return history[::-1]

    async def reply(self, message: UIMessage) -> PostedReply:
        reply = PostedReply()
        for part in message.parts:
            kind, id = str(part.get("type")), part.get("toolCallId")
            if kind == "step-start" or not reply.steps:
                reply.steps.append([])
            read: Words | Exchange | None = None
            if kind in ("text", "reasoning") and not ours(part, "providerMetadata").get("withdrawn"):
                read = self._words(part, "text" if kind == "text" else "reasoning")
            elif (kind == "dynamic-tool" or kind.startswith("tool-")) and isinstance(id, str):
                read = await self._exchange(id, part, reply)
            if read:
                reply.steps[-1].append(read)
        return reply

    def _words(self, part: dict[str, Any], kind: Kind) -> Words | None:
        text, provider = part.get("text"), _unwrap(self._chat, kind, ours(part, "providerMetadata").get("provider"))
        return Words(text, kind, provider) if isinstance(text, str) and (text if kind == "text" else provider) else None

    async def _exchange(self, id: str, part: dict[str, Any], reply: PostedReply) -> Exchange | None:
        provider = _unwrap(self._chat, "call", ours(part, "callProviderMetadata").get("provider"))
        state = part.get("state")
        if state not in _OPEN and (sealed := self._sealed(id, part)):
            sealed.provider = provider
            return sealed
        self._lookups -= 1
        call = await self._chat.find(id) if self._lookups >= 0 else None
        tracked = Tracked.of(call, await self._chat.input(call), provider) if call else None
        if state in _OPEN:
            approval = _table(part.get("approval")) if state == "approval-responded" else None
            reply.open.append(OpenPart(id, part.get("input"), approval, tracked))
        return tracked.exchange if tracked else None

    def _sealed(self, id: str, part: dict[str, Any]) -> Exchange | None:
        name, input, seal = part.get("toolName"), part.get("input"), ours(part, "resultProviderMetadata").get("seal")
        try:
            failed = part.get("state") == "output-error"
            result = json.loads(str(part.get("errorText"))) if failed else part.get("output")
            expected = seal_of(self._chat, id, name, input, result)
        except (ValueError, RecursionError):
            return None
        genuine = hmac.compare_digest(str(seal).encode(), expected.encode())
        return Exchange(str(name), _table(input), result) if genuine else None


def question_of(message: UIMessage) -> Question:
    texts = [str(part.get("text") or "") for part in message.parts if part.get("type") == "text"]
    urls = [str(part.get("url")) for part in message.parts if part.get("type") == "file"]
    # Any other address would have the server, or its provider, fetch what a browser names.
    return Question("\n".join(texts), [url for url in urls if url.startswith("data:")])
