"""Taking a tool or a handler that is gone from the code out of the catalog."""

import logging

from toolbus_actors.executor.api.commands import require_operator
from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.events.subscriptions import Subscriptions
from toolbus_actors.executor.store.queries import count_unknown
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.calls import Done, Retry
from toolbus_contracts.errors import RequestRejected, WrongState
from toolbus_contracts.lifecycle.bus_records import HandlerRetired, ToolRetired
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import RetireHandler, RetireTool
from toolbus_contracts.settings import KIB
from toolbus_contracts.subjects import Peer

log = logging.getLogger("toolbus.executor")

# A copy that has just said hello, or registered a tool, may be about to register more.
_REGISTERS_WITHIN = 1.0
# A handler that asked the former leader for events gives it 3 s before it asks again.
_TAKES_WITHIN = 3.5
_STOP_IT = "Stop its copies that have it first. One that was killed counts as live until its lease ends."


class Retirement:
    def __init__(self, term: Term, schedule: Schedule, roster: Roster, subscriptions: Subscriptions) -> None:
        self._facts, self._writer, self._budget, self._queries = (
            term.ledger.facts,
            term.writer,
            term.budget,
            term.queries,
        )
        self._schedule, self._roster, self._subscriptions = schedule, roster, subscriptions

    async def retire(self, peer: Peer, request: RetireTool | RetireHandler) -> Done | Retry:
        """What is not in the catalog counts as retired, so a resend gets the same answer."""
        require_operator(peer)
        via = f"{peer.role} {peer.name}"
        if isinstance(request, RetireTool):
            return await self._retire_tool(request.tool, via)
        return await self._retire_handler(request.worker, request.handler, via)

    async def _retire_tool(self, tool: str, via: str) -> Done | Retry:
        if tool in CAPABILITIES:
            raise RequestRejected(f"{tool!r} is a model capability. It is listed only while it has models or calls.")
        await self._writer.stored()
        unknown = await self._queries.run(count_unknown, tool)
        if (known := self._facts.tools.get(tool)) is None:
            return Done()
        if self._roster.serving(tool):
            raise WrongState(f"The worker {known.worker} serves {tool}. {_STOP_IT}")
        if waiting := len(self._schedule.by_tool.get(tool, ())):
            raise WrongState(
                f"Unfinished calls of {tool}: {waiting:,}. Let them run or cancel them: toolbus calls --tool {tool}"
            )
        if unknown:
            raise WrongState(
                f"Calls of {tool} with an unknown outcome: {unknown:,}. "
                f"Resolve them first: toolbus calls --tool {tool} --state unknown"
            )
        if not self._knows_all_of(known.worker, _REGISTERS_WITHIN):
            return Retry()
        self._record(ToolRetired(at=self._writer.now(), tool=tool, via=via))
        self._roster.review_tool(tool)
        log.info("The %s retired the tool %s.", via, tool)
        return Done()

    async def _retire_handler(self, worker: str, handler: str, via: str) -> Done | Retry:
        if (worker, handler) not in self._facts.handlers:
            return Done()
        if any(handler in copy.handlers for copy in self._roster.copies(worker)):
            raise WrongState(f"The worker {worker} runs the handler {handler!r}. {_STOP_IT}")
        if not self._knows_all_of(worker, _TAKES_WITHIN):
            return Retry()
        self._record(HandlerRetired(at=self._writer.now(), worker=worker, handler=handler, via=via))
        await self._subscriptions.forget(worker, handler)
        log.info("The %s retired the handler %r of %s.", via, handler, worker)
        return Done()

    def _knows_all_of(self, worker: str, quiet: float) -> bool:
        """Whether every live copy of the worker has had the time to tell this leader what it has."""
        roster = self._roster
        return roster.complete and (not roster.copies(worker) or roster.settled(worker, quiet))

    def _record(self, record: ToolRetired | HandlerRetired) -> None:
        if not self._budget.to_work(KIB):
            raise RequestRejected("The store is too full to record this. Raise TOOLBUS_STORE_BYTES on the executor.")
        self._writer.add(record)
