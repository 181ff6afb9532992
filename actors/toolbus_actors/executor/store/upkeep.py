"""Keeping the index up with the ledger, and its files in order."""

import logging
import sqlite3
import time

import anyio
import anyio.to_thread

from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.runtime.tasks import task_group

log = logging.getLogger("toolbus.executor")

_FLUSH_EVERY = 0.25
_CHECKPOINT_EVERY = 1.0


async def keep_index(ledger: Ledger) -> None:
    index = ledger.index
    checkpointed, checkpointed_at = index.bookmark, time.monotonic()
    while True:
        with anyio.move_on_after(_FLUSH_EVERY):
            await ledger.flush_wanted.wait()
        try:
            await ledger.flush()
            await ledger.sleepers.pack()
            noted_at, _ = ledger.facts.lasting.get("scrub", (0, None))
            if ledger.facts.scrub.done > index.scrubbed and noted_at <= index.position:
                await _scrub(ledger, ledger.facts.scrub.done)
            if index.bookmark != checkpointed and time.monotonic() - checkpointed_at > _CHECKPOINT_EVERY:
                async with ledger.writing:
                    checkpointed = index.bookmark
                    await anyio.to_thread.run_sync(index.checkpoint, limiter=ledger.thread)
                checkpointed_at = time.monotonic()
        except sqlite3.OperationalError as error:
            log.warning("Could not tidy the index: %s.", error)
            await anyio.sleep(1)


async def _scrub(ledger: Ledger, position: int) -> None:
    async def stay_out_of_the_way() -> None:
        while True:
            ledger.index.end_lookups()
            await anyio.sleep(0.02)

    async with ledger.writing, task_group() as tasks:
        tasks.start_soon(stay_out_of_the_way)
        await anyio.to_thread.run_sync(ledger.index.scrub, position, limiter=ledger.thread)
        tasks.cancel_scope.cancel()
