"""Giving calls to workers.

`Started` is stored before a worker hears of a call, and a write that is started on a dead worker can only end as
`unknown`. So a call that is not repeatable goes only to a copy that has spoken since the call became ready. Until then
it is "offered": it has a slot, and the copy is probed.
"""

import itertools
import time
from collections import deque

from msgspec.structs import replace

from toolbus_actors.executor.calls.schedule import QueueKey, Schedule
from toolbus_actors.executor.quarantine import name_of_call
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.jobs import job_for
from toolbus_actors.executor.workers.models import Models, options_for
from toolbus_actors.executor.workers.placement import Placement, ToolPlacement
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.executor.workers.worker_copy import WorkerCopy
from toolbus_contracts import subjects
from toolbus_contracts.lifecycle.records import Started
from toolbus_contracts.wire import encode
from toolbus_contracts.work import FlowJob, Mark, Orders

# A copy that was heard this recently gets a repeatable call without being asked first.
_RECENT = 0.25
_PROBE_PATIENCE = 0.5
_NEVER = 1e9
# Inputs in one round of orders. Every answer that the executor sends next waits behind them.
_ROUND_BYTES = 2 * 1024 * 1024


class Dispatch:
    """Before each commit, starts every queued call that a worker has a slot for, and sends each copy its orders."""

    def __init__(self, term: Term, schedule: Schedule, roster: Roster, models: Models) -> None:
        self._term, self._writer, self._schedule, self._roster = term, term.writer, schedule, roster
        self._tools, self._models = ToolPlacement(term, schedule, roster), models
        self._turns = itertools.count(1)
        self._numbers = itertools.count(1)
        self._round_bytes = 0
        # Calls that the quarantine bars are out of their queues, where they would hold up the others.
        self._set_aside: list[LedgerCall] = []
        # NATS answers here when orders found no subscriber.
        self.bounces = f"toolbus.core.bounce.{term.link.id}.{term.writer.epoch}"

    def run_round(self) -> None:
        """Runs before each commit, when the orders of the round before have all gone out."""
        now, self._round_bytes = time.monotonic(), 0
        if self._set_aside:
            self._bring_back()
        for copy in list(self._roster.due):
            if copy.just_reported or copy.silent:
                self._settle_offers(copy)
        turns = deque(self._schedule.queues)
        while turns:
            if self._place_next(key := turns.popleft(), now) and key in self._schedule.queues:
                # Tools take turns, so a long queue for one does not starve another.
                self._schedule.queues.move_to_end(key)
                turns.append(key)
        probed, ordered = False, False
        for copy in self._roster.take_due():
            subject = subjects.orders(copy.worker, copy.id)
            if probe := copy.take_probe(self._next_mark):
                self._term.link.connection.post(subject, encode(probe), self._bounce(copy, probe))
                probed = True
            for orders in copy.take_orders(self._next_mark, self._term.settings.lease):
                self._writer.send(subject, orders, self._bounce(copy, orders))
                ordered = True
        if probed and not ordered:
            # If the copy answers at once, a call's acceptance and its start share one flush.
            self._writer.linger()

    def check_probes(self) -> None:
        overdue = time.monotonic() - _PROBE_PATIENCE
        for copy in self._roster:
            if 0 < copy.probed_at < overdue and not copy.just_reported:
                copy.fall_silent()
                self._writer.wake()

    def _bring_back(self) -> None:
        calls, self._set_aside = self._set_aside, []
        for call in reversed(calls):
            if self._term.quarantine.bars_call(call):
                self._set_aside.insert(0, call)
            else:
                self._schedule.put_back(call)

    def _settle_offers(self, copy: WorkerCopy) -> None:
        """Start the calls that waited for this copy to speak. Those that it cannot take go back to their queues."""
        offered = copy.take_offered()
        for call in offered:
            tool = call.accepted.tool
            if (
                call.state == "queued"
                and copy.free_slots > 0
                and copy in self._roster.serving(tool)
                and not self._schedule.waiting.full_count(call)
                and self._may_start(call)
            ):
                try:
                    self._start(call, Placement(copy, copy.versions[tool]))
                except Exception as error:
                    self._term.fail_on(name_of_call(call), error)
                    raise
        for call in reversed(offered):
            self._schedule.put_back(call)

    def _may_start(self, call: LedgerCall) -> bool:
        if self._round_bytes > _ROUND_BYTES:
            self._writer.wake()
            return False
        return self._term.ledger.now() < call.wait_ends and self._term.budget.to_start(call, len(self._schedule))

    def _place_next(self, key: QueueKey, now: float) -> bool:
        """Returns whether the queue has moved."""
        if (call := self._schedule.waiting.next_in(key)) is None:
            return False
        if self._term.quarantine.bars_call(call):
            self._schedule.offer(call)
            self._set_aside.append(call)
            return True
        try:
            return self._place(call, key, now)
        except Exception as error:
            self._term.fail_on(name_of_call(call), error)
            raise

    def _place(self, call: LedgerCall, key: QueueKey, now: float) -> bool:
        place = self._models.place(call) if call.accepted.models else self._tools.place(call, key.misfits)
        if place is None:
            return self._schedule.waiting.next_in(key) is not call
        if not self._may_start(call):
            return False
        copy = place.copy
        copy.given_at = next(self._turns)
        if copy.just_reported or (
            (call.accepted.repeatable or call.accepted.flow) and now - copy.reported_at < _RECENT
        ):
            self._start(call, place)
        else:
            self._schedule.offer(call)
            copy.offer(call)
        return True

    def _start(self, call: LedgerCall, place: Placement) -> None:
        accepted, (copy, version, model) = call.accepted, place
        self._writer.add(
            Started(
                call_id=call.id,
                at=self._term.ledger.now(),
                worker=copy.worker,
                instance=copy.id,
                version=version,
                model=model,
            )
        )
        job = job_for(
            call,
            self._term.ledger.input_of(call),
            run=call.run,
            timeout=accepted.timeout,
            overrun=0 if accepted.repeatable else self._term.settings.overrun,
            model=model.name if model else None,
            provider_options=options_for(call, copy) if accepted.choice else {},
        )
        if flow := call.flow:
            settings = self._term.settings
            limits = FlowJob(head=flow.head, max_steps=settings.max_flow_steps, max_children=settings.max_flow_children)
            # Only the executor ends a flow, so its worker never interrupts it.
            job = replace(
                job, flow=limits, timeout=max(flow.ends_at - self._term.ledger.now(), 1), interrupt_after=_NEVER
            )
        self._round_bytes += len(job.input)
        copy.give(job)

    def _next_mark(self) -> Mark:
        return self._writer.epoch, next(self._numbers)

    def _bounce(self, copy: WorkerCopy, orders: Orders) -> str:
        return f"{self.bounces}.{copy.worker}.{copy.id}.{orders.mark[1]}"
