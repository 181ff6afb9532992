"""One run of a tool, from its job to the result that is reported."""

import asyncio
import inspect
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from toolbus_actors.runtime.tracing import traced_run
from toolbus_actors.worker.context import AskExecutor, Context, OpenArtifacts, RunControl
from toolbus_actors.worker.models.model import ModelError
from toolbus_actors.worker.models.tool import tool_key
from toolbus_actors.worker.progress import ProgressSender
from toolbus_actors.worker.reporter import Reporter
from toolbus_actors.worker.tools.definition import Tool
from toolbus_actors.worker.user_tasks import raise_if_stopping
from toolbus_contracts.artifacts import ArtifactNotFound, ArtifactQuotaExceeded, ArtifactTooLarge
from toolbus_contracts.errors import (
    MAX_DETAIL_CHARS,
    MAX_MESSAGE_CHARS,
    OutcomeUnknown,
    RunLost,
    RunNotStarted,
    ToolbusError,
    ToolError,
)
from toolbus_contracts.inputs import InputProblem, check_depth, to_json
from toolbus_contracts.settings import Settings
from toolbus_contracts.values.forms import keeping_items, read_out, rows_as_declared
from toolbus_contracts.wire import MAX_LIST_BYTES, NULL
from toolbus_contracts.work import MAX_PRODUCED, Job, RunResult

log = logging.getLogger("toolbus.worker")

# Far past what the executor takes, and still shallow enough for a report to be decoded.
_SENDABLE_DEPTH = 200
# The outcome matters more than the output, so a store that is away must not hold it up for long.
_KEEP_PATIENCE = 10
_ARTIFACT_REFUSALS = (ArtifactNotFound, ArtifactQuotaExceeded, ArtifactTooLarge)


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    """The traceback, for operators. Its end is what matters."""
    return _sendable("".join(traceback.format_exception(error)))[-MAX_DETAIL_CHARS:]


def _declined(run: str, error: ToolError) -> RunResult:
    """A subclass, such as a dataclass, may never have run ToolError's own `__init__`."""
    return RunResult(
        run=run,
        ended="error",
        code=_sendable(error.code)[:64] or ToolError.code,
        message=_sendable(str(getattr(error, "message", error)))[:MAX_MESSAGE_CHARS],
        retryable=bool(error.retryable),
        may_have_acted=bool(error.may_have_acted),
        retry_after=None if error.retry_after is None else max(float(error.retry_after), 0),
        detail=describe(error.__cause__) if error.__cause__ else None,
    )


def _encoded(value: Any) -> msgspec.Raw:
    data = to_json(value)
    if len(data) <= MAX_LIST_BYTES:
        check_depth(data, _SENDABLE_DEPTH)
    return msgspec.Raw(data)


class Run:
    def __init__(
        self,
        job: Job,
        tool: Tool,
        start_by: float,
        reporter: Reporter,
        open_artifacts: OpenArtifacts,
        ask: AskExecutor,
        settings: Settings,
        state: object,
    ) -> None:
        self._job = job
        self.tool = tool_key(job.tool, job.model)
        self._tool = tool
        self._start_by = start_by
        self._interrupt_at = time.monotonic() + job.interrupt_after
        self._alarm: asyncio.Timeout | None = None
        self._lost: RunLost | None = None
        self.control = RunControl(
            job,
            ProgressSender(job.run, reporter),
            open_artifacts,
            ask,
            settings,
            state,
        )
        self.context = Context(self.control)

    def stop(self) -> None:
        self.control.stop()
        # A flow can undo its write only if it learns how that ended.
        of_flow = self._job.parent is not None and self._tool.spec.effect != "read"
        if self._tool.spec.repeatable and not of_flow and self._alarm and not self._alarm.expired():
            self._alarm.reschedule(0)

    def resend_progress(self) -> None:
        """What was sent lately may have been lost, with a connection or an executor."""
        if self.control.on_progress_lost:
            self.control.on_progress_lost()

    async def perform(self, threads: anyio.CapacityLimiter) -> RunResult:
        try:
            result = await traced_run(self._job, lambda: self._perform(threads))
        except asyncio.CancelledError:
            # The worker stops now. A thread runs on, and may outlast the event loop.
            self.control.stop()
            raise
        finally:
            self.control.progress.close()
        if self.control.provider_state and result.ended == "returned":
            result = replace(result, provider_state=self.control.provider_state)
        produced = self.control.produced
        # The last ones, which include an output that was kept.
        return replace(result, produced=produced[-MAX_PRODUCED:]) if produced else result

    async def _perform(self, threads: anyio.CapacityLimiter) -> RunResult:
        run = self._job.run
        # The last check before the tool's code: by now the executor may have given the call up.
        if self.context.cancelled or time.monotonic() > self._start_by:
            return RunResult(run=run, ended="unstarted", detail="The worker could not start it in time.")
        try:
            call = self._tool.bind(bytes(self._job.input), self.context)
        except Exception as error:
            message = str(error) if isinstance(error, InputProblem) else ""
            return RunResult(
                run=run, ended="bad-input", message=_sendable(message)[:MAX_MESSAGE_CHARS], detail=describe(error)
            )
        alarm = None
        try:
            # A thread cannot be interrupted, so it is waited for and keeps its slot.
            value = (
                call()
                if self._tool.is_async
                else await anyio.to_thread.run_sync(self._in_thread, call, abandon_on_cancel=True, limiter=threads)
            )
            if inspect.isawaitable(value):
                # asyncio's timeout cancels once, so a tool's `finally` may still await. anyio's would cancel that too.
                async with asyncio.timeout(self._interrupt_at - time.monotonic()) as alarm:
                    self._alarm = alarm
                    value = await value
        except BaseException as error:
            raise_if_stopping()
            return self._failed(error, interrupted=bool(alarm and alarm.expired()))
        finally:
            self._alarm = None
        return await self._returned(value)

    def _in_thread(self, call: Callable[[], Any]) -> Any:
        # The way here can be long: another tool may block the event loop, or left-over runs may hold every thread.
        if self.context.cancelled:
            raise RunNotStarted("The worker could not start it in time.")
        return read_out(call())

    async def late_result(self) -> RunResult | None:
        """What came of a run after it was reported as lost, if anything."""
        if self._lost is None or self._lost.late is None:
            return None
        try:
            return await self._returned(await self._lost.late())
        except RunLost:
            return None
        except Exception as error:
            return self._failed(error, interrupted=False)

    def _failed(self, error: BaseException, *, interrupted: bool) -> RunResult:
        run = self._job.run
        if isinstance(error, RunNotStarted):
            return RunResult(run=run, ended="unstarted", detail=describe(error))
        if interrupted or isinstance(error, RunLost):
            self._lost = error if isinstance(error, RunLost) else None
            return RunResult(run=run, ended="interrupted", detail=describe(error))
        # A ToolError says that nothing changed, which only for a read goes without saying.
        if isinstance(error, _ARTIFACT_REFUSALS) and self._tool.spec.effect == "read":
            error = ToolError(str(error), code=error.code)
        if self._job.model and not isinstance(error, ToolError):
            return self._model_failed(error)
        if isinstance(error, ToolError):
            try:
                return _declined(run, error)
            except Exception as broken:
                error = broken
        # The text may hold input or secrets, so it goes to the call's history and not to the log.
        log.warning(
            "Tool %s raised %s. See: toolbus calls %s",
            self._job.tool,
            type(error).__name__,
            self._job.call_id,
            extra={"call_id": self._job.call_id},
        )
        # A task group in the tool wraps it.
        unsure = BaseExceptionGroup("", [error]).subgroup(OutcomeUnknown)
        return RunResult(run=run, ended="unknown" if unsure else "raised", detail=describe(error))

    def _model_failed(self, error: BaseException) -> RunResult:
        failed = RunResult(run=self._job.run, ended="model-failed", code="model-failed", detail=describe(error))
        if isinstance(error, InputProblem):
            return replace(failed, code=error.failure.code, message=_sendable(error.failure.message))
        if not isinstance(error, ModelError):
            # Not the model's fault, but that of a store or a hook, so no other model is tried.
            return replace(failed, ended="raised")
        message = _sendable(error.message)[:MAX_MESSAGE_CHARS]
        return replace(
            failed, code=error.code, message=message, retry_after=error.retry_after, may_be_input=error.may_be_input
        )

    async def _keep(self, output: bytes) -> str | None:
        """Store an output that is over its budget, so that the work is not lost."""
        patience = min(_KEEP_PATIENCE + len(output) / 5e6, (self.context.deadline - time.time()) * 0.8)
        with anyio.move_on_after(max(patience, 1)), suppress(ToolbusError):
            return (await self.context.artifacts.put(output, media_type="application/json")).id
        return None

    async def _returned(self, value: Any) -> RunResult:
        job, project = self._job, self._tool.model_output
        try:
            value = read_out(value)
            with keeping_items():
                output = _encoded(declared := rows_as_declared(value, self._tool.spec.output_schema))
                if len(output) <= job.max_output_bytes:
                    output = msgspec.Raw(self._tool.numbers.mended(declared, bytes(output)))
                output = msgspec.Raw(self._tool.fields.trimmed(declared, bytes(output)))
            for_model = msgspec.Raw(self._tool.fields_for_model.written(project(value), _encoded)) if project else NULL
        except (Exception, SystemExit) as error:
            return RunResult(run=job.run, ended="invalid-output", detail=describe(error))
        sizes = (len(output), len(for_model) if project else 0)
        if max(sizes) > job.max_output_bytes or sum(sizes) > MAX_LIST_BYTES:
            kept = await self._keep(bytes(output))
            return RunResult(run=job.run, ended="too-large", kept=kept, detail=f"The output has {max(sizes):,} bytes.")
        return RunResult(run=job.run, ended="returned", output=output, projected=bool(project), model_output=for_model)
