"""A deployment as users run it: nats-server, `toolbus serve` and `toolbus worker`, each a process of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

import toolbus
from tests.chaos import clock, ledger
from tests.chaos.disk import Disk
from tests.chaos.proxy import Proxy
from tests.deployments import add_app, add_operator, add_worker
from tests.kit import until
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.nodes import LOOPBACK
from toolbus.deploy.process import NatsProcess
from toolbus.deploy.replicas import replication
from toolbus_actors.executor.store.journal import STREAM
from toolbus_actors.executor.store.labels import Labels
from toolbus_actors.runtime.link import open_link
from toolbus_actors.runtime.servers import server_reports
from toolbus_contracts import subjects
from toolbus_contracts.core import Alive

HERE = Path(__file__).parent
TOOLS = ["lookup", "store", "charge", "move", "refund", "erase", "order", "act", "peek"]
POLICY = """
[[rule]]
tools = ["charge"]
when = "has(input.mode) && input.mode == 'forbidden'"
decision = "deny"

[[rule]]
tools = ["*"]
decision = "allow"
"""
PATIENCE = 120


class Signalled:
    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)


class Node(Signalled, NatsProcess):
    def __init__(self, binary, config, folder):
        self.name = config.parent.name
        super().__init__(binary, config, folder / f"{self.name}.log")
        # The proxies between it and the other nodes.
        self.routes = []
        self.store = config.with_name("store")
        self.disk = None

    def term(self, group):
        """Raft's count of a group's elections, from this node's own files."""
        return int.from_bytes((self.store / "jetstream/SYS/_js_" / group / "tav.idx").read_bytes()[:8], "little")

    def wipe(self):
        self.kill()
        shutil.rmtree(self.store / "jetstream")

    def unplug(self):
        self.freeze()
        self.disk.cut_power()
        self.kill()
        self.disk.power_on()

    def isolate(self):
        """From the other nodes. Its clients still reach it."""
        for proxy in self.routes:
            proxy.hold()

    def rejoin(self):
        for proxy in self.routes:
            proxy.cut()

    async def restart(self):
        await anyio.to_thread.run_sync(self.start)


class Part(Signalled):
    """One `toolbus` command, which reaches NATS through a proxy of its own. It can be started again."""

    def __init__(self, name, arguments, env, folder, proxy):
        self.name, self.arguments, self.env, self.proxy = name, arguments, env, proxy
        self.log = folder / f"{name}.log"
        self.process = None
        self.clock = folder / f"{name}.clock"
        clock.set_offset(self.clock, 0)
        self.env["CHAOS_CLOCK"] = str(self.clock)

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process.poll() is None

    def start(self):
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            # In a group of its own, the system ends it even while it is frozen, should the test's process die.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.launch", *self.arguments],
                cwd=HERE.parent.parent,
                env=self.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    @property
    def output(self):
        """Since the latest start."""
        return self.log.read_bytes()[self._log_start :].decode()

    async def ready(self):
        await until(lambda: "ready: " in self.output or not self.running, f"{self.name} to start")
        assert self.running, f"{self.name} ended as it started: {self.output}"

    async def restart(self):
        self.start()
        await self.ready()

    def kill(self):
        with self.process:
            self.process.kill()

    async def terminate(self):
        self.process.terminate()
        return await self.ended()

    async def ended(self):
        """Returns the exit status."""
        await until(lambda: not self.running, f"{self.name} to drain")
        self.process.stdin.close()
        return self.process.returncode


class Cluster:
    def __init__(self, folder, stack, nodes, settings, flush):
        self.folder, self._stack = folder, stack
        self.deployment = deployment = Deployment.create(folder / "deployment", nodes=nodes, flush=flush)
        add_app(deployment, "store", approver=True)
        add_operator(deployment, "ops")
        add_worker(deployment, "shop", TOOLS)
        binary = find_server()
        self.nodes = [Node(binary, path, folder) for path in deployment.config_paths]
        self.parts = []
        self.ledger = folder / "ledger"
        self.ledger.touch()
        self.policy = folder / "policy.toml"
        self.policy.write_text(POLICY)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOOLBUS_")}
        self.env = inherited | {f"TOOLBUS_{name.upper()}": str(value) for name, value in settings.items()}
        # Compiling toolbus anew at each of the many starts would take most of the time.
        self.env |= {"CHAOS_LEDGER": str(self.ledger), "PYTHONDONTWRITEBYTECODE": ""}
        self.env |= {} if flush else {"CHAOS_WITHOUT_FLUSH": "1"}

    async def proxy(self, watch_for=b"", ports=None):
        proxy = Proxy(watch_for)
        self._stack.callback(proxy.close)
        await proxy.open(ports or [node.port for node in self.deployment.plan.nodes])
        return proxy

    async def proxy_routes(self):
        """Before the nodes start. Each dials the others through proxies, and tells them of a port that is closed."""
        closed = self._stack.enter_context(socket.socket())
        closed.bind((LOOPBACK, 0))
        ports = {
            node: planned.cluster_port for node, planned in zip(self.nodes, self.deployment.plan.nodes, strict=True)
        }
        for node in self.nodes:
            config = node.config.read_text().replace(
                f'advertise: "{LOOPBACK}:{ports[node]}"', f'advertise: "{LOOPBACK}:{closed.getsockname()[1]}"'
            )
            for other in [each for each in self.nodes if each is not node]:
                proxy = await self.proxy(ports=[ports[other]])
                config = config.replace(f'@{LOOPBACK}:{ports[other]}"', f'@{proxy.urls[0].removeprefix("nats://")}"')
                node.routes.append(proxy)
                other.routes.append(proxy)
            node.config.write_text(config)

    async def add(self, kind, user, arguments, env):
        proxy = await self.proxy()
        name = f"{kind}{len(self.parts) + 1}"
        own = {
            "TOOLBUS_URL": ",".join(proxy.urls),
            "TOOLBUS_CREDS": str(self.deployment.credentials_path(user)),
            "TOOLBUS_DIR": str(self.folder / name),
        }
        part = Part(name, arguments, self.env | own | env, self.folder, proxy)
        part.start()
        self._stack.callback(part.kill)
        self.parts.append(part)
        return part

    async def add_core(self, *actors, **env):
        """Like `add_worker`, it does not wait for the process to be ready."""
        actors = actors or ("router", "authorizer", "executor")
        policy = ["--policy", str(self.policy)] if "authorizer" in actors else []
        return await self.add(actors[-1], "core", ["serve", *actors, *policy], env)

    async def add_worker(self, source="shop.py", **env):
        return await self.add("worker", "shop", ["worker", str(HERE / source)], env)

    async def ready(self):
        for part in self.parts:
            if part.process.returncode is None:
                await part.ready()

    async def connect(self, user, url=None):
        return await self._stack.enter_async_context(
            toolbus.connect(url or ",".join(self.deployment.urls), self.deployment.credentials(user))
        )

    async def open_core_link(self):
        self.link = await self._stack.enter_async_context(open_link(self.deployment.credentials("core"), "test"))

    async def form(self):
        if len(self.nodes) > 1:
            await until(self._is_formed, "every node to join JetStream")

    async def _is_formed(self):
        for report in await self.link.uninterrupted(server_reports):
            meta = report["jetstream"].get("meta", {})
            if meta.get("leader") == report["server_name"]:
                return sum(peer["current"] for peer in meta.get("replicas", ())) == len(self.nodes) - 1
        return False

    async def jetstream(self, operation, body=b""):
        """The answer to a request about the journal, or {} if none comes."""
        with self.link.exchange() as exchange:
            exchange.send(f"$JS.API.STREAM.{operation}.{STREAM}", body)
            return msgspec.json.decode(await exchange.receive(1) or b"{}")

    @asynccontextmanager
    async def overhear(self, subject, url=None):
        """Yields a count of the messages on each subject that matches, as the node at `url` sees them."""
        heard, core = Counter(), self.deployment.credentials("core")
        async with (
            open_link(msgspec.structs.replace(core, urls=[url] if url else core.urls), "test") as link,
            link.listen(subject, lambda subject, *_: heard.update([subject])),
        ):
            await link.settle()
            yield heard

    async def is_halted(self):
        """Whether an executor has found that the journal went back, and waits for an operator."""
        return Labels.of((await self.jetstream("INFO")).get("config", {}).get("metadata")).lost is not None

    async def is_replicated(self):
        """Whether every node, by its own account, has the whole journal."""
        info = await self.jetstream("INFO")
        if not info.get("cluster", {}).get("leader"):
            return False
        return (
            len(info["cluster"].get("replicas", ())) == len(self.nodes) - 1
            and not (await replication(self.link, info)).behind
        )

    async def leading_node(self):
        name = (await self.jetstream("INFO")).get("cluster", {}).get("leader")
        return next((node for node in self.nodes if node.name == name), None)

    async def leading_executor(self):
        """The one that last said so in its log, if the bus says that any leads."""
        with self.link.exchange() as exchange:
            exchange.send(subjects.ping("executor"), b"")
            while answer := await exchange.receive(0.3):
                if msgspec.json.decode(answer, type=Alive).leading:
                    break
            else:
                return None
        leads = [part for part in self.parts if part.running and _says_it_leads(part.output)]
        return max(leads, key=lambda part: _says_it_leads(part.output), default=None)

    def entries(self, ticket=None):
        return [entry for entry in ledger.read(self.ledger) if ticket in (None, entry.ticket)]

    def starts(self, ticket):
        return [entry for entry in self.entries(ticket) if entry.event == "start"]

    async def started(self, ticket, count=1):
        """Wait for that many starts, and return the worker that made the last."""
        await until(lambda: len(self.starts(ticket)) >= count, f"{ticket} to start")
        pid = self.starts(ticket)[count - 1].pid
        return next(part for part in self.parts if part.pid == pid)

    def open_gate(self, name):
        (self.folder / name).touch()


def _says_it_leads(output):
    """The log's line, which begins with the time; empty if it has stepped down since."""
    lines = [line for line in output.splitlines() if "his executor" in line]
    return lines[-1] if lines and lines[-1].endswith("leads.") else ""


@asynccontextmanager
async def open_cluster(folder, nodes=1, *, disks=False, flush=True, **settings):
    """With `disks`, each node's power can be cut."""
    async with AsyncExitStack() as stack:
        cluster = Cluster(folder, stack, nodes, settings, flush)
        await cluster.proxy_routes()
        for node in cluster.nodes:
            if disks:
                node.disk = stack.enter_context(Disk(node.store))
            stack.callback(node.kill)
            await node.restart()
        await cluster.open_core_link()
        await cluster.form()
        yield cluster
