"""What becomes of the calls that were unfinished in a backup. Any of them may have run since."""

import time
from collections import Counter

from toolbus_actors.executor.limits.books import Books
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.replay import append, next_epoch, scratch_ledger
from toolbus_contracts.errors import State
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.records import Finished, Remembered
from toolbus_contracts.wire import in_batches


async def end_unfinished(journal: Journal) -> Counter[State]:
    """Returns how many calls got each outcome. No executor may be writing."""
    async with scratch_ledger(journal) as ledger:
        now = time.time()
        books, limited = Books(ledger), [call for call in ledger.calls.values() if call.active and call.shares]
        for call in limited:
            books.update(call)
        records = [record for call in ledger.calls.values() for record in rules.restore(call, now)]
        position = await append(journal, ledger, records, next_epoch(ledger))
        # What may have run since counts against its limits.
        for call in limited:
            books.update(call)
        sums = [Remembered(at=now, memos=memos) for memos in in_batches(books.take_memos())]
        await append(journal, ledger, sums, position)
    return Counter(record.state for record in records if isinstance(record, Finished))
