"""Where the servers are."""

import ipaddress
import random
import re
import socket
from collections.abc import Sequence

from toolbus.deploy.plan import Node, address
from toolbus_contracts.errors import ConfigError

LOOPBACK = "127.0.0.1"
# Below the range that systems use for outgoing connections, one of which could take the port during a restart.
_PORTS = range(12000, 32000)
_HOST_NAME = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63}){0,20}")


def loopback_nodes(count: int) -> tuple[Node, ...]:
    ports: set[int] = set()
    # Not the shared generator: processes that seed it alike would choose the same ports.
    for port in random.SystemRandom().sample(_PORTS, 200):
        if len(ports) < 2 * count and _is_free(port):
            ports.add(port)
    if len(ports) < 2 * count:
        raise ConfigError(f"Found too few free ports on {LOOPBACK}.")
    return tuple(Node(LOOPBACK, ports.pop(), ports.pop()) for _ in range(count))


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    ip = ip_address(host)
    return ip.is_loopback if ip else host.lower() == "localhost"


def check_host(host: str) -> None:
    if "%" in host or not (ip_address(host) or _HOST_NAME.fullmatch(host)):
        raise ConfigError(f"{host!r} is not a host name or an IP address.")


def check_nodes(nodes: Sequence[Node]) -> None:
    if len(nodes) % 2 == 0:
        raise ConfigError(f"Use an odd number of nodes, such as 1 or 3, not {len(nodes)}: a majority must stay up.")
    taken: set[str] = set()
    for node in nodes:
        check_host(node.host)
        if (ip := ip_address(node.host)) and ip.is_unspecified:
            raise ConfigError(
                f"Clients cannot connect to {node.host}. Name the host, and make this the listen address."
            )
        for port in (node.port, node.cluster_port) if len(nodes) > 1 else (node.port,):
            if not 0 < port < 65536:
                raise ConfigError(f"{port} is not a port: use 1 to 65535.")
            if (where := address(node.host.lower(), port)) in taken:
                raise ConfigError(f"{where} is used twice. Nodes on one host need ports of their own.")
            taken.add(where)
