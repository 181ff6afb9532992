"""Requests that only read: lists of calls, events, tools and workers, histories, counts and the status."""

import time

from msgspec.structs import asdict, replace

from toolbus_actors.executor.api.commands import require_operator
from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.events.feed import Feed
from toolbus_actors.executor.store import activity, listing, queries
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers import Workers
from toolbus_contracts.errors import Forbidden
from toolbus_contracts.events import ReadEvents
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import (
    HandlerInfo,
    ListCalls,
    ListedTool,
    ListModels,
    ListTools,
    QueueInfo,
    ReadActivity,
    ReadHistory,
    ReadStatus,
    ReadTotals,
    Status,
    ToolInfo,
    ToolPage,
    WorkerInfo,
)
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Message, in_batches

Query = ReadEvents | ListTools | ListModels | ListCalls | ReadHistory | ReadStatus | ReadActivity | ReadTotals


class Overview:
    def __init__(self, term: Term, calls: Calls, workers: Workers, feed: Feed) -> None:
        self._executor, self._journal, self._facts = term.link.id, term.journal, term.ledger.facts
        self._budget, self._queries = term.budget, term.queries
        self._schedule, self._limits = calls.schedule, calls.limits
        self._roster, self._models, self._feed = workers.roster, workers.models, feed

    async def answer(self, peer: Peer, request: Query) -> Message:
        if isinstance(request, ReadEvents | ListCalls) and peer.role != "operator":
            if request.app not in (None, peer.app):
                raise Forbidden("An app sees only its own calls.")
            request = replace(request, app=peer.app)
        match request:
            case ReadEvents():
                return await self._feed.answer(request)
            case ListCalls():
                return await self._queries.run(listing.list_calls, request)
            case ListTools():
                return self._tools(request, with_load=peer.role == "operator")
            case ListModels():
                return self._models.page()
            case ReadHistory():
                require_operator(peer)
                return await self._queries.run(queries.read_history, request)
            case ReadActivity():
                require_operator(peer)
                return await self._queries.run(activity.read_activity, request)
            case ReadTotals():
                require_operator(peer)
                return await self._queries.run(activity.read_totals, request)
            case ReadStatus():
                require_operator(peer)
                return await self._status()

    def _tools(self, request: ListTools, *, with_load: bool) -> ToolPage:
        """Queues hold the calls of all apps, so only operators see their size."""
        served = [name for name in CAPABILITIES if self._roster.entry(name).models or self._schedule.by_tool.get(name)]
        known = self._facts.tools.keys() | served
        names = sorted(known if request.names is None else known & set(request.names))
        pages = in_batches(self._tool(name, with_load) for name in names if name > request.after)
        return ToolPage(tools=next(pages, []), more=next(pages, None) is not None)

    def _tool(self, name: str, with_load: bool) -> ToolInfo:
        queue = self._queue(name) if with_load else QueueInfo(tool=name, parked=0, queued=0, running=0, oldest=None)
        if name in CAPABILITIES:
            copies = {copy_id for copy_id, _ in self._roster.offering(name)}
            spec, worker = CAPABILITIES[name].spec, ",".join(sorted({each.worker for each in copies}))
        else:
            copies = {each for each in self._roster.serving(name) if not each.draining}
            spec, worker = self._roster.live_versions(name)[0].spec, self._facts.tools[name].worker
        return ToolInfo(
            spec=ListedTool(**asdict(spec)),
            worker=worker,
            copies=len(copies),
            parked=queue.parked,
            queued=queue.queued,
            running=queue.running,
            oldest=queue.oldest,
        )

    def _queue(self, tool: str) -> QueueInfo:
        counts = self._schedule.counts
        queued = counts[tool, "queued"]
        oldest = next(call for call in self._schedule.by_tool[tool] if call.state == "queued") if queued else None
        return QueueInfo(
            tool=tool,
            parked=counts[tool, "awaiting-approval"],
            queued=queued,
            running=counts[tool, "running"],
            waiting=counts[tool, "waiting"],
            paused=counts[tool, "paused"],
            # The wait for an approver is not one that more workers would shorten.
            oldest=(oldest.decision or oldest.accepted).at if oldest else None,
        )

    async def _status(self) -> Status:
        handlers = list(self._facts.handlers.values())
        set_aside = await self._queries.run(queries.set_aside, [(each.worker, each.handler) for each in handlers])
        unknown_calls = await self._queries.run(queries.count_unknown)
        now = time.monotonic()
        return Status(
            at=self._journal.clock.now(),
            executor=self._executor,
            workers=[
                WorkerInfo(
                    worker=each.worker,
                    instance=each.id,
                    host=each.host,
                    concurrency=each.concurrency,
                    running=each.slots_used,
                    draining=each.draining,
                    silent_for=now - each.heard_at,
                )
                for each in self._roster
            ],
            handlers=[
                HandlerInfo(
                    worker=each.worker,
                    handler=each.handler,
                    types=each.types,
                    tool=each.tool,
                    copies=sum(each.handler in copy.handlers for copy in self._roster.copies(each.worker)),
                    set_aside=count,
                    set_aside_calls=calls,
                )
                for each, (count, calls) in zip(handlers, set_aside, strict=True)
            ],
            store_used_bytes=self._journal.used_bytes,
            store_limit_bytes=self._journal.limit_bytes,
            accepting=self._budget.to_accept(0, len(self._schedule)),
            queues=[self._queue(tool) for tool, active in sorted(self._schedule.by_tool.items()) if active],
            unknown_calls=unknown_calls,
            next_timer=min(filter(None, (self._schedule.next_timer(), self._limits.next_timer())), default=None),
        )
