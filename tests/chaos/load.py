"""Steady calls in the background of a test."""

import itertools
from contextlib import asynccontextmanager

import anyio

from tests.kit import until


class Load:
    def __init__(self, shop, tool):
        self.results = {}
        self.stopping = False
        self._shop, self._tool = shop, tool
        self._numbers = itertools.count()

    async def call_on(self):
        while not self.stopping:
            ticket = f"load{next(self._numbers)}"
            self.results[ticket] = await self._shop.call(self._tool, ticket)

    async def goes_on(self):
        wanted = len(self.results) + 50
        await until(lambda: len(self.results) >= wanted, "more calls to end")


@asynccontextmanager
async def flawless_load(shop, tool="refund"):
    """Fails unless every call that is made during the block succeeds, and runs once."""
    load = Load(shop, tool)
    async with anyio.create_task_group() as tasks:
        for _ in range(16):
            tasks.start_soon(load.call_on)
        await load.goes_on()
        yield load
        await load.goes_on()
        load.stopping = True
    assert [result for result in load.results.values() if not result.ok] == []
    started = [entry.ticket for entry in shop.cluster.entries() if entry.event == "start"]
    assert sorted(ticket for ticket in started if ticket.startswith("load")) == sorted(load.results)
