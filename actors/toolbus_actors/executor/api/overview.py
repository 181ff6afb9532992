"""What the leader can say about tools, workers and the store."""

import time

from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.store import queries
from toolbus_actors.executor.store.budget import Budget
from toolbus_actors.executor.store.facts import Facts
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.queries import Queries
from toolbus_actors.executor.workers.models import Models
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import HandlerInfo, ListTools, QueueInfo, Status, ToolInfo, ToolPage, WorkerInfo
from toolbus_contracts.wire import in_batches


class Overview:
    def __init__(
        self,
        executor: str,
        journal: Journal,
        facts: Facts,
        schedule: Schedule,
        roster: Roster,
        models: Models,
        budget: Budget,
        index_queries: Queries,
    ) -> None:
        self._executor = executor
        self._journal = journal
        self._facts = facts
        self._schedule = schedule
        self._roster = roster
        self.models = models.page
        self._budget = budget
        self._queries = index_queries

    def tools(self, request: ListTools, *, with_load: bool) -> ToolPage:
        """Queues hold the calls of all apps, so only operators see their size."""
        served = [name for name in CAPABILITIES if self._roster.entry(name).models or self._schedule.by_tool.get(name)]
        known = self._facts.tools.keys() | served
        names = sorted(known if request.names is None else known & set(request.names))
        pages = in_batches(self._tool(name, with_load) for name in names if name > request.after)
        return ToolPage(tools=next(pages, []), more=next(pages, None) is not None)

    def _tool(self, name: str, with_load: bool) -> ToolInfo:
        queue = self._queue(name) if with_load else QueueInfo(tool=name, parked=0, queued=0, running=0, oldest=None)
        if name in CAPABILITIES:
            copies = {instance for instance, _ in self._roster.offering(name)}
            spec, worker = CAPABILITIES[name].spec, ",".join(sorted({each.worker for each in copies}))
        else:
            copies = {each for each in self._roster.serving(name) if not each.draining}
            spec, worker = self._roster.live_versions(name)[0].spec, self._facts.tools[name].worker
        return ToolInfo(
            spec=spec,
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
            # The wait for an approver is not one that more workers would shorten.
            oldest=(oldest.decision or oldest.accepted).at if oldest else None,
        )

    async def status(self) -> Status:
        handlers = list(self._facts.handlers.values())
        set_aside = await self._queries.run(queries.set_aside, [f"{each.worker} {each.handler}" for each in handlers])
        unknown_calls = await self._queries.run(queries.count_unknown)
        now = time.monotonic()
        return Status(
            at=time.time(),
            executor=self._executor,
            workers=[
                WorkerInfo(
                    worker=each.worker,
                    instance=each.id,
                    host=each.host,
                    concurrency=each.concurrency,
                    running=len(each.runs),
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
        )
