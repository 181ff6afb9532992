"""Blocking twins of async objects. A twin has no logic: it runs the async object's own methods on their event loop."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import cache, partial, wraps
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from toolbus_contracts.errors import BusUnavailable

# Starts a job on an event loop, from another thread.
Submit = Callable[[Callable[[], Awaitable[Any]]], Future[Any]]

_END = object()


class Bound(NamedTuple):
    """An async object, and the way to the loop that it lives on."""

    target: Any
    submit: Submit


def submit_to(loop: asyncio.AbstractEventLoop, job: Callable[[], Awaitable[Any]]) -> Future[Any]:
    """The job sees the context variables of the calling thread, such as its current span."""
    if asyncio._get_running_loop() is loop:
        raise RuntimeError("A blocking method would stop the event loop that it waits for. In async code, use `await`.")

    async def run() -> Any:
        return await job()

    return asyncio.run_coroutine_threadsafe(run(), loop)


class Blocking:
    """Has the public attributes of an async object. Coroutines are waited for, and async iterators become plain ones.

    `find` gives the object for each use, since after a fork it is a new one. With `only_on_loop`, the object's plain
    methods run on its loop too.
    """

    __slots__ = ("__weakref__", "_find", "_only_on_loop")
    # By the name of the async class.
    _twins: ClassVar[dict[str, type["Blocking"]]] = {}

    def __init_subclass__(cls, of: str = "") -> None:
        if of:
            cls._twins[of] = cls

    def __init__(self, find: Callable[[], Bound], *, only_on_loop: bool = False) -> None:
        self._find = find
        self._only_on_loop = only_on_loop

    def adapt(self, make: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """A blocking twin of `make(async_object, *args, **options)`, as in `session.adapt(ToolScope, turn="t1")`."""

        def build(bound: Bound) -> Any:
            return _wait(bound.submit, partial(_called, make, bound.target, *args, **options))

        bound = self._find()
        return Blocking(self._derived(bound, build(bound), build), only_on_loop=True)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(self._find().target) if name[0] != "_")})

    def __repr__(self) -> str:
        return f"<blocking {self._find().target!r}>"

    # Type checkers read the twins' own stubs, and should report a name that is not there.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return self._attribute(name)

    def _attribute(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        bound = self._find()
        value = getattr(bound.target, name)
        if not inspect.ismethod(value):
            return self._plain(bound, value, lambda now: getattr(now.target, name))

        @wraps(value)
        def method(*args: Any, **options: Any) -> Any:
            def invoke(now: Bound) -> Any:
                return self._invoke(now, getattr(now.target, name), args, options)

            now = self._find()
            made = invoke(now)
            # The arguments may be used up or changed by the time that a fork needs the object again.
            remake = getattr(type(made), "_like", None)
            return self._plain(now, made, (lambda later: remake(made, later.target)) if remake else invoke)

        return method

    def _invoke(self, bound: Bound, method: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not (self._only_on_loop or inspect.iscoroutinefunction(method)):
            result = method(*args, **options)
            return _wait(bound.submit, lambda: result) if inspect.isawaitable(result) else result
        chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        if tell := options.get("on_progress"):
            # In the waiting thread, where it may block and finds its request and its database connection.
            options = options | {"on_progress": lambda *update: chores.put(partial(tell, *update))}
        return _wait(bound.submit, partial(_called, method, *args, **options), chores)

    def _plain(self, bound: Bound, value: Any, again: Callable[[Bound], Any]) -> Any:
        """The value itself, unless it would have to be awaited somewhere."""
        if isinstance(value, AsyncIterator):
            return self._iterate(bound, value)
        if _is_async_handle(value):
            return self._twin(value)(self._derived(bound, value, again))
        return value

    def _iterate(self, bound: Bound, items: AsyncIterator[Any]) -> Iterator[Any]:
        # Left unfinished, it is closed by the loop, as any async generator is.
        while (item := _wait(bound.submit, partial(anext, items, _END))) is not _END:
            yield self._twin(item)(partial(Bound, item, bound.submit)) if _is_async_handle(item) else item

    def _twin(self, value: object) -> type["Blocking"]:
        return self._twins.get(type(value).__name__, Blocking)

    def _derived(self, source: Bound, value: Any, again: Callable[[Bound], Any]) -> Callable[[], Bound]:
        """How to find an object that this one made, such as a session. It is made again whenever this one is new."""
        known = source, Bound(value, source.submit)

        def find() -> Bound:
            nonlocal known
            if (now := self._find()).target is not known[0].target:
                known = now, Bound(again(now), now.submit)
            return known[1]

        return find


def _is_async_handle(value: object) -> bool:
    """Whether it is one of toolbus's own objects, and has methods to await."""
    kind: type = type(value)
    return kind.__module__.startswith("toolbus") and _has_coroutines(kind)


@cache
def _has_coroutines(kind: type) -> bool:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return any(map(inspect.iscoroutinefunction, members))


async def _called(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    result = function(*args, **options)
    return await result if inspect.isawaitable(result) else result


def _wait(
    submit: Submit, job: Callable[[], Awaitable[Any]], chores: SimpleQueue[Callable[[], object] | None] | None = None
) -> Any:
    """Wait for a job, and do the `chores` that it hands over meanwhile. Ctrl-C or a failed chore cancels it.

    A chore that is async runs on the job's loop.
    """
    inbox = SimpleQueue() if chores is None else chores
    future = submit(job)
    try:
        future.add_done_callback(lambda _: inbox.put(None))
        while chore := inbox.get():
            if asyncio.iscoroutine(begun := chore()):
                _wait(submit, lambda: begun)
    except BaseException:
        future.cancel()
        raise
    if future.cancelled():
        raise BusUnavailable("The connection to the bus was closed before the answer came.")
    return future.result()
