"""What the bus keeps of a turn: the inputs and outputs of its own tools, and an artifact for what is large.

Nothing is kept anywhere else, so a turn is pruned and erased as any call is.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import msgspec

from toolbus.adapters.vercel.model import Asked, Exchange, Question, Response, Step, Words
from toolbus_actors.client.scope import ToolCall
from toolbus_actors.client.session import Session
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Call, Manifest
from toolbus_contracts.artifacts import ArtifactInUse, ArtifactQuotaExceeded
from toolbus_contracts.inputs import to_json, whole_json_text

# A page that loads reads the input of each turn, so inputs are kept small.
_INLINE_BYTES = 8 * 1024
# Each turn stores the history again. A larger file stands in it as the id of an artifact, which the turns share.
_INLINE_FILE_CHARS = 64 * 1024
_FILE_TYPE = "text/uri-list"
_RECENT_ARTIFACTS = 1000


class StoredStep(msgspec.Struct, frozen=True):
    """The ids of the two calls that hold a step: the model's response, and what came of its tool calls."""

    response: str
    calls: str | None = None


class TurnInput(msgspec.Struct, frozen=True, kw_only=True):
    """`question` and `history` come from `store`."""

    turn: str
    question: str
    history: str
    # The artifacts that `history` names. They are kept as long as this call is.
    files: list[str] = []
    manifest: Manifest | None = None
    # How many of the reply's steps `history` holds, because the bus does not have them.
    first: int = 0
    # The steps that it takes over from the run before.
    kept: list[StoredStep] = []
    # From `store`: the outputs that `kept` names, by id. Their calls are pruned with the run that made them.
    outputs: str = "{}"


class StoredResponse(msgspec.Struct, frozen=True):
    words: list[Words]
    # Each call's input is the JSON text that the model wrote.
    calls: list[dict[str, Any]]
    # For each part in the model's order, whether it is a call.
    order: list[bool]
    finish_reason: Literal["stop", "length", "content-filter"]

    @classmethod
    def of(cls, response: Response) -> "StoredResponse":
        calls = [
            {"call": replace(part.call, input=_as_text(part.call.input)), "provider": part.provider}
            for part in response.parts
            if isinstance(part, Asked)
        ]
        words = [part for part in response.parts if isinstance(part, Words)]
        return cls(words, calls, [isinstance(part, Asked) for part in response.parts], response.finish_reason)

    @property
    def asked(self) -> list[Asked]:
        return [Asked(ToolCall(**each["call"]), each["provider"]) for each in self.calls]


class StoredCall(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    # The JSON text of the input that was accepted, if that is not what the model sent.
    input: str | None = None
    # How it ended, if there may be no record to read: it was refused, or is older than this run.
    ended: Call | None = None


def _as_text(input: Any) -> str:
    data = whole_json_text(input) if isinstance(input, str | bytes) else to_json(input or {})
    return data.decode(errors="replace")


def session_of(chat: Chat, *tools: str) -> Session:
    return chat.services.bus.session(chat.id, principal=chat.principal, tools=tools, claims=chat.claims)


async def store(chat: Chat, value: list[Any] | dict[str, Any]) -> str:
    """The value's JSON text, or the id of an artifact that holds it."""
    data = to_json(value)
    if len(data) <= _INLINE_BYTES:
        return data.decode()
    return await _put(chat, data, "application/json")


async def _put(chat: Chat, data: bytes, media_type: str) -> str:
    try:
        return (await session_of(chat).artifacts.put(data, media_type)).id
    except ArtifactQuotaExceeded as error:
        raise BridgeError("too-large", "There is no room to store this chat.") from error


async def store_files(chat: Chat, history: list[Question | Step]) -> list[str]:
    """Put ids in the place of the history's large files, and return them. A file that is stored is not stored again."""
    lists = [item.files for item in history if isinstance(item, Question)]
    large = [(files, place) for files in lists for place, url in enumerate(files) if len(url) > _INLINE_FILE_CHARS]
    if not large:
        return []
    ids = {each.sha256: each.id for each in await session_of(chat).artifacts.list(limit=_RECENT_ARTIFACTS)}
    for files, place in large:
        data = files[place].encode(errors="replace")
        if (digest := hashlib.sha256(data).hexdigest()) not in ids:
            ids[digest] = await _put(chat, data, _FILE_TYPE)
        files[place] = ids[digest]
    return list(dict.fromkeys(files[place] for files, place in large))


async def discard(chat: Chat, input: TurnInput) -> None:
    """Remove what was stored for a turn that did not start, unless another turn has it too."""
    for stored in (input.question, input.history, input.outputs, *input.files):
        if not _is_inline(stored):
            with suppress(ArtifactInUse):
                await session_of(chat).artifacts.delete(stored)


def _is_inline(stored: str) -> bool:
    return stored.startswith(("[", "{"))


async def load(chat: Chat, stored: str) -> Any:
    return msgspec.json.decode(stored if _is_inline(stored) else await session_of(chat).artifacts.get(stored))


async def load_history(chat: Chat, stored: str) -> list[Question | Step]:
    async def url_of(file: str) -> str:
        return file if file.startswith("data:") else (await session_of(chat).artifacts.get(file)).decode()

    return [
        Question(item["text"], [await url_of(file) for file in item["files"]])
        if isinstance(item, dict)
        else [Words(**part) if "text" in part else Exchange(**part) for part in item]
        for item in await load(chat, stored)
    ]
