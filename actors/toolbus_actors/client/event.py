"""An event as subscribers get it."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from toolbus_actors.client.result import Result
from toolbus_contracts.events import CallEvent


class Event:
    """One step of a call. It holds no input or output; `data` is what a tool sent as progress."""

    def __init__(
        self,
        sent: CallEvent,
        fetch_result: Callable[[], Awaitable[Result]],
        fetch_input: Callable[[], Awaitable[dict[str, Any]]],
    ) -> None:
        self.id = sent.id
        """The same for each delivery of this event."""
        self.cursor = sent.id
        """Pass it as `after=` to resume."""
        self.type = sent.event
        """Such as "call.succeeded"."""
        self.at = sent.at
        self.call_id = sent.call_id
        self.app = sent.app
        self.principal = sent.principal
        self.session = sent.session
        self.tool = sent.tool
        self.key = sent.key
        self.parent = sent.parent
        """The id of the flow that made the call, or None."""
        self.code = sent.code
        """The code of the error, if the call failed or was refused. `message` goes with it."""
        self.message = sent.message
        self.data: Any = msgspec.json.decode(sent.data)
        self.artifact = sent.artifact
        """The id of the file, for `artifact.created`."""
        self._fetch_result, self._fetch_input = fetch_result, fetch_input

    async def result(self) -> Result:
        """The call's result as it stands now."""
        return await self._fetch_result()

    async def input(self) -> dict[str, Any]:
        """The input that the call's tool gets. Raises CallNotFound for a refusal, whose input is not kept."""
        return await self._fetch_input()

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value is not None and name[0] != "_"}
        return f"Event({', '.join(f'{name}={value!r}' for name, value in shown.items())})"
