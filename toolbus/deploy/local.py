"""A development server on loopback, whose data, port and credentials live in one folder."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Self

from toolbus.deploy.binary import ServerBinary, find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.files import locked, make_private_folder
from toolbus.deploy.nodes import loopback_nodes
from toolbus.deploy.plan import ANY, User
from toolbus.deploy.process import NatsProcess, PortInUse
from toolbus_actors.runtime.credentials import Credentials
from toolbus_contracts.errors import ConfigError

# Long enough for the server of an owner that was just killed to go.
_LOCK_PATIENCE = 3
_PORT_TRIES = 5


class LocalServer:
    """`with LocalServer(folder) as server:` runs nats-server there. A folder has one owner at a time."""

    binary: ServerBinary
    deployment: Deployment
    process: NatsProcess

    def __init__(
        self,
        folder: Path | str,
        *,
        binary: ServerBinary | None = None,
        say: Callable[[str], None] | None = None,
        max_file_store: int | None = None,
    ) -> None:
        """`max_file_store` counts when the folder is first used."""
        self.folder = Path(folder).absolute()
        self.binary = binary or (find_server(say) if say else find_server())
        self._max_file_store = max_file_store
        self._held = ExitStack()

    def __enter__(self) -> Self:
        make_private_folder(self.folder)
        busy = f"Another toolbus is already running in {self.folder}. Stop it, or use another TOOLBUS_DIR."
        with ExitStack() as held:
            lock = held.enter_context(locked(self.folder / ".owner.lock", patience=_LOCK_PATIENCE, busy=busy))
            self.deployment = self._prepare()
            # The server holds the lock too, so a new one never opens a store that an old one still writes.
            self.process = NatsProcess(
                self.binary, self.deployment.config_paths[0], self.folder / "nats.log", holds=[lock.fileno()]
            )
            held.callback(self.process.stop)
            self._start()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def url(self) -> str:
        return self.deployment.urls[0]

    def credentials(self, role: Literal["app", "worker", "core"]) -> Credentials:
        return self.deployment.credentials(f"dev-{role}")

    def _prepare(self) -> Deployment:
        if Deployment.exists(self.folder):
            deployment = Deployment.open(self.folder)
            if not deployment.plan.development:
                raise ConfigError(f"{self.folder} was made by `toolbus init`. Use another folder for development.")
            deployment.adapt()
            deployment.change_users(add=_users())
            return deployment
        return Deployment.create(
            self.folder,
            development=True,
            max_file_store=self._max_file_store,
            first_users=_users(),
        )

    def _start(self) -> None:
        for _ in range(_PORT_TRIES - 1):
            try:
                return self.process.start()
            except PortInUse:
                self.deployment.adapt(nodes=loopback_nodes(1))
        self.process.start()


def _users() -> list[User]:
    return [
        User(name="dev-app", kind="operator", app="default", approver=True, operator="dev"),
        User(name="dev-worker", kind="worker", worker=ANY, tools=(ANY,), calls=(ANY,)),
        User(name="dev-core", kind="core"),
    ]
