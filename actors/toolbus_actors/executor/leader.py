"""One term of a leading executor: its parts, the subjects that feed them, and its clock."""

import time
from collections.abc import Callable
from contextlib import AsyncExitStack

import anyio
from anyio.abc import TaskGroup

from toolbus_actors.executor.api.core_requests import CoreRequests
from toolbus_actors.executor.api.credit import Credits
from toolbus_actors.executor.api.policy_requests import PolicyRequests
from toolbus_actors.executor.api.worker_requests import WorkerRequests
from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.calls.schedule import TICKS_PER_SECOND
from toolbus_actors.executor.erasure import Erasing
from toolbus_actors.executor.events import Events
from toolbus_actors.executor.flows import Flows
from toolbus_actors.executor.quarantine import Quarantine, name_of, name_of_call
from toolbus_actors.executor.retention import Retention
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers import Workers
from toolbus_actors.runtime.actor import from_core
from toolbus_actors.runtime.connection import Handler
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Done
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.settings import Settings

_TIMERS_PER_TICK = 2000


class Leader:
    def __init__(
        self, link: Link, journal: Journal, ledger: Ledger, tasks: TaskGroup, settings: Settings, quarantine: Quarantine
    ) -> None:
        self._term = term = Term(link, journal, ledger, tasks, settings, quarantine)
        self._calls = calls = Calls(term)
        self._workers = workers = Workers(term, calls)
        self._flows = flows = Flows(term, calls, workers.roster)
        term.writer.before_commit = self._before_commit
        events = Events(term, workers.roster)
        self._retention = Retention(term, workers.roster)
        self._erasure = Erasing(term, self._retention)
        self._credits = credits = Credits(term)
        self._handlers = (
            CoreRequests(term, calls, workers, events, self._erasure, flows, credits).handlers
            | WorkerRequests(term, workers, events, flows, credits).handlers
            | PolicyRequests(term).handlers
            | credits.handlers
        )
        self._listening_since = 0.0

    async def lead(self, journal_end: int, on_ready: Callable[[], None]) -> None:
        """Returns only by cancellation, or by raising: Diverged if another executor has taken over."""
        term = self._term
        async with AsyncExitStack() as listening:
            # From before it leads, so that no follower deposes it while it reads itself into a long queue.
            await listening.enter_async_context(term.link.listen(subjects.LEADER, from_core(self._on_ping)))
            await term.writer.take_lead(journal_end)
            self._take_over_calls()
            term.quarantine.begin_term()
            for subject, handler in self._handlers.items():
                await listening.enter_async_context(term.link.listen(subject, self._ending_on_failure(handler)))
            for chore in (
                self._keep_time,
                self._keep_watch,
                term.writer.outbox.run,
                self._credits.run,
                self._retention.run,
                self._erasure.run,
                self._calls.limits.run,
            ):
                term.tasks.start_soon(chore)
            await term.link.settle()
            self._workers.roster.open(first_term=journal_end == 0)
            for worker in {tool.worker for tool in term.ledger.facts.tools.values()}:
                term.link.connection.post(subjects.presence(worker), b"")
            on_ready()
            await term.writer.run()

    def _take_over_calls(self) -> None:
        term = self._term
        for call in sorted(term.ledger.calls.values(), key=lambda each: each.runnable or each.position):
            packed = call.packed
            self._workers.fleet.inherit(call)
            for observer in term.writer.observers:
                observer(call)
            self._flows.progression.inherit(call)
            if packed:
                # All unpacked at once, they would take memory that the process never gives back.
                term.ledger.sleepers.pack_as(call, packed)
        term.budget.measure()

    def _before_commit(self) -> None:
        self._flows.before_commit()
        self._workers.dispatch.run_round()

    def _ending_on_failure(self, handler: Handler) -> Handler:
        admits = self._term.quarantine.admits

        def guarded(subject: str, reply: str, data: bytes | None) -> None:
            try:
                if admits(subject, data):
                    handler(subject, reply, data)
            except Exception as error:
                self._term.fail_on(name_of(subject, data), error)

        return guarded

    def _on_ping(self, reply: str, _data: bytes) -> None:
        if reply:
            self._term.link.send(reply, Done())

    async def _keep_time(self) -> None:
        settings = self._term.settings
        self._listening_since = last_tick = time.monotonic()
        while True:
            await anyio.sleep(1 / TICKS_PER_SECOND)
            now = time.monotonic()
            # If this process was frozen or cut off, the silence was its own: workers get a new lease to be heard in.
            if now - last_tick > settings.lease / 3 or now - self._term.writer.confirmed_at > max(
                settings.lease / 3, 1
            ):
                self._listening_since = now
            last_tick = now
            self._workers.fleet.check_leases(self._listening_since)
            self._workers.dispatch.check_probes()
            self._workers.models.end_stranded()
            self._flows.second_tries.check()
            self._calls.waiters.tell_slow()
            self._calls.pauses.end_overdue()
            self._fire_timers(results_may_be_waiting=now - self._listening_since < settings.lease / 4)

    def _fire_timers(self, *, results_may_be_waiting: bool) -> None:
        now, fired, put_off = self._term.ledger.now(), 0, []
        while fired < _TIMERS_PER_TICK and (calls := self._calls.schedule.pop_due(now)):
            fired += len(calls)
            for call in calls:
                # A call from before the gap may have ended in time, and its worker be about to say so.
                from_before = call.started and now - call.started.at > time.monotonic() - self._listening_since
                if (results_may_be_waiting and call.state == "running" and from_before) or not self._expire(call, now):
                    put_off.append(call)
        for call in put_off:
            self._calls.schedule.update(call)
        if fired:
            self._term.writer.wake()

    def _expire(self, call: LedgerCall, now: float) -> bool:
        """Returns whether the call has changed."""
        term = self._term
        try:
            return not term.quarantine.bars_call(call) and bool(
                term.writer.add_all(rules.expire(call, now, term.settings))
            )
        except Exception as error:
            term.fail_on(name_of_call(call), error)
            raise

    async def _keep_watch(self) -> None:
        """An idle leader must still learn that it has been deposed, and how full the store is."""
        while True:
            await anyio.sleep(0.5)
            if time.monotonic() - self._term.writer.confirmed_at > 0.25:
                await self._term.writer.stored()
            else:
                await self._term.journal.extent()
            self._term.budget.measure()
            self._calls.waiters.forget_silent()
