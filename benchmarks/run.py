"""Run the benchmarks in rounds, so that the systems take turns, and print medians with their range."""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import uvloop

from benchmarks import peers, scenarios
from benchmarks.million import million

Rounds = dict[str, list[float]]

# Each is taken within a round, so that a change in the machine's speed cancels out. (above, below, factor)
RATIOS = [
    *(("toolbus rate", f"{peer} rate", 1) for peer in peers.PEERS),
    *(("toolbus ms", f"{peer} ms", 1) for peer in ("Restate", "DBOS", "MCP")),
    *(("write rate", f"{peer} rate", 1) for peer in ("Restate", "Taskiq")),
    *(
        (f"toolbus {what} rate", f"{peer} {what} rate", 1)
        for what in ("5 calls", "5 steps", "32 KiB JSON")
        for peer in peers.PEERS
    ),
    ("open-loop p99 ms", "toolbus ms", 1),
    ("step 5,000 ms", "step 5 ms", 1),
    ("write rate", "toolbus rate", 1),
    ("lane rate", "write rate", 1),
    ("replay ms", "toolbus ms", 1),
    *((f"{copies} workers rate", "1 workers rate", copies) for copies in (2, 4, 8)),
    ("1,000,000 stored rate", "10,000 stored rate", 1),
    ("backlog ms", "no backlog ms", 1),
    ("500 tools rate", "1 tools rate", 1),
    ("3 limits rate", "no limits rate", 1),
    *((f"chats {what} {unit}", f"chats plain {unit}", 1) for what in ("call", "turn") for unit in ("ms", "rate")),
    ("3 nodes rate", "1 nodes rate", 1),
    ("artifact put MiB/s", "bare put MiB/s", 1),
    ("artifact get MiB/s", "bare get MiB/s", 1),
]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(rounds: Rounds) -> str:
    rows = dict(rounds)
    for above, below, factor in RATIOS:
        if above in rounds and below in rounds:
            name = f"{above} / {f'{factor} x ' if factor > 1 else ''}{below}"
            rows[name] = [a / (b * factor) for a, b in zip(rounds[above], rounds[below], strict=True)]
    lines = ["| Measure | Median | Range |", "| --- | --- | --- |"]
    for name, values in rows.items():
        low, middle, high = map(_number, (min(values), statistics.median(values), max(values)))
        lines.append(f"| {name} | {middle} | {low} to {high} |")
    return "\n".join(lines)


def plot(rounds: Rounds, path: Path) -> None:
    from matplotlib.figure import Figure

    systems = [name for name in ("toolbus", *peers.PEERS) if f"{name} rate" in rounds]
    systems.sort(key=lambda name: statistics.median(rounds[f"{name} rate"]))
    labels = [f"{name}\n({peers.KEEPS.get(name, 'flushes each call')})" for name in systems]
    colours = ["#1f6feb" if name == "toolbus" else "#9aa4b2" for name in systems]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = {"rate": "Calls a second, 64 callers (more is better)", "ms": "Median ms, one caller (less is better)"}
    for axes, (what, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        values = [rounds[f"{name} {what}"] for name in systems]
        medians = [statistics.median(each) for each in values]
        spread = [[abs(end(each) - statistics.median(each)) for each in values] for end in (min, max)]
        axes.bar_label(axes.barh(labels, medians, xerr=spread, color=colours), map(_number, medians), padding=4)
        axes.set_title(title, fontsize=11)
        axes.margins(x=0.15)
        axes.locator_params(axis="x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parts = [*peers.PEERS, *scenarios.SCENARIOS, "million"]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(parts)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"There is no part {min(unknown)!r}.")
    rounds: Rounds = defaultdict(list)
    chosen = options.parts or parts
    # First, as it reads the memory of this process, which the other parts leave large.
    if "million" in chosen:
        rounds |= uvloop.run(million(options.rounds))
    for number in range(1, options.rounds + 1):
        for part in [each for each in chosen if each != "million"]:
            figures = peers.measure(part) if part in peers.PEERS else uvloop.run(scenarios.SCENARIOS[part]())
            shown = ", ".join(f"{name} {_number(value)}" for name, value in figures.items())
            print(f"Round {number}: {shown}", file=sys.stderr, flush=True)
            for name, value in figures.items():
                rounds[name].append(value)
    print(report(rounds))
    if options.plot:
        plot(rounds, options.plot)


if __name__ == "__main__":
    main()
