"""What a worker opens before it is ready and closes after it has drained, such as a database pool."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from toolbus_contracts.errors import ConfigError

Lifespan = AbstractAsyncContextManager[Any] | Callable[..., AbstractAsyncContextManager[Any]]


def open_lifespan(lifespan: Lifespan | None, worker: object) -> AbstractAsyncContextManager[Any]:
    """The context manager to enter for one copy of the worker."""
    if lifespan is None:
        return nullcontext()
    made: object = lifespan
    if callable(lifespan) and not isinstance(lifespan, AbstractAsyncContextManager):
        # Starlette and FastAPI pass the app, so people write such functions with one parameter.
        made = lifespan(worker) if _needs_an_argument(lifespan) else lifespan()
    if not isinstance(made, AbstractAsyncContextManager):
        raise ConfigError(
            "lifespan= takes an async context manager, or a function that makes one. "
            "Put @contextlib.asynccontextmanager on an async function that yields once."
        )
    return made


def _needs_an_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
