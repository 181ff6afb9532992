"""compose.yaml without Docker: each service's own command, environment and health check, as local processes.

Only what a container would supply is changed. A mount point becomes a folder that only the services which mount it are
given, and each host name and port becomes a free port on loopback.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import yaml

from toolbus.deploy.binary import find_server
from toolbus.deploy.nodes import loopback_nodes

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]
NODES = ["nats1", "nats2", "nats3"]


def mounts(service: str) -> dict[str, str]:
    """The volume or folder at each mount point."""
    return {target: source for source, target, *_ in (each.split(":") for each in SERVICES[service]["volumes"])}


@dataclass
class Container:
    process: subprocess.Popen
    log: Path
    health_check: list[str]
    monitor: str


class Stack:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.containers: dict[str, list[Container]] = {}
        self._cleanup = cleanup
        places = loopback_nodes(24)
        self._nodes, self._free = places[:3], [node.port for node in places[3:]]
        # Nodes on one host take their monitoring ports in a row.
        taken = {port for node in places for port in (node.port, node.cluster_port)}
        self._nats_monitor = next(
            node.cluster_port for node in places[3:] if not {node.cluster_port + 1, node.cluster_port + 2} & taken
        )
        self.ports = {"8700": self._free.pop(), "8780": self._free.pop()}
        (folder / "bin").mkdir()
        (folder / "bin" / "nats-server").symlink_to(find_server().path)

    def volume(self, name: str) -> Path:
        path = ROOT / name if name.startswith(".") else self.folder / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def run(self, service: str, *command: str) -> subprocess.CompletedProcess:
        """Like `docker compose run`."""
        words, env, _ = self._prepare(service, command or SERVICES[service]["command"], self._free[0])
        return subprocess.run(words, env=env, cwd=self.folder, capture_output=True, text=True, timeout=120)

    def up(self, **scale: int) -> None:
        """Like `docker compose up --wait --scale`: each service starts once those that it depends on are healthy."""
        done = self.run("init")
        assert done.returncode == 0, done.stderr
        started = {"init"}
        while wave := [
            name for name, each in SERVICES.items() if name not in started >= set(each.get("depends_on", ()))
        ]:
            for name in wave:
                copies = scale.get(name, SERVICES[name].get("deploy", {}).get("replicas", 1))
                running = self.containers.setdefault(name, [])
                running += [self._start(name, number) for number in range(len(running), copies)]
            for name in wave:
                for container in self.containers[name]:
                    self._await_health(container)
            started.update(wave)
        assert started == set(SERVICES)

    def _prepare(self, service: str, command, monitor: int) -> tuple[list[str], dict[str, str], list[str]]:
        root = self.folder / "containers" / service
        for target, source in mounts(service).items():
            if not (link := root / target[1:]).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.volume(source))
        nats_monitor = self._nats_monitor + (NODES.index(service) if service in NODES else 0)
        changes = {
            ",".join(NODES): ",".join(f"{node.host}:{node.port}:{node.cluster_port}" for node in self._nodes),
            "0.0.0.0": "127.0.0.1",
            "${OTEL_EXPORTER_OTLP_ENDPOINT:-}": "",
            **{port: str(local) for port, local in {"8222": nats_monitor, "9464": monitor, **self.ports}.items()},
        }
        pattern = re.compile("|".join(map(re.escape, changes)) + r"|(?<!\S)/(?!dev/)")

        def local(text: str) -> str:
            return pattern.sub(lambda found: changes.get(found[0], f"{root}/"), text)

        described = SERVICES[service]
        env = {name: local(value) for name, value in described.get("environment", {}).items()}
        env["PATH"] = os.pathsep.join([str(self.folder / "bin"), str(Path(sys.executable).parent), os.defpath])
        _, *check = described.get("healthcheck", {}).get("test", ["NONE"])
        return list(map(local, command)), env, list(map(local, check))

    def _start(self, service: str, number: int) -> Container:
        monitor, log = self._free.pop(), self.folder / f"{service}-{number}.log"
        command, env, check = self._prepare(service, SERVICES[service]["command"], monitor)
        with log.open("wb") as file:
            process = subprocess.Popen(command, env=env, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=file)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return Container(process, log, check, f"http://127.0.0.1:{monitor}")

    def _await_health(self, container: Container) -> None:
        give_up, env = (
            time.monotonic() + 120,
            {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        )
        while subprocess.run(container.health_check, env=env, capture_output=True).returncode:
            assert container.process.poll() is None and time.monotonic() < give_up, container.log.read_text()
            time.sleep(0.3)
