"""Moving the time of a bus whose actors all run in this process."""

import time
from contextlib import AsyncExitStack

import anyio
import time_machine

from toolbus_actors.client.bus import Bus
from toolbus_actors.executor.store.clock import Clock
from toolbus_contracts.queries import Status

# A test may hold a tool on purpose, or leave a call in its queue. After these seconds, time goes on without it.
_RUNNING_PATIENCE, _QUEUED_PATIENCE = 3.0, 0.5
# The executor rounds each timer up, by at most this.
_TICK = 0.05


class FastClock:
    def __init__(self, bus: Bus, stack: AsyncExitStack) -> None:
        self._bus = bus
        self._traveller = stack.enter_context(time_machine.travel(time.time()))
        stack.callback(setattr, Clock, "skipped", Clock.skipped)

    async def advance(self, seconds: float) -> None:
        status = await self._at_rest()
        end = time.time() + seconds
        while (left := end - time.time()) > 0:
            step = left if status.next_timer is None else min(left, max(status.next_timer - time.time(), 0))
            self._traveller.shift(step)
            Clock.skipped += step
            status = await self._at_rest()

    async def _at_rest(self) -> Status:
        """Wait until no timer is overdue, and no call is running or about to."""
        queues, changed_at = None, 0.0
        while True:
            status = await self._bus.status()
            if status.queues != queues:
                queues, changed_at = status.queues, time.monotonic()
            overdue = status.next_timer is not None and status.next_timer <= time.time() + _TICK
            patience = max(
                (_RUNNING_PATIENCE if each.running else _QUEUED_PATIENCE * bool(each.queued) for each in queues),
                default=0,
            )
            if not overdue and time.monotonic() - changed_at >= patience:
                return status
            await anyio.sleep(0.005)
