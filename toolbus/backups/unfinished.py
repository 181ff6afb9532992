"""What becomes of the calls that were unfinished in a backup. Any of them may have run since."""

import time
from collections import Counter

from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.replay import append, next_epoch, scratch_ledger
from toolbus_contracts.errors import State
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.records import Finished


async def end_unfinished(journal: Journal) -> Counter[State]:
    """Returns how many calls got each outcome. No executor may be writing."""
    async with scratch_ledger(journal) as ledger:
        now = time.time()
        records = [record for call in ledger.calls.values() for record in rules.restore(call, now)]
        await append(journal, ledger, records, next_epoch(ledger))
    return Counter(record.state for record in records if isinstance(record, Finished))
