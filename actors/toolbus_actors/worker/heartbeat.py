"""A worker's heartbeat. It has a thread and a connection of its own, so a tool that blocks the loop cannot stop it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio
from anyio.abc import TaskStatus
from anyio.from_thread import start_blocking_portal

from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected
from toolbus_contracts.errors import BusUnavailable, RequestRejected
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import BadMessage, Decoder
from toolbus_contracts.work import Beat, Renewed

decode_renewed: Decoder[Renewed] = Decoder(Renewed | Rejected)

BEATS_PER_LEASE = 5


class Heartbeat:
    """The callbacks run in the heartbeat's thread. `stop_runs(None)` means all of them."""

    def __init__(
        self,
        credentials: Credentials,
        peer: Peer,
        copy_id: str,
        lease: float,
        stop_runs: Callable[[Iterable[str] | None], None],
        on_nudge: Callable[[], object],
    ) -> None:
        self._credentials = credentials
        self._peer = peer
        self._copy_id = copy_id
        self._stop_runs = stop_runs
        self._on_nudge = on_nudge
        self.lease = lease
        self._claimed_at = time.monotonic()

    def note_claim(self, at: float) -> None:
        """The executor has shown that it heard from this copy at that time, on either connection."""
        self._claimed_at = max(self._claimed_at, at)

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        loop, started = asyncio.get_running_loop(), anyio.Event()
        with start_blocking_portal(name="toolbus-heartbeat") as portal:
            beating = portal.start_task_soon(self._beat, lambda: loop.call_soon_threadsafe(started.set))
            beating.add_done_callback(lambda _: loop.call_soon_threadsafe(started.set))
            await started.wait()
            task_status.started()
            await asyncio.wrap_future(beating)

    async def _beat(self, on_started: Callable[[], object]) -> None:
        name, beat = self._peer.name, Beat(instance=self._copy_id)
        async with (
            open_link(self._credentials, f"worker {name} heartbeat", [self._peer]) as link,
            link.listen(subjects.presence(name), self._on_presence),
        ):
            await link.settle()
            self.note_claim(time.monotonic())
            on_started()
            while True:
                asked_at, pause = time.monotonic(), self.lease / BEATS_PER_LEASE
                left = self._claimed_at + self.lease - asked_at
                if left <= 0:
                    self._stop_runs(None)
                # An answer counts however slow it is, for as long as the lease lasts.
                patience = left if left > 0 else self.lease
                with suppress(BusUnavailable, RequestRejected, BadMessage):
                    renewed = await link.ask(self._peer, subjects.work(name), beat, decode_renewed, patience, pause)
                    self.note_claim(asked_at)
                    self._stop_runs(renewed.stop)
                await anyio.sleep(max(0, asked_at + pause - time.monotonic()))

    def _on_presence(self, _subject: str, _reply: str, _data: bytes | None) -> None:
        self._on_nudge()
