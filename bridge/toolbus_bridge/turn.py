"""One turn of a chat: the tools that a manifest gives a model, and the way from its calls to the bus."""

import dataclasses
import os
from typing import Any, Self

import anyio
from msgspec.structs import replace

from toolbus_actors.client.scope import ToolCall, ToolRoute, ToolScope, default_key, parsed_input
from toolbus_bridge.catalog import Entry
from toolbus_bridge.chat import CONFLICT, Chat, failed
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Call, Manifest, ModelTool
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.settings import KIB
from toolbus_contracts.tools import ToolSpec

# The most that any bus can be set to take. Its own limits still apply.
_MAX_BYTES = 768 * KIB


class Turn:
    """Made by `Turn.open`. `tools` are for the model, and `routes` maps their names back to addresses."""

    tools: list[ModelTool]

    def __init__(self, chat: Chat, id: str, routes: dict[str, Entry]) -> None:
        self.id = id
        self.routes = routes
        self._chat = chat
        self._defaults = chat.services.catalog.default_tools
        self._scopes: dict[str, ToolScope] = {}

    @classmethod
    async def open(cls, chat: Chat, id: str, manifest: Manifest | None) -> Self:
        """`id` names the turn, and must be the same after a restart. Raises BridgeError for a bad manifest."""
        turn = cls(chat, id, chat.services.catalog.resolve(manifest))
        names = [*dict.fromkeys([*(entry.bus_tool for entry in turn.routes.values()), *turn._defaults])]
        specs = {info.spec.name: info.spec for info in await chat.services.bus.tools(names)} if names else {}
        try:
            if missing := set(names) - set(specs):
                raise ConfigError(f"No worker has registered the tool {min(missing)!r}, so it has no description.")
            turn.tools = [_describe(name, entry, specs[entry.bus_tool]) for name, entry in turn.routes.items()]
            turn.tools += [_describe(name, None, specs[name]) for name in turn._defaults]
        except ConfigError as error:
            raise BridgeError("tool-unavailable") from error
        return turn

    async def call(self, call: ToolCall, *, step: int, position: int = 0) -> Call:
        """Run a model's call until it has an outcome or may take long. Give the model the answer's `for_model`."""
        return await self._chat.settled(await self.submit(call, step=step, position=position))

    async def submit(
        self, call: ToolCall, *, step: int, position: int = 0, by_place: bool = False, start: bool = True
    ) -> Call:
        """Return once the call is accepted or refused. `by_place` leaves the provider's id out of its key.

        Without `start`, a call that has not been made yet is recorded as cancelled.
        """
        entry, invalid = self.routes.get(call.name), None
        # The router knows only the worker's schema, and the catalog's may be narrower.
        if entry and entry.runs == "worker" and entry.input_check and (sent := parsed_input(call.input)) is not None:
            try:
                if not (invalid := entry.input_check.problem(sent)):
                    call = dataclasses.replace(call, input=entry.input_check.with_defaults(sent))
            except InputProblem as error:
                invalid = error.failure.message
        key = call.key or default_key(self.id, step, position, None if by_place else call.id)
        # Leaving midway would cancel the call, and a page that reloads must find it running.
        with anyio.CancelScope(shield=True):
            scope = self._scope(call.name)
            result = await (scope.submit if start else scope.look_up)(
                dataclasses.replace(call, key=key), step=step, position=position, invalid=invalid
            )
        # A scope always sends a provenance, and a replay through a business id comes without.
        if result.replayed and result.provenance is None:
            return replace(await self._chat.met(result.call_id, call.name), replayed=True)
        # Two addresses may share a server tool, and to the bus a call for one is a replay of the other's.
        if result.replayed and self._chat.services.catalog.entry_of(result.component, result.tool) is not entry:
            return _conflict(call.name)
        return await self._chat.view(result)

    def bus_tool(self, name: str) -> str:
        """The name on the bus of what the model calls `name`."""
        return self.routes[name].bus_tool if name in self.routes else name

    def _scope(self, name: str) -> ToolScope:
        """A scope for each name, since a component's output may be larger than what a model gets."""
        if name not in self._scopes:
            chat, entry = self._chat, self.routes.get(name)
            route = ToolRoute(name) if name in self._defaults else entry and _route(entry)
            routes = {name: route} if route else {}
            session = chat.services.bus.session(
                chat.id, principal=chat.principal, tools=[route.tool] if route else [], claims=chat.claims
            )
            limits = chat.services.limits
            options: dict[str, Any] = {"max_output_bytes": _MAX_BYTES if entry else limits.model_output_bytes}
            if entry and callable(rule := entry.approval):
                check = entry.input_check
                # The rule need not cope with an input that is going to be refused.
                options["needs_approval"] = lambda _spec, input: bool(check and check.problem(input)) or rule(input)
            self._scopes[name] = ToolScope(
                session, turn=self.id, tools=routes, start_within=limits.start_within, **options
            )
        return self._scopes[name]


def _route(entry: Entry) -> ToolRoute:
    return ToolRoute(entry.bus_tool, component=entry.component, needs_approval=entry.approval == "always")


def _describe(name: str, entry: Entry | None, spec: ToolSpec) -> ModelTool:
    tool = ModelTool(name=name, description=spec.description, effect=spec.effect, input_schema=spec.input_schema)
    if entry is None:
        return tool
    if entry.effect not in (None, spec.effect):
        raise ConfigError(f"The catalog calls {spec.name!r} a {entry.effect}, but its worker says {spec.effect}.")
    return replace(
        tool,
        address=entry.address,
        description=entry.description or spec.description,
        input_schema=entry.input_schema or spec.input_schema,
    )


def _conflict(name: str) -> Call:
    """The bus saw no conflict, so this has no id there."""
    call = Call(id=f"refused-{os.urandom(8).hex()}", name=name, order=0, state="failed", for_model=None)
    return failed(call, CONFLICT)
