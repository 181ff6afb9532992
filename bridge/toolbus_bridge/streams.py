"""Server-sent events."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio
from starlette.types import Receive, Send

from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.inputs import to_json

TURN_HEADER = "x-toolbus-turn"
RUN_HEADER = "x-toolbus-run"
KEEP_ALIVE_HEADER = "x-toolbus-keep-alive"

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-content-type-options": "nosniff",
    # Keeps nginx from holding events back.
    "x-accel-buffering": "no",
}
_SLOWEST_READER = 30


class Emit(Protocol):
    """Send one event. `data` becomes JSON, unless it is bytes."""

    async def __call__(self, data: Any, *, event: str = "", id: str = "") -> None: ...


@dataclass(frozen=True)
class EventStream:
    """A response that runs `produce` until it returns or the client leaves."""

    produce: Callable[[Emit], Awaitable[None]]
    headers: Mapping[str, str] = field(default_factory=dict)

    async def serve(self, receive: Receive, send: Send, longest_silence: float) -> None:
        named = {**_HEADERS, **self.headers, KEEP_ALIVE_HEADER: f"{longest_silence:g}"}
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

        async def write(body: bytes) -> None:
            with anyio.move_on_after(_SLOWEST_READER) as waiting:
                await send({"type": "http.response.body", "body": body, "more_body": True})
            if waiting.cancelled_caught:
                tasks.cancel_scope.cancel()

        async def emit(data: Any, *, event: str = "", id: str = "") -> None:
            head = "".join(f"{name}: {value}\n" for name, value in (("event", event), ("id", id)) if value)
            await write(b"%bdata: %b\n\n" % (head.encode(), data if isinstance(data, bytes) else to_json(data)))

        async def until_the_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async def keep_alive() -> None:
            while True:
                await anyio.sleep(longest_silence)
                await write(b":\n\n")

        try:
            async with task_group() as tasks:
                tasks.start_soon(until_the_client_leaves)
                tasks.start_soon(keep_alive)
                await self.produce(emit)
                tasks.cancel_scope.cancel()
        finally:
            await send({"type": "http.response.body", "body": b""})
