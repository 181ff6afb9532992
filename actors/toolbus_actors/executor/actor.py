"""An executor's life: follow the journal, and lead when nobody else does.

Who leads is a matter of speed only. Safety rests on the journal's conditional write.
"""

import logging
import random
import sqlite3
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import TaskStatus

from toolbus_actors.executor.leader import Leader
from toolbus_actors.executor.quarantine import Quarantine
from toolbus_actors.executor.store.catching_up import catch_up
from toolbus_actors.executor.store.index import Index, open_index
from toolbus_actors.executor.store.journal import Diverged, Journal
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.recovery import match_index
from toolbus_actors.executor.store.upkeep import keep_index
from toolbus_actors.runtime.actor import answering_pings, from_core
from toolbus_actors.runtime.link import Link, open_second_link
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts import subjects
from toolbus_contracts.erasure import Scrubbed
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings

log = logging.getLogger("toolbus.executor")

_FOLLOW_EVERY = 0.2


class Executor:
    _journal: Journal

    def __init__(self, link: Link, settings: Settings, index_folder: Path) -> None:
        self._link = link
        self._settings = settings
        self._index_folder = index_folder
        self._quarantine = Quarantine()
        self._ready = anyio.Event()
        self._leading = False
        # Whether it was leading when its last term ended.
        self._led = False

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with (
            # A leader whose commits waited behind a flood of calls would stall everyone, and lose the lead.
            open_second_link(self._link, "journal") as journal_link,
            task_group() as tasks,
            answering_pings(self._link, "executor", lambda: self._leading),
        ):
            self._journal = Journal(journal_link, self._settings)
            tasks.start_soon(self._keep_serving)
            await self._ready.wait()
            task_status.started()
            await anyio.sleep_forever()

    async def _keep_serving(self) -> None:
        with open_index(self._index_folder) as index:
            async with self._link.listen(subjects.SCRUBBED, from_core(partial(self._tell_scrubbed, index))):
                await self._serve(index)

    def _tell_scrubbed(self, index: Index, reply: str, _data: bytes) -> None:
        if reply:
            self._link.send(reply, Scrubbed(position=index.scrubbed))

    async def _serve(self, index: Index) -> None:
        while True:
            await self._journal.open()
            try:
                await match_index(self._journal, index, on_halt=self._ready.set)
                await self._one_term(Ledger(index, self._journal.clock))
            except Diverged:
                log.info("The journal has moved on; this executor follows it.")
                # So that two executors that cannot hear each other do not take turns at full speed.
                await anyio.sleep(random.uniform(0.1, 0.5))
            except sqlite3.DatabaseError as error:
                # The subclasses stand for a full disk or a mistake in a query, which a rebuild would not cure.
                if type(error) is not sqlite3.DatabaseError:
                    raise
                log.warning("The index is damaged (%s), and is being rebuilt.", error)
                index.wipe()
            except Exception as error:
                # What failed while it followed would fail again, since the journal stays as it is.
                if isinstance(error, ConfigError) or not self._led:
                    raise
                log.exception("The executor failed in the middle of its work. It starts again from the journal.")
                await anyio.sleep(random.uniform(0.1, 0.5))

    async def _one_term(self, ledger: Ledger) -> None:
        try:
            async with task_group() as tasks:
                tasks.start_soon(keep_index, ledger)
                tasks.start_soon(self._heed_labels)
                end = await self._follow(ledger)
                leader = Leader(self._link, self._journal, ledger, tasks, self._settings, self._quarantine)
                await leader.lead(end, self._on_leading)
        finally:
            self._led, self._leading = self._leading, False
            with anyio.CancelScope(shield=True):
                await ledger.flush()

    def _on_leading(self) -> None:
        log.info("This executor leads.")
        self._leading = True
        self._ready.set()

    async def _heed_labels(self) -> None:
        """Stop when another executor has found that the journal went back."""
        labels = self._journal.labels
        while self._journal.labels == labels:
            await anyio.sleep(0.05)
        raise Diverged

    async def _follow(self, ledger: Ledger) -> int:
        """Returns when it is time to lead, with the journal's last sequence."""
        while True:
            await self._catch_up(ledger)
            if not await self._someone_leads(self._settings.failover_after):
                end = await self._catch_up(ledger, verify=True)
                # That may have taken long, if it was this executor that was cut off.
                if not await self._someone_leads(patience=0.1):
                    await ledger.flush()
                    # A disk that filled up during a rebuild leaves an index in which no key can be found quickly.
                    if ledger.index.has_names:
                        return end
            self._ready.set()
            await anyio.sleep(_FOLLOW_EVERY * random.uniform(0.5, 1.5))

    async def _catch_up(self, ledger: Ledger, *, verify: bool = False) -> int:
        extent, start = await self._journal.extent(), ledger.bookmark
        if self._journal.labels.lost:
            raise Diverged
        if extent.last == start.sequence and not verify:
            return extent.last
        if start.digest and not await self._journal.holds(start):
            raise Diverged
        await catch_up(self._journal, ledger, extent)
        return extent.last

    async def _someone_leads(self, patience: float) -> bool:
        """A killed leader has no subscription, which NATS says at once. A frozen one has to be waited for."""
        with self._link.exchange() as exchange:
            # In short steps, so that time for which this process was itself frozen counts as one.
            for _ in range(round(patience / 0.1)):
                exchange.send(subjects.LEADER, b"")
                if await exchange.receive(0.1) is not None:
                    return True
                if exchange.unheard:
                    return False
        return False
