"""How much of each limit is in use, and by whom."""

import heapq
import logging
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal

import anyio
from msgspec.structs import asdict

from toolbus_actors.executor.limits import Limits
from toolbus_actors.executor.store import count_queries
from toolbus_actors.executor.store.counts import Count, id_of, prefix_of
from toolbus_actors.executor.term import Term
from toolbus_contracts.errors import Forbidden, RequestRejected
from toolbus_contracts.limits import ZERO, LimitInfo, LimitUse, Terms
from toolbus_contracts.queries import MOST_COUNTS, LimitPage, ReadLimits
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import in_batches

log = logging.getLogger("toolbus.executor")

# Finding the fullest counts reads them all. If that is slow, it is repeated only after this many times as long.
_SLOW = 0.1
_REST = 20


@dataclass(slots=True)
class _Ranking:
    ids: list[bytes] | None
    good_until: float = 0
    done: anyio.Event = field(default_factory=anyio.Event)


class LimitUsage:
    def __init__(self, term: Term, limits: Limits) -> None:
        self._ledger, self._queries, self._writer, self._limits = term.ledger, term.queries, term.writer, limits
        self._tasks = term.tasks
        self._rankings: dict[bytes, _Ranking] = {}

    async def read(self, peer: Peer, request: ReadLimits) -> LimitPage:
        operator = peer.role == "operator"
        if not operator and request.app not in (None, peer.name):
            raise Forbidden("An app sees only its own counts.")
        app = request.app if operator else peer.name
        if request.per is not None and app is None:
            raise RequestRejected("Each app has its own counts, so name the app too.")
        await self._limits.refresh()
        if request.name is not None and request.name not in self._limits.books.terms:
            raise RequestRejected(f"No limit is named {request.name!r}.")
        found = []
        for name, terms in sorted(self._limits.books.terms.items()):
            # A count for the whole bus would tell an app what the others do.
            if name > request.after and request.name in (None, name) and (operator or terms.per is not None):
                found.append(await self._info(terms, app if terms.per else "", request, operator=operator))
        pages = in_batches(found)
        return LimitPage(limits=next(pages, []), more=next(pages, None) is not None)

    async def _info(self, terms: Terms, app: str | None, request: ReadLimits, *, operator: bool) -> LimitInfo:
        prefix, per = prefix_of(terms.name, app), request.per if terms.per else ""
        ids = [id_of((terms.name, app or "", per))] if per is not None else await self._ranked(terms, prefix)
        # The file may have changed meanwhile, and a count that is read for an old window is stored for only that long.
        terms = self._limits.books.terms.get(terms.name, terms)
        # Counts that are not in memory are read from their memos, which must be up to date.
        self._limits.save()
        live = {each.id: each for each in self._limits.books.counts.in_use.values() if each.id.startswith(prefix)}
        busy = Counter[str]()
        for count in live.values():
            busy.update(running=count.running, waiting=count.queued)
        counts = {id: live[id] if id in live else Count((terms.name, "", ""), id) for id in ids[: request.top]}
        now = self._ledger.now()

        def used(count: Count) -> Decimal:
            return count.used(self._ledger, terms.window, now) if terms.window else ZERO

        def nearness(count: Count) -> tuple[float, int]:
            of_max = float(used(count) / terms.max) if terms.max else float(used(count) > 0)
            return max(of_max, count.running / (terms.concurrent or float("inf"))), count.queued

        nearest = heapq.nlargest(request.top, (counts if per is not None else counts | live).values(), key=nearness)
        uses = [
            LimitUse(
                id=count.id[-8:].hex(),
                app=(app or count.app) if terms.per else None,
                per=(per or self._per_of(count)) if terms.per else None,
                used=used(count),
                running=count.running,
                waiting=count.queued,
            )
            for count in nearest
            if per is not None or used(count) or count.running or count.queued
        ]
        stopped = self._limits.stopped if operator else Counter()
        return LimitInfo(
            **asdict(terms),
            counts=uses,
            running=busy["running"],
            waiting=busy["waiting"],
            denied=stopped[terms.name, "deny"],
            parked=stopped[terms.name, "ask"],
        )

    async def _ranked(self, terms: Terms, prefix: bytes) -> list[bytes]:
        if not terms.window:
            return []
        ranking = self._rankings.get(prefix)
        if ranking is None or (ranking.done.is_set() and time.monotonic() >= ranking.good_until):
            ranking = self._rankings[prefix] = _Ranking(ranking.ids if ranking else None)
            self._tasks.start_soon(self._rank, terms, prefix, ranking)
        # Only a slow ranking is kept, and it serves until the next one is there.
        if ranking.ids is None:
            await ranking.done.wait()
        return ranking.ids or []

    async def _rank(self, terms: Terms, prefix: bytes, ranking: _Ranking) -> None:
        def query(db: sqlite3.Connection, now: float, age: float) -> tuple[list[bytes], float]:
            start = time.thread_time()
            return count_queries.fullest(db, prefix, terms.window, now, age, MOST_COUNTS), time.thread_time() - start

        spent = 0.0
        try:
            await self._writer.stored()
            ranking.ids, spent = await self._queries.run(query, self._ledger.now(), self._ledger.age)
        except sqlite3.OperationalError as error:
            log.warning("The fullest counts of the limit %s could not be found: %s", terms.name, error)
        ranking.good_until = time.monotonic() + spent * _REST
        if spent < _SLOW:
            del self._rankings[prefix]
        ranking.done.set()

    def _per_of(self, count: Count) -> str | None:
        """From the count's latest call, so that the name goes when that call is pruned or erased."""
        call = self._ledger.find(count.call_id)
        shares = call.shares if call else ()
        return next((each.per for each in shares if id_of(each.count_key(count.app)) == count.id), None)
