"""What the chat endpoint asks of a model. `pydantic_ai.py` fits every pydantic-ai model to it."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from toolbus_actors.client.scope import ToolCall
from toolbus_bridge.messages import ModelTool

Kind = Literal["text", "reasoning"]


@dataclass(frozen=True)
class Question:
    """A user's message. Each file is a `data:` URL."""

    text: str
    files: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Words:
    """`provider` holds what the provider wants back with a part, such as a signature. A browser cannot change it."""

    text: str
    kind: Kind = "text"
    provider: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Asked:
    """A tool call that a model has just made."""

    call: ToolCall
    provider: dict[str, Any] = field(default_factory=dict)


@dataclass
class Exchange:
    """An earlier tool call, and all that the model may know of its result."""

    name: str
    input: dict[str, Any]
    result: Any
    provider: dict[str, Any] = field(default_factory=dict)


# One earlier response of the model.
Step = list[Words | Exchange]


@dataclass(frozen=True)
class Prompt:
    """`history` starts with a question, and ends with one or with a step that has calls."""

    history: list[Question | Step]
    tools: list[ModelTool]
    instructions: str | None


@dataclass(frozen=True)
class Response:
    """One whole response of a model: its words and its calls, in order."""

    parts: list[Words | Asked]
    finish_reason: Literal["stop", "length", "content-filter"] = "stop"


class Say(Protocol):
    """Streams a piece of the response's words. Pieces with the same `index` make one part."""

    async def __call__(self, text: str, kind: Kind = "text", index: int = 0) -> None: ...


@runtime_checkable
class ChatModel(Protocol):
    """A model of your own for `VercelChat`. It may be asked again for a response that was never stored."""

    async def respond(self, prompt: Prompt, say: Say) -> Response:
        """Words that were not streamed through `say` are sent when this returns."""
