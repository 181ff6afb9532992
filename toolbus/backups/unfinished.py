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
from toolbus_contracts.errors import CODES, State, failure
from toolbus_contracts.lifecycle.records import AnyCallRecord, Commit, Finished, Released
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.wire import encode, in_batches

_RESTORED = "The bus was restored from a backup in which this call was unfinished, so it may have run."
_FLUSH_RECORDS = 20_000


def after_restore(call: Call, now: float) -> list[AnyCallRecord]:
    """Left to the executor, the call would run again, or be reported as never having run."""
    if not call.active or call.accepted.effect == "read":
        return []
    detail = f"It was {call.state} in the backup."
    if call.outcome is not None:
        # Its worker may have reported since and forgotten it, which the executor would take for "never started".
        return [Released(call_id=call.id, at=now, why="lost", detail=detail)]
    # Even an idempotent write is not run again: it could undo a later one, or have been cancelled.
    error = failure("worker-lost" if call.accepted.repeatable else "outcome-unknown", _RESTORED)
    return [Finished(call_id=call.id, at=now, state=CODES[error.code].state, error=error, detail=detail)]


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
        records = [record for call in ledger.calls.values() for record in after_restore(call, now)]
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
