"""One running copy of a worker.

It stops in this order: take no more work, finish what runs, see the results stored, say goodbye.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.runtime.link import Link, decode_done
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_actors.worker.flows.host import FlowHost
from toolbus_actors.worker.heartbeat import BEATS_PER_LEASE, Heartbeat, decode_renewed
from toolbus_actors.worker.models.tool import ModelTool, tool_key
from toolbus_actors.worker.reconciler import Reconciler
from toolbus_actors.worker.reporter import Reporter
from toolbus_actors.worker.run import Run
from toolbus_actors.worker.subscriber import EventHandler, Subscriber
from toolbus_actors.worker.tools.definition import Tool
from toolbus_actors.worker.user_tasks import UserTasks
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden, RequestRejected
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import ALL_TOOLS, Peer
from toolbus_contracts.wire import BadMessage, Decoder
from toolbus_contracts.work import Beat, Goodbye, Hello, Job, Orders, Register, RegisterModel, RunResult, Welcome

log = logging.getLogger("toolbus.worker")

_decode_orders: Decoder[Orders] = Decoder(Orders)
_decode_welcome: Decoder[Welcome] = Decoder(Welcome | Rejected)

_FOREVER = float("inf")
_HURRIED_GOODBYE = 0.5


class WorkerActor:
    _tasks: TaskGroup
    _performing: UserTasks

    def __init__(
        self,
        link: Link,
        name: str,
        concurrency: int,
        tools: Mapping[str, Tool],
        handlers: Sequence[EventHandler],
        settings: Settings,
        state: object,
    ) -> None:
        self._link = link
        self._peer = peer = Peer("worker", name)
        self._concurrency = concurrency
        self._tools = tools
        self._settings = settings
        self._state = state
        self._open_artifacts = partial(Artifacts, link, peer, settings)
        self._ask = partial(link.ask, peer, subjects.work(name))
        self._runs: dict[str, Run] = {}
        self._threads = anyio.CapacityLimiter(concurrency)
        self._reporter = Reporter(link, name, link.id, lambda: [*self._runs, *self._flows.held])
        self._flows: FlowHost = FlowHost(link, peer, tools, self._reporter, self._make_run, concurrency, settings)
        loop = asyncio.get_running_loop()
        self._heartbeat = Heartbeat(
            link.credentials, peer, link.id, settings.lease, self._flag, lambda: loop.call_soon_threadsafe(self._resync)
        )
        # A worker with no tools of its own can only mean those of others.
        self._subscribers = [
            Subscriber(link, peer, link.id, handler, handler.tool or (None if tools else ALL_TOOLS), settings)
            for handler in handlers
        ]
        self._introduce_again = Signal()
        self._drain = anyio.Event()
        self._drained = anyio.Event()

    async def drain(self) -> None:
        """Stop in good order. `run` then returns."""
        self._drain.set()
        await self._drained.wait()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        link = self._link
        try:
            async with (
                task_group() as self._tasks,
                UserTasks() as self._performing,
                link.listen(subjects.orders(self._peer.name, link.id), self._on_orders),
                link.listen(subjects.flow_news(self._peer.name, link.id), self._flows.on_news),
                self._flows.open(self._tasks),
            ):
                await self._hello()
                await self._tasks.start(self._heartbeat.run)
                for subscriber in self._subscribers:
                    await subscriber.subscribe(_FOREVER)
                await self._register_all(again=False)
                link.on_connect.append(self._resync)
                self._tasks.start_soon(self._keep_reporting)
                self._tasks.start_soon(self._reporter.send_on_credit)
                self._tasks.start_soon(self._keep_in_reach)
                self._tasks.start_soon(self._stay_introduced)
                for tool in self._tools.values():
                    if tool.reconcile:
                        reconciler = Reconciler(link, self._peer, tool.reconcile, self._heartbeat, self._make_run)
                        self._tasks.start_soon(reconciler.run)
                async with task_group() as subscribers:
                    for subscriber in self._subscribers:
                        subscribers.start_soon(subscriber.run)
                    task_status.started()
                    await self._drain.wait()
                    for subscriber in self._subscribers:
                        subscriber.drain()
                    await self._finish_runs()
                self._tasks.cancel_scope.cancel()
            # Long enough for a change of leader. Without a goodbye, a job that was on its way would end `unknown`.
            await self._say_goodbye(self._settings.failover_after + 1 if link.connected else 0)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self._say_goodbye(_HURRIED_GOODBYE)
            raise
        finally:
            self._drained.set()

    async def _hello(self) -> None:
        hello = Hello(instance=self._link.id, concurrency=self._concurrency, host=socket.gethostname()[:256])
        while True:
            try:
                welcome = await self._link.ask(self._peer, subjects.work(self._peer.name), hello, _decode_welcome, 5)
            except BusUnavailable:
                log.warning("Worker %s is waiting for an executor.", self._peer.name)
            except Forbidden:
                raise ConfigError(f"These credentials are not those of the worker {self._peer.name!r}.") from None
            else:
                self._heartbeat.lease = welcome.lease
                return

    async def _register_all(self, *, again: bool) -> None:
        async def register(tools: Iterable[Tool]) -> None:
            for tool in tools:
                try:
                    await self._register(tool, again)
                except ConfigError as error:
                    if tool.on_refused:
                        tool.on_refused(error)
                    elif again:
                        log.error("%s", error)
                    else:
                        raise

        remaining = iter(self._tools.values())
        async with task_group() as tasks:
            for _ in range(16):
                tasks.start_soon(register, remaining)

    async def _register(self, tool: Tool, again: bool) -> None:
        worker, name = self._peer.name, tool.spec.name
        request = (
            RegisterModel(instance=self._link.id, spec=msgspec.to_builtins(tool.model_spec))
            if isinstance(tool, ModelTool)
            else Register(instance=self._link.id, spec=tool.spec, again=again)
        )
        try:
            await self._link.ask(self._peer, subjects.register(worker, name), request, decode_done, _FOREVER)
        except Forbidden:
            raise ConfigError(
                f"The credentials of {worker!r} do not list the tool {name!r}. "
                f"Add it with `toolbus init --worker {worker}={name}`, or with `--bridge` for a bridge."
            ) from None
        except RequestRejected as error:
            raise ConfigError(str(error)) from None

    async def _stay_introduced(self) -> None:
        while True:
            await self._introduce_again.wait()
            await self._hello()
            await self._register_all(again=True)
            self._resync()

    async def _keep_reporting(self) -> None:
        while True:
            self._reporter.report_fully()
            await anyio.sleep(min(self._heartbeat.lease / BEATS_PER_LEASE, 1))

    async def _keep_in_reach(self) -> None:
        """Reports get no answer, and only a question that gets none makes the link leave a node that is cut off."""
        beat = Beat(instance=self._link.id)
        while True:
            await anyio.sleep(self._heartbeat.lease / BEATS_PER_LEASE)
            with suppress(RequestRejected, BadMessage):
                await self._link.ask(self._peer, subjects.work(self._peer.name), beat, decode_renewed, _FOREVER)

    def _resync(self) -> None:
        self._reporter.report_fully(resend_all=True)
        for run in self._runs.values():
            run.resend_progress()

    def _on_orders(self, _subject: str, _reply: str, data: bytes | None) -> None:
        reporter = self._reporter
        try:
            orders = _decode_orders(data or b"")
        except BadMessage as error:
            log.warning("Dropped bad orders: %r", str(error))
            return
        # The executor takes back a job that did not arrive in order, so running it late would run it twice.
        if orders.mark <= reporter.obeyed:
            return
        new_leader = 0 < reporter.obeyed[0] < orders.mark[0]
        reporter.obeyed = orders.mark
        if new_leader:
            # The journal may have been restored, and then what they remember never happened.
            self._flows.drop_suspended()
        for run in orders.acknowledged:
            reporter.acknowledge(run)
        if orders.jobs:
            self._heartbeat.note_claim(orders.start_by - self._heartbeat.lease / 2)
        for job in orders.jobs:
            tool = self._tools.get(tool_key(job.tool, job.model))
            if tool is None or reporter.draining:
                reporter.add_result(RunResult(run=job.run, ended="unstarted", detail="The worker was stopping."))
            elif job.flow and job.run not in reporter.unacknowledged:
                self._flows.start(job, job.flow, tool, orders.start_by, self._performing)
            # A journal that was restored from a backup can hand out a run again.
            elif job.run not in self._runs and job.run not in reporter.unacknowledged:
                self._runs[job.run] = self._make_run(job, tool, orders.start_by)
                self._performing.start(self._perform(job.run))
        for run in orders.stop:
            if run in self._runs:
                self._runs[run].stop()
            self._flows.hand_back(run)
        if orders.stranger or new_leader:
            self._introduce_again.set()
        if orders.probe:
            reporter.report_soon()

    def _make_run(self, job: Job, tool: Tool, start_by: float) -> Run:
        return Run(job, tool, start_by, self._reporter, self._open_artifacts, self._ask, self._settings, self._state)

    async def _perform(self, run: str) -> None:
        result = await self._runs[run].perform(self._threads)
        ended = self._runs.pop(run)
        self._reporter.add_result(result)
        if result.ended == "interrupted" and (late := await ended.late_result()):
            # The acknowledgement of the first result must not pass for that of the second.
            while run in self._reporter.unacknowledged:
                await anyio.sleep(0.05)
            self._reporter.add_result(late)

    def _flag(self, names: Iterable[str] | None) -> None:
        """Called by the heartbeat's thread, for tools that watch `ctx.cancelled` while they block the loop."""
        runs = self._runs.copy()
        for name in runs if names is None else names:
            if name in runs:
                runs[name].control.stop()

    async def _finish_runs(self) -> None:
        reporter = self._reporter
        reporter.draining = True
        reporter.report_fully()
        await self._flows.drain()
        # A plain function that outlasts this can only be left behind.
        while any(time.time() < run.context.deadline + self._settings.overrun + 1 for run in self._runs.values()):
            await anyio.sleep(0.02)
        with anyio.move_on_after(self._settings.unavailable_after):
            while reporter.unacknowledged:
                await anyio.sleep(0.02)

    async def _say_goodbye(self, patience: float) -> None:
        self._reporter.draining = True
        self._resync()
        self._reporter.send_without_credit()
        # Threads may be running on, and then the lanes that they hold must wait out the lease.
        if any(not self._tools[run.tool].is_async for run in self._runs.values()):
            return
        goodbye = Goodbye(instance=self._link.id, held=self._reporter.held)
        with suppress(BusUnavailable, RequestRejected):
            await self._link.ask(self._peer, subjects.work(self._peer.name), goodbye, decode_done, patience)
