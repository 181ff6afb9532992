"""A Python client for a bridge's HTTP API: what a page can do, for scripts, tests and backends without NATS."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote

import anyio
import httpx
import msgspec

from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import (
    Answer,
    Approval,
    Call,
    Claim,
    Denial,
    Ending,
    Heartbeat,
    Job,
    Manifest,
    ModelTool,
    NewCall,
    Orders,
    Problem,
    Reply,
    Stop,
    Stopped,
    ToolList,
    TurnList,
    TurnState,
)
from toolbus_contracts.inputs import to_json

T = TypeVar("T")

TokenSource = str | Callable[[], str | Awaitable[str]]
ManifestLike = Manifest | Mapping[str, Any]

_RECONNECT_AFTER = 0.5


class Update(NamedTuple):
    """`cursor` resumes the stream after this update. It is None for the calls that a new stream starts with."""

    call: Call
    cursor: str | None


class BridgeClient:
    """`token` may be a function, which is asked for each request. A refusal raises BridgeError."""

    def __init__(self, url: str, token: TokenSource, *, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self._token = token
        self._http = httpx.AsyncClient(base_url=url, timeout=90, transport=transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def tools(self, manifest: ManifestLike) -> list[ModelTool]:
        """The tools that a manifest gives a model."""
        return (await self._ask("POST", "v1/tools", ToolList, manifest)).tools

    async def call(
        self,
        name: str,
        input: dict[str, Any] | str | None = None,
        *,
        turn: str,
        step: int,
        position: int = 0,
        tool_call_id: str = "",
        manifest: ManifestLike | None = None,
    ) -> Call:
        """Needs a token with `may_call`. Returns at an outcome or a wait for approval, or after 25 seconds."""
        new = NewCall(name=name, input=input or {}, turn=turn, step=step, position=position, tool_call_id=tool_call_id)
        return await self._ask("POST", "v1/calls", Call, msgspec.structs.asdict(new) | {"manifest": manifest})

    async def get(self, call_id: str) -> Call:
        """Where a call stands."""
        return await self._ask("GET", _path(call_id), Call)

    async def approve(self, call_id: str, *, input: dict[str, Any] | None = None) -> Call:
        """Approve as the end user, perhaps with a changed input. The id may be one from a flow's `waiting_for`."""
        return await self._ask("POST", f"{_path(call_id)}/approve", Call, Approval(input=input))

    async def deny(self, call_id: str, *, message: str = "") -> Call:
        """Deny as the end user. The model is told `message`."""
        return await self._ask("POST", f"{_path(call_id)}/deny", Call, Denial(message=message))

    async def reply(self, question_id: str, value: Any) -> Call:
        """Answer a question in a flow's `waiting_for`. Returns the flow."""
        return await self._ask("POST", f"{_path(question_id)}/reply", Call, Reply(value=value))

    async def cancel(self, call_id: str) -> Call:
        """Cancel a call, as far as that is safe."""
        return await self._ask("POST", f"{_path(call_id)}/cancel", Call)

    async def turns(self) -> list[TurnState]:
        """The latest turns of the chat endpoint, oldest first."""
        return (await self._ask("GET", "v1/turns", TurnList)).turns

    async def stop(self, turn: str) -> list[Call]:
        """End a turn. Returns the calls that were still unfinished, as they now stand."""
        return (await self._ask("POST", "v1/stop", Stopped, Stop(turn=turn))).calls

    async def claim(self, call_id: str, claim: str) -> Job:
        """Take a call that runs in the browser, as a tab does. `claim` is a random text for this try."""
        return await self._ask("POST", f"{_path(call_id)}/claim", Job, Claim(claim=claim))

    async def heartbeat(self, claims: dict[str, str]) -> list[str]:
        """Keep claims, given by call id. Returns the calls to stop."""
        return (await self._ask("POST", "v1/heartbeat", Orders, Heartbeat(claims=claims))).stop

    async def answer(self, call_id: str, claim: str, ending: Ending) -> Call:
        """Say how a claimed call ended."""
        return await self._ask("POST", f"{_path(call_id)}/answer", Call, Answer(claim=claim, ending=ending))

    async def events(self, after: str | None = None) -> AsyncIterator[Update]:
        """The chat's calls as they change, without end. It resumes by itself after a drop."""
        while True:
            headers = await self._headers() | ({"last-event-id": after} if after else {})
            try:
                async with self._http.stream("GET", "v1/events", headers=headers) as response:
                    if response.is_success:
                        async for fields in _events(response):
                            after = fields.get("id", after)
                            if fields.get("event") == "call":
                                yield Update(msgspec.json.decode(fields["data"], type=Call), fields.get("id"))
                    elif response.status_code < 500 and response.status_code != 429:
                        await response.aread()
                        _raise(response)
            except httpx.TransportError:
                pass
            await anyio.sleep(_RECONNECT_AFTER)

    async def _headers(self) -> dict[str, str]:
        token = self._token() if callable(self._token) else self._token
        return {"authorization": f"Bearer {await token if inspect.isawaitable(token) else token}"}

    async def _ask(self, method: str, path: str, shape: type[T], body: object = None) -> T:
        headers = await self._headers() | {"content-type": "application/json"}
        content = None if body is None else to_json(body)
        response = await self._http.request(method, path, content=content, headers=headers)
        if not response.is_success:
            _raise(response)
        return msgspec.json.decode(response.content, type=shape)


def _path(call_id: str) -> str:
    return f"v1/calls/{quote(call_id, safe='')}"


def _raise(response: httpx.Response) -> None:
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
    except msgspec.DecodeError:
        raise BridgeError("internal-error", f"Something other than a bridge answered {response.status_code}.") from None
    raise BridgeError(problem.code, problem.message)


async def _events(response: httpx.Response) -> AsyncIterator[dict[str, str]]:
    # httpx's own line reader also breaks at U+2028, which JSON leaves as it is.
    unread = ""
    async for text in response.aiter_text():
        *blocks, unread = (unread + text).split("\n\n")
        for block in blocks:
            yield dict(line.partition(": ")[::2] for line in block.split("\n"))
