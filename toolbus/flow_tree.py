"""A flow's history as a tree of its steps, for the command line and the console."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolbus_actors.client.bus import Bus, History
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.lifecycle.records import Accepted, Interrupted, Paused, StepBegun, StepDropped, StepEnded
from toolbus_contracts.queries import CallSummary
from toolbus_contracts.steps import RAISED, StepKind, describe

# Each flow below costs a request or two. Past this many, they are shown without their steps.
_MAX_OPENED_FLOWS = 100
_SHOWN_WRITES = 10


@dataclass
class StepNode:
    """`state` is a child call's, or else `waiting`, `done`, `failed`, `timed out`, `dropped` or `cancelled`."""

    step: str
    kind: StepKind
    name: str
    state: str
    began: float
    ended: float | None = None
    call_id: str | None = None
    code: str | None = None
    begun: StepBegun | None = None
    result: StepEnded | None = None
    steps: list["StepNode"] = field(default_factory=list)


class Pause(NamedTuple):
    """Why a flow is paused. `recorded` has the first writes that its code did not ask for again, with their inputs."""

    record: Paused
    # Which of the flow's pauses this is, counted from 1.
    number: int
    recorded: list[tuple[StepNode, Any]]


def is_flow(history: History) -> bool:
    return isinstance(first := history.records[0], Accepted) and first.flow


async def read_tree(bus: Bus, history: History) -> list[StepNode]:
    """The flow's steps in the order in which they began, with those of the flows that it called below them."""
    flows = {info.spec.name for info in await bus.tools() if info.spec.calls is not None}
    top = await _steps_of(bus, history)
    unopened = [node for node in top if node.kind == "call" and node.name in flows]
    for number, node in enumerate(unopened):
        if number < _MAX_OPENED_FLOWS and node.begun and node.call_id:
            with suppress(CallNotFound):
                node.steps = await _steps_of(bus, await bus.history(node.call_id))
                unopened += [each for each in node.steps if each.kind == "call" and each.name in flows]
    return top


def pauses_of(history: History) -> list[Paused]:
    """An operator names one by its place here, counted from 1."""
    return [each for each in history.records if isinstance(each, Paused)]


async def read_pause(bus: Bus, history: History, steps: list[StepNode]) -> Pause | None:
    if history.call.state != "paused":
        return None
    pauses = pauses_of(history)
    pause = Pause(pauses[-1], len(pauses), [])
    for node in steps:
        if node.call_id and node.step in pause.record.missing[:_SHOWN_WRITES]:
            # One that the flow met through a business id may have been pruned.
            with suppress(CallNotFound):
                pause.recorded.append((node, await bus.input(node.call_id)))
    return pause


async def _steps_of(bus: Bus, history: History) -> list[StepNode]:
    children = {each.call_id: each for each in await bus.calls(parent=history.call.call_id, limit=len(history.records))}
    nodes: dict[str, StepNode] = {}
    for record in history.records:
        if isinstance(record, StepBegun):
            node = nodes[record.step] = StepNode(record.step, *describe(record.step), "waiting", record.at)
            node.begun, node.call_id = record, record.child
            _show_child(node, children.get(record.child or ""))
        elif isinstance(record, StepEnded):
            _end(nodes.setdefault(record.step, StepNode(record.step, *describe(record.step), "", record.at)), record)
        elif isinstance(record, StepDropped) and record.step in nodes and nodes[record.step].kind != "call":
            nodes[record.step].state, nodes[record.step].ended = "dropped", record.at
        elif isinstance(record, Interrupted):
            _stop_waiting(nodes, "cancelled", record.at)
    if history.call.finished_at:
        _stop_waiting(nodes, "dropped", history.call.finished_at)
    return list(nodes.values())


def _show_child(node: StepNode, child: CallSummary | None) -> None:
    if child:
        node.state, node.code = child.state, child.code


def _end(node: StepNode, record: StepEnded) -> None:
    node.ended, node.result = record.at, record
    if result := record.result:
        node.state, node.call_id, node.code = result.state, result.call_id, result.error.code if result.error else None
    elif record.child:
        node.state = "succeeded"
    elif record.value_type == RAISED:
        node.state = "failed"
    else:
        node.state = "timed out" if node.kind == "wait" and record.signal is None else "done"


def _stop_waiting(nodes: dict[str, StepNode], state: str, at: float) -> None:
    for node in nodes.values():
        if node.ended is None:
            node.state, node.ended = state, at
