"""A chat endpoint for the Vercel AI SDK's `useChat`: `Bridge(catalog, chat=VercelChat(model))`.

The browser posts the transcript, and the bus knows the turn's calls. So a turn that is posted again, after a reload,
an approval or a restart, goes on from the calls that it has made, and the model is not asked to make them again.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from toolbus.adapters.vercel.history import OpenPart, PostedReply, Reader, Tracked, same_json
from toolbus.adapters.vercel.model import Asked, ChatModel, Exchange, Prompt, Question, Response, Say, Step, Words
from toolbus.adapters.vercel.stream import HEADERS, Writer
from toolbus_actors.client.scope import ToolCall, parsed_input
from toolbus_actors.runtime.tasks import task_group
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Call, ChatRequest, UIMessage
from toolbus_bridge.streams import TURN_HEADER, Emit, EventStream
from toolbus_bridge.turn import Turn
from toolbus_contracts.errors import BusUnavailable, ConfigError
from toolbus_contracts.inputs import to_json

if TYPE_CHECKING:
    from pydantic_ai.models import Model

__all__ = ["Asked", "ChatModel", "Exchange", "Prompt", "Question", "Response", "Say", "VercelChat", "Words"]

_MAX_CALLS_PER_STEP = 128


class VercelChat:
    """`model` is a pydantic-ai model, its name, or a ChatModel. It sees a chat's last `max_messages` messages."""

    def __init__(
        self,
        model: "Model | str | ChatModel",
        *,
        instructions: str | Callable[[Chat], str] | None = None,
        model_settings: Mapping[str, Any] | None = None,
        max_steps: int = 20,
        max_messages: int = 200,
    ) -> None:
        if min(max_steps, max_messages) < 1:
            raise ValueError("max_steps and max_messages must be at least 1.")
        self.model = model if isinstance(model, ChatModel) else _through_pydantic_ai(model, model_settings)
        self.instructions = instructions
        self.max_steps = max_steps
        self.max_messages = max_messages

    async def __call__(self, chat: Chat, request: ChatRequest) -> EventStream:
        earlier, reply = _split(request)
        # An edited question is a new turn, though it keeps its id. Without an id, its place tells it from others.
        question = [earlier[-1].id or len(earlier), [part.get("text") for part in earlier[-1].parts]]
        turn = await Turn.open(chat, hashlib.sha256(to_json(question)).hexdigest()[:24], request.manifest)

        async def produce(emit: Emit) -> None:
            writer = Writer(emit, chat)
            await writer.start(reply.id if reply and reply.id else f"reply-{turn.id}")
            try:
                reason = await _Reply(self, chat, turn, writer).write(earlier[-self.max_messages :], reply)
            except BridgeError as error:
                await chat.report(error.code, error.__cause__ or error)
                await writer.fail(error)
            except Exception as error:
                safe = BridgeError("bus-unavailable" if isinstance(error, BusUnavailable) else "internal-error")
                await chat.report(safe.code, error)
                await writer.fail(safe)
            else:
                await writer.finish(reason)

        return EventStream(produce, HEADERS | {TURN_HEADER: turn.id})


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


def _asks_the_user(call: Call) -> bool:
    return call.state == "awaiting-approval" and call.approver == "principal"


class _Reply:
    """The answer to one request."""

    def __init__(self, options: VercelChat, chat: Chat, turn: Turn, writer: Writer) -> None:
        self._options = options
        self._chat = chat
        self._turn = turn
        self._writer = writer
        self._reader = Reader(chat)
        self._parked = False

    async def write(self, earlier: list[UIMessage], reply: UIMessage | None) -> str:
        """Returns the reason for finishing."""
        posted = await self._reader.reply(reply) if reply else PostedReply()
        await self._take_up(posted.open)
        first_step = await self._recover(posted)
        if self._parked:
            return "tool-calls"
        history = [*await self._reader.history(earlier), *filter(None, posted.steps)]
        # A last step without calls is an answer that was cut off, or is asked for again.
        while not isinstance(last := history[-1], Question) and all(isinstance(part, Words) for part in last):
            history.pop()
        for number in range(first_step, self._options.max_steps):
            await self._writer.start_step()
            response = await self._ask_model(history)
            step, calls = await self._submit(response, number)
            await self._follow(calls)
            await self._writer.finish_step()
            if self._parked or not calls:
                return "tool-calls" if calls else response.finish_reason
            history.append(step)
        return "length"

    async def _take_up(self, parts: list[OpenPart]) -> None:
        """Act on the user's answers in the posted reply, and finish its open calls."""
        to_follow = []
        for part in parts:
            if part.tracked is None:
                await self._writer.reject(part.id, BridgeError("call-not-found"))
            elif part.approval is not None and not await self._answer(part.tracked, part.input, part.approval):
                await self._writer.reject(part.id, BridgeError("adapter-failed"))
            else:
                to_follow.append(part.tracked)
        await self._follow(to_follow)

    async def _answer(self, tracked: Tracked, input: Any, approval: dict[str, Any]) -> bool:
        """False if the answer is not about the call that the server asked about. That call then never runs."""
        call, approved = tracked.call, approval.get("approved") is True
        if approval.get("id") != call.id or not same_json(input, tracked.exchange.input):
            if _asks_the_user(call):
                tracked.update(await self._chat.cancel(call.id))
            return False
        try:
            tracked.update(await self._chat.decide(call.id, approve=approved))
        except BridgeError:
            # Another answer came first, or this one is not the user's to give. The stream tells what stands.
            tracked.update(await self._chat.get(call.id))
        tracked.denied_by_user = not approved
        return True

    async def _recover(self, posted: PostedReply) -> int:
        """Add the calls that the turn has on the bus and the page does not know of. Returns the next step's number."""
        made, posted_steps = await self._turn.made(), len(posted.steps)
        for calls in made.values():
            if posted.call_ids.isdisjoint(call.id for call in calls):
                await self._writer.start_step()
            missing = await self._adopt([call for call in calls if call.id not in posted.call_ids])
            await self._follow(missing)
            posted.steps.append([tracked.exchange for tracked in missing])
        return max(posted_steps, max(made, default=-1) + 1)

    async def _adopt(self, calls: list[Call]) -> list[Tracked]:
        adopted = [Tracked.of(call, await self._chat.input(call)) for call in calls]
        for tracked in adopted:
            await self._writer.announce(tracked)
        return adopted

    async def _ask_model(self, history: list[Question | Step]) -> Response:
        given = self._options.instructions
        prompt = Prompt(list(history), self._turn.tools, given(self._chat) if callable(given) else given)
        try:
            response = await self._options.model.respond(prompt, self._writer.say)
            if (count := sum(isinstance(part, Asked) for part in response.parts)) > _MAX_CALLS_PER_STEP:
                raise ValueError(f"The model made {count:,} calls in one response.")
        except Exception as error:
            raise BridgeError("model-failed") from error
        await self._writer.end_words([part for part in response.parts if isinstance(part, Words)])
        return response

    async def _submit(self, response: Response, number: int) -> tuple[Step, list[Tracked]]:
        asks = any(isinstance(part, Asked) for part in response.parts)
        if asks and (made := (await self._turn.made(number)).get(number)):
            # Another tab has posted this turn too, and its model was quicker. A step is taken once.
            adopted = await self._adopt(made)
            return [tracked.exchange for tracked in adopted], adopted
        step: Step = []
        calls: list[Tracked] = []
        places: Counter[str] = Counter()
        for part in response.parts:
            if isinstance(part, Words):
                step.append(part)
                continue
            # If both get this far, their models may give the same call another id, and another place among other tools.
            tool = self._turn.bus_tool(part.call.name)
            call = await self._turn.submit(part.call, step=number, position=places[tool], by_place=True)
            places[tool] += 1
            accepted = await self._chat.input(call)
            calls.append(
                tracked := Tracked.of(call, _as_sent(part.call) if accepted is None else accepted, part.provider)
            )
            step.append(tracked.exchange)
            await self._writer.announce(tracked)
        return step, calls

    async def _follow(self, calls: list[Tracked]) -> None:
        async def follow(tracked: Tracked) -> None:
            tracked.update(await self._chat.settled(tracked.call))
            if _asks_the_user(tracked.call):
                self._parked = True
                await self._writer.ask(tracked.call)
            else:
                await self._writer.conclude(tracked)

        async with task_group() as tasks:
            for tracked in calls:
                tasks.start_soon(follow, tracked)


def _as_sent(call: ToolCall) -> dict[str, object]:
    return parsed_input(call.input) or {}
