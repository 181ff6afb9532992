"""Reading the journal into a ledger. Executors do that all the time, and a restore does it once."""

import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from toolbus_actors.executor.store.index import open_index
from toolbus_actors.executor.store.journal import Journal, StreamState
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.lifecycle.bus_records import AnyRecord, Commit
from toolbus_contracts.wire import encode, in_batches

log = logging.getLogger("toolbus.executor")

# In small calls. A larger batch makes enough objects to start the garbage collector, and so takes a fifth longer.
_BACKLOG = 640


async def catch_up(journal: Journal, ledger: Ledger, extent: StreamState) -> None:
    """Go on from where the ledger ends. One batch is read while a thread writes the one before it to the index."""
    first = ledger.bookmark.sequence + 1 if ledger.bookmark.digest else extent.first
    if extent.last - first > 10_000:
        log.info("Reading %d commits from the journal.", extent.last - first)
    ledger.building = True
    async with task_group() as tasks:
        async for commit, bookmark in journal.read(first, extent.last):
            ledger.take_commit(commit, bookmark)
            if ledger.backlog > _BACKLOG and not ledger.index_failing:
                await tasks.start(ledger.flush)
            # A flush takes several turns of the event loop to reach its thread.
            await asyncio.sleep(0)
    ledger.building = False


@asynccontextmanager
async def scratch_ledger(journal: Journal, folder: Path | None = None) -> AsyncIterator[Ledger]:
    """All that the journal holds, in an index that is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="toolbus-", dir=folder) as scratch, open_index(Path(scratch)) as index:
        ledger = Ledger(index)
        await catch_up(journal, ledger, await journal.extent())
        await ledger.flush()
        yield ledger


def next_epoch(ledger: Ledger) -> int:
    """A new writer's first position. It follows the clock, so that positions rise even across a restored backup."""
    return max(ledger.position + 1, time.time_ns() // 1000)


async def append(journal: Journal, ledger: Ledger, records: Iterable[AnyRecord], position: int) -> int:
    """Write as the only writer, from a position on, and return the next one."""
    end = (await journal.extent()).last
    for batch in in_batches(records):
        commit = encode(
            Commit(position=position, records=[msgspec.Raw(encode(each)) for each in batch], age=ledger.age)
        )
        bookmark = await journal.append(commit, end)
        ledger.take_commit(commit, bookmark)
        end, position = bookmark.sequence, position + len(batch)
    return position
