"""The numbers behind the plots of rate, errors and latency. Each plot is drawn in a box of 100 by 100."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from toolbus_contracts.queries import LATENCY_BANDS, Activity, Tally

_ERRORS = {"failed": ("failed",), "unknown": ("unknown",), "denied": ("denied", "cancelled"), "refused": ("refused",)}
_PERCENTILES = {"p99": 0.99, "p95": 0.95, "p50": 0.5}


class Bar(NamedTuple):
    series: str
    x: float
    y: float
    width: float
    height: float


class Line(NamedTuple):
    series: str
    path: str


class Plot(NamedTuple):
    top: float
    bars: Sequence[Bar]
    lines: Sequence[Line]
    # For each step, the value of each series.
    values: Sequence[dict[str, float]]


def percentile(latencies: Sequence[int], share: float) -> float | None:
    """Estimated as if the calls in a band were spread evenly over it. Past the last band, that band's end."""
    wanted, lower = sum(latencies) * share, 0.0
    if not wanted:
        return None
    for count, upper in zip(latencies, LATENCY_BANDS, strict=False):
        if count >= wanted:
            return lower + (upper - lower) * wanted / count
        wanted, lower = wanted - count, upper
    return lower


def _count(tally: Tally, outcomes: Collection[str] | None = None) -> int:
    return sum(each.count for each in tally.outcomes if outcomes is None or each.outcome in outcomes)


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 4, 6, 8, 10) if unit * factor >= value)


def _stacked(values: list[dict[str, float]], least: float) -> Plot:
    top, width = _round_up(max(least, *(sum(step.values()) for step in values))), 100 / len(values)
    bars = []
    for number, step in enumerate(values):
        y = 100.0
        for series, value in step.items():
            if value:
                # A single call must not vanish beside thousands.
                height = max(100 * value / top, 1)
                y -= height
                bars.append(Bar(series, *(round(each, 2) for each in (number * width, y, width * 0.8, height))))
    return Plot(top, bars, (), values)


def _lines(values: list[dict[str, float]]) -> Plot:
    top, width = _round_up(max([0.002, *(value for step in values for value in step.values())])), 100 / len(values)

    def path(series: str) -> str:
        # A gap breaks the line, and `h0` makes a dot of a point that stands alone.
        return "".join(
            f"{'L' if number and values[number - 1] else 'M'}{(number + 0.4) * width:.2f} "
            f"{100 - 100 * step[series] / top:.2f}h0"
            for number, step in enumerate(values)
            if step
        )

    return Plot(top, (), [Line(series, path(series)) for series in _PERCENTILES], values)


class Plots:
    def __init__(self, activity: Activity) -> None:
        tallies = activity.tallies
        self.start, self.step = activity.start, activity.step
        self.end = activity.start + activity.step * len(tallies)
        self.calls = sum(map(_count, tallies))
        self.error_counts = {name: sum(_count(each, kinds) for each in tallies) for name, kinds in _ERRORS.items()}
        self.percentiles = _percentiles([sum(band) for band in zip(*(each.latencies for each in tallies), strict=True)])

        def each_step(measure: Callable[[Tally], dict[str, float]]) -> list[dict[str, float]]:
            return list(map(measure, tallies))

        self.rate = _stacked(each_step(lambda tally: {"calls": _count(tally) * 60 / self.step}), 120 / self.step)
        self.errors = _stacked(each_step(lambda tally: {name: _count(tally, of) for name, of in _ERRORS.items()}), 2)
        self.latency = _lines(each_step(lambda tally: _percentiles(tally.latencies)))


def _percentiles(latencies: Sequence[int]) -> dict[str, float]:
    found = {name: percentile(latencies, share) for name, share in _PERCENTILES.items()}
    return {name: value for name, value in found.items() if value is not None}
