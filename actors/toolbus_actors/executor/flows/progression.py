"""Moving flows on: ending steps whose children have ended, passing a cancel down, and saying what a flow waits for."""

from toolbus_actors.executor.calls.waiters import Waiters
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.lifecycle import flow_rules, rules
from toolbus_contracts.lifecycle.flow_state import FlowState
from toolbus_contracts.lifecycle.records import StepBegun
from toolbus_contracts.lifecycle.results import waiting_for
from toolbus_contracts.steps import step_of


def _holds_up(child: LedgerCall) -> list[WaitingFor] | None:
    """Why the child may take long, if it may."""
    tool = child.accepted.tool
    if child.state == "awaiting-approval":
        return [
            WaitingFor(kind="approval", name=tool, call_id=child.id, approver=child.approver, until=child.wait_ends)
        ]
    if child.state == "unknown" or child.state == "paused":
        return [WaitingFor(kind=child.state, name=tool, call_id=child.id)]
    return waiting_for(child) if child.waits_long else None


class Progression:
    """`update` only takes note, because it is called in the middle of other changes. `advance` does the work."""

    def __init__(self, term: Term, waiters: Waiters) -> None:
        self._ledger, self._writer, self._waiters = term.ledger, term.writer, waiters
        self._changed: dict[LedgerCall, None] = {}
        # For each call that flows have met through its business id: their ids and steps.
        self._shared: dict[str, set[tuple[str, str]]] = {}

    def update(self, call: LedgerCall) -> None:
        if call.flow or call.accepted.parent or call.id in self._shared:
            self._changed[call] = None

    def inherit(self, call: LedgerCall) -> None:
        """A new leader looks at each child, since a restore ends them without telling their parents."""
        for step in call.flow.children if call.flow else ():
            if child := self._ledger.find(step.child or ""):
                self.watch(call, step, child)
                self._writer.wake()
        flow = call.begun_flow
        if flow is None or flow.children or call.accepted.parent or call.id in self._shared:
            return
        if not flow_rules.advance(call, flow, self._ledger.now()):
            # So `advance` need not unpack a sleeping flow.
            self._changed.pop(call, None)

    def watch(self, parent: LedgerCall, step: StepBegun, child: LedgerCall) -> None:
        if child.accepted.parent != parent.id or step_of(child.accepted.key) != step.step:
            self._shared.setdefault(child.id, set()).add((parent.id, step.step))
        self._changed[child] = None

    def advance(self) -> None:
        while self._changed:
            changed, self._changed = self._changed, {}
            for call in changed:
                if call.accepted.parent:
                    self._tell(call.accepted.parent, step_of(call.accepted.key), call)
                for parent, step in self._shared.get(call.id, ()):
                    self._tell(parent, step, call)
                if call.settled:
                    self._shared.pop(call.id, None)
                elif flow := call.begun_flow:
                    self._move_on(call, flow)

    def _tell(self, parent_id: str, step_id: str, child: LedgerCall) -> None:
        parent = self._ledger.calls.get(parent_id)
        flow = parent.begun_flow if parent else None
        step = flow.open.get(step_id) if flow else None
        if not (parent and flow and step and step.child == child.id):
            return
        if child.settled:
            self._writer.add(flow_rules.end_child(parent, flow, step, child, self._ledger.now()))
        elif flow.note_held_up(step_id, _holds_up(child)):
            self._waiters.update(parent)
            self._changed[parent] = None

    def _move_on(self, call: LedgerCall, flow: FlowState) -> None:
        now = self._ledger.now()
        if (call.cancel_requested and not flow.interrupted) or (flow.ending and flow.ending.cancels_children):
            for step in flow.children:
                child = self._ledger.find(step.child or "")
                assert child is not None
                if child.accepted.parent != call.id:
                    self._writer.add(flow_rules.end_child(call, flow, step, child, now))
                # A second cancel would give up a flow whose undo has paused, which is right only if this one has too.
                elif not child.cancel_requested or (flow.ending and flow.ending.cancels_children):
                    self._writer.add_all(rules.cancel(child, now, "its flow"))
        self._writer.add_all(flow_rules.advance(call, flow, now))
