"""Keeping a limit's counts for longer once its window has been made longer. Their memos would go with the old one."""

from collections.abc import Callable

import anyio
import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store import queries
from toolbus_actors.executor.store.counts import AGE_MARGIN, prefix_of
from toolbus_actors.executor.store.limit_books import CALL_PREFIX, FOR_GOOD, Books
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.tasks import Signal
from toolbus_contracts.lifecycle.bus_records import Memo, Remembered
from toolbus_contracts.wire import encode

_WINDOWS_KEY = b"Ll"
_AT_ONCE = 500


class Lengthening:
    """`save` stores the counts that have changed in memory."""

    def __init__(self, term: Term, books: Books, save: Callable[[], None]) -> None:
        self._term, self._books, self._save = term, books, save
        memo = term.ledger.recall(_WINDOWS_KEY)
        # By limit, a window that all of its memos last for. It is stored, so that a new leader finishes the work.
        self._windows: dict[str, float] = msgspec.json.decode(memo.value) if memo else {}
        self._work = Signal()

    def note_terms(self) -> None:
        terms, old = self._books.terms, self._windows
        # A limit that is removed stays here, since its counts are still there if it comes back.
        self._keep(old | {name: min(each.window, old.get(name, each.window)) for name, each in terms.items()})
        self._work.set()

    async def run(self) -> None:
        while True:
            for name, terms in self._books.terms.items():
                if terms.window > self._windows.get(name, terms.window):
                    await self._rewrite(prefix_of(name), terms.window)
                    # A call in doubt may give its amount back for as long as that counts.
                    await self._rewrite(CALL_PREFIX, terms.window)
                    if self._books.terms.get(name) == terms:
                        self._keep(self._windows | {name: terms.window})
            await self._work.wait()

    async def _rewrite(self, prefix: bytes, window: float) -> None:
        term, after = self._term, b""
        await term.writer.stored()
        while page := await term.queries.run(queries.memos, prefix, after, _AT_ONCE):
            if not term.budget.to_note(len(encode(page)), 0):
                await anyio.sleep(1)
                continue
            # The page may be out of date by now.
            self._save()
            until, current = term.ledger.age + window + AGE_MARGIN, (term.ledger.recall(each.key) for each in page)
            memos = [replace(each, until=max(until, each.until)) for each in current if each]
            term.writer.add(Remembered(at=term.ledger.now(), memos=memos))
            await term.writer.stored()
            after = page[-1].key

    def _keep(self, windows: dict[str, float]) -> None:
        if windows != self._windows:
            self._windows = windows
            memo = Memo(key=_WINDOWS_KEY, value=msgspec.Raw(encode(windows)), until=self._term.ledger.age + FOR_GOOD)
            self._term.writer.add(Remembered(at=self._term.ledger.now(), memos=[memo]))
