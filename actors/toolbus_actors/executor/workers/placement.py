"""Choosing where a call runs. Dispatch asks `ToolPlacement` for a tool's calls, and `Models` for a capability's."""

from functools import partial
from typing import NamedTuple

import msgspec

from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.store.facts import Version
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.executor.workers.worker_copy import WorkerCopy
from toolbus_actors.runtime.checks import Requester, Unfinished
from toolbus_contracts.effort import reading
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.specs import ModelName
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.tools import Sender, ToolSpec, lane_and_business_id


class Placement(NamedTuple):
    copy: WorkerCopy
    version: str
    model: ModelName | None = None


def _preferred_by_flow(call: LedgerCall, able: list[WorkerCopy]) -> WorkerCopy | None:
    """The copy that may still have the flow in memory or, after a pause, the one most likely to have the fix."""
    if call.flow is None or call.started is None:
        return None
    if call.flow.resumed:
        return max(able, key=lambda each: each.joined_at)
    return next((each for each in able if each.id == call.started.instance), None)


def _idleness(copy: WorkerCopy) -> tuple[float, int]:
    return copy.free_slots / copy.concurrency, -copy.given_at


class ToolPlacement:
    def __init__(self, term: Term, schedule: Schedule, roster: Roster) -> None:
        self._ledger, self._writer, self._schedule, self._roster = term.ledger, term.writer, schedule, roster
        self._checks = term.checks

    def place(self, call: LedgerCall, misfits: frozenset[str]) -> Placement | None:
        """The least busy copy whose version can take the call. None if the call has to wait."""
        tool = call.accepted.tool
        able = [
            each for each in self._roster.serving(tool) if each.free_slots > 0 and each.versions[tool] not in misfits
        ]
        if not able:
            return None
        copy = able[0] if len(able) == 1 else _preferred_by_flow(call, able) or max(able, key=_idleness)
        version = copy.versions[tool]
        fits = version == call.accepted.version or self._fits(call, self._ledger.facts.tools[tool].versions[version])
        if fits:
            return Placement(copy, version)
        if fits is not None:
            self._schedule.mark_misfit(call, version)
            self._writer.wake()
        return None

    def _fits(self, call: LedgerCall, version: Version) -> bool | None:
        """Whether another version of the tool agrees with all that acceptance fixed.

        None if a slow check must tell. The call then leaves its queue until the answer is there.
        """
        accepted, spec = call.accepted, version.spec
        if accepted.flow != (spec.calls is not None):
            return False
        # A flow that has begun must not be stranded by a deploy. If its input no longer fits, it pauses and says so.
        if call.begun_flow and len(self._roster.live_versions(spec.name)) == 1:
            return True
        if (spec.effect, spec.repeatable) != (accepted.effect, accepted.repeatable):
            return False
        fits, waits = None, False

        def on_checked(found: tuple[str | None, str | None] | Unfinished | None) -> None:
            nonlocal fits
            fits = found == (accepted.lane, accepted.once)
            if waits:
                self._schedule.put_back(call)
                self._writer.wake()

        sender = Sender(accepted.principal, accepted.session, accepted.claims)
        data = bytes(self._ledger.input_of(call))
        check = partial(_lane_and_business_id, spec, version.input, data, sender)
        origin = Requester(accepted.app, accepted.principal)
        if waits := self._checks.make(origin, lambda: (call.id, version.id, hash(data)), check, on_checked):
            self._schedule.offer(call)
        return fits


def _lane_and_business_id(
    spec: ToolSpec, schema: Schema, data: bytes, sender: Sender
) -> tuple[str | None, str | None] | None:
    """None if this version does not take the input."""
    reading(data)
    arguments = msgspec.json.decode(data)
    try:
        return None if schema.problem(arguments) else lane_and_business_id(spec, arguments, sender)
    except InputProblem:
        return None
