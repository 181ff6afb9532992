"""A chat endpoint for the Vercel AI SDK's `useChat`: `Bridge(catalog, chat=VercelChat(model))`.

A request only starts a turn, or answers its approvals, and then follows it. `running.py` runs the turn on the bus,
`reading.py` reads it from there, and `stream.py` and `feed.py` tell pages.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import msgspec
from msgspec.structs import replace

from toolbus.adapters.vercel.feed import TurnFeed, state_of
from toolbus.adapters.vercel.history import OpenPart, PostedReply, Reader, question_of, same_json
from toolbus.adapters.vercel.model import Asked, ChatModel, Exchange, Prompt, Question, Response, Say, Words
from toolbus.adapters.vercel.reading import Follower, RunReader, list_runs, wake
from toolbus.adapters.vercel.running import TurnRunner, refusal_of
from toolbus.adapters.vercel.stored import TurnInput, discard, session_of, store, store_files
from toolbus.adapters.vercel.stream import HEADERS, Writer
from toolbus_actors.runtime.tasks import task_group
from toolbus_actors.worker.context import Context
from toolbus_actors.worker.worker import Worker
from toolbus_bridge.chat import EVENTS, Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import ChatRequest, Received, TurnState, UIMessage
from toolbus_bridge.streams import RUN_HEADER, TURN_HEADER, Emit, EventStream
from toolbus_bridge.turn import Turn
from toolbus_contracts.errors import BusUnavailable, ConfigError
from toolbus_contracts.inputs import to_json
from toolbus_contracts.subjects import chat_tools

if TYPE_CHECKING:
    from pydantic_ai.models import Model

__all__ = ["Asked", "ChatModel", "Exchange", "Prompt", "Question", "Response", "Say", "VercelChat", "Words"]

# A turn that is posted again is looked for among this many.
_RECENT_RUNS = 1000
_STOP_PATIENCE = 5


class VercelChat:
    """Runs a bridge's chats, and answers `useChat`.

    Args:
        model: A pydantic-ai model, its name, or a ChatModel.
        instructions: The system text, or a function of the chat that gives it.
        model_settings: For a pydantic-ai model.
        max_steps: The most responses of the model in one turn.
        max_messages: The model sees this many of a chat's last messages.
        step_timeout: Seconds for one response of the model.
    """

    def __init__(
        self,
        model: "Model | str | ChatModel",
        *,
        instructions: str | Callable[[Chat], str] | None = None,
        model_settings: Mapping[str, Any] | None = None,
        max_steps: int = 20,
        max_messages: int = 200,
        step_timeout: float = 600,
    ) -> None:
        if min(max_steps, max_messages) < 1 or not step_timeout > 0:
            raise ValueError("max_steps and max_messages must be at least 1, and step_timeout above 0.")
        self.model = model if isinstance(model, ChatModel) else _through_pydantic_ai(model, model_settings)
        self.instructions = instructions
        self.max_steps = max_steps
        self.max_messages = max_messages
        self.step_timeout = step_timeout

    def add_tools(self, worker: Worker, chat_of: Callable[[Context], Chat]) -> None:
        """For the bridge: put the tools that run turns on its worker."""
        TurnRunner(self, worker, chat_of)

    async def post(self, chat: Chat, request: ChatRequest) -> EventStream:
        """For the bridge: start the turn of the last question, unless it has been started, and stream its reply."""
        earlier, reply = _split(request)
        turn = (await Turn.open(chat, await _turn_for(chat, earlier), request.manifest)).id
        reader = Reader(chat)
        posted = await reader.reply(reply) if reply else PostedReply()
        answers = [part for part in posted.open if part.approval is not None]
        mismatched = [part.id for part in answers if not await _answer(chat, part)]
        runs = await list_runs(chat, turn, _RECENT_RUNS)
        regenerates = request.trigger == "regenerate-message"
        if runs and not (runs[0].state == "failed" or (regenerates and runs[0].finished_at)):
            run = runs[0].call_id
            if answers:
                await wake(chat, run)
        else:
            input = await self._input(chat, reader, turn, earlier, PostedReply() if runs else posted)
            input = replace(input, manifest=request.manifest)
            # Not their count, since the oldest may have been pruned.
            number = int(runs[0].key.partition("/")[2]) + 1 if runs else 0
            try:
                input = await _taking_over(chat, input, runs[0].call_id) if runs else input
                run = await _start(chat, input, number)
            except BridgeError:
                # Not least for a turn that has been erased, and that an open tab has posted again.
                await discard(chat, input)
                raise
        return _stream(chat, turn, run, reply, mismatched=mismatched)

    async def _input(
        self, chat: Chat, reader: Reader, turn: str, earlier: list[UIMessage], posted: PostedReply
    ) -> TurnInput:
        """`posted` is a reply whose turn the bus does not have. The new run goes on after its steps."""
        for part in posted.open:
            if part.tracked:
                part.tracked.update(await chat.settled(part.tracked.call))
        history = [*await reader.history(earlier[-self.max_messages :]), *filter(None, posted.steps)]
        # A last step without calls is an answer that was cut off.
        while not isinstance(last := history[-1], Question) and all(isinstance(part, Words) for part in last):
            history.pop()
        files = await store_files(chat, history)
        stored = await store(chat, _last_question(earlier)), await store(chat, history)
        return TurnInput(turn=turn, question=stored[0], history=stored[1], files=files, first=len(posted.steps))

    async def resume(self, chat: Chat) -> EventStream | None:
        """For the bridge: stream the latest turn's reply from its start."""
        runs = await list_runs(chat)
        return _stream(chat, runs[0].key.partition("/")[0], runs[0].call_id, None) if runs else None

    async def rest(self, chat: Chat, received: Received) -> EventStream:
        """For the bridge: go on with a stream that broke off."""
        view = await RunReader(chat, received.run).read()
        return _stream(chat, view.input.turn, received.run, received.reply, received=received.chunks)

    async def stop(self, chat: Chat, turn: str) -> None:
        """For the bridge: end a turn. Its flow cancels its calls."""
        session = session_of(chat)
        for run in await list_runs(chat, turn, _RECENT_RUNS):
            if run.finished_at is None:
                await session.cancel(run.call_id)
                await session.wait(run.call_id, _STOP_PATIENCE)

    async def wake(self, chat: Chat) -> None:
        """For the bridge: have the chat's turns look at their parked calls."""
        for run in await list_runs(chat):
            if run.finished_at is None:
                await wake(chat, run.call_id)

    async def turns(self, chat: Chat) -> list[TurnState]:
        """For the bridge: the latest turns, oldest first."""
        states: dict[str, TurnState] = {}

        async def read(reader: RunReader) -> None:
            with suppress(BridgeError):
                states[reader.run] = await state_of(reader, await reader.read())

        runs = [run.call_id for run in reversed(await list_runs(chat))]
        async with task_group() as tasks:
            for run in runs:
                tasks.start_soon(read, RunReader(chat, run))
        return [states[run] for run in runs if run in states]

    def feed(self, chat: Chat, known: Sequence[str]) -> TurnFeed:
        """For the bridge: follow the chat's turns."""
        return TurnFeed(chat, known)


def _last_question(earlier: list[UIMessage]) -> dict[str, Any]:
    """As it is stored. A page may post this copy back, so a part that is left out keeps what `_turn_of` reads."""
    files = question_of(asked := earlier[-1]).files
    parts = [
        part
        if part.get("type") == "text" or part.get("url") in files
        else {"type": "data-omitted", "data": None, "text": part.get("text")}
        for part in asked.parts
    ]
    return {"id": asked.id or f"question-{len(earlier)}", "role": "user", "parts": parts}


def _turn_of(question: dict[str, Any]) -> str:
    """An edited question is a new turn, though it keeps its id. One that came without an id is known by its place."""
    place = re.fullmatch(r"question-([0-9]{1,9})", question["id"])
    known_by = [int(place[1]) if place else question["id"], [part.get("text") for part in question["parts"]]]
    return hashlib.sha256(to_json(known_by)).hexdigest()[:24]


async def _turn_for(chat: Chat, earlier: list[UIMessage]) -> str:
    """Other files make it a new turn too. None at all do not, since a host that stores a chat may take them out."""
    turn, files = _turn_of(_last_question(earlier)), question_of(earlier[-1]).files
    if files and (runs := await list_runs(chat, turn, _RECENT_RUNS)):
        reader = RunReader(chat, runs[0].call_id)
        first = await reader.question(await reader.read())
        if files != [part["url"] for part in first["parts"] if part.get("type") == "file"]:
            return hashlib.sha256(to_json([turn, files])).hexdigest()[:24]
    return turn


def _through_pydantic_ai(model: "Model | str", settings: Mapping[str, Any] | None) -> ChatModel:
    try:
        from pydantic_ai.exceptions import UserError

        from toolbus.adapters.vercel.pydantic_ai import PydanticModel
    except ImportError:
        raise ConfigError("This model needs pydantic-ai. Install toolbus with its `pydantic-ai` extra.") from None
    try:
        return PydanticModel(model, cast(Any, settings and dict(settings)))
    except (UserError, ImportError, ValueError) as error:
        raise ConfigError(f"Cannot use the model {model!r}: {error}") from None


def _split(request: ChatRequest) -> tuple[list[UIMessage], UIMessage | None]:
    """The messages up to the user's question, and the reply to it that is to go on, if there is one."""
    messages = [message for message in request.messages if message.role in ("user", "assistant")]
    for place, message in enumerate(messages):
        if message.role == "assistant" and message.id == request.message_id:
            messages = messages[: place + 1]
    reply = messages[-1] if messages and messages[-1].role == "assistant" else None
    while messages and messages[-1].role != "user":
        messages.pop()
    if not messages:
        raise BridgeError("bad-request", "The transcript has no message from the user.")
    return messages, reply


async def _answer(chat: Chat, part: OpenPart) -> bool:
    """False if the answer is not about the call that the server asked about. That call then never runs."""
    if part.tracked is None or part.approval is None:
        return True
    call, approved = part.tracked.call, part.approval.get("approved") is True
    if not call.asks_the_user:
        # Another answer came first, or this one is not the user's to give. The stream tells what stands.
        return True
    if part.approval.get("id") != call.id or not same_json(part.input, part.tracked.exchange.input):
        part.tracked.update(await chat.cancel(call.id))
        return False
    message = "" if approved else str(part.approval.get("reason") or "")[:1000]
    with suppress(BridgeError):
        part.tracked.update(await chat.decide(call.id, approve=approved, message=message))
    return True


async def _taking_over(chat: Chat, input: TurnInput, run: str) -> TurnInput:
    """A new run keeps the steps that made calls, so that none is made twice, and asks the model only for the rest."""
    reader = RunReader(chat, run)
    before = await reader.read()
    # A run that was cancelled by force may have made calls without recording them. One whose mark was gone made none.
    unrecorded = not (before.error and before.error.code == "call-not-found")
    kept = [step for step in before.steps if step.stored.calls or (step.response.calls and unrecorded)]
    source = before.input if before.input.first else input
    return replace(
        input,
        kept=[step.stored for step in kept],
        outputs=await store(chat, await reader.outputs_of(kept)),
        # Unrecorded calls are found by the tools that their model was offered.
        manifest=input.manifest if all(step.stored.calls for step in kept) else before.input.manifest,
        first=before.input.first,
        history=source.history,
        files=source.files,
    )


async def _start(chat: Chat, input: TurnInput, number: int) -> str:
    tool = chat_tools(chat.services.name)[0]
    session = session_of(chat, tool)
    result = await session.submit(tool, {"request": msgspec.to_builtins(input)}, key=f"{input.turn}/{number}")
    if result.state == "awaiting-approval":
        await session.cancel(result.call_id)
    elif result.error is None or result.attempts or result.replayed:
        return result.call_id
    elif result.error.code == "key-conflict" and (runs := await list_runs(chat, input.turn)):
        # Another tab has posted this turn at the same moment.
        return runs[0].call_id
    raise refusal_of(chat, result)


def _stream(
    chat: Chat,
    turn: str,
    run: str,
    reply: UIMessage | None,
    *,
    received: Iterable[dict[str, Any]] = (),
    mismatched: Iterable[str] = (),
) -> EventStream:
    async def produce(emit: Emit) -> None:
        writer = Writer(emit, chat, reply, received)
        await writer.start(turn)
        for part_id in mismatched:
            await writer.reject(part_id, BridgeError("adapter-failed"))
        try:
            await _follow(chat, run, writer)
        except BridgeError as error:
            await writer.fail(error)
        except Exception as error:
            safe = BridgeError("interrupted" if isinstance(error, BusUnavailable) else "internal-error")
            await chat.report(safe.code, error)
            await writer.fail(safe)

    return EventStream(produce, HEADERS | {TURN_HEADER: turn, RUN_HEADER: run})


async def _follow(chat: Chat, run: str, writer: Writer) -> None:
    bus, follower = chat.services.bus, Follower(RunReader(chat, run))

    async def listen(cursor: str) -> None:
        async for event in bus.events(after=cursor, principal=chat.principal, session=chat.id, types=EVENTS):
            follower.hear(event)

    async def until_closing() -> None:
        await chat.services.closing.wait()
        raise BridgeError("interrupted")

    async with task_group() as tasks:
        tasks.start_soon(listen, await bus.cursor())
        tasks.start_soon(until_closing)
        await follower.follow(writer.show)
        tasks.cancel_scope.cancel()
