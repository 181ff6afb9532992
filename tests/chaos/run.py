"""One chaos run: calls under faults, then the evidence, then the checker."""

import math
import random
import shutil
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import anyio

from tests.chaos import checker, faults, limits
from tests.chaos.checker import UNFINISHED, Evidence, Violation
from tests.chaos.clock import corrected
from tests.chaos.cluster import PATIENCE, open_cluster
from tests.chaos.disk import why_no_power_cuts
from tests.chaos.orders import Clerk
from tests.chaos.pruning import allow_for_pruning
from tests.chaos.shop import SECRET
from tests.chaos.workload import Workload, patiently
from toolbus_contracts.lifecycle.records import Finished, Released, Started

# Short, so that a freeze or a cut often outlasts them.
SETTINGS = {"lease": 2, "failover_after": 1, "overrun": 2}
_LONGEST_FAULT = 4
_CALLERS = 128


@dataclass
class Report:
    seed: int
    seconds: float
    states: Counter
    faults: Counter
    replays: int
    events: int
    over_limit: int
    # Operators can read the secret in a history, which shows that it was there to be leaked.
    secret_was_planted: bool
    violations: list
    pruned: int
    # Why the run had no power cuts, if it was to have some.
    no_power_cuts: str | None
    orders: Counter

    def __str__(self):
        def listed(counts):
            return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())

        lines = [
            f"seed {self.seed}, {self.seconds:.0f} s",
            f"calls: {self.states.total():,} ({listed(self.states)}), and {self.replays:,} replays",
            f"faults: {self.faults.total()} ({listed(self.faults)})",
            f"flows: {self.orders.total():,} ({listed(self.orders)})",
            f"refused by a limit: {self.over_limit:,}",
            f"unknown: {self.states['unknown']:,}",
            *([f"pruned: {self.pruned:,} more calls"] if self.pruned else []),
            *(
                [f"left out: power cuts, which this machine does not allow ({self.no_power_cuts})"]
                if self.no_power_cuts
                else []
            ),
            f"violations: {len(self.violations)}",
        ]
        return "\n".join(lines + [f"  {promise}: {detail}" for promise, detail in self.violations[:30]])


async def run(
    folder,
    *,
    seed,
    calls,
    fault_count,
    nodes=3,
    kinds=faults.KINDS,
    retention=None,
    flush=True,
    env=None,
    say=lambda _: None,
):
    """`calls` is the least number of accepted calls. The faults are spread evenly among them."""
    began = time.monotonic()
    power_cuts = kinds != faults.without_power_cuts(kinds)
    if no_power_cuts := why_no_power_cuts() if power_cuts else None:
        say(f"Leaving out power cuts: {no_power_cuts}.")
        kinds, power_cuts = faults.without_power_cuts(kinds), False
    settings = SETTINGS | ({"retention": retention} if retention else {})
    async with open_cluster(folder, nodes, disks=power_cuts, flush=flush, **settings) as cluster:
        cluster.env |= env or {}
        cluster.policy.write_text(cluster.policy.read_text() + limits.POLICY)
        groups = {
            "executor": [await cluster.add_core("executor") for _ in range(2)],
            "front": [await cluster.add_core("router", "authorizer") for _ in range(2)],
            "worker": [await cluster.add_worker() for _ in range(3)],
        }
        await cluster.ready()
        proxy = await cluster.proxy(watch_for=SECRET.encode())
        app = await cluster.connect("store", ",".join(proxy.urls))
        trouble = faults.Faults(cluster, groups, proxy, _LONGEST_FAULT)
        operator = await cluster.connect("ops")
        clerk = Clerk(app, operator, patiently, cluster.entries, trouble.wrong_clocks)
        workload = Workload(app, clerk, seed, repeat_within=(retention or math.inf) / 2)
        pace = _Pace(workload, trouble, calls, fault_count, say)
        # The app hears every event too, so the proxy sees those as well.
        async with (
            app._caller.link.listen("toolbus.events.store.>", pace.count_event),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_go_on_after_losses, cluster, pace.problems)
            await pace.run(faults.schedule(seed, fault_count, kinds), seed, warm_up=retention or 0)
            tasks.cancel_scope.cancel()
        say("Gathering the evidence.")
        # Calls that the bus has lost track of would never end, and the run has failed already.
        await _settle(operator, 5 if workload.notes.errors else PATIENCE)
        problems = [*trouble.problems, *pace.problems, *_crashes(cluster)]
        evidence = await _gather(cluster, operator, groups["executor"], workload.notes, proxy)
        evidence.errors, evidence.wrong_clocks = workload.notes.errors, trouble.wrong_clocks
        evidence.orders = clerk.orders
        crashed = next((call for call in reversed(evidence.stored.values()) if call.code == "tool-failed"), None)
        planted = crashed is not None and SECRET in repr(await operator.history(crashed.call_id))
    if retention:
        evidence = allow_for_pruning(evidence, workload.notes, retention, time.time())
        problems += [] if evidence.pruned else ["No call was pruned."]
    return Report(
        seed,
        time.monotonic() - began,
        Counter(call.state for call in evidence.stored.values()),
        trouble.applied,
        sum(result.replayed for _, result in evidence.told),
        pace.events,
        sum(bool(result.error and result.error.limit) for _, result in evidence.told),
        planted,
        checker.check(evidence) + [Violation("broke down", problem) for problem in problems],
        len(evidence.pruned),
        no_power_cuts,
        Counter("paused" if order.paused else order.result.state for order in clerk.orders),
    )


class _Pace:
    """Keeps calls and faults in step: callers are at work at every fault, and the bus must recover between them."""

    def __init__(self, workload, trouble, calls, fault_count, say):
        self.events = 0
        self.problems = []
        self._workload, self._trouble, self._say = workload, trouble, say
        self._calls, self._per_fault = calls, calls / (fault_count + 1)
        self._calling = True

    def count_event(self, *_):
        self.events += 1

    @property
    def _accepted(self):
        return len(self._workload.notes.accepted)

    async def run(self, plan, seed, warm_up):
        """The faults begin after `warm_up` seconds of calls."""
        async with anyio.create_task_group() as callers:
            for _ in range(_CALLERS):
                callers.start_soon(self._call)
            await anyio.sleep(warm_up)
            try:
                await self._strike(plan, seed)
                await self._progress(max(self._calls, self._accepted + _CALLERS))
            except* TimeoutError as errors:
                self.problems += [str(error) for error in errors.exceptions]
            self._calling = False
            callers.cancel_scope.deadline = anyio.current_time() + PATIENCE
        if callers.cancel_scope.cancelled_caught:
            self.problems.append(f"Callers still waited {PATIENCE} s after the last fault.")

    async def _call(self):
        while self._calling:
            await self._workload.take_turn()

    async def _strike(self, plan, seed):
        began, last = time.monotonic(), 0
        async with anyio.create_task_group() as healing:
            for number, kind in enumerate(plan, 1):
                rng = random.Random(f"fault {seed} {number}")
                # One in four comes on the heels of the last.
                if number == 1 or rng.random() < 0.75:
                    await self._progress(max(number * self._per_fault, last + min(self._per_fault, _CALLERS)))
                else:
                    await anyio.sleep(rng.uniform(0, 0.5))
                target = await healing.start(self._trouble.apply, kind, rng)
                last = self._accepted
                self._say(f"{time.monotonic() - began:6.1f} s {last:7,} calls  fault {number}: {kind} {target}")

    async def _progress(self, accepted):
        seen, seen_at = self._accepted, time.monotonic()
        while self._accepted < accepted:
            await anyio.sleep(0.02)
            if self._accepted > seen:
                seen, seen_at = self._accepted, time.monotonic()
            elif time.monotonic() - seen_at > PATIENCE:
                raise TimeoutError(f"The bus accepted no call for {PATIENCE} s.")


async def _go_on_after_losses(cluster, problems):
    """A bus whose journal went back waits for an operator. This one lets it go on, so the checker can say what went."""
    core = cluster.deployment.credentials_path("core")
    while True:
        await anyio.sleep(2)
        if await cluster.is_halted():
            problems.append("NATS lost commits that it had confirmed.")
            await anyio.run_process(
                [Path(sys.executable).with_name("toolbus"), "recover", "--discard", "--creds", core], check=False
            )


async def _settle(operator, patience):
    """Give every call the time to end, and every late result the time to arrive. The checker reports what is left."""
    with anyio.move_on_after(patience):
        while any([await operator.calls(state=state, limit=1) for state in UNFINISHED]) or any(
            worker.running for worker in (await operator.status()).workers
        ):
            await anyio.sleep(0.1)


def _crashes(cluster):
    for process in (*cluster.nodes, *cluster.parts):
        if not process.running:
            yield f"{process.name} ended by itself."
        if "Traceback" in process.log.read_text():
            yield f"{process.name} logged a traceback."


async def _gather(cluster, operator, executors, notes, proxy):
    # What counts is what NATS holds, not what an executor has cached.
    for executor in executors:
        executor.kill()
        shutil.rmtree(executor.env["TOOLBUS_DIR"])
    # No call may go while they are read.
    executors[0].env.pop("TOOLBUS_RETENTION", None)
    await executors[0].restart()
    listed = await operator.calls(limit=10**9)
    stored = {call.call_id: call for call in reversed(listed) if not call.refused}
    evidence = Evidence(cluster.entries(), notes.told, stored, notes.decisions, sightings=proxy.sightings)
    for count in limits.charges_by_count(evidence.ledger):
        [cap] = await operator.limits("charges", app="store", per=count)
        evidence.counted[count] = cap.counts[0].used
    for call_id in checker.lane_holders(evidence):
        attempt = 0
        for record in (await operator.history(call_id)).records:
            attempt += isinstance(record, Started) - (isinstance(record, Released) and record.why == "unstarted")
            if _gives_up(record):
                evidence.given_up.setdefault((call_id, attempt), corrected(record.at))
    return evidence


def _gives_up(record):
    if isinstance(record, Released):
        return record.why in ("lost", "overrun")
    lost = isinstance(record, Finished) and record.error and record.error.code in ("outcome-unknown", "worker-lost")
    return lost and not record.held
