"""A worker driven by hand over plain NATS, so that a test decides what it says and when it falls silent."""

import time
from contextlib import asynccontextmanager

import msgspec

from tests.kit import until
from tests.promises.harness import PATIENCE
from tests.toolbus.deploy.plain_nats import connect
from toolbus_contracts import subjects
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import encode
from toolbus_contracts.work import Hello, Orders, Register, Report, RunResult


def spec(name, **fields):
    return ToolSpec(name=name, description="A tool.", effect="write", input_schema={"type": "object"}, **fields)


class HandWorker:
    def __init__(self, nc, name, instance):
        self.nc, self.name, self.instance = nc, name, instance
        self.jobs = []
        self.acknowledged = []

    async def ask(self, subject, message):
        return msgspec.json.decode((await self.nc.request(subject, encode(message), PATIENCE)).data)

    async def offer(self, tool):
        await self.ask(subjects.work(self.name), Hello(instance=self.instance, concurrency=32))
        return await self.ask(subjects.register(self.name, tool.name), Register(instance=self.instance, spec=tool))

    async def report(self, **fields):
        report = Report(instance=self.instance, clock=time.monotonic(), **fields)
        await self.nc.publish(subjects.work(self.name), encode(report))

    async def take(self):
        """Report until a job comes."""

        async def reported():
            await self.report()
            return self.jobs

        return (await until(reported)).pop(0)

    @staticmethod
    def result(run, output):
        return RunResult(run=run, ended="returned", output=msgspec.Raw(encode(output)))

    async def answer(self, run, output):
        """Returns once the executor has dealt with the result."""
        self.acknowledged.clear()
        sent_at = 0

        async def reported():
            nonlocal sent_at
            # As a real worker does: a result that finds no room is dropped, and has to come again.
            if run not in self.acknowledged and time.monotonic() - sent_at > 0.5:
                sent_at = time.monotonic()
                await self.report(results=[self.result(run, output)])
            return run in self.acknowledged

        await until(reported)

    async def obey(self, message):
        orders = msgspec.json.decode(message.data, type=Orders)
        self.jobs += orders.jobs
        self.acknowledged += orders.acknowledged


@asynccontextmanager
async def hand_worker(credentials, name, instance="by-hand"):
    async with connect(credentials, inbox=subjects.Peer("worker", name).inbox) as nc:
        worker = HandWorker(nc, name, instance)
        await nc.subscribe(subjects.orders(name, instance), cb=worker.obey)
        yield worker
