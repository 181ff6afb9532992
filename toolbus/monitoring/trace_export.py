"""Sending a command's spans to the collector that OpenTelemetry's own variables name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from toolbus_actors.runtime.tracing import tracer
from toolbus_contracts.errors import ConfigError


def _setting(name: str) -> str:
    found = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
    return (found or "").strip()


@contextmanager
def exporting_traces() -> Iterator[None]:
    """Does nothing if no collector is named, or if the user's own code has set up a provider."""
    turned_off = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    if not _setting("ENDPOINT") or turned_off or tracer() is not None:
        yield
        return
    if _setting("PROTOCOL").lower() not in ("", "http/protobuf"):
        raise ConfigError(
            "toolbus exports traces as http/protobuf only. Set OTEL_EXPORTER_OTLP_PROTOCOL to that, "
            "set up a provider in your own code, or set OTEL_TRACES_EXPORTER=none."
        )
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigError(
            "OTEL_EXPORTER_OTLP_ENDPOINT is set, and traces need the extra toolbus[otel]. "
            "Install it, or set OTEL_TRACES_EXPORTER=none."
        ) from None
    resource = Resource.create({"service.name": "toolbus"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()
