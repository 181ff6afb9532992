"""What the journal says about the bus itself: its tools, its durable handlers and how far it has been pruned."""

from dataclasses import dataclass, field
from functools import cached_property

from toolbus_contracts.lifecycle.bus_records import (
    HandlerRetired,
    PolicyServed,
    Pruned,
    Registered,
    Scrub,
    Subscribed,
    ToolRetired,
    Withdrawn,
)
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.tools import ToolSpec, version_of

Fact = Registered | Subscribed | ToolRetired | HandlerRetired | Withdrawn | Pruned | Scrub | PolicyServed


class Version:
    def __init__(self, spec: ToolSpec) -> None:
        self.spec = spec
        self.id = version_of(spec)

    @cached_property
    def input(self) -> Schema:
        return Schema(self.spec.input_schema, lazy=True)

    @cached_property
    def output(self) -> Schema | None:
        return None if self.spec.output_schema is None else Schema(self.spec.output_schema, lazy=True)


@dataclass
class RegisteredTool:
    worker: str
    # Oldest first.
    versions: dict[str, Version] = field(default_factory=dict)

    @property
    def newest(self) -> Version:
        return next(reversed(self.versions.values()))


def withdrawn_name(app: str, request_id: str) -> str:
    return f"withdrawn {app} {request_id}"


class Facts:
    def __init__(self) -> None:
        self.tools: dict[str, RegisteredTool] = {}
        self.handlers: dict[tuple[str, str], Subscribed] = {}
        # The journal has been cut before this position.
        self.cut = 0
        self.policy_required = False
        self.scrub = Scrub(at=0, due=0, done=0, since=0)
        # Those that pruning must write again, by name, with their positions.
        self.lasting: dict[str, tuple[int, Fact]] = {}

    def apply(self, position: int, fact: Fact) -> str:
        """Returns the fact's name. A later fact of the same name replaces it."""
        name = self._apply(fact)
        if isinstance(fact, ToolRetired | HandlerRetired | Withdrawn | Pruned):
            self.lasting.pop(name, None)
        else:
            self.lasting[name] = (position, fact)
        return name

    def _apply(self, fact: Fact) -> str:
        match fact:
            case Registered():
                tool = self.tools.setdefault(fact.spec.name, RegisteredTool(fact.worker))
                version = Version(fact.spec)
                tool.worker = fact.worker
                tool.versions[version.id] = tool.versions.pop(version.id, version)
                return f"tool {fact.spec.name} {version.id}"
            case Subscribed():
                self.handlers[fact.worker, fact.handler] = fact
                return f"handler {fact.worker} {fact.handler}"
            case ToolRetired():
                # Pruning may have taken what it retires.
                self.tools.pop(fact.tool, None)
                return f"tool {fact.tool} retired"
            case HandlerRetired():
                self.handlers.pop((fact.worker, fact.handler), None)
                return f"handler {fact.worker} {fact.handler}"
            case Withdrawn():
                return withdrawn_name(fact.app, fact.request_id)
            case Pruned():
                # Format 1 wrote this before it copied the calls that were to stay. What it dropped is pruned anew.
                self.cut = self.cut if fact.before else max(self.cut, fact.position)
                return "pruned"
            case PolicyServed():
                self.policy_required = True
                return "policy"
            case Scrub():
                self.scrub = fact
                return "scrub"
