"""Giving calls to workers.

`Started` is stored before a worker hears of a call, and a write that is started on a dead worker can only end as
`unknown`. So a call that is not repeatable goes only to an instance that has spoken since the call became ready.
"""

import itertools
import time
from collections import deque

import msgspec

from toolbus_actors.executor.calls.schedule import QueueKey, Schedule
from toolbus_actors.executor.store.budget import Budget
from toolbus_actors.executor.store.facts import Version
from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_actors.executor.store.writer import Writer
from toolbus_actors.executor.workers.models import Models
from toolbus_actors.executor.workers.roster import Instance, Roster
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.lifecycle.records import Started
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.specs import ModelName, ModelOffer
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import fill_template, lane_of
from toolbus_contracts.wire import encode, in_batches
from toolbus_contracts.work import Job, Orders

# An instance heard this recently gets a repeatable call without being asked first.
_RECENT = 0.25
_PROBE_PATIENCE = 0.5
# Inputs in one round of orders. NATS drops a connection that has 64 MiB waiting.
_ROUND_BYTES = 16 * 1024 * 1024


def _take(runs: set[str], most: int) -> list[str]:
    return [runs.pop() for _ in range(min(most, len(runs)))]


class Dispatch:
    def __init__(
        self,
        link: Link,
        ledger: Ledger,
        writer: Writer,
        schedule: Schedule,
        roster: Roster,
        models: Models,
        budget: Budget,
        settings: Settings,
    ) -> None:
        self._link = link
        self._ledger = ledger
        self._writer = writer
        self._schedule = schedule
        self._roster = roster
        self._models = models
        self._budget = budget
        self._settings = settings
        self._turns = itertools.count(1)
        self._number = 0
        self._round_bytes = 0
        # Since the last round: instances that reported, that must be probed, and that have orders coming.
        self.reported: set[Instance] = set()
        self.to_probe: set[Instance] = set()
        self.to_order: set[Instance] = set()
        # NATS answers here when orders found no subscriber.
        self.bounces = f"toolbus.core.bounce.{link.id}.{writer.epoch}"

    def run_round(self) -> None:
        """Runs before each commit, when the orders of the round before have all gone out."""
        now, self._round_bytes = time.monotonic(), 0
        for instance in self.reported:
            offered, instance.offered, instance.probed_at = instance.offered, [], 0
            for call in reversed(offered):
                self._schedule.put_back(call)
            for call in offered:
                still_serves = instance in self._roster.serving(call.accepted.tool)
                if call.state == "queued" and instance.room > 0 and still_serves and self._may_start(call):
                    self._start(call, instance)
        turns = deque(self._schedule.queues)
        while turns:
            if self._place_one(key := turns.popleft(), now) and key in self._schedule.queues:
                # Tools take turns, so a long queue for one does not starve another.
                self._schedule.queues.move_to_end(key)
                turns.append(key)
        for instance in self.to_probe:
            instance.probed_at = now
            subject, orders, bounce = self._address(instance, probe=True)
            self._link.connection.post(subject, encode(orders), bounce)
        for instance in self.to_order:
            self._send_orders(instance, now)
        self.reported, self.to_probe, self.to_order = set(), set(), set()

    def _may_start(self, call: LedgerCall) -> bool:
        if self._round_bytes > _ROUND_BYTES:
            self._writer.wake()
            return False
        return time.time() < call.wait_ends and self._budget.to_start(call, len(self._schedule))

    def _place_one(self, key: QueueKey, now: float) -> bool:
        tool, misfits = key
        if tool in CAPABILITIES:
            return self._place_with_model(key, now)
        able = [each for each in self._roster.serving(tool) if each.room > 0 and each.versions[tool] not in misfits]
        if not able or not (queue := self._schedule.queues.get(key)) or not self._may_start(call := next(iter(queue))):
            return False
        instance = max(able, key=lambda each: (each.room / each.concurrency, -each.given_at))
        version = instance.versions[tool]
        if version != call.accepted.version and not self._fits(call, self._ledger.facts.tools[tool].versions[version]):
            self._schedule.mark_misfit(call, version)
            self._writer.wake()
        else:
            self._give(call, instance, now)
        return True

    def _place_with_model(self, key: QueueKey, now: float) -> bool:
        picked, queue = self._models.pick(*key), self._schedule.queues.get(key)
        if not picked or not queue or not self._may_start(call := next(iter(queue))):
            return False
        self._give(call, picked[0], now, picked[1])
        return True

    def _give(self, call: LedgerCall, instance: Instance, now: float, offer: ModelOffer | None = None) -> None:
        instance.given_at = next(self._turns)
        if instance in self.reported or (call.accepted.repeatable and now - instance.reported_at < _RECENT):
            self._start(call, instance, offer)
        else:
            self._schedule.offer(call)
            instance.offered.append(call)
            if not instance.probed_at:
                self.to_probe.add(instance)

    def _fits(self, call: LedgerCall, version: Version) -> bool:
        """Whether another version of the tool agrees with all that acceptance fixed."""
        accepted, spec = call.accepted, version.spec
        arguments = msgspec.json.decode(self._ledger.input_of(call))
        if (spec.effect, spec.repeatable) != (accepted.effect, accepted.repeatable) or version.input.problem(arguments):
            return False
        try:
            once = fill_template(spec.once, arguments) if spec.once else None
            return (lane_of(spec, arguments), once) == (accepted.lane, accepted.once)
        except InputProblem:
            return False

    def _start(self, call: LedgerCall, instance: Instance, offer: ModelOffer | None = None) -> None:
        accepted = call.accepted
        version = accepted.version if offer else instance.versions[accepted.tool]
        model = ModelName(provider=offer.spec.provider, model=offer.spec.model) if offer else None
        self._writer.add(
            Started(
                call_id=call.id,
                at=time.time(),
                worker=instance.worker,
                instance=instance.id,
                version=version,
                model=model,
            )
        )
        job = Job(
            run=call.run,
            call_id=call.id,
            tool=accepted.tool,
            input=self._ledger.input_of(call),
            app=accepted.app,
            principal=accepted.principal,
            session=accepted.session,
            key=accepted.key,
            attempt=call.attempts,
            timeout=accepted.timeout,
            interrupt_after=accepted.timeout + (0 if accepted.repeatable else self._settings.overrun),
            max_output_bytes=accepted.max_output_bytes,
            claims=accepted.claims,
            traceparent=accepted.traceparent,
            model=model.name if model else None,
            provider_options=accepted.choice.provider_options if accepted.choice else {},
        )
        self._round_bytes += len(job.input)
        instance.runs[job.run] = self._number + 1
        instance.jobs.append(job)
        self.to_order.add(instance)

    def _send_orders(self, instance: Instance, now: float) -> None:
        # Half a lease: a job that is older than this may belong to a worker that has been given up for lost.
        start_by = instance.clock + (now - instance.reported_at) + self._settings.lease / 2
        for jobs in in_batches(instance.jobs):
            self._writer.send(*self._address(instance, jobs=jobs, start_by=start_by, carry_lists=True))
            instance.runs.update(dict.fromkeys((job.run for job in jobs), self._number))
        if not instance.jobs:
            self._writer.send(*self._address(instance, carry_lists=True))
        instance.jobs = []
        while instance.stop or instance.acknowledged:
            self._writer.send(*self._address(instance, carry_lists=True))

    def _address(
        self,
        instance: Instance,
        *,
        jobs: list[Job] | None = None,
        start_by: float = 0,
        probe: bool = False,
        carry_lists: bool = False,
    ) -> tuple[str, Orders, str]:
        self._number += 1
        count = 1000 if carry_lists else 0
        orders = Orders(
            mark=(self._writer.epoch, self._number),
            jobs=jobs or [],
            start_by=start_by,
            stop=_take(instance.stop, count),
            acknowledged=_take(instance.acknowledged, count),
            probe=probe,
            stranger=not instance.concurrency,
        )
        bounce = f"{self.bounces}.{instance.worker}.{instance.id}.{self._number}"
        return subjects.orders(instance.worker, instance.id), orders, bounce

    def give_up_on(self, instance: Instance) -> None:
        """Offer its calls to others. None of them has been started."""
        instance.silent = True
        for call in reversed(instance.offered):
            self._schedule.put_back(call)
        instance.offered, instance.probed_at = [], 0
        self.reported.discard(instance)
        self._writer.wake()

    def check_probes(self) -> None:
        overdue = time.monotonic() - _PROBE_PATIENCE
        for instance in self._roster:
            if 0 < instance.probed_at < overdue and instance not in self.reported:
                self.give_up_on(instance)
