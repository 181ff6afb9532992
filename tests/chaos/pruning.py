"""What a bus with a short retention may rightly have forgotten. The checker holds it to all the rest."""

from dataclasses import replace


def allow_for_pruning(evidence, notes, retention, now):
    """A call ends after it is first sent, so it must be kept until `retention` after that at least."""

    def is_old(ticket, moment):
        return moment > notes.first_sent[ticket.removeprefix("conflict-").partition(".")[0]] + retention

    # A repeat that an outage held up for this long may have found its key free.
    late = {ticket for ticket, moment in notes.last_answered.items() if is_old(ticket, moment)}
    late |= {f"conflict-{ticket}" for ticket in late}
    ledger = [entry for entry in evidence.ledger if entry.ticket not in late]
    told = [(ticket, result) for ticket, result in evidence.told if ticket not in late]
    late_calls = {entry.call_id for entry in evidence.ledger if entry.ticket in late}
    late_calls |= {result.call_id for ticket, result in evidence.told if ticket in late}
    stored = {call_id: call for call_id, call in evidence.stored.items() if call_id not in late_calls}

    old = {entry.call_id for entry in ledger if is_old(entry.ticket, now)}
    old |= {result.call_id for ticket, result in told if is_old(ticket, now)}
    # Nothing can have settled a write that started and never ended, and an `unknown` call is never pruned.
    ended = {entry.call_id for entry in ledger if entry.event != "start"}
    unsettled = {entry.call_id for entry in ledger} - ended
    unsettled &= {result.call_id for _, result in told if result.state == "unknown"}
    errors = [error for error in evidence.errors if error[0] not in late]
    old |= {order.result.call_id for order in evidence.orders if is_old(order.ticket, now)}
    pruned = old - unsettled - stored.keys()
    return replace(evidence, ledger=ledger, told=told, stored=stored, errors=errors, pruned=pruned, whole=evidence)
