"""`toolbus init`: write a deployment's server config and credentials, and change its users later."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from toolbus.cli import user_options as options
from toolbus.deploy import users
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.files import explained
from toolbus.deploy.nodes import LOOPBACK, ip_address, is_loopback
from toolbus.deploy.plan import Node, User
from toolbus.deploy.tls import OwnCertificate
from toolbus_contracts.errors import ConfigError

app = typer.Typer(add_completion=False)

CLIENT_PORT, CLUSTER_PORT = 4222, 6222
_NODE = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<host>[^:]+))(?::(?P<port>\d{1,5})(?::(?P<cluster>\d{1,5}))?)?")
_SIZE = re.compile(r"(\d{1,19}) ?(?:([KMGT])I?)?B?")
# What a new volume holds, and what an earlier run may have left if it was cut short.
_HARMLESS = re.compile(r"lost\+found|\.change\.lock")


def _server_option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Servers", show_default=False)


@app.command()
def init(
    folder: Annotated[Path, typer.Option("--dir", help="The deployment's folder.")] = Path("toolbus-deployment"),
    apps: options.Apps = None,
    approvers: options.Approvers = None,
    workers: options.Workers = None,
    events: options.Events = None,
    calls: options.Calls = None,
    operators: options.Operators = None,
    bridges: options.Bridges = None,
    remove: Annotated[options.Names, options.user_option("--remove", "NAME", "Remove a user.")] = None,
    nodes: Annotated[
        str | None,
        _server_option("--nodes", "HOST[:PORT[:CLUSTER_PORT]],...", "Where clients reach them. Default: 127.0.0.1."),
    ] = None,
    listen: Annotated[str | None, _server_option("--listen", "ADDRESS", "Bind this, such as 0.0.0.0.")] = None,
    tls: Annotated[
        bool | None,
        _server_option("--tls/--no-tls", None, "With a private authority. Default: on, except on loopback."),
    ] = None,
    tls_cert: Annotated[
        Path | None, _server_option("--tls-cert", "PEM", "Your own certificate, or its renewal.")
    ] = None,
    tls_key: Annotated[Path | None, _server_option("--tls-key", "PEM", "Its key.")] = None,
    tls_ca: Annotated[Path | None, _server_option("--tls-ca", "PEM", "The authority that signed it.")] = None,
    server_dir: Annotated[
        str | None, _server_option("--server-dir", "PATH", "Where the servers see this folder, such as a mount point.")
    ] = None,
    store_dir: Annotated[
        Path | None, _server_option("--store-dir", "PATH", "Where they keep data. Default: beside each config.")
    ] = None,
    max_store: Annotated[str | None, _server_option("--max-store", "SIZE", "Each one's disk limit, as 50GiB.")] = None,
    monitor_port: Annotated[
        int | None, _server_option("--monitor-port", "PORT", "Serve NATS monitoring on loopback.")
    ] = None,
) -> None:
    """Write nats-server config and credentials. Run it again to add or remove users: passwords never change."""
    folder = folder.expanduser()
    added = options.read_users(apps, approvers, operators, workers, bridges)
    placed = _nodes(nodes) if nodes is not None else None
    own = _own_certificate(tls, tls_cert, tls_key, tls_ca)
    max_file_store = _size(max_store) if max_store is not None else None

    if Deployment.exists(folder):
        deployment = Deployment.open(folder)
        _check_unchanged(deployment, placed, True if own else tls, server_dir, store_dir)
        before, configs = deployment.plan, _server_files(deployment)
        if listen and tls is None:
            _check_not_exposed(deployment, listen)
        staying = users.without(before.users, options.names(remove))
        added += options.read_grants(events, calls, [*staying, *added])
        # Find a mistake in the users before anything is written.
        users.merged(staying, added)
        if own:
            deployment.renew_certificates(own)
        deployment.tune(listen=listen, server_dir=server_dir, max_file_store=max_file_store, monitor_port=monitor_port)
        needs_restart = deployment.plan != before
        deployment.change_users(add=added, remove=options.names(remove))
        _say_changed(deployment, changed=_server_files(deployment) != configs, needs_restart=needs_restart)
        return

    if remove:
        raise ConfigError(f"{folder} holds no deployment to remove a user from. Name its folder with --dir.")
    _check_empty(folder)
    placed = placed or (Node(LOOPBACK, CLIENT_PORT, CLUSTER_PORT),)
    if tls is None:
        tls = not _only_loopback(listen, placed)
    deployment = Deployment.create(
        folder,
        nodes=[(node.host, node.port, node.cluster_port) for node in placed],
        tls=own or tls,
        listen=listen,
        server_dir=server_dir,
        store_dir=store_dir,
        max_file_store=max_file_store,
        monitor_port=monitor_port,
        first_users=[*added, *options.read_grants(events, calls, added), *_default_users(added)],
    )
    _say_created(deployment)


def _default_users(given: list[User]) -> list[User]:
    """No worker: its rights depend on its tools."""
    taken = {user.kind for user in given} | {user.name.lower() for user in given}
    return [u for u in (users.app("app"), users.operator("operator"), users.bridge("bridge")) if u.name not in taken]


def _nodes(text: str) -> tuple[Node, ...]:
    nodes: list[Node] = []
    for part in options.names([text]):
        match = _NODE.fullmatch(f"[{part}]" if ip_address(part) else part)
        if match is None:
            raise ConfigError(f"--nodes has {part!r}, which is not HOST, HOST:PORT or HOST:PORT:CLUSTER_PORT.")
        host = (match["ipv6"] or match["host"]).lower()
        step = sum(node.host == host for node in nodes)
        nodes.append(Node(host, int(match["port"] or CLIENT_PORT + step), int(match["cluster"] or CLUSTER_PORT + step)))
    if not nodes:
        raise ConfigError("--nodes names no host.")
    return tuple(nodes)


def _own_certificate(tls: bool | None, cert: Path | None, key: Path | None, ca: Path | None) -> OwnCertificate | None:
    if not (cert or key or ca):
        return None
    if not (cert and key and ca) or tls is False:
        raise ConfigError("Give --tls-cert, --tls-key and --tls-ca together, and without --no-tls.")
    return OwnCertificate(cert, key, ca)


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().upper())
    if match is None:
        raise ConfigError(f"--max-store is {text!r}. Write a whole number and a unit, such as 500MiB or 50GiB.")
    return int(match[1]) << (10 * " KMGT".index(match[2] or " "))


def _check_empty(folder: Path) -> None:
    with explained(f"use {folder} as a folder"):
        if folder.exists() and not all(_HARMLESS.fullmatch(path.name) for path in folder.iterdir()):
            raise ConfigError(f"{folder} holds other files. Give --dir a new or empty folder: it will hold passwords.")


def _check_unchanged(
    deployment: Deployment,
    nodes: tuple[Node, ...] | None,
    tls: bool | None,
    server_dir: str | None,
    store_dir: Path | None,
) -> None:
    plan = deployment.plan
    if plan.development:
        raise ConfigError(f"{deployment.folder} belongs to `toolbus dev`. Give --dir another folder.")
    fixed = {
        "--nodes": (nodes, plan.nodes),
        "--tls": (tls, plan.tls_ca is not None),
        # With the stores elsewhere, only the certificates' paths depend on it.
        "--server-dir": (None if plan.store_dir else server_dir, plan.server_dir),
        "--store-dir": (store_dir and os.path.abspath(store_dir), plan.store_dir),
    }
    for flag, (given, present) in fixed.items():
        if given is not None and given != present:
            raise ConfigError(
                f"{deployment.folder} was made with another {flag}, which its credentials or data depend on. "
                "Leave that option out, or use a new --dir."
            )


def _only_loopback(listen: str | None, nodes: tuple[Node, ...]) -> bool:
    return all(map(is_loopback, [listen or LOOPBACK, *(node.host for node in nodes)]))


def _check_not_exposed(deployment: Deployment, listen: str) -> None:
    plan = deployment.plan
    if not plan.tls_ca and _only_loopback(plan.listen, plan.nodes) and not is_loopback(listen):
        raise ConfigError(
            f"{deployment.folder} has no TLS, so on {listen} passwords and calls would cross the network unencrypted. "
            "Use a new --dir, or add --no-tls if that network is private."
        )


def _server_files(deployment: Deployment) -> list[bytes]:
    paths = [path for config in deployment.config_paths for path in (config, config.with_name("cert.pem"))]
    with explained(f"read the configs in {deployment.folder}"):
        return [path.read_bytes() for path in paths if path.exists()]


def _say_users(deployment: Deployment) -> None:
    width = max(map(len, deployment.users))
    for name, user in deployment.users.items():
        rights = [
            {"core": "the core actors", "system": "the servers' reports"}.get(user.kind, user.kind),
            f"answers the approvals of {user.approves}" if user.approves else "may approve" if user.approver else "",
            f"calls as {user.app}" if user.kind == "bridge" else "",
            f"tools: {', '.join(user.tools)}" if user.tools else "",
            f"events: {', '.join(user.events)}" if user.events else "",
            f"calls: {', '.join(user.calls)}" if user.calls else "",
        ]
        typer.echo(f"  creds/{name + '.json':<{width + 5}}  {'; '.join(filter(None, rights))}")


def _say_created(deployment: Deployment) -> None:
    plan = deployment.plan

    def using(kind: str, command: str) -> str:
        name = next(user.name for user in plan.users if user.kind == kind)
        return f"  TOOLBUS_CREDS={shlex.quote(str(deployment.credentials_path(name)))} {command}"

    typer.echo(f"Wrote {deployment.folder}, for {', '.join(deployment.urls)}. Give each process only its own file:")
    _say_users(deployment)
    typer.echo("\nStart nats-server 2.15 or later:")
    for node, config in zip(plan.nodes, deployment.config_paths, strict=True):
        home = Path(plan.server_dir or deployment.folder, config.parent.name)
        where = f"  # on {node.host}, with {config.parent.name}/ at that path" if plan.server_dir else ""
        typer.echo(f"  nats-server -c {shlex.quote(str(home / config.name))}{where}")
    typer.echo(f"Start the core actors:\n{using('core', 'toolbus serve')}")
    if any(user.kind == "worker" for user in plan.users):
        typer.echo(f"Start a worker:\n{using('worker', 'toolbus worker FILE.py')}")
    else:
        typer.echo(f"Add a worker:\n  toolbus init --dir {shlex.quote(str(deployment.folder))} --worker NAME=TOOL,...")


def _say_changed(deployment: Deployment, *, changed: bool, needs_restart: bool) -> None:
    typer.echo(f"{deployment.folder} {'now holds' if changed else 'is unchanged. It holds'}:")
    _say_users(deployment)
    if changed:
        copy = "give each server its node folder's new files, then " if deployment.plan.server_dir else ""
        step = "restart each nats-server" if needs_restart else "send each nats-server SIGHUP (kill -HUP PID)"
        typer.echo(f"\nTo put this in force, {copy}{step}.")
