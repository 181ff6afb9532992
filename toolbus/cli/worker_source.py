"""Finding the Worker or Bridge in a user's file or module."""

import asyncio
import operator
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import uvloop

from toolbus_actors.runtime.modules import import_root, load_module
from toolbus_actors.worker.worker import Worker
from toolbus_contracts.errors import ConfigError, ToolbusError

T = TypeVar("T")

_NAMED = re.compile(r"(.+):([A-Za-z_][\w.]*)")
_LIBRARIES = {"site-packages", "dist-packages", "toolbus_actors", "toolbus_bridge", "toolbus_contracts"}


def load_on_loop(load: Callable[[], T]) -> tuple[T, asyncio.AbstractEventLoop]:
    """Import a user's code, and give the event loop to run it on. Clients that it made may be tied to that loop."""
    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    imported_before = set(sys.modules)
    try:
        # The loop is not running yet, so that the code may call `asyncio.run` or `run_until_complete`.
        loaded = load()
    except ConfigError as error:
        if "no running event loop" not in str(error):
            raise
    else:
        # The code may have set a loop of its own, or none.
        with suppress(RuntimeError):
            loop = asyncio.get_event_loop()
        return loaded, uvloop.new_event_loop() if loop.is_closed() else loop

    # Some clients, such as aiohttp's, can be made only in a running loop. The user's modules that did load are
    # imported again too, or their tools would stay on the Worker of the first try.
    for name in [name for name in set(sys.modules) - imported_before if _is_users(name)]:
        del sys.modules[name]

    async def load_while_running() -> T:
        return load()

    return loop.run_until_complete(load_while_running()), loop


def _is_users(name: str) -> bool:
    module = sys.modules[name]
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if not place or name.partition(".")[0] == "toolbus":
        return False
    return _LIBRARIES.isdisjoint(Path(place).parts) and not Path(place).is_relative_to(sysconfig.get_path("stdlib"))


def load_worker(source: str) -> Worker:
    return load_instance(source, Worker, 'worker = toolbus.Worker("name")')


def load_instance(source: str, kind: type[T], example: str) -> T:
    """`source` is FILE.py or a module, with `:name` unless it holds just one object of this kind."""
    where, name = named.groups() if (named := _NAMED.fullmatch(source)) else (source, "")
    module, word = _import(where), kind.__name__.lower()
    held = {id(value): (key, value) for key, value in reversed(vars(module).items()) if isinstance(value, kind)}
    choices = " or ".join(sorted(f"{where}:{key}" for key, _ in held.values()))
    if name:
        try:
            found = operator.attrgetter(name)(module)
        except AttributeError:
            found = None
        if not isinstance(found, kind):
            advice = f" Try {choices}." if choices else ""
            raise ConfigError(f"{where} has no toolbus.{kind.__name__} called {name}.{advice}")
        return found
    if not held:
        raise ConfigError(f"{where} defines no {word}. Add `{example}` at its top level.")
    if len(held) > 1:
        raise ConfigError(f"{where} holds several {word}s. Name one: {choices}.")
    [(_, only)] = held.values()
    return only


def _import(where: str) -> ModuleType:
    try:
        return load_module(where)
    except Exception as error:
        raise ConfigError(_explain(error, where, import_root(where))) from error


def _explain(error: Exception, where: str, home: Path) -> str:
    """The error, at the last line of the user's own code that led to it."""
    places = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    cause = str(error) if isinstance(error, ToolbusError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename:
        places.append((Path(error.filename), error.lineno))
        cause = f"{type(error).__name__}: {error.msg}"
    for path, line in reversed(places):
        if path.is_relative_to(home) and path != Path(__file__) and _LIBRARIES.isdisjoint(path.relative_to(home).parts):
            return f"{path.relative_to(home)}, line {line}: {cause}"
    return cause if isinstance(error, ToolbusError) else f"Cannot load {where}: {cause}"
