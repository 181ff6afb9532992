"""A bus on a folder that `toolbus init` wrote."""

import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import toolbus
from toolbus.core import Core
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.nodes import loopback_nodes
from toolbus.deploy.process import NatsProcess


class Deployed:
    def __init__(self, folder, stack):
        self.folder = folder
        self.servers = []
        self._stack = stack

    def init(self, *arguments):
        command = [sys.executable, "-m", "toolbus", "init", "--dir", self.folder, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        self.deployment = Deployment.open(self.folder)

    def credentials(self, user):
        return self.deployment.credentials(user)

    async def add_core(self, policy=None):
        core = Core(self.credentials("core"), toolbus.Settings(), self.folder, policy=policy, must_flush=True)
        await self._stack.enter_async_context(core.serve())

    async def connect(self, user):
        return await self._stack.enter_async_context(toolbus.connect(creds=self.deployment.credentials_path(user)))

    async def add_worker(self, worker):
        await self._stack.enter_async_context(
            worker.serve(creds=self.deployment.credentials_path(worker.name), drain=1)
        )


@asynccontextmanager
async def deploy(folder, *arguments, nodes=1):
    """Runs `toolbus init` with the arguments, and starts its servers on free loopback ports."""
    async with AsyncExitStack() as stack:
        deployed = Deployed(folder, stack)
        places = ",".join(f"{node.host}:{node.port}:{node.cluster_port}" for node in loopback_nodes(nodes))
        deployed.init("--nodes", places, *arguments)
        for config in deployed.deployment.config_paths:
            deployed.servers.append(server := NatsProcess(find_server(), config, config.with_name("log")))
            stack.callback(server.kill)
            server.start()
        yield deployed
