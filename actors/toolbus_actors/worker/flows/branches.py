"""Telling every task of a cancelled flow.

A task that awaits a step gets `FlowCancelled` there, and hands it on to the tasks that wait for it. One that waits for
something else, such as a semaphore, hears nothing, and its next call would pass for part of the undo. So it gets
`FlowCancelled` from that step. asyncio has no public way to ask what a task waits for, so this looks at its coroutines.
"""

import asyncio
import sys
from typing import Any

from toolbus_contracts.errors import FlowCancelled

# Where a task waits for a step, for a task group, in `asyncio.wait` and in `asyncio.as_completed`.
_HEARS_IN = ("result_of", "__aexit__", "_wait", "_wait_for_one")


def unaware_tasks() -> set[asyncio.Task[Any]]:
    """The tasks that wait neither for a step nor for other tasks. Those of other code are among them."""
    return {task for task in asyncio.all_tasks() if not _will_hear(task)}


def _will_hear(task: asyncio.Task[Any]) -> bool:
    awaited = getattr(task, "_fut_waiter", None)
    # The future of `asyncio.gather` has children.
    if isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children"):
        return True
    coroutine: Any = task.get_coro()
    while asyncio.iscoroutine(inner := getattr(coroutine, "cr_await", None)):
        coroutine = inner
    return getattr(coroutine, "__name__", "") in _HEARS_IN


def is_cleaning_up() -> bool:
    """Whether the caller is in an `except` or `finally` block that a cancel has led to."""
    error = sys.exception()
    return error is not None and bool(BaseExceptionGroup("", [error]).subgroup((FlowCancelled, asyncio.CancelledError)))
