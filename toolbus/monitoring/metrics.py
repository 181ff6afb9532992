"""Prometheus metrics. They are read from the executor at each scrape, so a call pays nothing for them.

Labels hold only registered names and fixed words.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import anyio
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from toolbus_actors.client.bus import Bus
from toolbus_actors.runtime.link import open_links
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.limits import LimitInfo
from toolbus_contracts.queries import LATENCY_BANDS, Status, Tally, ToolInfo

_PATIENCE = 3
# Each is the end of one of the bus's bands, which are too many for a metric.
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, float("inf"))
_BANDS = {floatToGoString(limit): bisect.bisect_left(LATENCY_BANDS, limit) for limit in _BUCKETS}  # type: ignore[no-untyped-call]


class _Reading(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


async def exposition(ready: bool, bus: Bus | None) -> str:
    metrics: list[Metric] = [GaugeMetricFamily("toolbus_ready", "Whether this process is ready.", ready)]
    if bus is not None:
        answered = False
        with anyio.move_on_after(_PATIENCE), suppress(BusUnavailable):
            metrics += await _of_the_bus(bus)
            answered = True
        metrics.append(GaugeMetricFamily("toolbus_bus_up", "Whether a router and an executor answered.", answered))
    registry = CollectorRegistry()
    registry.register(_Reading(metrics))
    ProcessCollector(registry=registry)
    return generate_latest(registry).decode()


async def _of_the_bus(bus: Bus) -> list[Metric]:
    """Only the leader reports the bus, so that a sum over all executors counts nothing twice."""
    status = await bus.status()
    leads = any(link.id == status.executor for link in list(open_links))
    metrics: list[Metric] = [GaugeMetricFamily("toolbus_executor_leading", "Whether this executor leads.", leads)]
    if leads:
        tools, totals = await bus.tools(), await bus.totals()
        metrics += [*_calls(tools, totals), *_queues(status, tools, totals), *_workers(status, tools), *_store(status)]
        health = {(each.envelope.name, each.worker): each.healthy for each in await bus.models()}
        metrics.append(_gauge("model_healthy", "0 while a model cools down after a failure.", "model worker", health))
        # The first look at very many counts is slow. It goes on in the executor, and a later scrape gets its result.
        with anyio.move_on_after(_PATIENCE / 2):
            metrics += _limits(await bus.limits())
    return metrics


def _gauge(name: str, text: str, labels: str, samples: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"toolbus_{name}", text, labels=labels.split())
    for values, value in samples.items():
        gauge.add_metric(values, value)
    return gauge


def _calls(tools: list[ToolInfo], totals: dict[str, Tally]) -> Iterator[Metric]:
    # Zeros from the start, since rate() cannot see the first step of a series that was absent before.
    counts = {(tool.spec.name, "succeeded", ""): 0 for tool in tools}
    counts |= {(name, each.outcome, each.code): each.count for name, tally in totals.items() for each in tally.outcomes}
    ended = CounterMetricFamily("toolbus_calls", "Outcomes and refusals.", labels=["tool", "outcome", "code"])
    for labels, count in counts.items():
        ended.add_metric(labels, count)
    yield ended
    latency = HistogramMetricFamily(
        "toolbus_call_duration_seconds", "From joining the queue to the outcome.", labels=["tool"]
    )
    for name, tally in totals.items():
        if any(tally.latencies):
            up_to = list(itertools.accumulate(tally.latencies))
            buckets = [(label, up_to[band]) for label, band in _BANDS.items()]
            latency.add_metric([name], buckets, tally.seconds)
    yield latency


def _queues(status: Status, tools: list[ToolInfo], ever_called: Iterable[str]) -> Iterator[Metric]:
    # An autoscaler must read 0 for an empty queue, not a missing series.
    names = [*(tool.spec.name for tool in tools), *ever_called]
    empty: dict[tuple[str, ...], float] = {(name,): 0 for name in names if not name.startswith("@")}
    for name, text, value in (
        ("queue_depth", "Calls that wait for a worker or their lane.", lambda queue: queue.queued),
        ("calls_running", "Calls that are running.", lambda queue: queue.running),
        ("calls_awaiting_approval", "Calls that wait for an approver.", lambda queue: queue.parked),
        ("flows_waiting", "Flows that wait for a call, a signal or a timer.", lambda queue: queue.waiting),
        ("flows_paused", "Flows that wait for a fix or an operator.", lambda queue: queue.paused),
        (
            "oldest_queued_seconds",
            "How long the oldest queued call has waited.",
            lambda queue: max(0, status.at - (queue.oldest or status.at)),
        ),
    ):
        yield _gauge(name, text, "tool", empty | {(queue.tool,): value(queue) for queue in status.queues})
    yield GaugeMetricFamily("toolbus_calls_unknown", "Calls that wait for an operator.", status.unknown_calls)


def _workers(status: Status, tools: list[ToolInfo]) -> Iterator[Metric]:
    # A capability has several workers, or none.
    owners = {(tool.spec.name, worker): 1 for tool in tools for worker in tool.worker.split(",") if worker}
    yield _gauge("tool_info", "Which worker serves a tool.", "tool worker", owners)
    names = {worker for _, worker in owners} | {each.worker for each in status.workers}
    copies = {name: [each for each in status.workers if each.worker == name] for name in sorted(names)}
    for name, text, value in (
        ("worker_copies", "Copies that take work.", lambda copy: not copy.draining),
        (
            "worker_slots",
            "Calls that those copies can run at once.",
            lambda copy: copy.concurrency * (not copy.draining),
        ),
        ("worker_slots_used", "Calls that all copies are running.", lambda copy: copy.running),
    ):
        yield _gauge(name, text, "worker", {(worker,): sum(map(value, found)) for worker, found in copies.items()})
    set_aside: dict[tuple[str, ...], float] = {(each.worker, each.handler): each.set_aside for each in status.handlers}
    yield _gauge("events_set_aside", "Events that a handler has failed on for good.", "worker handler", set_aside)


def _limits(limits: list[LimitInfo]) -> Iterator[Metric]:
    # Values of `per` are people's names, and without number, so they are no labels.
    sums = {(each.name,): each for each in limits if each.max is not None}
    places = {(each.name,): each.concurrent for each in limits if each.concurrent}
    used = {name: float(max((count.used for count in each.counts), default=0)) for name, each in sums.items()}
    maxima = {name: float(each.max or 0) for name, each in sums.items()}
    running, waiting = ({(each.name,): getattr(each, what) for each in limits} for what in ("running", "waiting"))
    yield _gauge("limit_max", "What a limit allows within its window.", "limit", maxima)
    yield _gauge("limit_used", "What its fullest count has taken.", "limit", used)
    yield _gauge("limit_concurrent", "Calls that it lets run at once.", "limit", places)
    yield _gauge("limit_running", "Calls that are running under it.", "limit", running)
    yield _gauge("limit_waiting", "Queued calls that it can hold back.", "limit", waiting)
    stopped = CounterMetricFamily("toolbus_limit_exceeded", "Calls that did not fit.", labels=["limit", "action"])
    for each in sums.values():
        stopped.add_metric([each.name, "deny"], each.denied)
        stopped.add_metric([each.name, "ask"], each.parked)
    yield stopped


def _store(status: Status) -> Iterator[Metric]:
    yield GaugeMetricFamily("toolbus_store_used_bytes", "The size of the journal.", status.store_used_bytes)
    yield GaugeMetricFamily("toolbus_store_limit_bytes", "The most that it may hold.", status.store_limit_bytes)
    yield GaugeMetricFamily("toolbus_accepting", "Whether there is room for new calls.", status.accepting)
