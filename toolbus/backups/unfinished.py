"""What becomes of the calls that were unfinished in a backup. Any of them may have run since."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from toolbus_actors.executor.store.index import open_index
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_contracts.errors import State
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.records import AnyCallRecord, Commit, Finished
from toolbus_contracts.wire import encode, in_batches

_FLUSH_RECORDS = 20_000


async def end_unfinished(journal: Journal) -> Counter[State]:
    """Returns how many calls got each outcome. No executor may be writing."""
    extent = await journal.extent()
    with tempfile.TemporaryDirectory(prefix="toolbus-restore-") as folder, open_index(Path(folder)) as index:
        ledger = Ledger(index)
        async for commit, bookmark in journal.read(extent.first, extent.last):
            ledger.replay(commit, bookmark)
            if ledger.unflushed > _FLUSH_RECORDS:
                ledger.flush()
        now = time.time()
        records = [record for call in ledger.calls.values() for record in rules.restore(call, now)]
        # As a new leader's would, these lie past every position that was used after the backup.
        position = max(ledger.position + 1, time.time_ns() // 1000)
    end = extent.last
    for each in _commits(records, position):
        end = (await journal.append(encode(each), end)).sequence
    return Counter(record.state for record in records if isinstance(record, Finished))


def _commits(records: Iterable[AnyCallRecord], position: int) -> Iterator[Commit]:
    for batch in in_batches(records):
        yield Commit(position=position, records=[msgspec.Raw(encode(record)) for record in batch])
        position += len(batch)
