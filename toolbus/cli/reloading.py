"""`toolbus worker --reload`: the worker runs in a child process, which is replaced whenever its code changes.

The child stops in good order once a pipe from its parent closes. So it also stops if the parent is killed.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

import anyio

from toolbus.cli.invoke import run_async
from toolbus.cli.logs import configure_logging
from toolbus.cli.service import on_stop_signal
from toolbus.cli.terminal import one_line
from toolbus_actors.runtime.tasks import task_group

log = logging.getLogger("toolbus.cli")

_PIPE = "TOOLBUS_RELOAD_PIPE"


def follow_parent() -> bool:
    """If this is the child process, stop when the parent says so, and return True."""
    if (pipe := os.environ.pop(_PIPE, None)) is None:
        return False

    def wait() -> None:
        os.read(int(pipe), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="toolbus-reload", daemon=True).start()
    return True


def run_reloading(folders: Iterable[Path], config: Path | None) -> None:
    """Run this command line again in a child, until SIGTERM or Ctrl-C. Watches Python files, and `config`."""
    configure_logging(logging.INFO)
    run_async(_Reloader(set(folders), config).run)


class _Reloader:
    def __init__(self, folders: set[Path], config: Path | None) -> None:
        self._folders = [each for each in folders if folders.isdisjoint(each.parents)]
        self._config = config
        self._child: int | None = None
        self._stopping = False

    async def run(self) -> None:
        self._replace = anyio.Event()
        on_stop_signal(self._stop, at_once=self._kill)
        async with task_group() as tasks:
            tasks.start_soon(self._watch)
            while not self._stopping:
                self._replace = anyio.Event()
                await self._run_child()
                if not self._replace.is_set():
                    log.warning("The worker is not running. It starts again when a file changes.")
                    await self._replace.wait()
            tasks.cancel_scope.cancel()

    async def _run_child(self) -> None:
        theirs, ours = os.pipe()
        with open(theirs, "rb"), open(ours, "wb") as pipe:
            # In a session of its own, or Ctrl-C would reach it twice, and a second signal stops it at once.
            child = await anyio.open_process(
                [sys.executable, "-P", "-m", "toolbus", *sys.argv[1:]],
                stdin=None,
                stdout=None,
                stderr=None,
                env=os.environ | {_PIPE: str(theirs)},
                pass_fds=[theirs],
                start_new_session=True,
            )
            self._child = child.pid

            async def stop_when_due() -> None:
                await self._replace.wait()
                pipe.close()

            async with task_group() as tasks:
                tasks.start_soon(stop_when_due)
                await child.wait()
                self._child = None
                tasks.cancel_scope.cancel()

    async def _watch(self) -> None:
        import watchfiles

        is_code = watchfiles.PythonFilter()
        async for changes in watchfiles.awatch(
            *self._folders,
            watch_filter=lambda change, path: is_code(change, path) or Path(path) == self._config,
            ignore_permission_denied=True,
        ):
            paths = sorted({path for _, path in changes})
            for path in paths:
                # Python goes by a file's size and its time in whole seconds, and so can miss a quick second edit.
                with suppress(OSError):
                    os.unlink(cache_from_source(path))
            log.info("%s changed. Reloading.", one_line(os.path.relpath(paths[0])))
            self._replace.set()

    def _stop(self) -> None:
        self._stopping = True
        self._replace.set()

    def _kill(self) -> None:
        if self._child is not None:
            with suppress(ProcessLookupError):
                os.kill(self._child, signal.SIGKILL)
