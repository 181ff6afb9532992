"""A chat endpoint for the Vercel AI SDK's `useChat`: `Bridge(catalog, chat=VercelChat(model))`.

The browser posts the transcript, and the bus knows the turn's calls. So a turn that is posted again, after a reload,
an approval or a restart, goes on from the calls that it has made, and the model is not asked to make them again.
"""

import hashlib
from collections.abc import Callable

from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from toolbus.adapters.vercel_history import Exchange, History, PostedCall, Reader, Step, same_json
from toolbus.adapters.vercel_stream import HEADERS, Writer
from toolbus_actors.client.scope import ToolCall
from toolbus_actors.runtime.tasks import task_group
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Call, ChatRequest, UIMessage
from toolbus_bridge.streams import Emit, EventStream
from toolbus_bridge.turn import Turn, arguments_of
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.inputs import InputProblem, to_json

__all__ = ["VercelChat"]

_MAX_CALLS_PER_STEP = 128


class VercelChat:
    """`model` is a pydantic-ai model or its name. The model sees a chat's last `max_messages` messages."""

    def __init__(
        self,
        model: Model | str,
        *,
        instructions: str | Callable[[Chat], str] | None = None,
        model_settings: ModelSettings | None = None,
        max_steps: int = 20,
        max_messages: int = 200,
    ) -> None:
        if min(max_steps, max_messages) < 1:
            raise ValueError("max_steps and max_messages must be at least 1.")
        self.model = infer_model(model)
        self.instructions = instructions
        self.model_settings = model_settings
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

        return EventStream(produce, HEADERS)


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
        steps = await self._reader.steps(reply) if reply else []
        await self._take_up(steps)
        first_step = await self._recover(steps)
        if self._parked:
            return "tool-calls"
        history = await self._reader.history(earlier)
        # A last step without calls is an answer that was cut off, or is asked for again.
        while steps and not steps[-1].exchanges:
            steps.pop()
        for step in steps:
            history.add_step(step)
        for number in range(first_step, self._options.max_steps):
            await self._writer.start_step()
            response = await self._ask_model(history)
            step = await self._submit(response, number)
            await self._follow(step.exchanges)
            await self._writer.finish_step()
            if self._parked:
                return "tool-calls"
            if not step.exchanges:
                return {"length": "length", "content_filter": "content-filter"}.get(
                    response.finish_reason or "", "stop"
                )
            history.add_step(step)
        return "length"

    async def _take_up(self, steps: list[Step]) -> None:
        """Act on the user's answers in the posted reply, and finish its open calls."""
        to_follow = []
        for posted in [posted for step in steps for posted in step.posted if posted.open]:
            exchange = posted.exchange
            if exchange is None or exchange.call is None:
                await self._writer.reject(posted.id, BridgeError("call-not-found"))
            elif posted.state == "approval-responded" and not await self._answer(posted, exchange, exchange.call):
                await self._writer.reject(posted.id, BridgeError("adapter-failed"))
            else:
                to_follow.append(exchange)
        await self._follow(to_follow)

    async def _answer(self, posted: PostedCall, exchange: Exchange, call: Call) -> bool:
        """False if the answer is not about the call that the server asked about. That call then never runs."""
        approval = posted.approval
        if approval.get("id") != call.id or not same_json(posted.input, exchange.input):
            if _asks_the_user(call):
                exchange.update(await self._chat.cancel(call.id))
            return False
        try:
            exchange.update(await self._chat.decide(call.id, approve=approval.get("approved") is True))
        except BridgeError:
            # Another answer came first, or this one is not the user's to give. The stream tells what stands.
            exchange.update(await self._chat.get(call.id))
        exchange.denied_by_user = approval.get("approved") is not True
        return True

    async def _recover(self, steps: list[Step]) -> int:
        """Add the calls that the turn has on the bus and the page does not know of. Returns the next step's number."""
        known = {posted.id for step in steps for posted in step.posted}
        made, posted_steps = await self._turn.made(), len(steps)
        for calls in made.values():
            missing = [call for call in calls if call.id not in known]
            if not missing:
                continue
            if len(missing) == len(calls):
                await self._writer.start_step()
            step = Step([Exchange.of(call.name, await self._chat.input(call) or {}, call) for call in missing])
            for exchange in step.exchanges:
                await self._writer.announce(exchange)
            await self._follow(step.exchanges)
            steps.append(step)
        return max(posted_steps, max(made, default=-1) + 1)

    async def _ask_model(self, history: History) -> ModelResponse:
        options = self._options
        instructions = options.instructions(self._chat) if callable(options.instructions) else options.instructions
        tools = [
            ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.input_schema)
            for tool in self._turn.tools
        ]
        try:
            async with model_request_stream(
                options.model,
                history.messages(instructions),
                model_settings=options.model_settings,
                model_request_parameters=ModelRequestParameters(function_tools=tools),
            ) as stream:
                async for event in stream:
                    await self._writer.relay(event)
                response = stream.get()
            if len(response.tool_calls) > _MAX_CALLS_PER_STEP:
                raise ValueError(f"The model made {len(response.tool_calls):,} calls in one response.")
        except Exception as error:
            raise BridgeError("model-failed") from error
        await self._writer.end_parts(response.parts)
        return response

    async def _submit(self, response: ModelResponse, number: int) -> Step:
        step = Step()
        for part in response.parts:
            if isinstance(part, TextPart | ThinkingPart):
                step.parts.append(part)
            elif isinstance(part, ToolCallPart):
                asked = ToolCall(
                    part.tool_name, part.args, part.tool_call_id, response.provider_name, response.model_name
                )
                # Two tabs that post one turn get other ids from the model, for what must be the same call.
                call = await self._turn.submit(asked, step=number, position=len(step.exchanges), by_place=True)
                accepted = await self._chat.input(call)
                exchange = Exchange.of(part.tool_name, _as_sent(asked) if accepted is None else accepted, call, part)
                step.parts.append(exchange)
                await self._writer.announce(exchange)
        return step

    async def _follow(self, exchanges: list[Exchange]) -> None:
        async def follow(exchange: Exchange, call: Call) -> None:
            exchange.update(call := await self._chat.settled(call))
            if _asks_the_user(call):
                self._parked = True
                await self._writer.ask(call)
            else:
                await self._writer.conclude(exchange, call)

        async with task_group() as tasks:
            for exchange in exchanges:
                if exchange.call:
                    tasks.start_soon(follow, exchange, exchange.call)


def _as_sent(call: ToolCall) -> dict[str, object]:
    try:
        arguments = arguments_of(call)
        to_json(arguments)
    except InputProblem:
        return {}
    return arguments
