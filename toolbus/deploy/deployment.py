"""A folder with the servers' configs and each user's credentials.

deployment.json      the plan: nodes, users and passwords
node1/nats.conf      one folder for each server, which also holds its certificate and, by default, its store
creds/<name>.json    one file for each user
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from toolbus.deploy import users
from toolbus.deploy.config import server_config, store_dir_in
from toolbus.deploy.files import explained, locked, make_private_folder, write_private
from toolbus.deploy.nodes import check_host, check_nodes, is_loopback, loopback_nodes
from toolbus.deploy.plan import FORMAT, Node, Plan, User, address, node_name
from toolbus.deploy.tls import Certificates, OwnCertificate, generate_certificates, read_certificates
from toolbus_actors.runtime.credentials import Credentials
from toolbus_contracts.errors import ConfigError

PLAN_FILE = "deployment.json"


class Deployment:
    """Each change is written at once, and takes effect when the servers reload their configs."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder = folder
        self.plan = plan

    @classmethod
    def create(
        cls,
        folder: Path | str,
        *,
        nodes: int | Sequence[tuple[str, int, int]] = 1,
        tls: bool | OwnCertificate = False,
        listen: str | None = None,
        server_dir: str | None = None,
        store_dir: Path | str | None = None,
        max_file_store: int | None = None,
        monitor_port: int | None = None,
        flush: bool = True,
        development: bool = False,
        first_users: Iterable[User] = (),
    ) -> Self:
        """`nodes` is (host, client port, cluster port) for each server, or a count of servers on free loopback ports.

        The users `core` and `system` always exist. `Plan` explains the other arguments.
        """
        folder = Path(folder).absolute()
        placed = loopback_nodes(nodes) if isinstance(nodes, int) else tuple(Node(*node) for node in nodes)
        check_nodes(placed)
        if server_dir is None and len({node.host for node in placed}) > 1:
            # The stores are on other machines, so they must not follow this folder if it moves.
            server_dir = str(folder)
        certificates = _certificates(tls, placed)
        plan = Plan(
            nodes=placed,
            users=users.merged(users.built_in(), first_users),
            tls_ca=certificates.ca if certificates else None,
            listen=listen,
            server_dir=server_dir,
            store_dir=os.path.abspath(store_dir) if store_dir else None,
            max_file_store=max_file_store,
            monitor_port=monitor_port,
            flush=flush,
            development=development,
        )
        _check_settings(plan)
        deployment = cls(folder, plan)
        make_private_folder(folder)
        with deployment._lock():
            if cls.exists(folder):
                raise ConfigError(f"{folder} already holds a deployment.")
            if not development and any(folder.glob("creds/*.json")):
                raise ConfigError(f"{folder} holds credentials but no {PLAN_FILE}. Restore it, or use another folder.")
            deployment._hide_from_git()
            if certificates:
                deployment._write_certificates(certificates)
            deployment._write()
        return deployment

    @classmethod
    def open(cls, folder: Path | str) -> Self:
        folder = Path(folder).absolute()
        if not cls.exists(folder):
            raise ConfigError(f"{folder} holds no deployment. `toolbus init` makes one.")
        return cls(folder, _plan_in(folder))

    @staticmethod
    def exists(folder: Path | str) -> bool:
        with explained(f"look into {folder}"):
            return Path(folder, PLAN_FILE).exists()

    @property
    def users(self) -> dict[str, User]:
        return {user.name: user for user in self.plan.users}

    @property
    def config_paths(self) -> list[Path]:
        return [self.folder / node_name(index) / "nats.conf" for index in range(len(self.plan.nodes))]

    @property
    def urls(self) -> list[str]:
        scheme = "tls" if self.plan.tls_ca else "nats"
        return [f"{scheme}://{address(node.host, node.port)}" for node in self.plan.nodes]

    def credentials_path(self, name: str) -> Path:
        return self.folder / "creds" / f"{name}.json"

    def credentials(self, name: str) -> Credentials:
        user = users.named(self.plan.users, name)
        return Credentials(
            urls=self.urls,
            user=user.name,
            password=user.password,
            tls_ca=self.plan.tls_ca,
            **user.role,
        )

    def change_users(self, *, add: Iterable[User] = (), remove: Iterable[str] = ()) -> None:
        """All or nothing. A user who exists keeps the password and gains the new rights."""
        with self._changing():
            self.plan = replace(self.plan, users=users.merged(users.without(self.plan.users, remove), add))

    def tune(
        self,
        *,
        listen: str | None = None,
        server_dir: str | None = None,
        max_file_store: int | None = None,
        monitor_port: int | None = None,
    ) -> None:
        """Change those of these settings that are given. They take effect when the servers restart."""
        given = {
            "listen": listen,
            "server_dir": server_dir,
            "max_file_store": max_file_store,
            "monitor_port": monitor_port,
        }
        with self._changing():
            plan = replace(self.plan, **{name: value for name, value in given.items() if value is not None})
            _check_settings(plan)
            self.plan = plan

    def renew_certificates(self, own: OwnCertificate) -> None:
        """Replace the nodes' certificate with one that the credentials in use already trust."""
        certificates = read_certificates(own, [node.host for node in self.plan.nodes])
        if certificates.ca != self.plan.tls_ca:
            raise ConfigError(f"The credentials in {self.folder} do not trust the authority in {own.ca}.")
        with self._lock():
            self._write_certificates(certificates)

    def adapt(self, *, nodes: Sequence[Node] | None = None) -> None:
        """Fit a development deployment to today's ports and folder."""
        with self._changing():
            self.plan = replace(self.plan, flush=True, nodes=tuple(nodes or self.plan.nodes))

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with locked(self.folder / ".change.lock", patience=30, busy=f"Another process is changing {self.folder}."):
            yield

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock():
            self.plan = _plan_in(self.folder)
            before = {name: self.credentials(name) for name in self.users}
            yield
            for name, credentials in before.items():
                if name not in self.users:
                    with explained(f"remove {self.credentials_path(name)}"):
                        self.credentials_path(name).unlink(missing_ok=True)
                elif self.credentials(name) != credentials:
                    self._write_credentials(name)
            self._write()

    def _write(self) -> None:
        """The plan comes first: if the rest is cut short, the next change writes it again from there."""
        configs = [server_config(self.plan, index, self.folder) for index in range(len(self.plan.nodes))]
        write_private(self.folder / PLAN_FILE, _as_json(self.plan))
        for path, config in zip(self.config_paths, configs, strict=True):
            write_private(path, config.encode())
        for name in self.users:
            if self.plan.development or not self.credentials_path(name).exists():
                self._write_credentials(name)

    def _hide_from_git(self) -> None:
        # The folder may be one of the user's own, whose .gitignore is not ours to replace.
        if not (path := self.folder / ".gitignore").exists():
            write_private(path, b"*\n")

    def _write_credentials(self, name: str) -> None:
        write_private(self.credentials_path(name), _as_json(self.credentials(name)))

    def _write_certificates(self, certificates: Certificates) -> None:
        for config, node in zip(self.config_paths, certificates.nodes, strict=True):
            write_private(config.with_name("ca.pem"), certificates.ca.encode())
            write_private(config.with_name("cert.pem"), node.cert)
            write_private(config.with_name("key.pem"), node.key)


def _check_settings(plan: Plan) -> None:
    if plan.server_dir is not None and not os.path.isabs(plan.server_dir):
        raise ConfigError(f"The servers' folder must be an absolute path, not {plan.server_dir!r}.")
    if plan.listen is not None:
        check_host(plan.listen)
    if plan.max_file_store is not None and not 0 < plan.max_file_store < 2**63:
        raise ConfigError(f"The store's limit must be a positive number of bytes, not {plan.max_file_store}.")
    if plan.monitor_port is not None and not 0 < plan.monitor_port < 65536:
        raise ConfigError(f"{plan.monitor_port} is not a port: use 1 to 65535.")


def _certificates(tls: bool | OwnCertificate, nodes: Sequence[Node]) -> Certificates | None:
    hosts = [node.host for node in nodes]
    if isinstance(tls, OwnCertificate):
        return read_certificates(tls, hosts)
    return generate_certificates(hosts) if tls else None


class _Versioned(msgspec.Struct):
    format: int


def _plan_in(folder: Path) -> Plan:
    """If the folder has moved and the store is on another machine, the servers' paths stay as they were."""
    plan, home = _read_plan(folder / PLAN_FILE), folder / node_name(0)
    if plan.server_dir or plan.store_dir or all(is_loopback(node.host) for node in plan.nodes):
        return plan
    with explained(f"read {home}"):
        if (home / "store").exists() or not (home / "nats.conf").exists():
            return plan
        store = store_dir_in((home / "nats.conf").read_bytes())
    # Another path may have been put in by hand.
    moved = store and store != home / "store" and store.match(f"{home.name}/store")
    return replace(plan, server_dir=str(store.parents[1])) if store and moved else plan


def _read_plan(path: Path) -> Plan:
    try:
        with explained(f"read {path}"):
            text = path.read_text("utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise ConfigError(f"{path} has format {found}, and this toolbus knows {FORMAT}. Upgrade toolbus.")
        return msgspec.json.decode(text, type=Plan)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not a toolbus deployment file in UTF-8: {error}.") from None


def _as_json(value: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"
