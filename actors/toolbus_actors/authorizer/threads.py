"""The threads that a plain policy function runs in, shared out so that no principal or app can take them all."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

# For one principal, for one app, and for all.
_MOST = (32, 96, 128)


class Threads:
    """A thread cannot be stopped, so it counts until it returns, also when nobody waits for it any more."""

    def __init__(self) -> None:
        # By (app, principal) and by each beginning of that.
        self._shares: WeakValueDictionary[tuple[str, ...], asyncio.Semaphore] = WeakValueDictionary()
        self._limiter = anyio.CapacityLimiter(_MOST[-1])
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, app: str, principal: str, function: Callable[[], Any]) -> Any:
        async with AsyncExitStack() as shares:
            for whose, most in zip([(app, principal), (app,), ()], _MOST, strict=True):
                await shares.enter_async_context(self._shares.setdefault(whose, asyncio.Semaphore(most)))
            task = asyncio.create_task(self._in_thread(function, shares.pop_all()))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        answer, error = await asyncio.shield(task)
        if error is not None:
            raise error
        return answer

    async def _in_thread(self, function: Callable[[], Any], shares: AsyncExitStack) -> tuple[Any, BaseException | None]:
        def call() -> tuple[Any, BaseException | None]:
            try:
                return function(), None
            except BaseException as error:
                # SystemExit would stop the event loop if it ended a task.
                return None, error

        async with shares:
            return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._limiter)
