"""What a deployment consists of. Its server configs and credentials files are all made from this."""

import secrets
from typing import Any, Literal

import msgspec

FORMAT = 1
ANY = "*"

Kind = Literal["app", "approver", "worker", "operator", "bridge", "core", "system"]


def new_password() -> str:
    return secrets.token_hex(24)


class Node(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One nats-server. `host` is the name or address by which clients and other nodes reach it."""

    host: str
    port: int
    cluster_port: int


class User(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A NATS user, and who it may be on the bus."""

    name: str
    kind: Kind
    password: str = msgspec.field(default_factory=new_password)
    app: str | None = None
    approver: bool = False
    # The app whose approvals it answers, for a user that makes no calls.
    approves: str | None = None
    operator: str | None = None
    worker: str | None = None
    tools: tuple[str, ...] = ()
    # Other workers' tools whose events and results this worker may read.
    events: tuple[str, ...] = ()
    # Other workers' tools that this worker's flows may call.
    calls: tuple[str, ...] = ()

    @property
    def role(self) -> dict[str, Any]:
        """The fields of a credentials file that tell a client which subjects are its own."""
        fields = {name: getattr(self, name) for name in ("app", "approver", "approves", "operator", "worker")}
        return {name: value for name, value in (fields | {"core": self.kind == "core"}).items() if value}

    def __repr__(self) -> str:
        return f"User(name={self.name!r}, kind={self.kind!r})"


class Plan(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    nodes: tuple[Node, ...]
    users: tuple[User, ...]
    route_password: str = msgspec.field(default_factory=new_password)
    # The PEM text of the authority that signed the nodes' certificates; None without TLS.
    tls_ca: str | None = None
    # The address that the servers bind; None for each node's own host.
    listen: str | None = None
    # Where the servers find the deployment's folder, such as a container's mount point.
    server_dir: str | None = None
    store_dir: str | None = None
    max_file_store: int | None = None
    monitor_port: int | None = None
    # Without it a power cut can lose accepted calls, and `toolbus serve` refuses the server.
    flush: bool = True
    development: bool = False

    def __repr__(self) -> str:
        return f"Plan(nodes={self.nodes!r}, users={self.users!r})"


def node_name(index: int) -> str:
    return f"node{index + 1}"


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
