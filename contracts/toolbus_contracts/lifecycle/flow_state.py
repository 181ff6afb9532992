"""What a flow's records add up to, beyond what every call has.

The records of its steps are the flow's *log*, from which a worker replays it. The log stays on disk. Here are only the
steps that have no result yet, and the signals that no step has taken.
"""

import msgspec

from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.lifecycle.records import (
    Ending,
    Interrupted,
    LogRecord,
    Paused,
    Resumed,
    Signalled,
    StepBegun,
    StepDropped,
    StepEnded,
)
from toolbus_contracts.steps import describe

# A caller is not kept waiting for a timer that is longer than this.
_SHORT_TIMER = 10.0


def _is_long(step: StepBegun) -> bool:
    """For a sleep or a wait. Someone may be able to answer a wait, unless it only looks whether a signal has come."""
    return not step.until or step.until - step.at > (1 if step.step.startswith("wait") else _SHORT_TIMER)


class FlowState(msgspec.Struct, eq=False, gc=False, array_like=True):
    # When its timeout runs out. 0 until it has begun.
    ends_at: float = 0
    # The positions of the last two records of its log.
    head: int = 0
    before_head: int = 0
    steps: int = 0
    open: dict[str, StepBegun] = {}
    # What the present run has asked for, so that a resend adds nothing. None between runs.
    asked: set[str] | None = None
    # Signals that no wait has taken, oldest first, and the keys of all signals.
    signals: tuple[Signalled, ...] = ()
    signal_keys: set[str] | None = None
    # One of its writes may have taken effect.
    wrote: bool = False
    # Workers that were lost since its last step.
    losses: int = 0
    cancelled_at: float = 0
    timed_out: bool = False
    # Its code has been told of the cancel, and may now make calls to undo.
    interrupted: bool = False
    # It was cancelled while paused, so it ends instead of pausing again.
    last_try: bool = False
    pause: Paused | None = None
    # Its next run follows a pause, and so should go to the newest copy of its worker.
    resumed: bool = False
    resumed_by_request: str = ""
    ending: Ending | None = None
    # Not from its records: what holds up each child that may take long. The leader keeps this up to date.
    held_up: dict[str, list[WaitingFor]] | None = None

    @property
    def children(self) -> list[StepBegun]:
        """The calls that it waits for."""
        return [step for step in self.open.values() if step.child]

    @property
    def may_have_written(self) -> bool:
        return self.wrote or any(step.writes for step in self.open.values())

    @property
    def waits_long(self) -> bool:
        """Whether all that it waits for may take long."""
        held_up = self.held_up or {}
        return bool(self.open) and all(
            step.step in held_up if step.child else _is_long(step) for step in self.open.values()
        )

    def waiting_for(self) -> list[WaitingFor]:
        found = []
        for step in self.open.values():
            kind, name = describe(step.step)
            if step.child:
                found += (self.held_up or {}).get(step.step) or [WaitingFor(kind="call", name=name, call_id=step.child)]
            elif kind == "wait":
                found.append(
                    WaitingFor(
                        kind="signal",
                        name=name,
                        call_id=step.call_id,
                        prompt=step.prompt,
                        schema=step.schema,
                        wait_id=step.step,
                        until=step.until or None,
                    )
                )
            else:
                found.append(WaitingFor(kind="timer", call_id=step.call_id, until=step.until))
        return found

    def note_held_up(self, step: str, reasons: list[WaitingFor] | None) -> bool:
        """Returns whether that is news."""
        held_up = self.held_up or {}
        if held_up.get(step) == reasons:
            return False
        if reasons is None:
            del held_up[step]
        else:
            held_up[step] = reasons
        self.held_up = held_up or None
        return True

    def add_signal(self, signal: Signalled) -> None:
        self.signals += (signal,)
        self.signal_keys = self.signal_keys or set()
        self.signal_keys.add(signal.key)

    def add_to_log(self, position: int, record: LogRecord) -> None:
        self.head, self.before_head, self.losses = position, self.head, 0
        match record:
            case StepBegun():
                self._note_asked(record.step)
                self.open[record.step] = record
            case StepEnded():
                self.open.pop(record.step, None)
                self.note_held_up(record.step, None)
                self.wrote = self.wrote or record.wrote
                if record.seen is not None:
                    self._note_asked(record.step)
                if record.signal is not None:
                    self.signals = tuple(each for each in self.signals if each.key != record.signal)
            case StepDropped():
                # A child is waited for until it has ended.
                if describe(record.step)[0] != "call":
                    self.open.pop(record.step, None)
                if self.asked is not None:
                    self.asked.add(dropping(record.step))
                if record.signal is not None:
                    name = describe(record.step)[1]
                    back = Signalled(
                        call_id=record.call_id, at=record.at, name=name, value=record.value, key=record.signal
                    )
                    self.signals = (back, *self.signals)
            case Interrupted():
                self.interrupted, self.open = True, {}
            case Resumed():
                self.pause, self.resumed, self.resumed_by_request = None, True, record.request_id

    def _note_asked(self, step: str) -> None:
        self.steps += 1
        if self.asked is not None:
            self.asked.add(step)


def dropping(step: str) -> str:
    """How `FlowState.asked` notes that a step was dropped."""
    return f"drop {step}"
