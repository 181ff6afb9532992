"""Callers who wait to hear about a call. Nothing depends on this list: a caller that hears nothing asks again."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.store.writer import Writer
from toolbus_contracts.calls import CallResult, Pending, Progress, Until
from toolbus_contracts.lifecycle.records import Aliased
from toolbus_contracts.lifecycle.results import result_of
from toolbus_contracts.wire import NULL

_FORGET_AFTER = 10.0
# A call that ends sooner than this is answered with one message.
_QUICK = 0.1
_MAX_WAITERS_PER_CALL = 10_000
_MAX_RECENT_PROGRESS = 1024


@dataclass(slots=True)
class _Waiter:
    until: Until | Literal["rechecked"]
    replayed: bool
    progress: bool
    alias: Aliased | None
    outputs: bool
    since: float

    def result(self, call: LedgerCall) -> CallResult:
        result = result_of(call, replayed=self.replayed, alias=self.alias)
        return result if self.outputs else replace(result, output=NULL, model_output=NULL, waiting_for=[])

    def satisfied_by(self, call: LedgerCall) -> bool:
        if call.outcome is not None or call.state == "paused" or self.until == "accepted":
            return True
        if self.until == "rechecked":
            return not call.rechecking
        return self.until == "parked" and (call.state == "awaiting-approval" or call.waits_long)


class Waiters:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiting: dict[LedgerCall, dict[str, _Waiter]] = {}
        # Told of all progress, for flows that listen to their children.
        self.on_progress: Callable[[LedgerCall, Progress], None] = lambda *_: None
        self._untold: dict[str, LedgerCall] = {}
        # A caller that submits or approves a call, and then waits for it, would miss its first progress.
        self._recent: deque[tuple[str, float, Progress]] = deque(maxlen=_MAX_RECENT_PROGRESS)

    def add(
        self,
        call: LedgerCall,
        reply: str,
        until: Until | Literal["rechecked"],
        *,
        replayed: bool = False,
        progress: bool = False,
        alias: Aliased | None = None,
        quiet: bool = False,
        outputs: bool = True,
    ) -> None:
        """Unless `quiet`, a caller that has to wait is told so now."""
        if alias is None and (before := self._waiting.get(call, {}).get(reply)):
            alias = before.alias
        waiter = _Waiter(until, replayed, progress, alias, outputs, time.monotonic())
        if progress and call.attempts and not replayed and reply not in self._waiting.get(call, ()):
            for call_id, at, missed in self._recent:
                if call_id == call.id and at > waiter.since - _FORGET_AFTER:
                    self._writer.send(reply, missed)
        if waiter.satisfied_by(call):
            self._writer.send(reply, waiter.result(call))
            return
        waiting = self._waiting.setdefault(call, {})
        if len(waiting) < _MAX_WAITERS_PER_CALL:
            waiting[reply] = waiter
        if not quiet:
            self._writer.send(reply, Pending(result=waiter.result(call)))
        elif until != "rechecked":
            self._untold[reply] = call

    def update(self, call: LedgerCall) -> None:
        if waiting := self._waiting.get(call):
            for reply, waiter in list(waiting.items()):
                if waiter.satisfied_by(call):
                    self._writer.send(reply, waiter.result(call))
                    self._drop(call, reply)

    def tell_progress(self, call: LedgerCall, progress: Progress) -> None:
        if call.accepted.parent:
            self.on_progress(call, progress)
        # A Raw would keep its whole message alive.
        self._recent.append((call.id, time.monotonic(), replace(progress, data=progress.data.copy())))
        for reply, waiter in self._waiting.get(call, {}).items():
            if waiter.progress:
                self._writer.send(reply, progress)

    def tell_slow(self) -> None:
        slow = time.monotonic() - _QUICK
        for reply, call in list(self._untold.items()):
            waiter = self._waiting.get(call, {}).get(reply)
            if waiter and waiter.since > slow:
                break
            del self._untold[reply]
            if waiter:
                self._writer.send(reply, Pending(result=waiter.result(call)))

    def forget_silent(self) -> None:
        silent = time.monotonic() - _FORGET_AFTER
        for call, waiting in list(self._waiting.items()):
            for reply in [reply for reply, waiter in waiting.items() if waiter.since < silent]:
                self._drop(call, reply)

    def _drop(self, call: LedgerCall, reply: str) -> None:
        self._untold.pop(reply, None)
        del self._waiting[call][reply]
        if not self._waiting[call]:
            del self._waiting[call]
