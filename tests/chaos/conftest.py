from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

import toolbus
from tests.chaos.cluster import TOOLS, Cluster, Part, open_cluster


@dataclass
class Trial:
    """A running cluster, with a session and an operator on it."""

    cluster: Cluster
    cores: list[Part]
    workers: list[Part]
    session: toolbus.Session
    operator: toolbus.Bus

    async def call(self, tool, ticket, **input):
        return await self.session.call(tool, {"ticket": ticket, **input}, key=ticket)

    async def submit(self, tool, ticket, **input):
        return await self.session.submit(tool, {"ticket": ticket, **input}, key=ticket)

    async def state(self, result):
        return (await self.operator.wait(result.call_id, 0)).state

    async def records(self, result):
        return [type(record).__name__ for record in (await self.operator.history(result.call_id)).records]


@pytest.fixture
async def open_shop(tmp_path):
    """Starts a cluster. Each of `cores` lists the actors of one process."""
    async with AsyncExitStack() as stack:

        async def start(*, nodes=1, cores=((),), workers=1, **settings):
            cluster = await stack.enter_async_context(open_cluster(tmp_path, nodes, **settings))
            started = [await cluster.add_core(*actors) for actors in cores]
            copies = [await cluster.add_worker() for _ in range(workers)]
            await cluster.ready()
            session = (await cluster.connect("store")).session("chat", principal="user", tools=TOOLS)
            return Trial(cluster, started, copies, session, await cluster.connect("ops"))

        yield start
