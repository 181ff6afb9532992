"""The flows in one worker copy's memory: starting them, keeping suspended ones for a while, and dropping them."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal
from toolbus_actors.worker.context import Context, RunControl, control_of
from toolbus_actors.worker.flows.flow import Flow
from toolbus_actors.worker.flows.post import Post
from toolbus_actors.worker.flows.run import FlowRun
from toolbus_actors.worker.flows.values import StepRunner
from toolbus_actors.worker.reporter import Reporter
from toolbus_actors.worker.run import Run
from toolbus_actors.worker.tools.definition import Tool
from toolbus_actors.worker.user_tasks import UserTasks
from toolbus_contracts.flows import FlowNews
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import BadMessage, Decoder
from toolbus_contracts.work import MAX_PRODUCED, FlowJob, Job, RunResult

log = logging.getLogger("toolbus.worker")

_decode_news: Decoder[FlowNews] = Decoder(FlowNews)

_TICK = 0.02
_MAX_SUSPENDED = 2000
# A drain waits this long for a flow whose own code is busy.
_DRAIN_PATIENCE = 5.0

MakeRun = Callable[[Job, Tool, float], Run]


class FlowHost:
    def __init__(
        self,
        link: Link,
        peer: Peer,
        tools: Mapping[str, Tool],
        reporter: Reporter,
        make_run: MakeRun,
        concurrency: int,
        settings: Settings,
    ) -> None:
        self.post = Post(link, peer, {tool.spec.name for tool in tools.values()}, reporter.report_soon)
        self._reporter, self._make_run, self._linger = reporter, make_run, settings.flow_linger
        self._steps = StepRunner(concurrency)
        # By call id.
        self._flows: dict[str, FlowRun] = {}
        self._controls: dict[FlowRun, RunControl] = {}
        # Those that are attached or ask to be, and the suspended ones with when they are dropped, oldest first.
        self._watched: set[FlowRun] = set()
        self._suspended: dict[FlowRun, float] = {}
        self._started = Signal()

    @property
    def held(self) -> list[str]:
        return [flow.job.run for flow in self._watched if flow.attached]

    def start(self, job: Job, limits: FlowJob, tool: Tool, start_by: float, tasks: UserTasks) -> None:
        flow = self._flows.get(job.call_id)
        if flow and flow.job.run == job.run:
            return
        # It can go on only if no other run has come between.
        if flow and not flow.attached and _number(job.run) == _number(flow.job.run) + 1:
            del self._suspended[flow]
            control = self._controls[flow]
            control.job, control.progress.run = job, job.run
            flow.attach(job, limits)
        else:
            if flow:
                self._drop(flow)
            flow = self._flows[job.call_id] = FlowRun(job, limits, self)
            as_tool = dataclasses.replace(tool, bind=partial(self._bind, flow, tool))
            run = self._make_run(job, as_tool, start_by)
            self._controls[flow] = run.control
            tasks.start(self._perform(flow, run))
        self.watch(flow)

    def _bind(self, flow: FlowRun, tool: Tool, input_json: bytes, ctx: Context) -> Callable[[], Awaitable[Any]]:
        api = Flow(control_of(ctx), flow, tool.spec.calls or [], self._steps)
        return partial(flow.run_code, tool.bind(input_json, api))

    async def _perform(self, flow: FlowRun, run: Run) -> None:
        if not flow.dropped:
            flow.task = asyncio.current_task()
            result = await run.perform(self._steps.threads)
            flow.task = None
            # Tasks that its code has only just made get to ask for their steps.
            await asyncio.sleep(0)
            flow.finish(result)

    def watch(self, flow: FlowRun) -> None:
        self._watched.add(flow)
        self._started.set()

    def detach(self, flow: FlowRun, result: RunResult) -> None:
        produced = self._controls[flow].produced
        self._reporter.add_result(replace(result, run=flow.job.run, produced=produced[-MAX_PRODUCED:]))
        produced.clear()
        if result.ended != "suspended" or self._reporter.draining:
            self._drop(flow)
            return
        self._watched.discard(flow)
        self._suspended[flow] = time.monotonic() + self._linger
        self._started.set()
        if len(self._suspended) > _MAX_SUSPENDED:
            self._drop(next(iter(self._suspended)))

    def _drop(self, flow: FlowRun) -> None:
        del self._flows[flow.job.call_id], self._controls[flow]
        self._watched.discard(flow)
        self._suspended.pop(flow, None)
        flow.drop()

    def hand_back(self, run: str) -> None:
        """Another copy will replay it."""
        flow = self._flows.get(run.partition(".")[0])
        if flow and flow.attached and flow.job.run == run:
            self.detach(flow, RunResult(run=run, ended="interrupted"))

    def drop_suspended(self) -> None:
        for flow in list(self._suspended):
            self._drop(flow)

    @asynccontextmanager
    async def open(self, tasks: TaskGroup) -> AsyncIterator[None]:
        """Leave this before the tasks of users' code are cancelled, so that no flow can react to that."""
        tasks.start_soon(self._keep_time)
        try:
            yield
        finally:
            self._close()

    def _close(self) -> None:
        for run in self.held:
            self.hand_back(run)
        self.drop_suspended()

    async def drain(self) -> None:
        """Hand each flow back as soon as it waits for a step."""
        self.drop_suspended()
        with anyio.move_on_after(_DRAIN_PATIENCE):
            while self._watched:
                for flow in [each for each in self._watched if each.replay.awaited and not each.is_computing]:
                    self.hand_back(flow.job.run)
                await anyio.sleep(_TICK)
        self._close()

    def on_news(self, _subject: str, _reply: str, data: bytes | None) -> None:
        try:
            news = _decode_news(data or b"")
        except BadMessage as error:
            log.warning("Dropped bad news of flows: %r", str(error))
            return
        for each in news.progress:
            if (flow := self._flows.get(each.call_id)) and (listener := flow.listeners.get(each.step)):
                listener(each.progress)
        for page in news.pages:
            if flow := self._flows.get(page.call_id):
                flow.hear(page)

    async def _keep_time(self) -> None:
        while True:
            if self._watched:
                await asyncio.sleep(_TICK)
            else:
                with anyio.move_on_after(min(self._linger, 1) if self._suspended else None):
                    await self._started.wait()
            for flow in list(self._watched):
                flow.tick()
            now = time.monotonic()
            while self._suspended and next(iter(self._suspended.values())) < now:
                self._drop(next(iter(self._suspended)))


def _number(run: str) -> int:
    return int(run.partition(".")[2])
