"""The `Worker` that users put their tools and handlers on."""

import fnmatch
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar, Unpack

import anyio

from toolbus_actors.client.event import Event
from toolbus_actors.runtime.credentials import Credentials, load_credentials
from toolbus_actors.runtime.link import open_link
from toolbus_actors.runtime.settings import load_settings
from toolbus_actors.runtime.tasks import running
from toolbus_actors.worker.actor import WorkerActor
from toolbus_actors.worker.flows.definition import flow_from_function
from toolbus_actors.worker.lifespan import Lifespan, open_lifespan
from toolbus_actors.worker.models.assets import Assets, LoadAsset, MintAsset
from toolbus_actors.worker.models.model import Model
from toolbus_actors.worker.models.tool import model_tool, tool_key
from toolbus_actors.worker.subscriber import EventHandler
from toolbus_actors.worker.tools import signatures
from toolbus_actors.worker.tools.definition import Tool, tool_from_function, tool_from_schema
from toolbus_actors.worker.tools.options import ToolOptions
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.events import EVENT_TYPES
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.schema.checking import check_spec
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import ALL_TOOLS, NAME, NAME_RULE, Peer
from toolbus_contracts.work import MAX_CONCURRENCY

F = TypeVar("F", bound=Callable[..., Any])
H = TypeVar("H", bound=Callable[[Event], object])


class Worker:
    """A named set of tools and event handlers. Run any number of copies, with `toolbus worker` or `serve`.

    Args:
        name: The name that its credentials were made for.
        concurrency: How many calls each copy runs at a time.
        lifespan: An async context manager, or a function that makes one and may take the worker. Each copy enters it
            before it takes calls, and leaves it after the last. What it yields is `ctx.state`.
    """

    def __init__(self, name: str, *, concurrency: int = 32, lifespan: Lifespan | None = None) -> None:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ConfigError(f"{name!r} cannot name a worker. Use {NAME_RULE}.")
        if not isinstance(concurrency, int) or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise ConfigError(f"Worker {name!r}: concurrency must be a whole number from 1 to {MAX_CONCURRENCY:,}.")
        self.name = name
        self.concurrency = concurrency
        self._lifespan = lifespan
        self.tools: dict[str, Tool] = {}
        self.handlers: dict[str, EventHandler] = {}

    def tool(self, function: None = None, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]:
        """Make a function a tool. Its annotations give the schemas, and its docstring the descriptions.

            @worker.tool(effect="write", once="refund:{order_id}")
            async def refund(order_id: str, cents: int) -> str:
                "Refund part or all of an order."

        `effect` must be given. `toolbus.ToolOptions` describes each option.
        """
        if function is not None:
            raise ConfigError(
                'A tool must state its effect: write @worker.tool(effect="read"), "write" or "destructive".'
            )

        def add(fn: F) -> F:
            self._add(tool_from_function(fn, options))
            return fn

        return add

    def flow(
        self, function: None = None, /, *, tools: Iterable[str] = (), **options: Unpack[ToolOptions]
    ) -> Callable[[F], F]:
        """Make an async function a flow: a tool that calls tools, may wait for days, and never repeats a write.

            @worker.flow(effect="write", tools=["charge", "ship"])
            async def place_order(order_id: str, flow: toolbus.Flow) -> str:
                "Charge and ship an order."

        `tools` lists all that it may call. The other options are those of `tool`, but a flow takes no lane unless it
        is given one, and its `timeout` is 30 days by default.
        """
        if function is not None:
            raise ConfigError('A flow must state its effect: write @worker.flow(effect="write", tools=[...]).')

        def add(fn: F) -> F:
            self._add(flow_from_function(fn, tools, options))
            return fn

        return add

    def add_tool(
        self,
        fn: Callable[..., Any],
        *,
        input_schema: dict[str, Any],
        output_schema: dict[str, Any] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        """Add a tool from raw JSON Schemas. It is called as `fn(input, ctx)`, and has the options of `tool`."""
        self._add(tool_from_schema(fn, input_schema, output_schema, options))

    def add_model(
        self, model: Model, *, load_asset: LoadAsset | None = None, mint_asset: MintAsset | None = None
    ) -> None:
        """Serve a model's capabilities.

        To keep media in a store of your own, give `load_asset(id, ctx)`, which returns its bytes or None, and
        `mint_asset(media, index, ctx)`, which stores a file and returns its id. Both must check `ctx.principal`.
        """
        if not isinstance(model, Model):
            raise ConfigError("add_model takes a toolbus.Model, such as those that toolbus.adapters makes.")
        spec, assets = model.spec(), Assets(load_asset, mint_asset)
        tools = {
            tool_key(capability, spec.name): model_tool(model, spec, capability, assets)
            for capability in spec.capabilities
        }
        if not tools.keys().isdisjoint(self.tools):
            raise ConfigError(
                f"Worker {self.name!r} already has the model {spec.name}. Give one another provider= or model=."
            )
        self.tools |= tools

    def _add(self, tool: Tool) -> None:
        if tool.spec.name in CAPABILITIES:
            raise ConfigError(f"{tool.spec.name!r} is a model capability. Serve it with add_model, or rename the tool.")
        check_spec(tool.spec, load_settings())
        if tool.spec.name in self.tools:
            raise ConfigError(
                f"Worker {self.name!r} already has a tool named {tool.spec.name!r}. Give one another name=."
            )
        self.tools[tool.spec.name] = tool

    def on(
        self, *types: str, tool: str | None = None, name: str | None = None, timeout: float = 60
    ) -> Callable[[H], H]:
        """Handle events at least once, also those that come while no copy is up.

        `types` may hold patterns such as "call.*". `tool` is by default this worker's tools; "*" is all tools.
        The handler's place among the events is kept under `name`, by default that of the function.
        """
        if not types or not all(isinstance(each, str) and fnmatch.filter(EVENT_TYPES, each) for each in types):
            raise ConfigError(f"@worker.on needs event types. They are: {', '.join(EVENT_TYPES)}.")
        if tool not in (None, "*") and not NAME.fullmatch(tool or ""):
            raise ConfigError(f"{tool!r} cannot name a tool. Use {NAME_RULE}.")
        wanted = [each for each in EVENT_TYPES if any(fnmatch.fnmatchcase(each, pattern) for pattern in types)]

        def add(fn: H) -> H:
            handler = EventHandler(
                name or signatures.name_of(fn), wanted, ALL_TOOLS if tool == "*" else tool, fn, timeout
            )
            if self.handlers.setdefault(handler.name, handler) is not handler:
                raise ConfigError(
                    f"Worker {self.name!r} already has a handler named {handler.name!r}. "
                    "Give one another name=, or list all its types in one @worker.on."
                )
            return fn

        return add

    @asynccontextmanager
    async def serve(
        self,
        url: str | None = None,
        creds: Credentials | str | Path | None = None,
        *,
        settings: Settings | None = None,
        drain: float | None = None,
    ) -> AsyncIterator[None]:
        """Run a copy for the length of the block, which starts once the tools can be called.

        Leaving the block waits for running calls, for at most `drain` seconds if given. Cancelling it does not wait.
        """
        if not self.tools and not self.handlers:
            raise ConfigError(f"Worker {self.name!r} has no tools, models or handlers.")
        credentials, settings = load_credentials("worker", url, creds), settings or load_settings()
        if credentials.worker not in (self.name, "*"):
            raise ConfigError(f"The credentials of {credentials.user!r} are not those of the worker {self.name!r}.")
        peer = Peer("worker", self.name)
        async with (
            open_lifespan(self._lifespan, self) as state,
            open_link(credentials, f"worker {self.name}", [peer]) as link,
        ):
            actor = WorkerActor(
                link, self.name, self.concurrency, dict(self.tools), list(self.handlers.values()), settings, state
            )
            async with running(actor.run):
                try:
                    yield
                except Exception:
                    with anyio.move_on_after(drain):
                        await actor.drain()
                    raise
                with anyio.move_on_after(drain):
                    await actor.drain()
