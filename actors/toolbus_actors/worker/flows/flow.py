"""What a flow's code works with."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeVar, Unpack, overload

import msgspec
from msgspec.structs import replace

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.client.caller import OnProgress, ProgressUpdate
from toolbus_actors.client.requests import CallOptions, Input, Requester
from toolbus_actors.client.result import Result
from toolbus_actors.runtime.tracing import traced_call
from toolbus_actors.worker.context import Context, RunControl, Sent
from toolbus_actors.worker.flows import step_errors, values
from toolbus_actors.worker.flows.agent import TEXT, ModelCallOptions, run_agent
from toolbus_actors.worker.flows.replay import Step
from toolbus_actors.worker.flows.run import FlowRun
from toolbus_contracts.calls import CallRequest, Progress, Rejected
from toolbus_contracts.errors import FlowCancelled
from toolbus_contracts.flows import FlowTools, ListFlowTools
from toolbus_contracts.inputs import InputProblem, canonical, parse_json
from toolbus_contracts.steps import MAX_NAME_CHARS, RAISED, StepKind, call_name, child_key
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import Decoder, encode

log = logging.getLogger("toolbus.worker")
T = TypeVar("T")

When = float | timedelta | datetime

_decode_tools: Decoder[FlowTools] = Decoder(FlowTools | Rejected)
_MAX_PROMPT_CHARS = 1000
_LONGEST_WAIT = 1000 * 365 * 86_400.0
_ANY_DEPTH = 200


class Flow(Context):
    """Give a flow's function a parameter of this type. It has all that a `Context` has, and makes the flow's steps.

    The function may be run again from its top at any time. Each step that is on record then gives its recorded result.
    So make every change through `call`, and get whatever may differ next time through `step`.
    """

    def __init__(self, control: RunControl, run: FlowRun, tools: list[str], steps: values.StepRunner) -> None:
        super().__init__(control)
        self.tools = list(tools)
        """The names of the tools that this flow may call."""
        self._run, self._steps = run, steps
        self._own_slots: asyncio.Semaphore | None = None
        self._requester = Requester(self.session, self.principal, tools, self.claims)
        self._telling: set[asyncio.Task[object]] = set()

    @property
    def cancelled(self) -> bool:
        """`FlowCancelled` has been raised, for a cancel or for the flow's timeout."""
        return self._run.replay.undoing

    @property
    def artifacts(self) -> Artifacts:
        """The artifacts of the flow's app and principal. Store one inside a `step`, or a replay stores it again."""
        control = self._control
        return control.open_artifacts(run=control.job.run, on_put=lambda stored: control.produced.append(stored.id))

    def progress(self, data: Any) -> Sent:
        """As `Context.progress`. A replay does not send again what came before a recorded step."""
        return Sent() if self._run.replay.replaying or not self._run.attached else super().progress(data)

    async def call(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> Result:
        """Call a tool, once, and return its final outcome. This waits through an approval and an `unknown`.

        The options are those of `Session.call`, without `key`. Cancelling the task that awaits this cancels the call.
        """
        return await self._call(tool, input, options, undo=False)

    async def undo(self, tool: str, input: Input = None, **options: Unpack[CallOptions]) -> Result:
        """As `call`, for a call that takes back earlier work. If a cancel of the flow stops it unrun, it is made again.

        The task then gets `FlowCancelled` from its next step that is not an `undo`. A cancel of the task, as by its
        task group, also waits until the call has ended.
        """
        try:
            return await self._call(tool, input, options, undo=True)
        except FlowCancelled:
            self._run.spared.add(asyncio.current_task())
        return await self._call(tool, input, options, undo=True)

    async def _call(self, tool: str, input: Input, options: CallOptions, *, undo: bool) -> Result:
        if "key" in options:
            raise TypeError("A flow's call takes no key: it is known by its tool and its input.")
        request = self._requester.request(tool, input, "outcome", options)
        given = canonical(parse_json(bytes(request.input), _ANY_DEPTH))
        step = await self._begin("call", call_name(request.tool, given), undo=undo)
        if on_progress := options.get("on_progress"):
            self._run.listeners[step.id] = partial(self._tell, on_progress)
        try:
            if not step.new or step.cut_short:
                return await self._outcome(step)
            request = replace(request, key=child_key(self.call_id, step.id), traceparent=self._run.job.traceparent)
            return await traced_call(request, partial(self._outcome, step))
        except FlowCancelled:
            # It was cancelled after it may have written, as a flow can be. A second call could repeat that.
            if not (undo and step.half_done and step.half_done.result):
                raise
            self._run.spared.add(asyncio.current_task())
            return Result.of(step.half_done.result)
        finally:
            self._run.listeners.pop(step.id, None)

    async def _outcome(self, step: Step, request: CallRequest | None = None) -> Result:
        if request:
            self._run.asks.add_call(step, request)
        result = (await self._run.result_of(step)).result
        assert result is not None
        return Result.of(result)

    def _tell(self, on_progress: OnProgress, progress: Progress) -> None:
        async def tell() -> None:
            told = on_progress(ProgressUpdate(msgspec.json.decode(progress.data), progress.attempt, progress.index))
            if asyncio.iscoroutine(told):
                await told

        task = asyncio.create_task(tell())
        self._telling.add(task)
        task.add_done_callback(self._telling.discard)

    @overload
    async def step(self, name: str, fn: Callable[..., Awaitable[T]], *args: Any) -> T: ...
    @overload
    async def step(self, name: str, fn: Callable[..., T], *args: Any) -> T: ...
    async def step(self, name: str, fn: Callable[..., Any], *args: Any) -> Any:
        """Run `fn(*args)`, plain or async, and record its value. Use it for the time, a random id or a query.

        `fn` may run again if the worker dies before the value is stored, so it must change nothing. The value comes
        back from its JSON, also the first time: as the type that `fn` is annotated to return, if there is one. An error
        that the flow catches is recorded too, unless it holds more than texts and numbers.
        """
        step = await self._begin("step", _checked_name(name))
        if step.new and not step.cut_short:
            try:
                async with asyncio.timeout(None) as alarm:
                    with self._run.computing(step, alarm):
                        value = await self._compute(step, name, fn, args)
                        data, value_type = values.to_record(name, fn, value, self._control.settings)
            except TimeoutError:
                if not alarm.expired():
                    raise
            if not step.cut_short and not self._run.dropped:
                self._run.ask(step, value=data, value_type=value_type)
        ended = await self._run.result_of(step)
        if ended.value_type == RAISED:
            error = step_errors.from_record(ended.value)
            self._run.note_failure(step, error)
            raise error
        return values.from_record(fn, ended.value, ended.value_type)

    async def _compute(self, step: Step, name: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        # So that however many steps it has, those of other flows wait for one round of them.
        self._own_slots = self._own_slots or asyncio.Semaphore(self._steps.concurrency)
        try:
            async with self._own_slots:
                return await self._steps.run(name, fn, args)
        except Exception as error:
            await self._run.turn_to_raise()
            self._run.note_failure(step, error)
            raise

    async def sleep(self, when: When) -> None:
        """Wait for some seconds or a `timedelta`, or until an aware `datetime`. The timer outlives any restart."""
        ending = _ending(when)
        step = await self._begin("sleep", "")
        if step.new and not step.cut_short:
            self._run.ask(step, **ending)
        await self._run.result_of(step)

    async def wait(self, name: str, type: Any = Any, prompt: str | None = None, timeout: When | None = None) -> Any:
        """Return the value of the next signal of this name, which may have come already. See `Bus.signal`.

        Args:
            name: The signal's name.
            type: What the value must be, in any type that a tool's parameter may have.
            prompt: A question for a person. The console shows it with a form.
            timeout: Seconds, a `timedelta` or an aware `datetime`, after which this raises `TimeoutError`.
        """
        schema, decode = values.signal_type(type)
        if prompt is not None and len(prompt) > _MAX_PROMPT_CHARS:
            raise ValueError(f"A prompt has at most {_MAX_PROMPT_CHARS:,} characters.")
        if len(encode(schema)) > (most := self._control.settings.max_schema_bytes):
            raise ValueError(f"The schema of the signal {name!r} is over {most:,} bytes.")
        ending = {} if timeout is None else _ending(timeout)
        while True:
            step = await self._begin("wait", _checked_name(name))
            if step.new and not step.cut_short:
                self._run.ask(step, prompt=prompt, schema=schema, **ending)
            ended = await self._run.result_of(step)
            if ended.signal is None:
                raise TimeoutError(f"No signal {name!r} came in time.")
            try:
                return decode(bytes(ended.value))
            except InputProblem:
                # It came before the wait, when the bus did not know its type. It stays in the flow's history.
                log.warning("A signal of the wrong type was passed over. See: toolbus calls %s", self.call_id)
                ending = {"until": step.until} if step.until else {}

    async def agent(
        self,
        prompt: str | list[dict[str, Any]],
        *,
        instructions: str | None = None,
        max_steps: int = 20,
        max_output_tokens: int | None = None,
        **options: Unpack[ModelCallOptions],
    ) -> str:
        """Let a model call this flow's other tools until it has an answer, and return that.

        Args:
            prompt: What to ask, or messages in the shape of Chat Completions.
            instructions: The system text.
            max_steps: The most replies of the model. If the last still calls tools, this raises `ToolError`.
            max_output_tokens: The longest reply.
            options: Those of `Session.call` that choose a model, and `on_progress` for its text as it comes.
        """
        if TEXT not in self.tools:
            raise ValueError(f"An agent needs {TEXT!r} among the flow's tools.")
        first: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "messages": prompt}
        first |= {"system": instructions} if instructions else {}
        first |= {} if max_output_tokens is None else {"max_output_tokens": max_output_tokens}
        return await run_agent(self, first, max_steps, options)

    async def definitions(self) -> list[ToolSpec]:
        """The tools that this flow may call, as `Session.definitions` gives them. This is a recorded step."""
        return await self.step("tool definitions", self._definitions)

    async def _definitions(self) -> list[ToolSpec]:
        control = self._control
        return (await control.ask(ListFlowTools(run=control.job.run), _decode_tools, math.inf)).tools

    async def _begin(self, kind: StepKind, name: str, *, undo: bool = False) -> Step:
        if (outer := values.inside_step.get()) is not None:
            raise TypeError(f"The function of the step {outer!r} cannot use the flow, since a replay does not run it.")
        return await self._run.begin(kind, name, undo=undo)


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not 1 <= len(name) <= MAX_NAME_CHARS or not name.isprintable():
        raise ValueError(f"The name of a step or signal is a text of 1 to {MAX_NAME_CHARS} printable characters.")
    return name


def _ending(when: When) -> dict[str, float]:
    """The fields of a `StepAsk`. A time that has passed ends the step at once."""
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise ValueError("This datetime has no time zone. Use an aware one, such as datetime.now(UTC).")
        return {"until": when.timestamp()}
    seconds = when.total_seconds() if isinstance(when, timedelta) else float(when)
    if math.isnan(seconds):
        raise ValueError("A flow cannot wait for NaN seconds.")
    return {"seconds": min(max(seconds, 0), _LONGEST_WAIT)}
