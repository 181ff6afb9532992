"""Tasks for users' code.

They stand outside anyio's tree of cancel scopes. A tool that breaks that tree, as by abandoning a generator that holds
a task group, would otherwise take the whole worker with it.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, Self

import anyio

log = logging.getLogger("toolbus.worker")

_stopping: set[asyncio.Task[Any] | None] = set()


def raise_if_stopping() -> None:
    """Users' code may raise CancelledError for reasons of its own, so only this tells when the worker means it."""
    if asyncio.current_task() in _stopping:
        raise asyncio.CancelledError


class UserTasks:
    """Like a task group: leaving the block waits for the tasks, and a failure or cancellation cancels them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        _stopping.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A tool's or handler's task failed with %s.", type(error).__name__)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            while self._tasks and failure is None:
                await asyncio.wait(self._tasks)
        finally:
            with anyio.CancelScope(shield=True):
                while self._tasks:
                    _stopping.update(self._tasks)
                    for task in self._tasks:
                        task.cancel()
                    await asyncio.wait(self._tasks, timeout=0.05)
