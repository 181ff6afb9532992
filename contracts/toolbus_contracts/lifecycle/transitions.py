"""What may follow what in a call's history.

A call is a list of records (records.py). `Call.apply` (state.py) adds them up, and checks each one against the table
below. Outcomes are built only by the rules, which look at a call and say what to record next: rules.py for timers and
workers, decisions.py for approvers, and resolutions.py for those who settle an `unknown` call.

Three things describe a call:

`state` is what its caller sees.

                 ┌─► awaiting-approval ─► denied | cancelled
    accepted ────┤        ▼   ▲
                 └──────► queued ◄─► running ─► succeeded | failed | cancelled | unknown ─► succeeded | failed

A flow has two more. It goes from `running` to `waiting` when its worker lets it go, or to `paused` when it cannot go on
safely, and from both back to `queued`. It is never `unknown`, since its own code changes nothing.

`runnable` says that nothing but its lane and a free worker stands between the call and a run. An approved call is
`queued` at once, but runnable only when policy has been asked again. Calls enter their lane in the order in which they
became runnable.

`held` says that a worker may be running the call's code. It is set by `Started`, and lasts until that worker is known
to be done. So it can outlast the outcome: a write that is past its deadline is `unknown`, and still held. A held call
keeps its lane, and is never pruned.

The table goes by stage, which is the state, except that the final states count as one and `queued` counts as three:
`rechecking` after an approval, `runnable`, and `backing-off` in the pause before a retry.
"""

from typing import Literal

from toolbus_contracts.errors import State
from toolbus_contracts.lifecycle.records import (
    Accepted,
    Aliased,
    BackingOff,
    CallRecord,
    CancelRequested,
    Cleared,
    Decided,
    Ending,
    Finished,
    Inconclusive,
    Interrupted,
    Joined,
    LateResult,
    Paused,
    Produced,
    Progressed,
    Rechecked,
    Released,
    Requeued,
    Resumed,
    Signalled,
    Started,
    StepBegun,
    StepDropped,
    StepEnded,
    Suspended,
    Tried,
    Woken,
)

Stage = Literal[
    "new",
    "awaiting-approval",
    "rechecking",
    "runnable",
    "backing-off",
    "running",
    "waiting",
    "paused",
    "unknown",
    "settled",
]
# A type of record. `Finished` goes by the state that it gives the call.
Move = type[CallRecord] | State

# A call that waits can be cancelled or run out of time. After a restore, nobody knows whether it has run since.
_WHILE_WAITING: set[Move] = {Aliased, Joined, CancelRequested, "cancelled", "failed", "unknown"}
_WHILE_RUNNING: set[Move] = {Aliased, Joined, CancelRequested, Progressed, Produced}
# The worker may be heard from after the outcome.
_AFTER_OUTCOME: set[Move] = {Aliased, Produced, Released}

# Stored histories are checked too, so take nothing out that a released version could write.
TRANSITIONS: dict[Stage, set[Move]] = {
    "new": {Accepted},
    "awaiting-approval": _WHILE_WAITING | {Decided, "denied"},
    "rechecking": _WHILE_WAITING | {Rechecked, "denied"},
    "runnable": _WHILE_WAITING | {Started, "denied"},
    "backing-off": _WHILE_WAITING | {Requeued},
    "running": _WHILE_RUNNING | {Released, Tried, BackingOff, "succeeded", "failed", "cancelled", "unknown"},
    "unknown": _AFTER_OUTCOME | {Inconclusive, "succeeded", "failed", "unknown"},
    "waiting": _WHILE_WAITING,
    "paused": _WHILE_WAITING,
    "settled": _AFTER_OUTCOME | {LateResult, Cleared, CancelRequested},
}

# Timers run out, children end and signals come, wherever a flow is.
_ANY_TIME: set[Move] = {Signalled, StepEnded, Interrupted, Paused, Ending}
# What a flow may have besides.
FLOW_TRANSITIONS: dict[Stage, set[Move]] = {
    "awaiting-approval": {Signalled},
    "rechecking": {Signalled},
    "runnable": _ANY_TIME,
    "running": _ANY_TIME | {StepBegun, StepDropped, Suspended},
    "waiting": _ANY_TIME | {Woken, "succeeded"},
    "paused": _ANY_TIME | {Resumed},
}


class IllegalTransition(Exception):
    """A record that cannot follow the call's history: a bug in the executor, or a damaged journal."""


def check(stage: Stage, record: CallRecord, *, flow: bool = False) -> None:
    step = record.state if type(record) is Finished else type(record)
    if step not in TRANSITIONS[stage] and not (flow and step in FLOW_TRANSITIONS.get(stage, ())):
        name = f"The outcome {step}" if isinstance(step, str) else step.__name__
        raise IllegalTransition(f"{name} cannot follow in call {record.call_id}, whose stage is {stage}.")
