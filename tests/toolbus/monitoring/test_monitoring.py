"""`toolbus dev`, a worker and an app as processes, watched the way Prometheus, a collector and a log shipper would."""

import json
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import Response

import toolbus
from tests.kit import until
from toolbus.monitoring.endpoints import serve_monitor
from toolbus_actors.runtime.http import serve_app

HERE = Path(__file__).parent
SECRET = "planted_4111_1111"
OUTSIDE = {name: value for name, value in os.environ.items() if not name.startswith(("TOOLBUS_", "OTEL_"))}


async def get(url):
    async with httpx.AsyncClient(timeout=30, trust_env=False, follow_redirects=True) as client:
        return await client.get(url)


class Command:
    def __init__(self, stack, folder, env, *arguments):
        self._log = folder / f"{arguments[0]}.log"
        with self._log.open("wb") as file:
            command = [sys.executable, "-m", "toolbus", *arguments, "--monitor", "0"]
            self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=file, text=True)
        stack.enter_context(self.process)
        stack.callback(self.process.terminate)
        self.ready_line = self.process.stdout.readline()
        assert self.ready_line.startswith("ready"), self._log.read_text()
        self.monitor = re.search(r"metrics are at (\S+)\.", self._log.read_text())[1]

    def lines(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    async def logged(self, **fields):
        async def find():
            return next((line for line in self.lines() if fields.items() <= line.items()), None)

        return await until(find)

    async def metrics(self):
        families = text_string_to_metric_families((await get(f"{self.monitor}/metrics")).text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@dataclass
class Watched:
    dev: Command
    worker: Command
    bus: toolbus.Bus
    exports: list[bytes]
    echo_id: str

    def spans(self):
        requests = map(ExportTraceServiceRequest.FromString, self.exports)
        return [span for each in requests for part in each.resource_spans for s in part.scope_spans for span in s.spans]

    def span(self, name):
        return min((each for each in self.spans() if each.name == name), key=lambda each: each.start_time_unix_nano)


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.fixture(scope="module")
async def watched(anyio_backend, tmp_path_factory):
    folder, exports = tmp_path_factory.mktemp("monitoring"), []

    async def collector(scope, receive, send):
        exports.append(await Request(scope, receive).body())
        await Response()(scope, receive, send)

    async with AsyncExitStack() as stack:
        env = OUTSIDE | {
            "TOOLBUS_DIR": str(folder / "bus"),
            "TOOLBUS_LOG_FORMAT": "json",
            "TOOLBUS_LOG_LEVEL": "debug",
            "OTEL_EXPORTER_OTLP_ENDPOINT": await stack.enter_async_context(serve_app(collector)),
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "5",
        }
        dev = Command(stack, folder, env, "dev")
        worker = Command(stack, folder, env, "worker", str(HERE / "traced_worker.py"))
        called = await anyio.run_process([sys.executable, HERE / "traced_caller.py", SECRET], env=env, stderr=None)
        bus = await stack.enter_async_context(
            toolbus.connect(dev.ready_line.split()[1], folder / "bus/creds/dev-app.json")
        )
        found = Watched(dev, worker, bus, exports, called.stdout.decode().strip())

        async def all_exported():
            return len(found.spans()) == 16

        await until(all_exported)
        yield found


async def test_one_trace_leads_from_the_apps_span_to_the_tool(watched):
    turn, call, run = map(watched.span, ("turn", "call_tool echo", "execute_tool echo"))
    assert {span.trace_id for span in watched.spans()} == {turn.trace_id}
    assert (call.parent_span_id, run.parent_span_id) == (turn.span_id, call.span_id)
    common = {"gen_ai.tool.name": "echo", "gen_ai.conversation.id": "chat-1", "toolbus.call.id": watched.echo_id}
    assert (
        attributes(call).items() >= (common | {"gen_ai.tool.call.id": "call_9", "toolbus.state": "succeeded"}).items()
    )
    assert attributes(run).items() >= (common | {"gen_ai.operation.name": "execute_tool"}).items()


async def test_a_flows_child_lies_under_it(watched):
    names = ("call_tool inspect", "execute_tool inspect", "call_tool weigh", "execute_tool weigh")
    spans = [watched.span(name) for name in names]
    assert [span.parent_span_id for span in spans[1:]] == [span.span_id for span in spans[:-1]]


async def test_a_models_span_has_its_name_settings_and_usage(watched):
    found = {name.removeprefix("gen_ai."): value for name, value in attributes(watched.span("chat small")).items()}
    expected = {"provider.name": "acme", "request.model": "small", "operation.name": "chat", "output.type": "text"}
    expected |= {"request.temperature": 0.5, "request.max_tokens": 64, "usage.input_tokens": 7}
    assert found.items() >= expected.items()
    assert [each.string_value for each in found["response.finish_reasons"].values] == ["tool_call"]


async def test_a_failure_is_a_code_in_its_span_and_no_text(watched):
    kinds = {"call_tool crash": "tool-failed", "execute_tool crash": "raised", "execute_tool decline": "no-stock"}
    for name, kind in (kinds | {"call_tool": "out-of-scope"}).items():
        span = watched.span(name)
        assert (attributes(span)["error.type"], span.status.code) == (kind, span.status.STATUS_CODE_ERROR)
        assert not span.events and not span.status.message


async def test_a_tools_own_log_line_names_its_call_and_trace(watched):
    line = await watched.worker.logged(logger="vault", message="Echoing.")
    assert (line["call_id"], line["trace_id"]) == (watched.echo_id, watched.span("turn").trace_id.hex())
    await watched.dev.logged(event="call.succeeded", call_id=watched.echo_id, level="debug")
    await watched.dev.logged(event="call.failed", tool="crash", code="tool-failed", level="info")


async def test_no_input_or_output_is_in_a_metric_a_trace_or_a_log(watched):
    await watched.dev.logged(event="call.succeeded", tool="text-generation")
    for command in (watched.dev, watched.worker):
        assert SECRET not in json.dumps(command.lines()) + (await get(f"{command.monitor}/metrics")).text
    assert SECRET.encode() not in b"".join(watched.exports)


async def test_outcomes_are_counted_under_bounded_labels(watched):
    metrics = await watched.dev.metrics()
    # The labels come in order of name: code, outcome, tool.
    assert {key[1:]: count for key, count in metrics.items() if key[0] == "toolbus_calls_total" and count}.items() >= {
        ("", "succeeded", "echo"): 1,
        ("invalid-input", "refused", "echo"): 1,
        ("tool-failed", "failed", "crash"): 1,
        ("tool-error", "failed", "decline"): 1,
        ("out-of-scope", "refused", "@none"): 2,
    }.items()
    assert metrics["toolbus_call_duration_seconds_count", "echo"] == 1
    assert metrics["toolbus_model_healthy", "acme/small", "vault"] == metrics["toolbus_worker_copies", "vault"] == 1


async def test_an_autoscaler_sees_a_backlog_come_and_go(watched):
    session = watched.bus.session("s", principal="p", tools=["hold"])
    calls = [await session.submit("hold") for _ in range(3)]

    async def with_depth(depth):
        return metrics if (metrics := await watched.dev.metrics())["toolbus_queue_depth", "hold"] == depth else None

    busy = await until(lambda: with_depth(2))
    assert busy["toolbus_calls_running", "hold"] == busy["toolbus_worker_slots_used", "vault"] == 1
    assert 0 < busy["toolbus_oldest_queued_seconds", "hold"] < 120
    for call in reversed(calls):
        await session.cancel(call.call_id)
    assert (await until(lambda: with_depth(0)))["toolbus_oldest_queued_seconds", "hold"] == 0


async def test_a_worker_whose_tool_blocks_is_alive_though_not_ready(watched):
    session = watched.bus.session("s", principal="p", tools=["block"])
    assert (await get(f"{watched.worker.monitor}/readyz")).status_code == 200
    call = await session.submit("block")
    await watched.worker.logged(message="Blocking.")
    assert [(await get(watched.worker.monitor + path)).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    await session.cancel(call.call_id)
    assert (await session.wait(call.call_id, 60)).ok


async def test_the_link_that_dev_prints_opens_the_console(watched):
    assert "Signed in as <strong>dev</strong>" in (await get(watched.dev.ready_line.split()[-1])).text


async def test_readiness_follows_the_start_and_the_connection_to_nats(testbed, free_tcp_port):
    started = False

    async def answers(code):
        return (await get(f"http://127.0.0.1:{free_tcp_port}/readyz")).status_code == code

    async with serve_monitor(str(free_tcp_port), lambda: started):
        await testbed.connect()
        assert await answers(503)
        started = True
        assert await answers(200)
        testbed.server.process.kill()
        await until(lambda: answers(503))
        await anyio.to_thread.run_sync(testbed.server.process.start)
        await until(lambda: answers(200))


@pytest.mark.parametrize("address", ["nine", "70000", "localhost", ":9464"])
async def test_a_bad_address_for_the_monitor_is_explained(address):
    with pytest.raises(toolbus.ConfigError, match="Write PORT or HOST:PORT"):
        async with serve_monitor(address, lambda: True):
            pass
