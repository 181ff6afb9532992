"""Choosing where a call runs. Dispatch asks `ToolPlacement` for a tool's calls, and `Models` for a capability's."""

from typing import NamedTuple

import msgspec

from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.store.facts import Version
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.executor.workers.worker_copy import WorkerCopy
from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.models.specs import ModelName
from toolbus_contracts.tools import Sender, lane_and_business_id


class Place(NamedTuple):
    copy: WorkerCopy
    version: str
    model: ModelName | None = None


class ToolPlacement:
    def __init__(self, term: Term, schedule: Schedule, roster: Roster) -> None:
        self._ledger, self._writer, self._schedule, self._roster = term.ledger, term.writer, schedule, roster

    def place(self, call: LedgerCall, misfits: frozenset[str]) -> Place | None:
        """The least busy copy whose version can take the call. None if the call has to wait."""
        tool = call.accepted.tool
        able = [
            each for each in self._roster.serving(tool) if each.free_slots > 0 and each.versions[tool] not in misfits
        ]
        if not able:
            return None
        copy = max(able, key=lambda each: (each.free_slots / each.concurrency, -each.given_at))
        version = copy.versions[tool]
        if version == call.accepted.version or self._fits(call, self._ledger.facts.tools[tool].versions[version]):
            return Place(copy, version)
        self._schedule.mark_misfit(call, version)
        self._writer.wake()
        return None

    def _fits(self, call: LedgerCall, version: Version) -> bool:
        """Whether another version of the tool agrees with all that acceptance fixed."""
        accepted, spec = call.accepted, version.spec
        arguments = msgspec.json.decode(self._ledger.input_of(call))
        if (spec.effect, spec.repeatable) != (accepted.effect, accepted.repeatable) or version.input.problem(arguments):
            return False
        try:
            sender = Sender(accepted.principal, accepted.session, accepted.claims)
            return lane_and_business_id(spec, arguments, sender) == (accepted.lane, accepted.once)
        except InputProblem:
            return False
