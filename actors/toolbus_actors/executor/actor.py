"""An executor's life: follow the journal, and lead when nobody else does.

Who leads is a matter of speed only. Safety rests on the journal's conditional write.
"""

import logging
import random
import sqlite3
import time
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import TaskStatus

from toolbus_actors.executor.leader import Leader
from toolbus_actors.executor.store.index import Index, IndexDeleted, open_index
from toolbus_actors.executor.store.journal import Bookmark, Diverged, Journal
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.replay import replay
from toolbus_actors.runtime.actor import answering_pings
from toolbus_actors.runtime.link import Link, open_second_link
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts import subjects
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings

log = logging.getLogger("toolbus.executor")

_FLUSH_EVERY = 0.25
_CHECKPOINT_EVERY = 1.0
_FOLLOW_EVERY = 0.2


class Executor:
    _journal: Journal

    def __init__(self, link: Link, settings: Settings, index_folder: Path) -> None:
        self._link = link
        self._settings = settings
        self._index_folder = index_folder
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
        while True:
            with open_index(self._index_folder) as index:
                try:
                    await self._serve(index)
                except IndexDeleted:
                    log.warning("The index has been deleted, and is being rebuilt.")

    async def _serve(self, index: Index) -> None:
        while True:
            index.check_files()
            await self._journal.open()
            try:
                await self._check(index)
                await self._one_term(Ledger(index))
            except Diverged:
                log.info("The journal has moved on; this executor follows it.")
                # So that two executors that cannot hear each other do not take turns at full speed.
                await anyio.sleep(random.uniform(0.1, 0.5))
            except IndexDeleted:
                raise
            except sqlite3.DatabaseError as error:
                index.check_files()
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
                tasks.start_soon(self._keep_index, ledger)
                end = await self._follow(ledger)
                await Leader(self._link, self._journal, ledger, tasks, self._settings).lead(end, self._on_leading)
        finally:
            self._led, self._leading = self._leading, False
            with anyio.CancelScope(shield=True):
                await ledger.flush()

    def _on_leading(self) -> None:
        log.info("This executor leads.")
        self._leading = True
        self._ready.set()

    async def _check(self, index: Index) -> None:
        """Throw the index away unless the journal goes on from where it ends."""
        if index.bookmark == Bookmark() or await self._journal.holds(index.bookmark):
            return
        # A node that has just become the stream's leader may be a moment behind.
        await anyio.sleep(0.5)
        if not await self._journal.holds(index.bookmark):
            log.warning("The index does not match the journal, and is being rebuilt.")
            index.wipe()

    async def _follow(self, ledger: Ledger) -> int:
        """Returns when it is time to lead, with the journal's last sequence."""
        while True:
            await self._catch_up(ledger)
            if not await self._someone_leads(self._settings.failover_after):
                end = await self._catch_up(ledger, verify=True)
                # That may have taken long, if it was this executor that was cut off.
                if not await self._someone_leads(patience=0.1):
                    await ledger.flush()
                    return end
            self._ready.set()
            await anyio.sleep(_FOLLOW_EVERY * random.uniform(0.5, 1.5))

    async def _catch_up(self, ledger: Ledger, *, verify: bool = False) -> int:
        extent, start = await self._journal.extent(), ledger.bookmark
        if extent.last == start.sequence and not verify:
            return extent.last
        if start.digest and not await self._journal.holds(start):
            raise Diverged
        await replay(self._journal, ledger, extent)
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

    async def _keep_index(self, ledger: Ledger) -> None:
        index = ledger.index
        checkpointed, checkpointed_at = index.bookmark, time.monotonic()
        while True:
            await anyio.sleep(_FLUSH_EVERY)
            index.check_files()
            await ledger.flush()
            try:
                if index.bookmark != checkpointed and time.monotonic() - checkpointed_at > _CHECKPOINT_EVERY:
                    async with ledger.writing:
                        checkpointed = index.bookmark
                        await anyio.to_thread.run_sync(index.checkpoint, limiter=ledger.thread)
                    checkpointed_at = time.monotonic()
            except sqlite3.OperationalError as error:
                log.warning("Could not tidy the index: %s.", error)
                await anyio.sleep(1)
