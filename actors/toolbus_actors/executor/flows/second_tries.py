"""Giving paused flows another try when their worker is deployed again.

A change of code need not change a tool's schema, so any new copy counts as a new version.
"""

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.lifecycle import flow_rules


class SecondTries:
    def __init__(self, term: Term, roster: Roster) -> None:
        self._writer, self._roster = term.writer, roster
        self._paused: dict[str, set[LedgerCall]] = {}
        # By tool: the copies that its paused flows were last compared with.
        self._compared: dict[str, set[str]] = {}

    def update(self, call: LedgerCall) -> None:
        if call.state == "paused":
            self._paused.setdefault(call.accepted.tool, set()).add(call)
            self._compared.pop(call.accepted.tool, None)
        elif call.flow and (paused := self._paused.get(call.accepted.tool)):
            paused.discard(call)

    def check(self) -> None:
        for tool, paused in self._paused.items():
            copies = [each for each in self._roster.serving(tool) if not each.draining and not each.absent_since]
            ids = {each.id for each in copies}
            if not paused or not copies or self._compared.get(tool) == ids:
                continue
            newest = max(each.joined_at for each in copies)
            for call in list(paused):
                assert call.flow and call.flow.pause and call.started
                # In a rolling deploy, an old copy may pause a flow when the new ones are already up.
                replaced = call.started.instance not in ids and self._roster.complete
                if newest > call.flow.pause.at or replaced:
                    self._writer.add_all(flow_rules.try_again(call, call.flow, self._writer.now()))
            if self._roster.complete:
                self._compared[tool] = ids
