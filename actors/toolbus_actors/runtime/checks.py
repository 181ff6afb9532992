"""Making checks whose cost someone else controls, so that none can stall the event loop.

A check that is sure to be quick (see `effort`) is made at once. Any other goes to a process with a time limit. There
apps take turns, and within an app its principals do, each with one process at most.
"""

import logging
import os
import pickle
import signal
import sys
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.abc import Process, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

from toolbus_actors.runtime import check_process
from toolbus_actors.runtime.check_process import LENGTH, MAX_MEMORY_BYTES
from toolbus_contracts.effort import QUICK_STEPS, Costly, quickly

log = logging.getLogger("toolbus.checks")

T = TypeVar("T")

_MIB = 1024 * 1024
# At least two, so that one sender cannot take them all.
_PROCESSES = max(2, min(4, os.cpu_count() or 1))
# Quick checks add up. Once those over _BRIEF have had their share of a period, only brief ones stay on the event loop.
_PERIOD, _SHARE, _BRIEF = 0.04, 0.02, 0.0005
_BRIEF_STEPS = 10_000
_IDLE_SECONDS = 60
# What may wait: of one principal, of one app, and of all.
_MAX_WAITING_BYTES = (8 * _MIB, 48 * _MIB, 128 * _MIB)
_BYTES_PER_CHECK = 2048
# Longer than a client goes on sending a request.
_REMEMBER_SECONDS = 120
_MAX_REMEMBERED_BYTES = 32 * _MIB


class Requester(NamedTuple):
    """Whose check it is. Checks with the same `line`, such as a session, end in the order in which they came."""

    app: str
    principal: str
    line: str | None = None


@dataclass(frozen=True)
class Unfinished:
    """A check that was stopped. `why` completes "The check ..."."""

    why: str


@dataclass(eq=False)
class _Job:
    origin: Requester
    key: Hashable
    check: bytes
    then: Callable[[Any], None]


@dataclass
class _Queue:
    """The checks of one principal. The first stays here while it is being made."""

    jobs: deque[_Job] = field(default_factory=deque)
    busy: bool = False


class Checks:
    """`seconds` is the processor time that one check may take. The processes run in `tasks`, and end with it."""

    def __init__(self, tasks: TaskGroup, seconds: float, on_error: Callable[[Exception], None] | None = None) -> None:
        self._tasks, self._seconds, self._on_error = tasks, seconds, on_error
        # By app and principal, in the order of their turns.
        self._queues: OrderedDict[str, OrderedDict[str, _Queue]] = OrderedDict()
        self._jobs: dict[Hashable, _Job] = {}
        # By (app, principal, line) and by each beginning of that.
        self._waiting_bytes: dict[tuple[str | None, ...], int] = {}
        self._answers: OrderedDict[Hashable, tuple[float, bytes]] = OrderedDict()
        self._answer_bytes = 0
        self._servers = 0
        self._period_ends = self._time_used = 0.0
        self._idle: list[anyio.Event] = []

    def make(
        self,
        origin: Requester,
        name: Callable[[], Hashable],
        check: Callable[[], T],
        then: Callable[[T | Unfinished], None],
    ) -> bool:
        """Call `then` with the check's answer, now or later. Returns whether it will be later.

        `check` must be pure, and it and its answer must pickle. `name` gives a key for the request and all that the
        answer depends on: a slow check is made once for a key, and only the latest `then` of those that wait is
        called. If the sender has too much waiting, nothing is called, and the request has to come again.
        """
        if origin.line is None or origin not in self._waiting_bytes:
            try:
                answer = self._at_once(check)
            except Costly:
                pass
            else:
                then(answer)
                return False
        if job := self._jobs.get(key := (origin, name())):
            job.then = then
            return True
        if remembered := self._answers.get(key):
            then(pickle.loads(remembered[1]))
            return False
        try:
            pickled = pickle.dumps(check)
        except RecursionError:
            then(Unfinished("met a value that is nested too deeply"))
            return False
        return self._add(_Job(origin, key, pickled, then))

    def _at_once(self, check: Callable[[], T]) -> T:
        began = time.monotonic()
        if began > self._period_ends:
            self._period_ends, self._time_used = began + _PERIOD, 0
        try:
            return quickly(check, QUICK_STEPS if self._time_used < _SHARE else _BRIEF_STEPS)
        finally:
            if (took := time.monotonic() - began) > _BRIEF:
                self._time_used += took

    def _add(self, job: _Job) -> bool:
        held = (self._waiting_bytes.get(job.origin[:length], 0) for length in (2, 1, 0))
        if any(each >= most for each, most in zip(held, _MAX_WAITING_BYTES, strict=True)):
            return False
        self._count(job, 1)
        self._jobs[job.key] = job
        queue = self._queues.setdefault(job.origin.app, OrderedDict()).setdefault(job.origin.principal, _Queue())
        queue.jobs.append(job)
        if len(queue.jobs) == 1 and self._idle:
            self._idle.pop().set()
        elif len(queue.jobs) == 1 and self._servers < _PROCESSES:
            self._servers += 1
            self._tasks.start_soon(self._serve)
        return True

    def _count(self, job: _Job, sign: int) -> None:
        for length in range(4):
            whose = job.origin[:length]
            if total := self._waiting_bytes.pop(whose, 0) + sign * (len(job.check) + _BYTES_PER_CHECK):
                self._waiting_bytes[whose] = total

    async def _serve(self) -> None:
        process = _CheckProcess(self._seconds)
        try:
            while True:
                if job := self._take():
                    self._finish(job, await process.answer(job.check))
                    continue
                self._idle.append(wanted := anyio.Event())
                with anyio.move_on_after(_IDLE_SECONDS):
                    await wanted.wait()
                if not wanted.is_set():
                    self._idle.remove(wanted)
                    self._forget_old_answers()
                    await process.stop()
        finally:
            await process.stop()

    def _take(self) -> _Job | None:
        for app, principals in self._queues.items():
            for queue in principals.values():
                if not queue.busy:
                    queue.busy = True
                    self._queues.move_to_end(app)
                    return queue.jobs[0]
        return None

    def _finish(self, job: _Job, answer: bytes) -> None:
        app, principal, _ = job.origin
        queue = self._queues[app].pop(principal)
        queue.jobs.popleft()
        queue.busy = False
        if queue.jobs:
            self._queues[app][principal] = queue
        elif not self._queues[app]:
            del self._queues[app]
        del self._jobs[job.key]
        self._count(job, -1)
        self._answers[job.key] = (time.monotonic(), answer)
        self._answer_bytes += len(answer) + _BYTES_PER_CHECK
        self._forget_old_answers()
        try:
            job.then(pickle.loads(answer))
        except Exception as error:
            if self._on_error is None:
                log.exception("The answer of a check could not be used.")
            else:
                self._on_error(error)

    def _forget_old_answers(self) -> None:
        before = time.monotonic() - _REMEMBER_SECONDS
        while self._answers and (
            self._answer_bytes > _MAX_REMEMBERED_BYTES or next(iter(self._answers.values()))[0] < before
        ):
            self._answer_bytes -= len(self._answers.popitem(last=False)[1][1]) + _BYTES_PER_CHECK


async def check_alone(check: Callable[[], T], seconds: float) -> T | Unfinished:
    """Make one check, in a process of its own if it may be slow. For code whose concurrency is bounded already."""
    with suppress(Costly):
        return quickly(check)
    process = _CheckProcess(seconds)
    try:
        answer: T | Unfinished = pickle.loads(await process.answer(pickle.dumps(check)))
        return answer
    finally:
        await process.stop()


class _CheckProcess:
    """One `check_process`, which is started when it is needed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process: Process | None = None

    async def answer(self, check: bytes) -> bytes:
        """The pickled answer."""
        while True:
            was_used = self._process is not None
            try:
                process = self._process = self._process or await self._start()
            except OSError as error:
                log.error("No process could be started for a check: %s", error)
                await anyio.sleep(1)
                continue
            assert process.stdin and process.stdout
            try:
                await process.stdin.send(LENGTH.pack(len(check)) + check)
                answers = BufferedByteReceiveStream(process.stdout)
                return await answers.receive_exactly(*LENGTH.unpack(await answers.receive_exactly(LENGTH.size)))
            except (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
                code = await process.wait()
                await self.stop()
            if code == -signal.SIGPROF:
                return pickle.dumps(Unfinished(f"took more than {self._seconds:g} s"))
            if code in (-signal.SIGTERM, -signal.SIGINT):
                # A service manager tells every process to stop, while the core still drains.
                continue
            # One that was used before may have died of something else.
            if not was_used:
                log.warning("A check ended its process, with the code %d.", code)
                return pickle.dumps(Unfinished(f"failed, or needed more than {MAX_MEMORY_BYTES // _MIB} MiB"))

    async def _start(self) -> Process:
        return await anyio.open_process(
            [sys.executable, "-P", "-m", check_process.__name__, str(self._seconds)],
            stderr=None,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            # Out of reach of Ctrl-C. It ends when its input closes.
            start_new_session=True,
        )

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with anyio.CancelScope(shield=True):
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        process.kill()
                await process.aclose()
