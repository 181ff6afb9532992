"""Reading a turn from the bus, and following it. Any copy of the bridge can, whichever runs the turn."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import anyio
import msgspec
from msgspec.structs import replace

from toolbus.adapters.vercel.drafts import Draft, Piece
from toolbus.adapters.vercel.history import Tracked
from toolbus.adapters.vercel.model import Asked, Step, Words
from toolbus.adapters.vercel.stored import StoredCall, StoredResponse, StoredStep, TurnInput, load, session_of
from toolbus_actors.client.event import Event
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import parsed_input
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_bridge.chat import Chat, failed
from toolbus_bridge.errors import CODES, BridgeError
from toolbus_bridge.messages import UNFINISHED, Call
from toolbus_contracts.artifacts import ArtifactNotFound
from toolbus_contracts.errors import CallNotFound, RequestRejected, failure
from toolbus_contracts.queries import CallSummary
from toolbus_contracts.subjects import chat_tools

# The signal that has a turn look at its parked calls again.
WAKE = "answered"
_MAX_TURNS = 100
_MAX_CHILDREN = 10_000


@dataclass
class StepView:
    stored: StoredStep
    response: StoredResponse
    calls: list[Tracked] = field(default_factory=list)

    @property
    def words(self) -> list[Words]:
        return self.response.words

    def for_model(self) -> Step:
        words, calls = iter(self.words), iter(self.calls)
        return [next(calls).exchange if is_call else next(words) for is_call in self.response.order]


@dataclass
class TurnView:
    """A run of a turn, as it stood at one moment. `steps` are the whole ones, from number `input.first` on."""

    run: Result
    input: TurnInput
    steps: list[StepView]
    # The call in which the model is writing the next step.
    writing: str | None

    @property
    def calls(self) -> list[Call]:
        return [tracked.call for step in self.steps for tracked in step.calls]

    @property
    def asks_the_user(self) -> bool:
        """Nothing more happens until the user answers."""
        calls = [tracked.call for step in self.steps[-1:] for tracked in step.calls]
        at_work = any(call.state in ("queued", "running") for call in calls)
        return not (self.run.finished or self.writing or at_work) and any(call.asks_the_user for call in calls)

    @property
    def final(self) -> bool:
        return self.run.finished and all(call.final for call in self.calls)

    @property
    def error(self) -> BridgeError | None:
        if self.run.error is None or self.run.state == "cancelled":
            return None
        if self.run.error.code in ("rate-limited", "call-not-found"):
            return BridgeError(self.run.error.code, self.run.error.message)
        return BridgeError(self.run.error.code if self.run.error.code in CODES else "internal-error")


async def list_runs(chat: Chat, turn: str | None = None, limit: int = _MAX_TURNS) -> list[CallSummary]:
    """The latest runs of a chat's turns, or of one turn, newest first."""
    tool = chat_tools(chat.services.name)[0]
    found = await chat.services.bus.calls(principal=chat.principal, session=chat.id, tool=tool, limit=limit)
    return [run for run in found if not run.refused and turn in (None, run.key.partition("/")[0])]


async def wake(chat: Chat, run: str, key: str | None = None) -> None:
    with suppress(RequestRejected):
        await session_of(chat).signal(run, WAKE, key=key)


@dataclass
class _Unchanging:
    input: TurnInput | None = None
    outputs: dict[str, Any] = field(default_factory=dict)


# A run, its tools and the streams that follow it read it at the same time. A stream checks its access first.
_unchanging: WeakValueDictionary[str, _Unchanging] = WeakValueDictionary()


@contextmanager
def _still_kept() -> Iterator[None]:
    try:
        yield
    except (CallNotFound, ArtifactNotFound):
        raise BridgeError("call-not-found", "This chat has no such turn.") from None


class RunReader:
    """Reads one run. What cannot change is read once. Raises BridgeError if it is gone, as after an erasure."""

    def __init__(self, chat: Chat, run: str, input: TurnInput | None = None) -> None:
        self.chat, self.run = chat, run
        self._session = session_of(chat)
        self._known = _unchanging.setdefault(run, _Unchanging())
        self._known.input = self._known.input or input
        self._question: dict[str, Any] | None = None
        self._final: dict[str, Call] = {}
        # The tool and the state of each child, oldest first. A list is slow to get, so events keep this up to date.
        self._children: dict[str, tuple[str, str]] | None = None
        self._heard: list[Event] = []
        self._has_all_children = False

    def hear(self, event: Event) -> None:
        """Whoever reads more than once passes on each event of the run and of its children."""
        self._heard.append(event)

    async def read(self) -> TurnView:
        turn_tool, step_tool, _, calls_tool = chat_tools(self.chat.services.name)
        with _still_kept():
            # The run comes first, so that the steps and calls of one that has ended are read as they ended.
            run = await self._session.wait(self.run, 0)
            if (run.tool, run.session) != (turn_tool, self.chat.id):
                raise CallNotFound("It is not a turn of this chat.")
        input = await self.input()
        stored, writing = list(input.kept), None
        for call_id, (tool, state) in (await self._children_of(run)).items():
            if state != "succeeded":
                writing = call_id if tool == step_tool and state in UNFINISHED else None
            elif tool == step_tool:
                stored.append(StoredStep(call_id))
            elif tool == calls_tool:
                stored[-1] = StoredStep(stored[-1].response, call_id)
        return TurnView(run, input, [await self.step(each) for each in stored], writing)

    async def _children_of(self, run: Result) -> dict[str, tuple[str, str]]:
        self._has_all_children |= any(event.call_id == self.run and _ends(event) for event in self._heard)
        # The run's end may have been read before the events that lead up to it have come.
        if self._children is None or (run.finished and not self._has_all_children):
            listed = await self.chat.services.bus.calls(parent=self.run, limit=_MAX_CHILDREN)
            self._children = {child.call_id: (child.tool, child.state) for child in reversed(listed)}
            self._has_all_children |= run.finished
        for event in self._heard:
            # The list may be newer than the event.
            if event.parent == self.run and (_ends(event) or event.call_id not in self._children):
                self._children[event.call_id] = event.tool, event.type.removeprefix("call.")
        self._heard.clear()
        return self._children

    async def input(self) -> TurnInput:
        if self._known.input is None:
            with _still_kept():
                self._known.input = msgspec.convert((await self._session.input(self.run))["request"], TurnInput)
        return self._known.input

    async def question(self, view: TurnView) -> dict[str, Any]:
        try:
            self._question = self._question or await load(self.chat, view.input.question)
        except ArtifactNotFound:
            raise BridgeError("call-not-found", "This turn is no longer kept.") from None
        return self._question

    async def step(self, stored: StoredStep) -> StepView:
        response = await self._output(stored.response, StoredResponse)
        if stored.calls is None:
            return StepView(stored, response)
        made = await self._output(stored.calls, list[StoredCall])
        return StepView(
            stored, response, [await self._tracked(*pair) for pair in zip(response.asked, made, strict=True)]
        )

    async def _output(self, call_id: str, shape: Any) -> Any:
        if call_id not in self._known.outputs:
            input = await self.input()
            with _still_kept():
                if any(call_id in (step.response, step.calls) for step in input.kept):
                    self._known.outputs |= await load(self.chat, input.outputs)
                else:
                    self.keep(await self._session.wait(call_id, 0))
        return msgspec.convert(self._known.outputs[call_id], shape)

    async def outputs_of(self, steps: list[StepView]) -> dict[str, Any]:
        """All that another run needs to read these steps when this one has been pruned."""
        outputs: dict[str, Any] = {step.stored.response: step.response for step in steps}
        for step in steps:
            if step.stored.calls:
                made = await self._output(step.stored.calls, list[StoredCall])
                outputs[step.stored.calls] = [
                    replace(each, ended=replace(tracked.call, output=None)) if tracked.call.final else each
                    for each, tracked in zip(made, step.calls, strict=True)
                ]
        return outputs

    def keep(self, child: Result) -> None:
        """Spare this copy's other readers the read of a child that has succeeded."""
        self._known.outputs[child.call_id] = child.output

    async def _tracked(self, asked: Asked, made: StoredCall) -> Tracked:
        call = made.ended or self._final.get(made.id) or await self.chat.find(made.id) or gone(made.id, asked)
        if call.final:
            self._final[made.id] = call
        return Tracked.of(call, parsed_input(made.input or asked.call.input), asked.provider)


def _ends(event: Event) -> bool:
    return event.type.removeprefix("call.") not in UNFINISHED


def gone(call_id: str, asked: Asked) -> Call:
    """A call that was pruned, or whose tool has left the catalog."""
    unknown = Call(id=call_id, name=asked.call.name, order=0, state="failed", for_model=None)
    return failed(unknown, failure("result-gone"))


class Follower:
    """Shows a run at each change. Its owner listens to the chat's events, and gives each to `hear`."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._stale = True
        # Some other call of the chat has changed. It may be one of the turn's calls, or a child of one.
        self._calls_stale = False
        self._changed = Signal()

    def hear(self, event: Event) -> None:
        turn, step, _, calls = chat_tools(self._reader.chat.services.name)
        if self._reader.run in (event.call_id, event.parent):
            self._reader.hear(event)
            changes_nothing = {"call.queued": (turn, step, calls), "call.running": (turn, calls)}
            if event.tool in changes_nothing.get(event.type, ()):
                return
            self._stale = True
        else:
            self._calls_stale = True
        self._changed.set()

    async def follow(self, show: Callable[[TurnView, Draft | None], Awaitable[bool]]) -> None:
        """Until `show` returns true."""
        draft: Draft | None = None
        listening = anyio.CancelScope()
        async with task_group() as tasks:
            while True:
                if self._stale:
                    self._stale = self._calls_stale = False
                    view = await self._reader.read()
                    await self._wake_if_answered(view)
                if view.writing != (draft and draft.call_id):
                    listening.cancel()
                    if draft := Draft(view.writing) if view.writing else None:
                        tasks.start_soon(self._listen, draft, listening := anyio.CancelScope())
                if await show(view, draft):
                    tasks.cancel_scope.cancel()
                    return
                await self._changed.wait()
                self._stale |= self._calls_stale and not all(call.final for call in view.calls)

    async def _listen(self, draft: Draft, scope: anyio.CancelScope) -> None:
        with scope:
            async for event in self._reader.chat.services.bus.events(call_id=draft.call_id, types=["call.progress"]):
                draft.add(msgspec.convert(event.data, Piece))
                self._changed.set()

    async def _wake_if_answered(self, view: TurnView) -> None:
        """The answer may have come from elsewhere, such as the console. The turn would only notice at its next look."""
        for wait in view.run.waiting_for:
            if wait.kind == "signal" and not any(call.asks_the_user for call in view.calls):
                await wake(self._reader.chat, view.run.call_id, wait.wait_id)
