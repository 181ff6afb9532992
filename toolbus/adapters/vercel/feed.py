"""A chat's turns as whole messages, for pages that keep no transcript of their own."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from toolbus.adapters.vercel.drafts import Draft
from toolbus.adapters.vercel.history import Tracked
from toolbus.adapters.vercel.reading import Follower, RunReader, TurnView, list_runs
from toolbus.adapters.vercel.stream import call_metadata, has_result, reply_id, result_of, words_metadata
from toolbus_actors.client.event import Event
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Problem, TurnState
from toolbus_bridge.streams import Emit
from toolbus_contracts.subjects import chat_tools


async def state_of(reader: RunReader, view: TurnView, draft: Draft | None = None) -> TurnState:
    chat, error = reader.chat, view.error
    parts: list[dict[str, Any]] = []
    for step in view.steps:
        parts += [{"type": "step-start"}] if step.words or step.calls else []
        parts += [{"type": w.kind, "text": w.text, "state": "done", **words_metadata(chat, w)} for w in step.words]
        parts += [_tool_part(chat, view, tracked) for tracked in step.calls]
    state = TurnState(
        run=reader.run,
        turn=view.input.turn,
        state="awaiting-approval" if view.asks_the_user else "running",
        question=await reader.question(view),
        reply={"id": reply_id(view.input.turn), "role": "assistant", "parts": parts},
        calls=[replace(call, output=None) for call in view.calls],
        error=Problem(code=error.code, message=error.message) if error else None,
        draft=f"{draft.call_id}/{draft.attempt}" if draft and draft.attempt else view.writing or "",
        final=view.final,
    )
    if not view.run.finished:
        return state
    return replace(state, state="failed" if error else "finished" if view.run.ok else "stopped")


def _tool_part(chat: Chat, view: TurnView, tracked: Tracked) -> dict[str, Any]:
    part = {
        "type": "dynamic-tool",
        "state": "input-available",
        "toolCallId": tracked.call.id,
        "toolName": tracked.exchange.name,
        "input": tracked.exchange.input,
        "callProviderMetadata": call_metadata(chat, tracked),
    }
    if has_result(view, tracked):
        state, result, metadata = result_of(chat, tracked)
        return part | {"state": state, "resultProviderMetadata": metadata, **result}
    if tracked.call.asks_the_user:
        return part | {"state": "approval-requested", "approval": {"id": tracked.call.id}}
    return part


class TurnFeed:
    """Tells one event stream of the turns that its page lacks, and then of each change."""

    def __init__(self, chat: Chat, known: Sequence[str]) -> None:
        self._chat, self._known = chat, known
        self._turn_tool = chat_tools(chat.services.name)[0]
        self._followers: dict[str, Follower] = {}
        self._seen: set[str] = set()
        self._unreadable: set[str] = set()
        self._new_run = Signal()

    def hear(self, event: Event) -> None:
        if event.tool == self._turn_tool and event.call_id not in self._seen:
            self._new_run.set()
        for follower in self._followers.values():
            follower.hear(event)

    async def run(self, emit: Emit) -> None:
        async with task_group() as tasks:
            while True:
                runs = [run.call_id for run in reversed(await list_runs(self._chat))]
                runs = [run for run in runs if run not in self._unreadable]
                if not self._seen and self._known[0] in runs:
                    self._seen = set(runs[: runs.index(self._known[0]) + 1]) - set(self._known[1:])
                await emit(runs, event="runs")
                for run in runs:
                    if run not in self._seen:
                        self._seen.add(run)
                        tasks.start_soon(self._follow, run, emit)
                await self._new_run.wait()

    async def _follow(self, run: str, emit: Emit) -> None:
        reader = RunReader(self._chat, run)
        last: TurnState | None = None
        shown: tuple[TurnView, int] | None = None
        sent: dict[int, int] = {}

        async def show(view: TurnView, draft: Draft | None) -> bool:
            nonlocal last, shown
            attempt, words = (draft.attempt, list(draft.words)) if draft else (0, [])
            if shown is None or shown[0] is not view or shown[1] != attempt:
                shown, state = (view, attempt), await state_of(reader, view, draft)
                if last is None or state.draft != last.draft:
                    sent.clear()
                if state != last:
                    await emit(last := state, event="turn")
            for place, part in enumerate(words):
                if place not in sent or sent[place] < len(part.text):
                    text, sent[place] = part.text[sent.get(place, 0) :], len(part.text)
                    await emit({"run": run, "place": place, "kind": part.kind, "text": text}, event="words")
            return view.final

        self._followers[run] = follower = Follower(reader)
        try:
            with suppress(BridgeError):
                return await follower.follow(show)
            # It was erased, or a part of it was pruned. The page must not wait for it.
            self._unreadable.add(run)
            self._new_run.set()
        finally:
            del self._followers[run]
