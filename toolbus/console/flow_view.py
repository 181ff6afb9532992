"""What a flow's page shows: its steps on a time line, what it waits for, and why it is paused."""

from collections.abc import Iterator
from dataclasses import dataclass

from toolbus.console.conversation import MAX_TURNS, TEXT, Conversation
from toolbus.console.difference import Difference
from toolbus.console.story import read_stories
from toolbus.flow_tree import Pause, StepNode, read_pause, read_tree
from toolbus_actors.client.bus import Bus, History
from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.inputs import InputProblem, canonical, parse_json

STEPS_ON_A_PAGE = 100
# Of a flow below. Its own page has them all.
INNER_STEPS = 20
# The part of the time line that lies after the latest event, for steps that go on.
_OPEN_END = 12
_THINNEST_BAR = 1.2


class TimeLine:
    """From a flow's start to its latest event, as 0 to 100. Ending at "now" would keep the page moving."""

    def __init__(self, history: History, steps: list[StepNode]) -> None:
        self.start = history.call.created_at
        self.end = history.call.finished_at or max([self.start, *(each.ended or each.began for each in _all(steps))])
        self._width = 100 - (_THINNEST_BAR if history.call.finished_at else _OPEN_END)

    def bar(self, node: StepNode) -> tuple[float, float]:
        """Where a step's bar starts, and its width."""
        left, right = self._place(node.began), 100 if node.ended is None else self._place(node.ended)
        return round(left, 2), round(max(right - left, _THINNEST_BAR), 2)

    def _place(self, at: float) -> float:
        return self._width * min(max((at - self.start) / max(self.end - self.start, 0.001), 0), 1)


def _all(steps: list[StepNode]) -> Iterator[StepNode]:
    for node in steps:
        yield node
        yield from _all(node.steps)


@dataclass
class FlowView:
    """`steps` is one page of the `count` steps, from number `first` on."""

    steps: list[StepNode]
    first: int
    count: int
    time_line: TimeLine
    waits: list[WaitingFor]
    pause: Pause | None
    conversation: Conversation

    @property
    def difference(self) -> Difference | None:
        """For a paused flow, between the first recorded write and what the code now sends to the same tool."""
        if not (self.pause and self.pause.recorded):
            return None
        node, input = self.pause.recorded[0]
        wanted = next((each.input for each in self.pause.record.wanted if each.tool == node.name), "")
        try:
            return Difference(canonical(input), canonical(parse_json(wanted.encode(), 100)))
        except InputProblem:
            # There is none, or only its start was kept.
            return None


async def read_flow(bus: Bus, history: History, first: int | None) -> FlowView:
    """Without `first`, it has the latest steps."""
    steps = await read_tree(bus, history)
    first = max(len(steps) - STEPS_ON_A_PAGE, 0) if first is None else first
    waits = (await bus.wait(history.call.call_id, 0)).waiting_for if history.call.state == "waiting" else []
    asked = [node.call_id for node in steps if node.kind == "call" and node.name == TEXT and node.call_id]
    conversation = Conversation(await read_stories(bus, asked[-MAX_TURNS:]), partial=len(asked) > MAX_TURNS)
    shown, pause = steps[first : first + STEPS_ON_A_PAGE], await read_pause(bus, history, steps)
    return FlowView(shown, first, len(steps), TimeLine(history, steps), waits, pause, conversation)
