"""Whether a worker may speak for a flow."""

from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_contracts.lifecycle.flow_state import FlowState


def latest_run(ledger: Ledger, worker: str, run: str) -> tuple[LedgerCall, FlowState] | None:
    """The unfinished flow whose latest run this is. What an earlier run asks for is never carried out."""
    call = ledger.calls.get(run.partition(".")[0])
    if call and call.flow and call.started and call.started.worker == worker and call.run == run and not call.outcome:
        return call, call.flow
    return None


def takes_step(call: LedgerCall, flow: FlowState, step: str, *, undoing: bool, max_steps: int) -> bool:
    """Once it is cancelled, a flow starts only what its code asks for after it has been told."""
    if not call.held or flow.asked is None or step in flow.asked or flow.steps >= max_steps:
        return False
    return not call.cancel_requested or (flow.interrupted and undoing)
