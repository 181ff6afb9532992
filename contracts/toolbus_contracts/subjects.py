"""Every subject that toolbus uses.

A peer publishes only under `toolbus.<role>.<name>` and hears answers only under `toolbus.inbox.<role>.<name>`. NATS
permissions hold it to that, so the subject of a message proves who sent it.
"""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

# An approver may answer any `ask` on one app's calls. Its name is the app's own, or NAME@APP if that is all it may do.
Role = Literal["app", "approver", "operator", "worker", "core"]
CALLER_ROLES: tuple[Role, ...] = ("app", "approver", "operator")

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,62}")
NAME_RULE = "1 to 63 letters, digits, '_' or '-', starting with a letter or '_'"

# These stand where a tool's name would. No tool can have either name.
ALL_TOOLS = "@all"
NO_TOOL = "@none"

AUTHORIZE = "toolbus.core.authorize"
RECHECK = "toolbus.core.recheck"
TERMS = "toolbus.core.terms"
CHECK_INPUT = "toolbus.core.check-input"
ACCEPT = "toolbus.core.accept"
COMMAND = "toolbus.core.command"
LOOKUP = "toolbus.core.lookup"
POLICY_FACTS = "toolbus.core.policy-facts"
CATALOG_CHANGED = "toolbus.core.catalog-changed"
LEADER = "toolbus.core.leader"
ARTIFACT_FACTS = "toolbus.core.artifact-facts"
ERASE_ARTIFACTS = "toolbus.core.erase-artifacts"
SCRUBBED = "toolbus.core.scrubbed"
JOURNAL = "toolbus.core.journal"

_REPLY_TAIL = re.compile(r"[A-Za-z0-9_-]{1,64}(\.[A-Za-z0-9_-]{1,64}){0,3}")


class Peer(NamedTuple):
    role: Role
    name: str

    @property
    def app(self) -> str:
        """The app whose calls an app or an approver may see."""
        return self.name.rpartition("@")[2]

    @property
    def has_valid_name(self) -> bool:
        return all(map(NAME.fullmatch, self.name.split("@", 1) if self.role == "approver" else [self.name]))

    @property
    def only_approves(self) -> bool:
        return "@" in self.name

    @property
    def prefix(self) -> str:
        return f"toolbus.{self.role}.{self.name}"

    @property
    def inbox(self) -> str:
        return f"toolbus.inbox.{self.role}.{self.name}"

    def owns(self, reply: str) -> bool:
        """NATS does not check a reply address against the sender's permissions, so each service must."""
        inbox = self.inbox + "."
        return reply.startswith(inbox) and _REPLY_TAIL.fullmatch(reply, len(inbox)) is not None


CORE = Peer("core", "core")


@lru_cache(maxsize=4096)
def sender(subject: str) -> Peer | None:
    """Who published on a `toolbus.<role>.<name>.…` subject; None if the name is not a valid one."""
    _, role, name, *_ = subject.split(".", 3)
    peer = Peer(role, name)  # type: ignore[arg-type]
    return peer if peer.has_valid_name else None


def call(app: str) -> str:
    return f"toolbus.app.{app}.call"


def request(peer: Peer) -> str:
    return f"{peer.prefix}.request"


def work(worker: str) -> str:
    return f"toolbus.worker.{worker}.work"


def register(worker: str, tool: str) -> str:
    """The tool is part of the subject so that a worker's credentials can list its tools."""
    return f"toolbus.worker.{worker}.register.{tool}"


def listen(worker: str, tool: str) -> str:
    """Where a worker subscribes to a tool's events and reads its results. `tool` may be ALL_TOOLS."""
    return f"toolbus.worker.{worker}.listen.{tool}"


def child_call(worker: str, tool: str) -> str:
    """Where a flow calls a tool of another worker. The right to publish here is the grant to call that tool."""
    return f"toolbus.worker.{worker}.call.{tool}"


def own_child_call(worker: str) -> str:
    """Where a worker's flows call its own tools, which needs no grant."""
    return f"toolbus.worker.{worker}.child"


def flow_news(worker: str, instance: str) -> str:
    return f"toolbus.inbox.worker.{worker}.flows.{instance}"


def orders(worker: str, instance: str) -> str:
    return f"toolbus.inbox.worker.{worker}.orders.{instance}"


def presence(worker: str) -> str:
    """A message here asks each live copy of a worker for a report, so 'no responders' means that none is up."""
    return f"toolbus.inbox.worker.{worker}.presence"


def bridge(worker: str) -> str:
    """The copies of a bridge talk to each other under this prefix."""
    return f"toolbus.bridge.{worker}"


def chat_tools(worker: str) -> tuple[str, str, str, str]:
    """The tools of a bridge's chats: a turn, one response of the model, noting that it has calls, and making them."""
    prefix = f"{worker[:52]}_chat"
    return f"{prefix}_turn", f"{prefix}_step", f"{prefix}_mark", f"{prefix}_calls"


def ping(actor: str) -> str:
    """Every copy of a core actor answers here."""
    return f"toolbus.core.ping.{actor}"


@lru_cache(maxsize=4096)
def event(app: str, tool: str, event_type: str) -> str:
    # A refused call may name a tool with any text that a model made up.
    return f"toolbus.events.{app}.{tool if NAME.fullmatch(tool) else NO_TOOL}.{event_type}"
