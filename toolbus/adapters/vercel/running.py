"""Running a turn on the bus, so that it depends on no request and no copy of the bridge.

The turn is a flow. Each step is two of its children: one asks the model and stores the whole response, and the next
makes that response's calls. Those calls are not children. They are the chat's own, with keys that name their turn, step
and place, so they outlive the turn, and a regenerated one meets them again.
"""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec

from toolbus.adapters.vercel.drafts import DraftSender
from toolbus.adapters.vercel.model import Prompt
from toolbus.adapters.vercel.reading import WAKE, RunReader
from toolbus.adapters.vercel.stored import StoredCall, StoredResponse, StoredStep, TurnInput, load_history, session_of
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import parsed_input
from toolbus_actors.runtime.tasks import task_group
from toolbus_actors.worker.context import Context
from toolbus_actors.worker.flows.flow import Flow
from toolbus_actors.worker.tools.retry import Retry
from toolbus_actors.worker.worker import Worker
from toolbus_bridge.chat import Chat
from toolbus_bridge.errors import CODES, BridgeError
from toolbus_bridge.turn import Turn
from toolbus_contracts.errors import BusUnavailable, ConfigError, FlowCancelled, ToolError
from toolbus_contracts.inputs import to_json
from toolbus_contracts.subjects import chat_tools

if TYPE_CHECKING:
    from toolbus.adapters.vercel.chat import VercelChat

_MAX_CALLS_PER_STEP = 128
# An answer through the bridge wakes a turn at once. Any other, and an approval's expiry, is seen at its next look.
_FIRST_LOOK, _RAREST_LOOK = 5, 300
_PRUNED = "This turn has made its calls, and they are no longer kept. To make new ones, ask a new question."


class TurnRunner:
    def __init__(self, options: "VercelChat", worker: Worker, chat_of: Callable[[Context], Chat]) -> None:
        self._options, self._chat_of = options, chat_of
        turn_tool, self._step_tool, self._mark_tool, self._calls_tool = chat_tools(worker.name)
        # All four are reads: whatever changes something is a call of its own, which policy judges.
        worker.flow(effect="read", name=turn_tool, tools=[self._step_tool, self._calls_tool])(self.turn)
        again = Retry(attempts=5)
        worker.tool(effect="read", name=self._step_tool, timeout=options.step_timeout)(self.step)
        # A page may post a turn long after it was pruned and its keys were freed. A business id is remembered longer.
        # It names no step, since the part of a reply that is posted with the turn shifts their numbers.
        once = self._mark_tool + ":{ctx.session}:{turn}"
        worker.tool(effect="read", name=self._mark_tool, once=once)(_mark)
        worker.tool(effect="read", name=self._calls_tool, timeout=300, retry=again)(self.calls)

    async def turn(self, request: dict[str, Any], flow: Flow) -> str:
        """Answer one question in a bridge's chat. Only the bridge calls this."""
        chat, input = self._chat_of(flow), msgspec.convert(request, TurnInput)
        try:
            return await self._take_steps(chat, input, flow)
        except FlowCancelled:
            await flow.step("cancel its calls", _patiently, _cancel_calls, chat, input.turn)
            raise

    async def _take_steps(self, chat: Chat, input: TurnInput, flow: Flow) -> str:
        reader, steps = RunReader(chat, flow.call_id, input), list(input.kept)
        first = input.first + len(steps)
        if steps and steps[-1].calls is None:
            # The run before could not clean up. Without the mark, a pruned call would pass for one that was never made.
            await flow.step("mark it", _patiently, self._mark, reader, input.turn)
            made = await flow.call(
                self._calls_tool, {"number": first - 1, "response": steps[-1].response, "start": False}
            )
            await self._output(reader, made, "internal-error")
            steps[-1] = StoredStep(steps[-1].response, made.call_id)
        if steps:
            await self._wait_for_calls(reader, steps[-1], flow)
        for number in range(first, self._options.max_steps):
            answered = await flow.call(self._step_tool, {"earlier": steps})
            response = await self._output(reader, answered, "model-failed")
            if not response["calls"]:
                return str(response["finish_reason"])
            if number == first:
                await flow.step("mark it", _patiently, self._mark, reader, input.turn)
            step = {"number": number, "response": answered.call_id}
            try:
                await self._output(reader, made := await flow.call(self._calls_tool, step), "internal-error")
            except (FlowCancelled, ToolError):
                await self._clean_up(step, flow)
                raise
            steps.append(StoredStep(answered.call_id, made.call_id))
            await self._wait_for_calls(reader, steps[-1], flow)
        return "length"

    async def _mark(self, reader: RunReader, turn: str) -> None:
        """Fails once any of the turn's calls may have been pruned. A child would be kept longer than they are."""
        session = session_of(reader.chat, self._mark_tool)
        # A call of its own, since one that fails or is cancelled halfway gives its business id back.
        mark = await session.call(self._mark_tool, {"turn": turn})
        await self._output(reader, mark if mark.finished else await session.wait(mark.call_id), "internal-error")

    async def _clean_up(self, step: dict[str, Any], flow: Flow) -> None:
        """Some of the calls may have been made. The transcript must show them, and the others must never run."""
        try:
            await flow.call(self._calls_tool, step | {"start": False})
        except FlowCancelled:
            # Not `flow.undo`, which would hide the cancel from `turn`.
            await flow.call(self._calls_tool, step | {"start": False})
            raise

    async def _output(self, reader: RunReader, result: Result, otherwise: str) -> Any:
        chat = reader.chat
        if (error := result.error) is None:
            reader.keep(result)
            return result.output
        if error.code == "result-gone":
            raise ToolError(_PRUNED, code="call-not-found")
        if error.code in CODES:
            raise ToolError(error.message, code=error.code)
        safe = refusal_of(chat, result) if result.state == "denied" else BridgeError(otherwise)
        cause = ConfigError(f"{result.tool} ended with {error.code}. See: toolbus calls {result.call_id}")
        await chat.report(safe.code, safe.__cause__ or cause, result.call_id)
        raise ToolError(safe.message, code=safe.code)

    async def _wait_for_calls(self, reader: RunReader, step: StoredStep, flow: Flow) -> None:
        for looks in itertools.count():
            if not await flow.step("wait for its calls", _patiently, _waits_for_the_user, reader, step):
                return
            with suppress(TimeoutError):
                await flow.wait(WAKE, timeout=min(_FIRST_LOOK * 2**looks, _RAREST_LOOK))

    async def step(self, earlier: list[StoredStep], ctx: Context) -> Any:
        """Get the model's next response in a bridge's chat. Only a turn calls this."""
        chat = self._chat_of(ctx)
        try:
            return await self._respond(chat, earlier, ctx)
        except Exception as error:
            safe = error if isinstance(error, BridgeError) else BridgeError("internal-error")
            await chat.report(safe.code, error.__cause__ or error)
            raise ToolError(safe.message, code=safe.code) from None

    async def _respond(self, chat: Chat, earlier: list[StoredStep], ctx: Context) -> StoredResponse:
        reader = RunReader(chat, ctx.parent or ctx.call_id)
        input = await _patiently(reader.input)
        turn = await _patiently(Turn.open, chat, input.turn, input.manifest)
        history = await _patiently(load_history, chat, input.history)
        history += [(await _patiently(reader.step, step)).for_model() for step in earlier]
        given, draft = self._options.instructions, DraftSender(ctx)
        prompt = Prompt(history, turn.tools, given(chat) if callable(given) else given)
        try:
            async with task_group() as tasks:
                tasks.start_soon(draft.run)
                response = StoredResponse.of(await self._options.model.respond(prompt, draft.say))
                tasks.cancel_scope.cancel()
            if len(response.calls) > _MAX_CALLS_PER_STEP:
                raise ValueError(f"The model made {len(response.calls):,} calls in one response.")
        except Exception as error:
            raise BridgeError("model-failed") from error
        return response

    async def calls(self, number: int, response: str, ctx: Context, start: bool = True) -> Any:
        """Make the calls of a model's stored response in a bridge's chat. Only a turn calls this."""
        chat = self._chat_of(ctx)
        reader = RunReader(chat, ctx.parent or ctx.call_id)
        input = await reader.input()
        turn = Turn(chat, input.turn, chat.services.catalog.resolve(input.manifest))
        made: list[StoredCall] = []
        places: Counter[str] = Counter()
        for asked in (await reader.step(StoredStep(response))).response.asked:
            tool = turn.bus_tool(asked.call.name)
            call = await turn.submit(asked.call, step=number, position=places[tool], by_place=True, start=start)
            places[tool] += 1
            accepted = await chat.input(call)
            differs = accepted is not None and accepted != parsed_input(asked.call.input)
            refusal = call if accepted is None and call.error else None
            made.append(StoredCall(call.id, to_json(accepted).decode() if differs else None, refusal))
        return made


async def _mark(turn: str) -> None:
    """Note that a turn in a bridge's chat is about to make calls. Only a turn calls this."""


def refusal_of(chat: Chat, result: Result) -> BridgeError:
    """Why the bus did not take a call to one of the chat's own tools."""
    error = result.error
    if error and error.code == "limit-exceeded":
        return BridgeError("rate-limited", error.message)
    if error and error.code == "result-gone":
        return BridgeError("call-not-found", "This turn has been erased.")
    if error and error.code == "overloaded":
        return BridgeError("bus-unavailable")
    refused = BridgeError("forbidden", "The server's policy does not allow this chat.")
    tools = ", ".join(chat_tools(chat.services.name))
    how = error.code if error else result.state
    refused.__cause__ = ConfigError(f"{result.tool} got {how}. The policy must allow {tools}.")
    return refused


async def _waits_for_the_user(reader: RunReader, step: StoredStep) -> bool:
    """Returns when each call of the step has an outcome, or may take long."""
    calls = [tracked.call for tracked in (await reader.step(step)).calls]
    return any([(await reader.chat.settled(call)).asks_the_user for call in calls])


async def _cancel_calls(chat: Chat, turn: str) -> None:
    await chat.cancel_calls(turn)


async def _patiently(read: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """An outage of the bus does not end a turn. Each try has waited for a minute by itself."""
    while True:
        with suppress(BusUnavailable):
            return await read(*args)
