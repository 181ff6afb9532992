"""The server's own word on what each address in a page is. A browser only says which of them are mounted."""

import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from toolbus_actors.worker.worker import Worker
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import MAX_ID_CHARS, MAX_TOOLS, Address, Manifest, Runs
from toolbus_contracts.calls import Component
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.schema.checking import Schema, object_rooted
from toolbus_contracts.subjects import NAME, NAME_RULE
from toolbus_contracts.tools import Effect
from toolbus_contracts.wire import encode

F = TypeVar("F", bound=Callable[..., Any])

JsonSchema = dict[str, Any]
Approval = Literal["never", "always"] | Callable[[dict[str, Any]], bool]


def _readable(address: Address) -> str:
    words = re.sub(r"[^A-Za-z0-9]+", "_", f"{address.component}_{address.tool}").strip("_")
    return words if words[:1].isalpha() else f"ui_{words}".rstrip("_")


def model_name(address: Address) -> str:
    """A readable prefix and a hash of the address. The browser module makes the same one."""
    return f"{_readable(address)[:48]}_{zlib.crc32(encode([address.component, address.tool])):08x}"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """`bus_tool` is the name that policy, credentials and operators know it by."""

    address: Address
    runs: Runs
    bus_tool: str
    description: str | None
    effect: Effect | None
    input_schema: JsonSchema | None
    output_schema: JsonSchema | None
    input_check: Schema | None
    output_check: Schema | None
    approval: Approval
    projection: Callable[[Any], Any] | None
    idempotent: bool
    timeout: float | None

    @property
    def component(self) -> Component:
        rule = "conditional" if callable(self.approval) else self.approval
        return Component(id=self.address.component, tool=self.address.tool, approval=rule)


class Catalog:
    """With a `version`, a manifest of any other is refused. `default_tools` names workers' tools for every page."""

    def __init__(self, *, version: str | None = None, default_tools: Iterable[str] = ()) -> None:
        if isinstance(default_tools, str):
            raise ConfigError(f"Give default_tools as a list, such as [{default_tools!r}].")
        if version is not None:
            _check_id("A catalog's version", version)
        self.version = version
        self.entries: dict[Address, Entry] = {}
        self.default_tools: list[str] = []
        # Holds the default tools that the bridge runs itself.
        self.own = Worker("bridge")
        for name in default_tools:
            self._add_default(name)

    def add(
        self,
        component: str,
        tool: str,
        *,
        server_tool: str | None = None,
        description: str | None = None,
        effect: Effect | None = None,
        input_schema: JsonSchema | None = None,
        output_schema: JsonSchema | None = None,
        approval: Approval = "never",
        projection: Callable[[Any], Any] | None = None,
        name: str | None = None,
        idempotent: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Describe a component's tool. It runs in the browser, unless `server_tool` names a worker's tool.

        What is left out is taken from that tool. `projection` turns an output into what the model may see of it.
        `name`, `idempotent` and `timeout` are as for `Worker.tool`, for a tool that runs in the browser.
        """
        address = Address(component=_check_id("A component's id", component), tool=_check_id("A tool's key", tool))
        try:
            entry = Entry(
                address=address,
                runs="browser" if server_tool is None else "worker",
                bus_tool=(name or _readable(address)) if server_tool is None else server_tool,
                description=description,
                effect=effect,
                input_schema=input_schema and object_rooted(input_schema),
                output_schema=output_schema,
                input_check=None if input_schema is None else Schema(input_schema),
                output_check=None if output_schema is None else Schema(output_schema),
                approval=approval,
                projection=projection,
                idempotent=idempotent,
                timeout=timeout,
            )
            if server_tool is not None and (name or idempotent or timeout):
                raise ValueError("name=, idempotent= and timeout= of a server tool are set on its worker.")
            self._check(entry)
        except ValueError as error:
            raise ConfigError(f"The tool {tool!r} of the component {component!r}: {error}") from None
        self.entries[address] = entry

    def default_tool(self, *, effect: Effect, name: str | None = None, **options: Any) -> Callable[[F], F]:
        """As `Worker.tool`, for a default tool that runs in the bridge's own process."""

        def add(fn: F) -> F:
            self.own.tool(effect=effect, name=name, **options)(fn)
            self._add_default(list(self.own.tools)[-1])
            return fn

        return add

    def resolve(self, manifest: Manifest | None) -> dict[str, Entry]:
        """The routing map from a model-facing name to its entry. Raises BridgeError."""
        if manifest is None:
            return {}
        if self.version not in (None, manifest.version):
            raise BridgeError("invalid-manifest", "This page is of another version than the server. Reload it.")
        if sum(len(component.tools) for component in manifest.components) > MAX_TOOLS:
            raise BridgeError("invalid-manifest", f"A manifest holds at most {MAX_TOOLS} tools.")
        if len({component.id for component in manifest.components}) < len(manifest.components):
            raise BridgeError("invalid-manifest", "The manifest lists a component twice.")
        routes: dict[str, Entry] = {}
        for component in manifest.components:
            for tool in component.tools:
                address = Address(component=component.id, tool=tool)
                about = f"The tool {tool!r} of the component {component.id!r}"
                if address not in self.entries:
                    raise BridgeError("invalid-manifest", f"{about} is not in the server's catalog.")
                if (name := model_name(address)) in routes or name in self.default_tools:
                    raise BridgeError("invalid-manifest", f"{about} gets the name {name}, which another tool has.")
                routes[name] = self.entries[address]
        return routes

    def entry_of(self, component: Component | None, bus_tool: str) -> Entry | None:
        """The entry that a stored call was made for, if the catalog still has it with that tool."""
        entry = component and self.entries.get(Address(component=component.id, tool=component.tool))
        return entry if entry and entry.bus_tool == bus_tool else None

    def entry_named(self, name: str) -> Entry | None:
        """The entry that a model knows by this name."""
        return next((entry for address, entry in self.entries.items() if model_name(address) == name), None)

    @property
    def bus_tools(self) -> set[str]:
        """The names of all tools on the bus that this catalog can reach."""
        return {entry.bus_tool for entry in self.entries.values()} | set(self.default_tools)

    def _add_default(self, name: str) -> None:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ConfigError(f"{name!r} cannot name a default tool. Use {NAME_RULE}.")
        generated = {model_name(address) for address in self.entries}
        if name in generated | self._browser_tools() or name in self.default_tools:
            raise ConfigError(f"The default tool {name!r} has the name of another tool in the catalog.")
        self.default_tools.append(name)

    def _browser_tools(self) -> set[str]:
        return {entry.bus_tool for entry in self.entries.values() if entry.runs == "browser"}

    def _check(self, entry: Entry) -> None:
        if entry.address in self.entries:
            raise ValueError("it is already in the catalog.")
        if not NAME.fullmatch(entry.bus_tool):
            raise ValueError(f"{entry.bus_tool!r} cannot name a tool. Give it a name= of {NAME_RULE}.")
        if entry.bus_tool in (self.bus_tools if entry.runs == "browser" else self._browser_tools()):
            raise ValueError(f"another tool is named {entry.bus_tool!r}. Give one another name=.")
        if model_name(entry.address) in self.default_tools:
            raise ValueError(f"a default tool has its name, {model_name(entry.address)}.")
        if not (callable(entry.approval) or entry.approval in ("never", "always")):
            raise ValueError('approval must be "never", "always" or a function of the input.')
        if not (entry.projection is None or callable(entry.projection)):
            raise ValueError("projection must be a function of the output.")
        in_browser = entry.runs == "browser"
        if (in_browser or entry.description is not None) and not (entry.description or "").strip():
            raise ValueError("it has no description. Models choose tools by it.")
        if (in_browser or entry.effect is not None) and entry.effect not in get_args(Effect):
            raise ValueError('effect must be "read" (also for a tool that only displays), "write" or "destructive".')
        if (in_browser or entry.input_schema is not None) and (entry.input_schema or {}).get("type") != "object":
            raise ValueError('it needs an input_schema whose "type" is "object".')


def _check_id(what: str, text: str) -> str:
    if not isinstance(text, str) or not 1 <= len(text) <= MAX_ID_CHARS:
        raise ConfigError(f"{what} must be a text of 1 to {MAX_ID_CHARS} characters.")
    return text
