"""A real bus for tests. The pytest plugin hands one out as the fixture `testbed`."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import anyio.to_thread
from msgspec import structs

from toolbus.core import ACTORS, Core
from toolbus.deploy.local import LocalServer
from toolbus.fast_clock import FastClock
from toolbus_actors.authorizer.policy import PolicySource
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.settings import load_settings
from toolbus_actors.worker.models.model import Model, ModelReply, ModelRequest
from toolbus_actors.worker.worker import Worker
from toolbus_contracts.inputs import to_json
from toolbus_contracts.settings import Settings

# What each open testbed wants in the environment, oldest first, after what was there before them.
_environments: list[dict[str, str | None]] = []


def _variables_for(folder: Path) -> dict[str, str]:
    # Empty, not absent, so that loading a .env file does not fill them in.
    return {"TOOLBUS_DIR": str(folder), "TOOLBUS_URL": "", "TOOLBUS_CREDS": ""}


@contextmanager
def _default_bus(folder: Path) -> Iterator[None]:
    """Have `connect()` find the bus in this folder, in any thread or child process. Blocks may end in any order."""
    own: dict[str, str | None] = {**_variables_for(folder)}
    if not _environments:
        _environments.append({name: os.environ.get(name) for name in own})
    _environments.append(own)
    _set_variables(own)
    try:
        yield
    finally:
        _environments.remove(own)
        _set_variables(_environments[-1] if len(_environments) > 1 else _environments.pop())


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class Part:
    """Something that a testbed started, and that a test may stop early."""

    def __init__(self) -> None:
        self.stack = AsyncExitStack()

    async def stop(self) -> None:
        """Stop it cleanly, as a signal would."""
        await self.stack.aclose()


class Testbed:
    """A nats-server of its own, on which a test starts actors, workers and connections. All end with the test."""

    __test__ = False

    def __init__(self, server: LocalServer, stack: AsyncExitStack) -> None:
        self.server = server
        self.folder = server.folder
        self.settings: Settings = load_settings()
        self.core: Part | None = None
        self._stack = stack
        self._clock: FastClock | None = None

    @property
    def env(self) -> dict[str, str]:
        """Variables with which `toolbus` commands and `toolbus.connect()` in another process find this bus."""
        defaults = structs.asdict(Settings())
        changed = {name: value for name, value in structs.asdict(self.settings).items() if value != defaults[name]}
        return _variables_for(self.folder) | {f"TOOLBUS_{name.upper()}": str(value) for name, value in changed.items()}

    def configure(self, **settings: Any) -> None:
        """Change settings for whatever is started from now on."""
        self.settings = load_settings(**structs.asdict(self.settings) | settings)

    async def start(self, *workers: Worker, policy: PolicySource = None, **settings: Any) -> Bus:
        """Start the core actors and the workers, and connect as an app with an operator's rights."""
        self.configure(**settings)
        self.core = await self.add_core(policy=policy)
        for worker in workers:
            await self.add_worker(worker)
        return await self.connect()

    async def add_core(self, actors: Iterable[str] = ACTORS, *, policy: PolicySource = None) -> Part:
        """Start one more copy of the core actors, or of those named."""
        part = self._part()
        core = Core(self.server.credentials("core"), self.settings, self.folder, actors, policy)
        await part.stack.enter_async_context(core.serve())
        return part

    async def add_worker(self, worker: Worker, creds: Credentials | None = None, *, drain: float = 1) -> Part:
        """Start one more copy of a worker. Stopping it waits `drain` seconds for running calls."""
        part = self._part()
        serving = worker.serve(
            self.server.url, creds or self.server.credentials("worker"), settings=self.settings, drain=drain
        )
        await part.stack.enter_async_context(serving)
        return part

    async def connect(self, creds: Credentials | None = None) -> Bus:
        """Open another connection, by default as an app with an operator's rights."""
        connection = connect(self.server.url, creds or self.server.credentials("app"), settings=self.settings)
        return await self._stack.enter_async_context(connection)

    async def advance(self, time_span: float | timedelta) -> None:
        """Move the clock on by some seconds or a `timedelta`, and return when the bus has done what became due.

        Timers fire in their order, each at its own time, so a flow that sleeps twice for a day has woken twice after
        two days. `time.time()` and `datetime.now()` move too, in this process, until the testbed closes.
        """
        seconds = time_span.total_seconds() if isinstance(time_span, timedelta) else time_span
        if not seconds >= 0:
            raise ValueError("Time can only be moved forward.")
        if self._clock is None:
            self._clock = FastClock(await self.connect(), self._stack)
        await self._clock.advance(seconds)

    def _part(self) -> Part:
        part = Part()
        self._stack.push_async_callback(part.stop)
        return part


@asynccontextmanager
async def open_testbed(folder: Path) -> AsyncIterator[Testbed]:
    """A testbed with its data in `folder`. While it is open, `toolbus.connect()` without arguments reaches it."""
    async with AsyncExitStack() as stack:
        server = await anyio.to_thread.run_sync(lambda: stack.enter_context(LocalServer(folder)))
        stack.enter_context(_default_bus(server.folder))
        yield Testbed(server, stack)


def scripted_model(tool: str, input: dict[str, Any]) -> Model:
    """A stand-in for a language model. It answers any question by calling `tool`, and then says what the tool said."""

    async def reply(request: ModelRequest) -> ModelReply:
        if (last := request.messages[-1])["role"] == "tool":
            return ModelReply(text=last["content"], finish_reason="stop")
        return ModelReply(tool_calls=[{"id": "call_0", "name": tool, "arguments": to_json(input).decode()}])

    takes = ["system", "messages", "tools"]
    return Model(reply, provider="toolbus", model="scripted", capabilities=["text-generation"], parameters=takes)
