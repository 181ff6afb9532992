"""What a bridge asks of the endpoint that runs its chats. `VercelChat` is one."""

from collections.abc import Callable, Sequence
from typing import Protocol

from toolbus_actors.client.event import Event
from toolbus_actors.worker.context import Context
from toolbus_actors.worker.worker import Worker
from toolbus_bridge.chat import Chat
from toolbus_bridge.messages import ChatRequest, Received, TurnState
from toolbus_bridge.streams import Emit, EventStream


class TurnFeed(Protocol):
    """Tells one event stream of its chat's turns."""

    def hear(self, event: Event) -> None:
        """Gets each event of the chat."""

    async def run(self, emit: Emit) -> None:
        """Runs until it is cancelled."""


class ChatEndpoint(Protocol):
    """Each method that answers a request may raise BridgeError."""

    def add_tools(self, worker: Worker, chat_of: Callable[[Context], Chat]) -> None:
        """Put the tools that run turns on the bridge's worker."""

    async def post(self, chat: Chat, request: ChatRequest) -> EventStream:
        """Start the turn of a transcript's last question, unless it has been started, and stream its reply."""

    async def resume(self, chat: Chat) -> EventStream | None:
        """Stream the latest turn's reply from its start. None if the chat has no turn."""

    async def rest(self, chat: Chat, received: Received) -> EventStream:
        """Go on with a stream that broke off."""

    async def stop(self, chat: Chat, turn: str) -> None:
        """End a turn, if it is running."""

    async def wake(self, chat: Chat) -> None:
        """The user has answered for a parked call, which a turn may be waiting for."""

    async def turns(self, chat: Chat) -> list[TurnState]:
        """The latest turns, oldest first."""

    def feed(self, chat: Chat, known: Sequence[str]) -> TurnFeed:
        """`known` holds the newest run that the page has, and then those that are not final there."""
