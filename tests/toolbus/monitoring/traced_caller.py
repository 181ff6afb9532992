"""An app with a tracer of its own, which sends the secret in its argument down every path that a call can take."""

import sys

import anyio
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import toolbus


async def main(secret: str) -> None:
    async with toolbus.connect() as bus:
        session = bus.session(
            "chat-1", principal="ada", tools=["echo", "crash", "decline", "inspect", "text-generation"]
        )
        with trace.get_tracer("app").start_as_current_span("turn"):
            echoed = await session.call("echo", {"secret": secret}, provenance={"tool_call_id": "call_9"})
            assert echoed.output == f"{secret}-out"
            await session.call("crash", {"secret": secret})
            await session.call("decline", {"secret": secret})
            await session.call("echo", {secret: secret})
            await session.call(f"made up {secret}")
            await session.call(secret)
            assert (await session.call("inspect", {"secret": secret})).ok
            asked = {"prompt": secret, "stop_sequences": [secret], "temperature": 0.5, "max_output_tokens": 64}
            assert (await session.call("text-generation", asked)).output["text"] == secret
    print(echoed.call_id)


if __name__ == "__main__":
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    anyio.run(main, sys.argv[1])
