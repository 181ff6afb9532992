"""OpenTelemetry spans for a call: one around the caller's wait, and under it one around each run of the tool.

They hold names, ids, codes and a model's numeric settings. Never other input, an output, a message or an exception,
any of which may hold a secret.
"""

import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from toolbus_contracts.calls import CallRequest
from toolbus_contracts.errors import Failure, State
from toolbus_contracts.work import Job, RunResult

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

# What this task or thread is running, so that a tool's own log lines can name their call.
current_job: ContextVar[Job | None] = ContextVar("toolbus_job", default=None)

# From our words to those of OpenTelemetry's GenAI conventions.
_MODEL_SETTINGS = {
    "max_output_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "seed": "seed",
    "n": "choice.count",
}
_OUTPUT_TYPES = {"text-to-image": "image", "text-to-speech": "speech"}


class TracedResult(Protocol):
    @property
    def call_id(self) -> str: ...
    @property
    def state(self) -> State: ...
    @property
    def error(self) -> Failure | None: ...
    @property
    def replayed(self) -> bool: ...


A = TypeVar("A", bound=TracedResult)


def tracer() -> "Tracer | None":
    """None unless the program has set up a provider. If it has not even imported OpenTelemetry, neither does this."""
    trace = sys.modules.get("opentelemetry.trace")
    # Another thread may be in the middle of importing it.
    if trace is None or not hasattr(trace, "get_tracer_provider"):
        return None
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    found: Tracer = provider.get_tracer("toolbus")
    return found


def traced_call(request: CallRequest, send: Callable[[CallRequest], Awaitable[A]]) -> Awaitable[A]:
    """`send(request)`, in a span whose id travels with the request."""
    return send(request) if (found := tracer()) is None else _call_in_span(found, request, send)


async def _call_in_span(found: "Tracer", request: CallRequest, send: Callable[[CallRequest], Awaitable[A]]) -> A:
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    # A name outside the scope is a model's own text.
    tool = request.tool if request.tool in request.scope else None
    source = request.provenance
    attributes = {
        "gen_ai.tool.name": tool,
        "gen_ai.conversation.id": request.session,
        "gen_ai.tool.call.id": source and source.tool_call_id,
        "toolbus.asked_by.provider": source and source.provider,
        "toolbus.asked_by.model": source and source.model,
    }
    with found.start_as_current_span(
        f"call_tool {tool}" if tool else "call_tool",
        kind=SpanKind.CLIENT,
        attributes={name: value for name, value in attributes.items() if isinstance(value, str)},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier)
        try:
            answer = await send(replace(request, traceparent=carrier.get("traceparent")))
        except Exception as error:
            _mark_failed(span, type(error).__name__)
            raise
        span.set_attributes(
            {"toolbus.call.id": answer.call_id, "toolbus.state": answer.state, "toolbus.replayed": answer.replayed}
        )
        if answer.error:
            _mark_failed(span, answer.error.code)
        return answer


def traced_run(job: Job, perform: Callable[[], Awaitable[RunResult]]) -> Awaitable[RunResult]:
    """`perform()`, in a span under the caller's. Call it in the task that belongs to this run alone."""
    current_job.set(job)
    return perform() if (found := tracer()) is None else _run_in_span(found, job, perform)


async def _run_in_span(found: "Tracer", job: Job, perform: Callable[[], Awaitable[RunResult]]) -> RunResult:
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    attributes: dict[str, str | float] = {
        "gen_ai.conversation.id": job.session,
        "toolbus.call.id": job.call_id,
        "toolbus.app": job.app,
        "toolbus.attempt": job.attempt,
    }
    if job.model:
        operation = "chat" if job.tool == "text-generation" else "generate_content"
        provider, _, target = job.model.partition("/")
        attributes |= {"gen_ai.provider.name": provider, "gen_ai.request.model": target, "toolbus.capability": job.tool}
        attributes |= _requested(job)
    else:
        operation, target = "execute_tool", job.tool
        attributes |= {"gen_ai.tool.name": job.tool, "gen_ai.tool.type": "function"}
    with found.start_as_current_span(
        f"{operation} {target}",
        context=TraceContextTextMapPropagator().extract({"traceparent": job.traceparent or ""}, Context()),
        kind=SpanKind.CLIENT if job.model else SpanKind.INTERNAL,
        attributes=attributes | {"gen_ai.operation.name": operation},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        result = await perform()
        # A flow that is dropped from memory has not failed.
        if result.ended != "returned" and not (job.flow and result.ended == "unstarted"):
            _mark_failed(span, result.code if result.ended in ("error", "model-failed") else result.ended)
        elif job.model:
            _add_usage(span, result.output)
        return result


def _requested(job: Job) -> dict[str, str | float]:
    asked = msgspec.json.decode(job.input)
    wants_json = asked.get("response_format") == "json" or "json_schema" in asked
    settings = {f"gen_ai.request.{name}": asked[ours] for ours, name in _MODEL_SETTINGS.items() if ours in asked}
    return settings | {"gen_ai.output.type": "json" if wants_json else _OUTPUT_TYPES.get(job.tool, "text")}


def _add_usage(span: "Span", output: msgspec.Raw) -> None:
    reply = msgspec.json.decode(output)
    span.set_attributes({f"gen_ai.usage.{name}": count for name, count in reply.get("usage", {}).items()})
    if reason := reply.get("finish_reason"):
        span.set_attribute("gen_ai.response.finish_reasons", ["tool_call" if reason == "tool-calls" else reason])


def _mark_failed(span: "Span", kind: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
