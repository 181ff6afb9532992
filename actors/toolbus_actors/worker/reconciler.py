"""Running one tool's `reconcile` function on its `unknown` calls."""

import time
from collections.abc import Callable
from contextlib import suppress

import anyio

from toolbus_actors.runtime.link import Link
from toolbus_actors.worker.heartbeat import BEATS_PER_LEASE, Heartbeat
from toolbus_actors.worker.run import Run
from toolbus_actors.worker.tools.definition import Tool
from toolbus_actors.worker.user_tasks import UserTasks
from toolbus_contracts import subjects
from toolbus_contracts.calls import Done, Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, RequestRejected
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder
from toolbus_contracts.work import Inquiries, Job, Reconciled, TakeInquiries

_decode_inquiries: Decoder[Inquiries] = Decoder(Inquiries | Rejected | Retry)
_decode_done: Decoder[Done] = Decoder(Done | Rejected)

# Beside the worker's slots, so that a long queue does not keep an `unknown` call waiting.
_AT_ONCE = 4
# A plain function cannot be interrupted. Past its timeout it makes way for others, and keeps only its thread.
_THREADS = 64
_PATIENCE = 30.0


class Reconciler:
    """It has no effects, so it is just cancelled when the worker stops. The executor hands its calls out again."""

    def __init__(
        self, link: Link, peer: Peer, tool: Tool, heartbeat: Heartbeat, make_run: Callable[[Job, Tool, float], Run]
    ) -> None:
        self._link, self._peer, self._subject = link, peer, subjects.work(peer.name)
        self._tool, self._heartbeat, self._make_run = tool, heartbeat, make_run
        self._threads = anyio.CapacityLimiter(_THREADS)
        # The calls that are being asked after, and when the time for each is up.
        self._open: dict[str, float] = {}

    async def run(self) -> None:
        async with UserTasks() as tasks:
            while True:
                inquiries, now = None, time.monotonic()
                self._open = {call_id: until for call_id, until in self._open.items() if until > now}
                if room := int(min(_AT_ONCE - len(self._open), self._threads.available_tokens)):
                    request = TakeInquiries(tool=self._tool.spec.name, room=room)
                    with suppress(BusUnavailable, RequestRejected):
                        inquiries = await self._link.ask(
                            self._peer, self._subject, request, _decode_inquiries, _PATIENCE
                        )
                if inquiries is not None:
                    for job in inquiries.jobs:
                        if job.call_id not in self._open:
                            until = self._open[job.call_id] = time.monotonic() + job.timeout
                            tasks.start(self._inquire(job, inquiries.asked_at, until))
                busy = not room or (inquiries is not None and inquiries.jobs)
                await anyio.sleep(0.05 if busy else self._heartbeat.lease / BEATS_PER_LEASE)

    async def _inquire(self, job: Job, asked_at: float, until: float) -> None:
        try:
            run = self._make_run(job, self._tool, float("inf"))
            run.control.progress.close()
            message = Reconciled(finding=await run.perform(self._threads), asked_at=asked_at)
            with suppress(BusUnavailable, RequestRejected):
                await self._link.ask(self._peer, self._subject, message, _decode_done, _PATIENCE)
        finally:
            if self._open.get(job.call_id) == until:
                del self._open[job.call_id]
