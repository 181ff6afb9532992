"""Matching what a flow's code asks for with its log, and handing it the results in their recorded order.

A first run is a replay too, of a log that grows as it goes. There is no I/O here.

Each step on record notes the last result that the code had seen when it asked. So a result is handed over only when
every step that came before it has been asked for again, and a race is won by the same step as the first time. Code that
has changed may never ask for such a step. Then the order is given up after a moment. Only the guard matters for safety.
"""

import asyncio
import heapq
import time
from collections import Counter, deque
from dataclasses import dataclass

from toolbus_contracts.errors import FlowCancelled
from toolbus_contracts.lifecycle.records import Interrupted, LogRecord, Resumed, StepBegun, StepDropped, StepEnded
from toolbus_contracts.steps import RAISED, StepKind, call_name, describe, step_id

# Seconds to wait for a step that should come first. It halves each time that it runs out.
_FIRST_PATIENCE = 0.5
# Before a cancel, code that is slow to reach a recorded write gets longer, as its undo would leave that write out.
_PATIENCE_BEFORE_UNDO = 5.0
# A replay that has not moved for this long is stuck.
_STUCK_AFTER = 0.2
# That time is taken in naps, so that on a busy worker too the event loop turns often enough for a replay to move.
_NAPS = 20
# Code that never asks for a recorded write again must not go on reading, or asking a model, after a cancel.
_MAX_CATCH_UPS = 20
# The `value_type` of a step that the code never asks for. It says that the flow catches a class of errors.
CAUGHT = "caught"

# When something happened in the first run: the latest result that the code had by then, and its own record's position.
_Moment = tuple[int, int]


@dataclass(eq=False, slots=True)
class Step:
    id: str
    # From the log.
    recorded: bool = False
    child: str | None = None
    writes: bool = False
    # A read that was begun in mid-replay, before recorded writes.
    guarded: bool = False
    until: float = 0
    result: StepEnded | None = None
    given_at: _Moment = (0, 0)
    # The log says that the flow stopped waiting for it.
    dropped: bool = False
    # A cancel of the flow came before its result.
    cut_short: bool = False
    # The ending of a call that was cut short and may have had an effect all the same.
    half_done: StepEnded | None = None
    # A read or a value that changed code needs on its way to where a cancel found it. It is recorded after the cancel.
    catches_up: bool = False
    # The code had heard of the cancel when it asked for this.
    of_undo: bool = False
    # From this run of the code.
    asked: bool = False
    # It was not on record when the code asked.
    new: bool = False
    # It is part of an undo, so the flow does not end before it. A cancel of its task may have to wait for it too.
    cleans_up: bool = False
    shielded: bool = False
    # Its task was cancelled. A call that goes on is not cancelled with it.
    abandoned: bool = False
    goes_on: bool = False
    future: asyncio.Future[StepEnded] | None = None

    @property
    def is_call(self) -> bool:
        return describe(self.id)[0] == "call"

    @property
    def may_write(self) -> bool:
        """Only the log says whether a call is a read."""
        return self.writes if self.recorded else self.is_call


def _second_name(read: Step) -> str:
    """For making a read again whose own name is on record."""
    return call_name(describe(read.id)[1], read.id.encode())


class Replay:
    def __init__(self) -> None:
        # How far the log has been read, and the position of the latest result that the code has been given.
        self.cursor = 0
        self.seen = 0
        self.steps_on_record = 0
        # How often the code has asked for a step or been given a result.
        self.moves = 0
        self.open_children: set[Step] = set()
        self.awaited: set[Step] = set()
        # The guard: recorded calls that are not reads, and that the code has not asked for again.
        self.missing_writes: dict[str, Step] = {}
        # The names of the `CAUGHT` steps.
        self.catches: set[str] = set()
        # A cancel is in the log, and whether the code has been told.
        self.interruption: Interrupted | None = None
        self.undoing = False
        # How many steps have yet to learn whether they catch up. The others hear of the cancel together with them.
        self.hesitating = 0
        self._interrupted_at = self._caught_up = 0
        self._writes_before_cancel: set[str] = set()
        self._steps: dict[str, Step] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        # Heaps: awaited steps that have a result, by when it was given, and unasked ones, by when they were asked for.
        self._ready: list[tuple[_Moment, str]] = []
        self._owed: list[tuple[_Moment, str]] = []
        # For steps whose function has just raised: each is done when its error may be raised in the code.
        self.errors: deque[asyncio.Future[None]] = deque()
        self._stalled_since = 0.0
        self._patience = _FIRST_PATIENCE
        self._has_changed = False

    @property
    def has_news(self) -> bool:
        """Whether the code waits for something that is already here."""
        return self._next_ready() is not None or self._interrupts

    @property
    def _interrupts(self) -> bool:
        if self.interruption is None or self.undoing or not self.awaited:
            return False
        return not any(step.catches_up for step in self.awaited)

    @property
    def is_behind_cancel(self) -> bool:
        """The code has yet to hear of a cancel, and to ask again for a write that came before it."""
        return not self.undoing and not self._writes_before_cancel.isdisjoint(self.missing_writes)

    def patience(self, usual: float) -> float:
        """Seconds to wait for code that stands still. Once it has proved to be changed, the usual time will do."""
        return _PATIENCE_BEFORE_UNDO if self.is_behind_cancel and not self._has_changed else usual

    @property
    def replaying(self) -> bool:
        return self._first_owed() is not None or self.has_news

    @property
    def unasked_reads(self) -> int:
        return sum(1 for step in self._steps.values() if step.child and not step.asked and not step.writes)

    def read(self, position: int, record: LogRecord) -> Step | None:
        """Take in the next record of the log, and return the step that it is about."""
        self.cursor = position
        if isinstance(record, Interrupted):
            self.interruption, self._interrupted_at = record, position
            self._writes_before_cancel = set(self.missing_writes)
            for each in self._steps.values():
                each.cut_short = each.result is None
            return None
        if isinstance(record, Resumed):
            for skipped in record.skipped:
                self.missing_writes.pop(skipped, None)
            return None
        if (step := self._steps.get(record.step)) is None:
            step = self._steps[record.step] = Step(record.step)
        if isinstance(record, StepDropped):
            step.dropped = True
            if step.child is None:
                step.recorded, step.result, step.catches_up = False, None, False
            return step
        if isinstance(record, StepEnded) and record.value_type == CAUGHT:
            step.asked = True
            self.catches.add(describe(step.id)[1])
        if record.seen is not None:
            self._note_recorded(step, record.seen, position, record)
        if isinstance(record, StepEnded):
            self.open_children.discard(step)
            if not record.cut_short:
                # The error of a step's function is raised first, and recorded afterwards.
                latest = (record.seen or 0) if record.value_type == RAISED else position
                step.result, step.given_at = record, (latest, position)
                if step in self.awaited:
                    heapq.heappush(self._ready, (step.given_at, step.id))
            elif record.wrote:
                step.half_done = record
        return step

    def _note_recorded(self, step: Step, seen: int, position: int, record: StepBegun | StepEnded) -> None:
        step.recorded, step.dropped, step.catches_up = True, False, seen < self._interrupted_at
        step.cut_short, step.of_undo = False, 0 < self._interrupted_at <= seen
        self.steps_on_record += 1
        if not step.asked:
            heapq.heappush(self._owed, ((seen, position), step.id))
        if isinstance(record, StepEnded):
            return
        step.until = record.until
        if record.child:
            step.child, step.writes, step.guarded = record.child, record.writes, record.guarded
            self.open_children.add(step)
            if record.writes and not step.asked:
                self.missing_writes[step.id] = step

    def ask(self, kind: StepKind, name: str) -> Step:
        self.moves += 1
        self._counts[kind, name] += 1
        id = step_id(kind, name, self._counts[kind, name])
        if (step := self._steps.get(id)) is None:
            step = self._steps[id] = Step(id)
        step.asked, step.new, self._stalled_since = True, not step.recorded, 0
        step.cut_short = step.cut_short or bool(step.new and self.interruption and not self.undoing)
        self._caught_up += step.catches_up
        self.missing_writes.pop(id, None)
        return step

    def may_catch_up(self, step: Step) -> bool:
        """Whether it may be a step that a deploy has added, and that the cancel would cut short."""
        if step.recorded and step.of_undo:
            # It has the name of one in the undo, whose result would otherwise come only after the cancel.
            return not step.writes
        return step.cut_short and (step.guarded or not step.recorded) and self._caught_up < _MAX_CATCH_UPS

    async def is_stuck_behind_cancel(self) -> bool:
        """A deploy may have put a read before the recorded writes. Cancelled there, the code would not undo them.

        The step may as well be one that the cancel overtook, so the other branches first get as far as they can.
        """
        naps = 0
        self.hesitating += 1
        try:
            while self.is_behind_cancel and naps < _NAPS:
                moves = self.moves
                await asyncio.sleep(self.patience(_STUCK_AFTER) / _NAPS)
                naps = naps + 1 if self.moves == moves else 0
        finally:
            self.hesitating -= 1
        return self.is_behind_cancel

    def has_caught_up(self, step: Step) -> bool:
        """An earlier run has made this cut-short read again, so every later one must take that result."""
        return step.cut_short and step.guarded and step_id("call", _second_name(step), 1) in self._steps

    def catch_up(self, step: Step) -> Step:
        """Let a step have its result before the cancel after all."""
        if step.recorded and not step.of_undo:
            step = self.ask("call", _second_name(step))
        self._caught_up += not step.catches_up
        self._has_changed = self._has_changed or step.new or step.of_undo
        step.catches_up, step.cut_short = True, False
        return step

    def expect(self, step: Step) -> asyncio.Future[StepEnded]:
        future = step.future = asyncio.get_running_loop().create_future()
        if step.cut_short and self.undoing:
            future.set_exception(self.cancellation())
            return future
        self.awaited.add(step)
        if step.result is not None:
            heapq.heappush(self._ready, (step.given_at, step.id))
        return future

    def forget(self, step: Step) -> None:
        """Its result has been handed over, and need not take memory any more. An error may yet be dropped."""
        if not (step.result and step.result.value_type == RAISED):
            del self._steps[step.id]

    def hand_over(self, *, computing: bool) -> bool:
        """Give the code its next outcome, if the time has come, and return whether it has. The code must be at rest.

        `computing` says that the function of a `flow.step` is running, and so that the code may yet ask for more.
        """
        if self._hand_over_recorded(computing):
            return True
        while self.errors:
            if not (turn := self.errors.popleft()).done():
                turn.set_result(None)
                return True
        return False

    def _hand_over_recorded(self, computing: bool) -> bool:
        step, interrupts = self._next_ready(), self._interrupts
        if step is None and not interrupts:
            return False
        cancel = (self._interrupted_at, self._interrupted_at)
        if interrupts and (step is None or step.given_at > cancel):
            catching_up = self.hesitating or (computing and self.is_behind_cancel)
            return not catching_up and self._may_pass(cancel, computing) and self._interrupt()
        assert step is not None and step.future is not None and step.result is not None
        if not (step.new or step.catches_up) and not self._may_pass(step.given_at, computing):
            return False
        self.awaited.remove(step)
        self.moves += 1
        self.seen = self.seen if step.catches_up else max(self.seen, step.given_at[0])
        if not step.future.done():
            step.future.set_result(step.result)
        return True

    def cancellation(self) -> FlowCancelled:
        timed_out = self.interruption is not None and self.interruption.timed_out
        return FlowCancelled("The flow has run out of time." if timed_out else "The flow was cancelled.")

    def _interrupt(self) -> bool:
        self.undoing, self.seen = True, max(self.seen, self._interrupted_at)
        awaited, self.awaited = self.awaited, set()
        for step in sorted(awaited, key=lambda each: each.id):
            if step.future and not step.future.done():
                step.future.set_exception(self.cancellation())
        return True

    def _next_ready(self) -> Step | None:
        while self._ready:
            step = self._steps.get(self._ready[0][1])
            if step is not None and step in self.awaited and step.result is not None:
                return step
            heapq.heappop(self._ready)
        return None

    def _first_owed(self) -> _Moment | None:
        while self._owed:
            step = self._steps.get(self._owed[0][1])
            if step is not None and not step.asked:
                return self._owed[0][0]
            heapq.heappop(self._owed)
        return None

    def _may_pass(self, moment: _Moment, computing: bool) -> bool:
        """Whether all that was asked for before this result has been asked for again, or has had its time."""
        if (owed := self._first_owed()) is None or owed >= moment:
            return True
        now = time.monotonic()
        self._stalled_since = now if computing else self._stalled_since or now
        if now - self._stalled_since <= self.patience(self._patience):
            return False
        self._has_changed = self._has_changed or self.is_behind_cancel
        self._patience, self._stalled_since = self._patience / 2, 0
        while self._owed and self._owed[0][0] < moment:
            heapq.heappop(self._owed)
        return True
