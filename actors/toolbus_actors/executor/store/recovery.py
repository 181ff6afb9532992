"""A journal that has gone back: it has lost commits that an executor's index holds.

After a restore that is meant, and the index is rebuilt. Otherwise NATS has lost data, and going on could run a write a
second time. Then the index is the best record left, so it is kept, and no executor leads until an operator has decided.
"""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator

import anyio
import anyio.to_thread
from msgspec.structs import replace

from toolbus_actors.executor.store.catching_up import append, next_epoch, scratch_ledger
from toolbus_actors.executor.store.copying import next_piece
from toolbus_actors.executor.store.entries import Entry
from toolbus_actors.executor.store.index import Index
from toolbus_actors.executor.store.journal import Bookmark, Journal
from toolbus_actors.executor.store.labels import Lost, next_generation
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.limit_books import Books
from toolbus_contracts.errors import State
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.bus_records import AnyRecord, Erased, Remembered, Scrub
from toolbus_contracts.lifecycle.records import Finished
from toolbus_contracts.wire import in_batches

log = logging.getLogger("toolbus.executor")

WENT_BACK = (
    "The journal has lost commits that it had confirmed, so the bus takes no calls. Bring back the NATS data that has "
    "them, or run `toolbus recover` to put them back from an executor's index."
)
_LOOK_EVERY = 0.5
_AT_ONCE = 1000


async def match_index(journal: Journal, index: Index, on_halt: Callable[[], None]) -> None:
    """Return once the journal goes on from where the index ends, and no executor knows of more."""
    for rounds in itertools.count():
        if index.is_deleted:
            index.reopen(await anyio.to_thread.run_sync(index.save_again))
        follows = await _goes_on_from(journal, index.bookmark)
        extent, labels = await journal.extent(), journal.labels
        own, lost = Lost(index.position, *index.bookmark), labels.lost
        if not follows and (labels.generation > index.generation or extent.first > index.bookmark.sequence):
            log.warning("The journal has been restored or pruned since the index was written, which is being rebuilt.")
            index.wipe()
            follows = True
        if follows and lost is None:
            index.set_generation(max(labels.generation, index.generation))
            return
        if not follows and (lost is None or lost < own):
            await journal.relabel(labels._replace(lost=own))
        elif lost == own and not follows and labels.recovery:
            await journal.relabel(labels._replace(recovery="begun"))
            await _put_back(journal, index)
            await journal.relabel(next_generation(labels.generation, index.generation))
            continue
        elif lost and await journal.holds(Bookmark(lost.sequence, lost.digest)):
            log.warning("The journal has its commits again.")
            await journal.relabel(labels._replace(lost=None, recovery=""))
            continue
        if rounds % 60 == 0:
            log.error(WENT_BACK)
        on_halt()
        await anyio.sleep(_LOOK_EVERY)


async def _goes_on_from(journal: Journal, bookmark: Bookmark) -> bool:
    if bookmark == Bookmark() or await journal.holds(bookmark):
        return True
    # A node that has just become the stream's leader may be a moment behind.
    await anyio.sleep(_LOOK_EVERY)
    return await journal.holds(bookmark)


async def end_unfinished(journal: Journal) -> Counter[State]:
    """Any call that is unfinished in a journal that has gone back may have run since. No executor may be writing.

    Returns how many calls got each outcome.
    """
    async with scratch_ledger(journal) as ledger:
        return await _end_unfinished(journal, ledger)


async def _end_unfinished(journal: Journal, ledger: Ledger) -> Counter[State]:
    now = time.time()
    books, limited = Books(ledger), [call for call in ledger.calls.values() if call.active and call.shares]
    for call in limited:
        books.update(call)
    records = [record for call in ledger.calls.values() for record in rules.restore(call, now)]
    position = await append(journal, ledger, records, next_epoch(ledger))
    # What may have run since counts against its limits.
    for call in limited:
        books.update(call)
    await append(journal, ledger, (Remembered(at=now, memos=each) for each in in_batches(books.take_memos())), position)
    return Counter(record.state for record in records if isinstance(record, Finished))


async def _put_back(journal: Journal, index: Index) -> None:
    known = Ledger(index)
    async with scratch_ledger(journal, index.path.parent) as ledger:
        ahead, missing = await anyio.to_thread.run_sync(index.compare, ledger.index)
        log.warning("Putting %d calls back into the journal.", len(ahead))
        ledger.age_to(known.age)
        position = max(next_epoch(ledger), next_epoch(known))
        for start in range(0, len(ahead), _AT_ONCE):
            position = await append(
                journal, ledger, _copies(known, ledger, ahead[start : start + _AT_ONCE], position), position
            )
            await known.flush()
            await ledger.flush()
        await append(journal, ledger, _all_else(known, ledger, missing, position), position)
        # Even the index may lack the last commits.
        await _end_unfinished(journal, ledger)


def _copies(known: Ledger, ledger: Ledger, calls: list[int], position: int) -> Iterator[AnyRecord]:
    positions = itertools.count(position)
    for call in calls:
        entry, stored = known.entry(call), ledger.entry(call)
        # If another executor has taken the call another way since, the journal's history of it stands.
        if entry is None or (stored and next(known.records_of(call, stored.last - 1))[0] != stored.last):
            continue
        after, began, more = 0, 0, True
        while more:
            piece = next_piece(known, entry, after, began)
            position = next(positions)
            after, began, more = piece.records[-1][0], began or position, piece.more
            yield piece


def _was_erased(known: Ledger, entry: Entry) -> bool:
    """For one that the index lacks. A refusal leaves no key to tell by, and may as well go if it was pruned."""
    return known.is_gone(entry.keys[0]) if entry.call else entry.position <= known.position


def _all_else(known: Ledger, ledger: Ledger, missing: list[int], position: int) -> Iterator[AnyRecord]:
    """Tools, handlers, memos and erasures."""
    now, last = time.time(), None
    for name, (at, fact) in sorted(known.facts.lasting.items(), key=lambda each: each[1][0]):
        if at > ledger.facts.lasting.get(name, (0,))[0]:
            yield replace(fact, at=now)
    while rows := known.index.memos_between(last, position, _AT_ONCE):
        last = rows[-1]
        newer = (
            row.key for row in rows if (stored := ledger.index.memo(row.key)) is None or stored.position < row.position
        )
        if memos := [memo for key in newer if (memo := known.recall(key))]:
            yield Remembered(at=now, memos=memos)
    erased = [call for call in missing if (entry := ledger.entry(call)) and _was_erased(known, entry)]
    for start in range(0, len(erased), _AT_ONCE):
        yield Erased(at=now, calls=erased[start : start + _AT_ONCE], by="an earlier erasure", via="recovery")
    if erased:
        yield Scrub(at=now, due=position, done=0, since=now)
