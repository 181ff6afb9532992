"""Turning a transcript that a browser posted into model messages.

Its text is taken as it stands. A tool call counts only if it bears the server's seal, or the bus knows it as this
chat's; the bus then gives its name, input and result. Everything else, system messages included, is left out.
"""

import hmac
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from toolbus_bridge.chat import Chat
from toolbus_bridge.messages import Call, UIMessage
from toolbus_contracts.inputs import to_json
from toolbus_contracts.subjects import NAME

# Of calls without a seal, which cost a read of the bus each.
_MAX_LOOKUPS = 512
_OPEN = ("input-streaming", "input-available", "approval-requested", "approval-responded")


def _as_javascript_has_it(value: Any) -> bytes:
    """One spelling for a value, whose numbers may have been rounded to doubles in a browser."""
    doubles = json.loads(to_json(value), parse_int=lambda text: float(text) + 0.0)
    return json.dumps(doubles, sort_keys=True).encode()


def same_json(one: Any, other: Any) -> bool:
    return _as_javascript_has_it(one) == _as_javascript_has_it(other)


def seal_of(chat: Chat, call_id: str, name: object, input: object, result: object) -> str:
    return chat.seal(_as_javascript_has_it(["call", call_id, name, input, result]))


def wrap(chat: Chat, fields: dict[str, Any]) -> str:
    """What a provider wants back with a part, such as a signature, in a form that a browser cannot change."""
    text = to_json({name: value for name, value in fields.items() if value is not None})
    return f"{chat.seal(text)}.{text.decode()}"


def _unwrap(chat: Chat, wrapped: object) -> dict[str, Any]:
    seal, _, text = str(wrapped).partition(".")
    return json.loads(text) if hmac.compare_digest(seal.encode(), chat.seal(text.encode()).encode()) else {}


@dataclass
class Exchange:
    """A tool call and what the model is told of it. `call` is None where the seal made reading the bus needless."""

    name: str
    input: dict[str, Any]
    result: Any
    call: Call | None = None
    provider: dict[str, Any] = field(default_factory=dict)
    denied_by_user: bool = False

    @classmethod
    def of(cls, name: str, input: dict[str, Any], call: Call, part: ToolCallPart | None = None) -> Self:
        names = ("tool_call_id", "id", "provider_name", "provider_details")
        provider = {name: getattr(part, name) for name in names} if part else {}
        # A provider refuses a history with a name that no tool could have.
        return cls(name if NAME.fullmatch(name) else "unknown_tool", input, call.for_model, call, provider)

    def update(self, call: Call) -> None:
        self.call, self.result = call, call.for_model


@dataclass
class PostedCall:
    """A tool part as the browser has it. `exchange` is what the server knows of it."""

    id: str
    state: str
    input: Any
    approval: dict[str, Any]
    exchange: Exchange | None

    @property
    def open(self) -> bool:
        return self.state in _OPEN


@dataclass
class Step:
    """One response of the model."""

    parts: list[TextPart | ThinkingPart | Exchange] = field(default_factory=list)
    posted: list[PostedCall] = field(default_factory=list)

    @property
    def exchanges(self) -> list[Exchange]:
        return [part for part in self.parts if isinstance(part, Exchange)]


class History:
    def __init__(self) -> None:
        self._messages: list[ModelMessage] = []
        self._ids: set[str] = set()

    def add_question(self, content: list[UserContent]) -> None:
        only_text = content[0] if len(content) == 1 and isinstance(content[0], str) else None
        self._messages.append(ModelRequest([UserPromptPart(only_text or content or "(empty)")]))

    def add_step(self, step: Step) -> None:
        said: list[ModelResponsePart] = []
        results: list[ToolReturnPart] = []
        for part in step.parts:
            if isinstance(part, Exchange):
                id = self._unused(part.provider.get("tool_call_id"))
                said.append(ToolCallPart(part.name, part.input, **part.provider | {"tool_call_id": id}))
                results.append(ToolReturnPart(part.name, part.result, id))
            else:
                said.append(part)
        # Providers want a history to start with the user.
        if said and self._messages:
            self._messages += [ModelResponse(said), *([ModelRequest(results)] if results else [])]

    def messages(self, instructions: str | None) -> list[ModelMessage]:
        *earlier, last = self._messages
        assert isinstance(last, ModelRequest)
        return [*earlier, replace(last, instructions=instructions)]

    def _unused(self, id: str | None) -> str:
        number = len(self._ids)
        while not id or id in self._ids:
            id, number = f"toolbus_{number}", number + 1
        self._ids.add(id)
        return id


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _ours(part: dict[str, Any], metadata: str) -> dict[str, Any]:
    return _table(_table(part.get(metadata)).get("toolbus"))


class Reader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._lookups = _MAX_LOOKUPS

    async def history(self, messages: list[UIMessage]) -> History:
        # Newest first, so that it is the oldest calls that go without when the lookups are used up.
        read = [await self.steps(message) if message.role == "assistant" else [] for message in reversed(messages)]
        history = History()
        for message, steps in zip(messages, reversed(read), strict=True):
            if message.role == "user":
                history.add_question([content for part in message.parts if (content := _user_content(part))])
            for step in steps:
                history.add_step(step)
        return history

    async def steps(self, message: UIMessage) -> list[Step]:
        steps: list[Step] = []
        for part in message.parts:
            kind, text = str(part.get("type")), part.get("text")
            if kind == "step-start" or not steps:
                steps.append(Step())
            step = steps[-1]
            if kind == "text" and isinstance(text, str) and text:
                step.parts.append(TextPart(text, **self._provider_fields(part, "providerMetadata", TextPart)))
            elif kind == "reasoning" and isinstance(text, str):
                if fields := self._provider_fields(part, "providerMetadata", ThinkingPart):
                    step.parts.append(ThinkingPart(text, **fields))
            elif (kind == "dynamic-tool" or kind.startswith("tool-")) and isinstance(id := part.get("toolCallId"), str):
                state = str(part.get("state"))
                exchange = (state not in _OPEN and self._sealed(id, part)) or await self._looked_up(id)
                step.posted.append(PostedCall(id, state, part.get("input"), _table(part.get("approval")), exchange))
                if exchange:
                    exchange.provider = self._provider_fields(part, "callProviderMetadata", ToolCallPart)
                    step.parts.append(exchange)
        return steps

    def _provider_fields(self, part: dict[str, Any], metadata: str, kind: type) -> dict[str, Any]:
        fields = _unwrap(self._chat, _ours(part, metadata).get("provider"))
        return fields if fields.pop("kind", None) == kind.__name__ else {}

    def _sealed(self, id: str, part: dict[str, Any]) -> Exchange | None:
        name, input, result = part.get("toolName"), part.get("input"), part.get("output")
        if part.get("state") == "output-error":
            with suppress(ValueError, RecursionError):
                result = json.loads(str(part.get("errorText")))
        try:
            expected = seal_of(self._chat, id, name, input, result)
        except (ValueError, RecursionError):
            return None
        if hmac.compare_digest(str(_ours(part, "resultProviderMetadata").get("seal")).encode(), expected.encode()):
            return Exchange(str(name), _table(input), result)
        return None

    async def _looked_up(self, id: str) -> Exchange | None:
        self._lookups -= 1
        if self._lookups < 0 or (call := await self._chat.find(id)) is None:
            return None
        return Exchange.of(call.name, await self._chat.input(call) or {}, call)


def _user_content(part: dict[str, Any]) -> UserContent | None:
    if part.get("type") == "text" and isinstance(text := part.get("text"), str):
        return text
    # Any other address would have the server, or its provider, fetch what a browser names.
    if part.get("type") == "file" and (url := str(part.get("url"))).startswith("data:"):
        with suppress(ValueError):
            return BinaryContent.from_data_uri(url)
    return None
