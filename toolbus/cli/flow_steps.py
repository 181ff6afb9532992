"""Printing a flow's steps, and why it is paused."""

from collections.abc import Iterator

from toolbus.cli.tables import local_time
from toolbus.cli.terminal import as_json, one_line
from toolbus.flow_tree import Pause, StepNode

_LONGEST_NAME = 60


def print_steps(steps: list[StepNode]) -> None:
    rows = list(_rows(steps, ""))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    print("steps" if rows else "no steps yet")
    for name, state, rest in rows:
        print(f"{name:<{widths[0]}}  {state:<{widths[1]}}  {rest}".rstrip())
    print()


def _rows(steps: list[StepNode], indent: str) -> Iterator[tuple[str, str, str]]:
    for node in steps:
        last = node is steps[-1]
        name = one_line(node.name)[:_LONGEST_NAME]
        label = name if node.kind == "call" else f"{node.kind} {name}".rstrip()
        state = f"{node.state}: {one_line(node.code)}" if node.code else node.state
        yield f"{indent}{'└─' if last else '├─'} {label}", state, "  ".join(_details(node))
        yield from _rows(node.steps, indent + ("   " if last else "│  "))


def _details(node: StepNode) -> Iterator[str]:
    yield local_time(node.began)
    if node.call_id:
        yield node.call_id
    if node.begun and node.ended is not None:
        yield f"{node.ended - node.began:,.3f} s"
    elif node.begun:
        yield from [f"until {local_time(node.begun.until)}"] if node.begun.until else []
        yield from [one_line(node.begun.prompt)] if node.begun.prompt else []


def print_pause(pause: Pause) -> None:
    record = pause.record
    print(f"pause {pause.number}: {record.error.code}: {record.error.message}")
    for node, input in pause.recorded:
        print(f"  on record  {one_line(node.name)} {as_json(input)}  ({node.call_id})")
    if more := len(record.missing) - len(pause.recorded):
        print(f"             and {more:,} more")
    for call in record.wanted:
        print(f"  now asks   {one_line(call.tool)} {one_line(call.input)}")
    print()
