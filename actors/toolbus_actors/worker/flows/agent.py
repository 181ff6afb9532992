"""A durable agent: a short loop over `flow.call`. To change how it works, copy `run_agent`."""

import asyncio
import inspect
import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict, cast

from toolbus_actors.client.caller import OnProgress, ProgressUpdate
from toolbus_actors.client.requests import CallOptions
from toolbus_actors.client.result import Result
from toolbus_contracts.calls import Provenance
from toolbus_contracts.errors import CODES, ToolError
from toolbus_contracts.inputs import to_json
from toolbus_contracts.settings import KIB

if TYPE_CHECKING:
    from toolbus_actors.worker.flows.flow import Flow

Json = dict[str, Any]

TEXT = "text-generation"
_OUTAGES = ("no-model", "worker-lost", "timeout", "model-rate-limited", "model-unavailable", "model-timeout")
# Pauses double from a second, so ten of them last 17 minutes.
_RETRIES, _RETRIES_UNDER_WAY = 2, 10
# For one tool's output, and for those of one reply together, which must fit the next step's input even when escaped.
_OUTPUT_BYTES, _STEP_BYTES = 32 * KIB, 240 * KIB


class ModelCallOptions(TypedDict, total=False):
    """The options of `session.call` that choose a model, wait for it, or listen to its text."""

    model: str | None
    """Only this model."""
    provider: str | None
    """Only models of this provider."""
    tier: str | None
    """Only models of this tier."""
    tags: Iterable[str] | None
    """Only models that have all these tags."""
    provider_options: Mapping[str, Mapping[str, Any]] | None
    """Options by provider key, such as {"openai": {"seed": 1}}."""
    timeout: float | None
    """Seconds from the start of an attempt at one model call."""
    start_within: float | None
    """Seconds that one model call may wait for a model with room."""
    on_progress: OnProgress | None
    """A plain or async function that gets the model's text as it is streamed."""


async def run_agent(flow: "Flow", first: Json, max_steps: int, options: ModelCallOptions) -> str:
    """Go on from the input `first` until the model answers without calling a tool."""
    specs = [spec for spec in await flow.definitions() if spec.name != TEXT]
    functions = [
        {"name": spec.name, "description": spec.description, "parameters": spec.input_schema} for spec in specs
    ]
    input = first | {"tools": [{"type": "function", "function": function} for function in functions]}
    each_step = {name: value for name, value in first.items() if name not in ("prompt", "messages", "system")}
    for steps_left in reversed(range(max_steps)):
        result = await ask_model(flow, input, options)
        reply = result.unwrap()
        if not (calls := reply["tool_calls"]):
            if reply["finish_reason"] == "length":
                raise ToolError("The model's answer was cut off. Raise max_output_tokens.", code="agent-cut-off")
            return str(reply["text"])
        if steps_left:
            answers = await asyncio.gather(*(_answer(flow, call, reply) for call in calls))
            input = each_step | {"after": result.call_id, "messages": answers}
    raise ToolError(f"The agent had no answer after {max_steps} steps.", code="agent-out-of-steps")


async def ask_model(flow: "Flow", input: Json, options: ModelCallOptions) -> Result:
    """Call `text-generation`, and again after an outage. A conversation that is under way is worth a longer wait."""
    listener = _Listener(on_progress) if (on_progress := options.get("on_progress")) else None
    for failures in itertools.count():
        result = await flow.call(TEXT, input, **cast(CallOptions, {**options, "on_progress": listener}))
        if not (result.error and result.error.code in _OUTAGES):
            break
        if failures == (_RETRIES_UNDER_WAY if "after" in input else _RETRIES):
            break
        if listener:
            await listener.start_over()
        await flow.sleep(2**failures)
    return result


class _Listener:
    """Passes a model's text on. The bus starts it over between the attempts of one call, but not between two calls."""

    def __init__(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._last: ProgressUpdate | None = None

    def __call__(self, update: ProgressUpdate) -> object:
        self._last = update
        return self._on_progress(update)

    async def start_over(self) -> None:
        last, self._last = self._last, None
        if last is None:
            return
        # As with any other update, a listener's failure does not end the flow.
        with suppress(Exception):
            told = self._on_progress(ProgressUpdate({"text": "", "restart": True}, last.attempt, last.number + 1))
            if inspect.isawaitable(told):
                await told


async def _answer(flow: "Flow", call: Json, reply: Json) -> Json:
    if call["name"] == TEXT:
        # It is in the flow's scope, but the model was not offered it.
        value: Any = CODES["out-of-scope"].message
    else:
        result = await flow.call(
            call["name"],
            call["arguments"],
            provenance=Provenance(provider=reply["provider"], model=reply["model"], tool_call_id=call["id"]),
            max_output_bytes=output_budget(len(reply["tool_calls"])),
        )
        value = result.for_model()
    content = value if isinstance(value, str) and value.strip() else to_json(value).decode()
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


def output_budget(calls: int) -> int:
    """The largest output of each of the tool calls in one reply."""
    return max(min(_OUTPUT_BYTES, _STEP_BYTES // max(calls, 1)), 256)
