"""The text of a node's nats-server config."""

import os
import re
from pathlib import Path

from toolbus.deploy.permissions import permissions
from toolbus.deploy.plan import Plan, User, address, node_name
from toolbus_actors.runtime.servers import SERVER_REPORTS

# Beside SERVER_REPORTS, the core imports this from the system account, to ask each node what it holds of its streams.
STREAM_REPORTS = "$SYS.REQ.ACCOUNT.PING.JSZ"
_OWN_STREAM_REPORTS = "$SYS.REQ.ACCOUNT.TOOLBUS.JSZ"

_HEADER = "# Written by toolbus from deployment.json, and written again whenever that changes. It holds passwords.\n"
# A loaded machine can miss the default of 2 s, and nats-py does not always reconnect after that.
_HANDSHAKE_SECONDS = 10


def server_config(plan: Plan, index: int, folder: Path) -> str:
    """Paths are absolute: with a relative store, a server started from another folder would forget every key."""
    node, name = plan.nodes[index], node_name(index)
    home = Path(plan.server_dir or folder, name)
    bind = plan.listen or node.host
    jetstream: dict[str, object] = {"store_dir": Path(plan.store_dir, name) if plan.store_dir else home / "store"}
    if plan.flush:
        jetstream["sync_interval"] = "always"
    if plan.max_file_store:
        jetstream["max_file_store"] = plan.max_file_store
    config: dict[str, object] = {
        "server_name": name,
        "listen": address(bind, node.port),
        # A frozen actor must soon leave its queue group, or it would swallow its share of the requests.
        "ping_interval": "5s",
        "ping_max": 3,
        "jetstream": jetstream,
        "authorization": {"timeout": _HANDSHAKE_SECONDS},
    }
    if plan.monitor_port:
        # Monitoring has no login, so it never leaves the machine.
        earlier_on_host = sum(other.host == node.host for other in plan.nodes[:index])
        config["http"] = address("127.0.0.1", plan.monitor_port + earlier_on_host)
    tls = {"cert_file": home / "cert.pem", "key_file": home / "key.pem", "timeout": _HANDSHAKE_SECONDS}
    if plan.tls_ca:
        config["tls"] = tls
    if len(plan.nodes) > 1:
        cluster: dict[str, object] = {
            "name": "toolbus",
            "listen": address(bind, node.cluster_port),
            "advertise": address(node.host, node.cluster_port),
            # Clients know every node from their credentials, by the names in the certificates.
            "no_advertise": True,
            "authorization": {"user": "route", "password": plan.route_password, "timeout": _HANDSHAKE_SECONDS},
            "routes": [
                f"nats-route://route:{plan.route_password}@{address(other.host, other.cluster_port)}"
                for other in plan.nodes
                if other != node
            ],
        }
        if plan.tls_ca:
            cluster["tls"] = tls | {"ca_file": home / "ca.pem"}
        config["cluster"] = cluster
    config |= {"system_account": "SYS", "accounts": _accounts(plan)}
    return _HEADER + "".join(f"{key}: {_render(value)}\n" for key, value in config.items())


def store_dir_in(config: bytes) -> Path | None:
    """Where a config from `server_config` keeps its store."""
    found = re.search(rb'^ *store_dir: "(.*)"', config, re.MULTILINE)
    return found and Path(os.fsdecode(re.sub(rb"\\x([0-9a-f]{2})", lambda x: bytes([int(x[1], 16)]), found[1])))


def _accounts(plan: Plan) -> dict[str, object]:
    return {
        "TOOLBUS": {
            "jetstream": "enabled",
            "imports": [
                {"service": {"account": "SYS", "subject": SERVER_REPORTS}},
                {"service": {"account": "SYS", "subject": _OWN_STREAM_REPORTS}, "to": STREAM_REPORTS},
            ],
            "users": [_user(user) for user in plan.users if user.kind != "system"],
        },
        "SYS": {
            "exports": [
                {"service": subject, "response_type": "stream", "accounts": ["TOOLBUS"]}
                for subject in (SERVER_REPORTS, _OWN_STREAM_REPORTS)
            ],
            "users": [_user(user) for user in plan.users if user.kind == "system"],
        },
    }


def _user(user: User) -> dict[str, object]:
    return {"user": user.name, "password": user.password, "permissions": _allowed(user)}


def key_user_config(user: User) -> str:
    """An item for the `users` of someone else's config, in which the user's public key is still to be filled in."""
    return "  " + _render({"nkey": f"PUBLIC_KEY_OF_{user.name}", "permissions": _allowed(user)}, "  ")


def _allowed(user: User) -> dict[str, object]:
    return {action: {"allow": subjects} for action, subjects in permissions(user)._asdict().items()}


def _render(value: object, indent: str = "") -> str:
    inner = indent + "  "
    match value:
        case dict():
            return "{\n" + "".join(f"{inner}{k}: {_render(v, inner)}\n" for k, v in value.items()) + indent + "}"
        case list():
            return "[\n" + "".join(f"{inner}{_render(item, inner)}\n" for item in value) + indent + "]"
        case int():
            return str(value).lower()
        case _:
            return _quote(str(value))


def _quote(text: str) -> str:
    """nats-server expands no variable inside quotes, and reads `\\xNN` as one byte."""
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f'"{"".join(plain)}"'
