"""Compares what the tools wrote down with what the bus said. It knows the promises, and not how they are kept."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.chaos import limits
from tests.chaos.clock import corrected
from tests.chaos.orders import check_orders
from tests.chaos.shop import REPEATABLE, SECRET
from tests.chaos.workload import is_refusal

UNFINISHED = ("awaiting-approval", "queued", "running", "waiting", "paused")
_MAX_ATTEMPTS = 3
# For a call that is not repeatable, each of these says `ran: no`.
_NEVER_STARTED = ("timeout", "cancelled", "approval-denied", "approval-expired", "policy-denied", "policy-error")


class Violation(NamedTuple):
    promise: str
    detail: str


@dataclass
class Evidence:
    # The tools' entries, in the order in which they were written.
    ledger: list
    # (ticket, result), in the order in which callers got them.
    told: list
    # By id and oldest first, the accepted calls as an executor lists them that has only the journal to go by.
    stored: dict
    decisions: list = field(default_factory=list)
    # By (call id, attempt), when its worker counted as lost or it was past its overrun. Needed for `lane_holders`.
    given_up: dict = field(default_factory=dict)
    # How often the secret was in the bytes that the app received.
    sightings: int = 0
    # (ticket, text) for each exception that a caller met.
    errors: list = field(default_factory=list)
    # The ids of calls that are past the retention, and no longer stored.
    pruned: set = field(default_factory=set)
    # (from, until) for each time that an executor's clock was wrong, which can bring time limits forward.
    wrong_clocks: list = field(default_factory=list)
    # What each count of the cap on charges stands at.
    counted: dict = field(default_factory=dict)
    orders: list = field(default_factory=list)
    # All of it, if calls were left out whose keys may have been pruned. A cap counts those too.
    whole: "Evidence | None" = None


def check(evidence):
    checks = (_effects, _outcomes, _answers, _approvals, _lanes, _lane_order, _limits, check_orders, _secrets, _errors)
    return [Violation(*found) for each in checks for found in each(evidence)]


def _starts(evidence):
    return [entry for entry in evidence.ledger if entry.event == "start"]


def _effects(evidence):
    starts = _starts(evidence)
    for (tool, ticket), count in Counter((entry.tool, entry.ticket) for entry in starts).items():
        if count > (_MAX_ATTEMPTS if tool in REPEATABLE else 1):
            yield "started twice", f"{tool} ran {count} times for {ticket}"
    for entry in starts:
        if entry.call_id not in evidence.stored and entry.call_id not in evidence.pruned:
            yield "ran unrecorded", f"{entry.ticket} ran as {entry.call_id}, which the bus does not know"


def _outcomes(evidence):
    done = {entry.call_id for entry in evidence.ledger if entry.event == "done"}
    ran = {entry.call_id for entry in _starts(evidence)}
    for call_id, call in evidence.stored.items():
        if call.state in UNFINISHED:
            yield "no outcome", f"{call_id} is still {call.state}"
        elif call.state == "succeeded" and call.tool not in ("order", "peek") and call_id not in done:
            yield "false success", f"{call_id} is stored as succeeded, and its tool never returned"
        elif call.state == "unknown" and call.tool in REPEATABLE:
            yield "needless unknown", f"{call_id} is repeatable"
        # An `unknown` call may be settled after its caller has gone, so no answer need show this.
        elif call.code in _NEVER_STARTED and call.tool not in REPEATABLE and call_id in ran:
            yield "ran after no", f"{call_id} is stored as {call.code}, and ran"
        # Calls may wait far longer than any fault lasts, so only a locked lane or a stalled queue ends one like this.
        elif call.code == "timeout" and not call.attempts and not _ended_by_a_wrong_clock(evidence, call):
            yield "starved", f"{call_id} never got its turn"


def _ended_by_a_wrong_clock(evidence, call):
    return any(start <= corrected(call.finished_at) <= end for start, end in evidence.wrong_clocks)


def _answers(evidence):
    returned = {(entry.call_id, entry.ticket, entry.run) for entry in evidence.ledger if entry.event == "done"}
    ran = {entry.call_id for entry in _starts(evidence)}
    tickets_run = {entry.ticket for entry in _starts(evidence)}
    tickets_accepted = {ticket for ticket, result in evidence.told if not is_refusal(result)}
    calls_of_key, outputs = defaultdict(set), {}
    for ticket, result in evidence.told:
        call_id, error = result.call_id, result.error
        if is_refusal(result):
            # A limit leaves the key free, and a duplicate may have found room.
            if ticket in tickets_run and not (error.code == "limit-exceeded" and ticket in tickets_accepted):
                yield "ran after no", f"{ticket} was refused with {error.code}, and ran"
            continue
        calls_of_key[result.tool, result.key].add(call_id)
        if error and error.ran == "no" and call_id in ran:
            yield "ran after no", f"{call_id} ended {error.code} with `ran: no`, and ran"
        if error and error.ran == "yes" and call_id not in ran:
            yield "false run", f"{call_id} ended {error.code} with `ran: yes`, and never ran"
        if result.ok and (call_id, ticket, result.output) not in returned:
            yield "false success", f"no run of {call_id} returned {result.output!r} for {ticket}"
        if result.ok and outputs.setdefault(call_id, result.output) != result.output:
            yield "outcome changed", f"{call_id} gave two outputs"
        if call_id in evidence.pruned:
            continue
        if (stored := evidence.stored.get(call_id)) is None:
            yield "lost", f"{call_id} was accepted for {ticket}, and the bus does not know it"
        elif result.state not in (*UNFINISHED, "unknown") and (stored.state, stored.code) != (
            result.state,
            error and error.code,
        ):
            yield "outcome changed", f"{call_id} was {result.state} for its caller, and is stored as {stored.state}"
    for (tool, key), calls in calls_of_key.items():
        if len(calls) > 1:
            yield "two calls for a key", f"{tool} with the key {key} made {sorted(calls)}"


def _approvals(evidence):
    decisions = set(evidence.decisions)
    for call_id, approve in decisions:
        if approve and (call_id, False) in decisions:
            yield "two decisions", f"{call_id} was both approved and denied"
    for entry in _starts(evidence):
        if entry.tool == "erase" and (entry.call_id, True) not in decisions:
            yield "ran unapproved", f"{entry.call_id} ran without an approval"


def _overlaps(ledger):
    """Pairs of starts in one lane, where the second came before the first had ended."""
    running = defaultdict(dict)
    for entry in ledger:
        if entry.lane is None:
            continue
        if entry.event == "start":
            yield from ((earlier, entry) for earlier in running[entry.lane].values())
            running[entry.lane][entry.run] = entry
        else:
            del running[entry.lane][entry.run]


def _overtakings(evidence):
    """Pairs of starts in one lane, where the second is of a call that was accepted before the first."""
    ranks, newest = {call_id: rank for rank, call_id in enumerate(evidence.stored)}, {}
    # A call that needs approval takes its place when it gets that.
    for entry in _starts(evidence):
        if entry.lane is not None and entry.tool != "erase" and entry.call_id in ranks:
            ahead = newest.setdefault(entry.lane, entry)
            if ranks[entry.call_id] < ranks[ahead.call_id]:
                yield ahead, entry
            else:
                newest[entry.lane] = entry


def lane_holders(evidence):
    """The calls for which `given_up` must be filled in."""
    crowds = (running for _, running in limits.crowds(evidence.ledger))
    pairs = (*_overlaps(evidence.ledger), *_overtakings(evidence), *crowds)
    return {entry.call_id for pair in pairs for entry in pair} & evidence.stored.keys()


def _given_up_before(evidence, entry, moment):
    # The history that would tell is gone with a pruned call.
    return (
        entry.call_id in evidence.pruned
        or evidence.given_up.get((entry.call_id, entry.attempt), float("inf")) <= moment
    )


def _lanes(evidence):
    for first, second in _overlaps(evidence.ledger):
        # A worker that froze just before a tool's first line starts it after it was given up.
        if not any(_given_up_before(evidence, entry, second.at) for entry in (first, second)):
            yield "lane overlap", f"{second.call_id} started in {first.lane} while {first.call_id} ran"


def _lane_order(evidence):
    for ahead, behind in _overtakings(evidence):
        if not _given_up_before(evidence, behind, ahead.at):
            yield "lane order", f"{ahead.call_id} overtook {behind.call_id} in {ahead.lane}"


def _limits(evidence):
    yield from limits.check_caps(evidence.whole or evidence)
    yield from limits.check_places(evidence, _given_up_before)


def _secrets(evidence):
    if evidence.sightings:
        yield "leak", f"the secret reached the app's connection {evidence.sightings} times"
    for _, result in evidence.told:
        if result.error and SECRET in result.error.message:
            yield "leak", f"the secret is in the error of {result.call_id}"


def _errors(evidence):
    for ticket, text in evidence.errors:
        yield "broke down", f"{ticket}: {text}"
