"""Telling when a flow's tasks have come to rest: none can go on until a step ends, or something outside the flow does.

A flow that gets each outcome at rest has gone equally far by then in every run, however deep its tasks are nested.

Tasks and futures move each other only through the event loop's `call_soon`, and each callback has the context of the
code that it belongs to. So a flow is at rest after a turn of the loop that has scheduled nothing in its context.
asyncio has no public way to see that, so `call_soon` is wrapped for as long as any flow waits for its rest.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any

from toolbus_actors.worker.flows.values import inside_step

# A task that polls with `sleep(0)` never rests, so a wait ends after this many turns of the loop. That is enough for
# deeper nesting than Python's stack can cancel. It halves for as long as it runs out, so that such a flow stays fast.
_MOST_TURNS = 2000
_LEAST_TURNS = 50

_current: ContextVar["Rest | None"] = ContextVar("rest", default=None)


class Rest:
    def __init__(self) -> None:
        # Without any, the flow's function is at rest whenever it awaits a step.
        self.has_tasks = False
        self.has_moved = False
        # For callbacks that are not the flow's code.
        self.outside = copy_context()
        self._loop = asyncio.get_running_loop()
        self._spy: _Spy | None = None
        self._patience = self._turns_left = _MOST_TURNS
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._then: Callable[[], None] | None = None

    def enter(self) -> None:
        """The current task runs the flow's code, and so does each that it starts."""
        _current.set(self)

    def note_new(self, _task: asyncio.Task[Any]) -> None:
        self.has_tasks = self.has_tasks or inside_step.get() is None

    def then(self, callback: Callable[[], None]) -> None:
        """Call this at the next rest for which no task waits."""
        self._then = callback
        self._watch()

    def wait(self, is_ready: Callable[[], bool] = lambda: False) -> asyncio.Future[None]:
        """Done at the next rest. Those that are ready then go on first, as the others may be waiting for them."""
        future = self._loop.create_future()
        self._waiters[future] = is_ready
        self._watch()
        return future

    def _watch(self) -> None:
        if self._spy is None:
            self._spy, self._turns_left = _Spy.on(self._loop), self._patience
            self._look_next_turn()

    def _look_next_turn(self) -> None:
        self.has_moved = False
        self._loop.call_soon(self._look, context=self.outside)

    def _look(self) -> None:
        if self.has_moved and self._turns_left:
            self._turns_left -= 1
            self._look_next_turn()
            return
        assert self._spy is not None
        self._spy.leave()
        self._spy = None
        self._patience = max(self._patience // 2, _LEAST_TURNS) if self.has_moved else _MOST_TURNS
        if self._waiters:
            for future in [each for each, is_ready in self._waiters.items() if is_ready()] or list(self._waiters):
                del self._waiters[future]
                if not future.done():
                    future.set_result(None)
            self._watch()
        elif then := self._then:
            self._then = None
            then()


class _Spy:
    """Stands in for one event loop's `call_soon`, for all the flows that need it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._call_soon, self._users = loop, loop.call_soon, 0
        self._was_wrapped = "call_soon" in vars(loop)

    @classmethod
    def on(cls, loop: asyncio.AbstractEventLoop) -> "_Spy":
        found: object = loop.call_soon
        spy = vars(loop)["call_soon"] = found if isinstance(found, cls) else cls(loop)
        spy._users += 1
        return spy

    def leave(self) -> None:
        self._users -= 1
        if not self._users and vars(self._loop).get("call_soon") is self:
            del vars(self._loop)["call_soon"]
            if self._was_wrapped:
                vars(self._loop)["call_soon"] = self._call_soon

    def __call__(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> asyncio.Handle:
        owner = copy_context() if context is None else context
        # The function of a step is not the flow's code, but a cancel takes its task back there.
        if (rest := owner.get(_current)) and (owner.get(inside_step) is None or _is_cancelled(callback)):
            rest.has_moved = True
        return self._call_soon(callback, *args, context=owner)


def _is_cancelled(callback: object) -> bool:
    task = getattr(callback, "__self__", None)
    return isinstance(task, asyncio.Task) and task.cancelling() > 0
