"""toolbus tools for LangChain's `create_agent` and for LangGraph graphs."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

require("langchain", extra="langchain")

import uuid
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Unpack
from weakref import WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.func import task
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt

from toolbus.adapters.provider import CUT_OFF, has_failed, is_cut_short, offered_schema
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import Approve, ScopeOptions, ToolCall, ToolScope, UserAnswer, parked_for_the_user
from toolbus_actors.client.session import Session
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.errors import ConfigError, RequestRejected
from toolbus_contracts.inputs import to_json
from toolbus_contracts.policy import MAX_VERDICT_MESSAGE_CHARS, Deny

# A message's id is unique and is checkpointed with it, so it serves as the step, and no turn needs a name.
_TURN = "langchain"
_DECISIONS = ["approve", "edit", "reject"]
# Where each provider says why a response ended.
_END_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
# A response of these that has none of those fields is a stream that broke off.
_SAY_WHY = ("openai", "anthropic")


class _Placed(NamedTuple):
    position: int
    call: ToolCall


class ToolbusTools(AgentMiddleware[Any, Any]):
    """A session's tools: `create_agent(model, middleware=[ToolbusTools(session)])`, or `node()` in a graph.

    `session` may be a function of the run's `context`, so that one agent serves many users. The options are those of
    `toolbus.ToolScope`. Run the agent with `ainvoke` or `astream`.
    """

    def __init__(self, session: Session | Callable[[Any], Session], **options: Unpack[ScopeOptions]) -> None:
        self._options = options
        self._source = ToolScope(session, turn=_TURN, **options) if isinstance(session, Session) else session
        # The calls of one response share a scope, which keeps their order.
        self._in_use: WeakValueDictionary[tuple[object, bytes], ToolScope] = WeakValueDictionary()

    @property
    def scope(self) -> ToolScope:
        """The tool scope of the session, or of the current run's session."""
        if isinstance(self._source, ToolScope):
            return self._source
        session = self._source(get_runtime().context)
        # With the connection, since another app may use the same names.
        identity = (session._caller, to_json([session.id, session.principal, session.tools, session.claims]))
        return self._in_use.setdefault(identity, ToolScope(session, turn=_TURN, **self._options))

    async def definitions(self) -> list[dict[str, Any]]:
        """The value for `model.bind_tools`."""
        return [
            {
                "type": "function",
                "function": {
                    "name": spec.name,
                    "description": spec.description,
                    "parameters": offered_schema(spec.input_schema),
                },
            }
            for spec in await self.scope.definitions()
        ]

    def node(self, *, leave: Container[str] = ()) -> Callable[..., Awaitable[dict[str, list[ToolMessage]]]]:
        """A graph node in place of `ToolNode`. It answers the last response's calls, but for the tools in `leave`."""

        async def tools(state: Any) -> dict[str, list[ToolMessage]]:
            response = _last_response(state)
            ours = [each for each in _calls_of(response) if each.call.name not in leave]
            return {"messages": await _answer(self.scope, response, ours)}

        return tools

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        """Offers the tools to the model."""
        scope = self.scope
        if twice := [tool.name for tool in request.tools if not isinstance(tool, dict) and tool.name in scope.routes]:
            raise ConfigError(f"{twice[0]!r} is both a tool of the agent and a tool of the session. Rename one.")
        response = await handler(request.override(tools=[*request.tools, *await self.definitions()]))
        for message in response.result:
            if isinstance(message, AIMessage):
                _make_ids_unique(message)
        return response

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]]
    ) -> ToolMessage | Command[Any]:
        """Runs a call on the bus, unless it is for one of the agent's other tools."""
        asked, scope = request.tool_call, self.scope
        if request.tool is not None or asked["name"] not in scope.routes:
            return await handler(request)
        response = _last_response(request.state)
        ids = [each["id"] for each in response.tool_calls]
        # Other middleware may have changed the call, so only its position is taken from the response.
        position = ids.index(asked["id"]) if asked["id"] in ids else len(ids)
        [answer] = await _answer(scope, response, [_placed(response, position, asked)])
        return answer


def _last_response(state: Any) -> AIMessage:
    messages = state["messages"] if isinstance(state, Mapping) else state.messages
    return next(message for message in reversed(messages) if isinstance(message, AIMessage))


def _make_ids_unique(response: AIMessage) -> None:
    """`create_agent` tells the calls of a response apart by their ids alone."""
    seen = set()
    for call in response.tool_calls:
        if not call["id"] or call["id"] in seen:
            # Mistral takes only ids of nine letters and digits.
            call["id"] = uuid.uuid4().hex[:9]
        seen.add(call["id"])


def _calls_of(response: AIMessage) -> list[_Placed]:
    calls = [*response.tool_calls, *response.invalid_tool_calls]
    return [_placed(response, position, call) for position, call in enumerate(calls)]


def _placed(response: AIMessage, position: int, call: Mapping[str, Any]) -> _Placed:
    about = response.response_metadata
    # LangChain makes an object out of half a streamed input, and that may well be valid. It lists malformed calls
    # apart, so the last valid one may be the one that was cut.
    cut = position >= len(response.tool_calls) - 1 and _was_cut_short(about)
    input = CUT_OFF if cut else call["args"]
    return _Placed(
        position, ToolCall(call["name"] or "", input, call["id"], about.get("model_provider"), about.get("model_name"))
    )


def _was_cut_short(about: Mapping[str, Any]) -> bool:
    if not (ends := [about[field] for field in _END_FIELDS if field in about]):
        return about.get("model_provider") in _SAY_WHY
    return any(map(is_cut_short, ends))


async def _answer(scope: ToolScope, response: AIMessage, calls: list[_Placed]) -> list[ToolMessage]:
    """Run the calls, and interrupt the graph for as long as one of them waits for the end user."""
    step = response.id or _checkpoint_id()
    results: dict[int, Result] = {}
    failures: list[Exception] = []

    async def run(position: int, call: ToolCall) -> None:
        try:
            results[position] = await scope.call(call, step=step, position=position, asks=parked_for_the_user)
        except Exception as error:
            # Raising here would cancel the other calls.
            failures.append(error)

    open_calls, problem = calls, None
    while True:
        async with task_group() as group:
            for each in open_calls:
                group.start_soon(run, *each)
        if failures:
            raise failures[0]
        parked = dict.fromkeys(id for position, _ in calls for id in parked_for_the_user(results[position]))
        if not parked:
            return [_message(scope, call, results[position]) for position, call in calls]
        own = {results[position].call_id: call.name for position, call in calls}
        actions = [await _action(scope.session, id, own.get(id)) for id in parked]
        problem = await _ask(scope, actions, problem)
        open_calls = [each for each in calls if not results[each.position].finished]


def _checkpoint_id() -> str:
    running = get_runtime().execution_info
    assert running is not None
    return running.checkpoint_id


async def _action(session: Session, call_id: str, shown_name: str | None) -> dict[str, Any]:
    """A parked call as the bus holds it, which is what an approval lets run."""
    parked = await session.wait(call_id, 0)
    action = {"name": shown_name or parked.tool, "args": await session.input(call_id), "call_id": call_id}
    return action | ({"description": parked.approval_message} if parked.approval_message else {})


@task
async def _toolbus_approval(actions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return actions


async def _ask(scope: ToolScope, actions: list[dict[str, Any]], problem: str | None) -> str | None:
    """Interrupt, and carry the answers to the bus. Returns what was wrong with them, if anything."""
    # A resume runs the node again, when other calls may be parked. A task gives what it gave the first time, so that
    # each answer reaches the call that the user was shown.
    actions = await _toolbus_approval(actions)
    reviews = [{"action_name": action["name"], "allowed_decisions": _DECISIONS} for action in actions]
    reply = interrupt({"action_requests": actions, "review_configs": reviews} | ({"error": problem} if problem else {}))
    # LangGraph keeps a reply and gives it again at every resume, so raising for a bad one would block the thread.
    try:
        for action, answer in zip(actions, _answers_in(reply, actions), strict=True):
            await scope.decide(action["call_id"], answer)
    except RequestRejected as error:
        return str(error)
    return None


def _answers_in(reply: Any, actions: Sequence[dict[str, Any]]) -> list[UserAnswer]:
    match reply:
        case {"decisions": [*decisions]} if len(decisions) == len(actions):
            return [_answer_in(decision, action["name"]) for decision, action in zip(decisions, actions, strict=True)]
    raise RequestRejected(f'Resume with {{"decisions": [...]}}, with one for each of the {len(actions)} requests.')


def _answer_in(decision: Any, name: str) -> UserAnswer:
    match decision:
        case {"type": "approve"}:
            return True
        case {"type": "edit", "edited_action": {"args": dict(args), **rest}} if rest.get("name", name) == name:
            return Approve(args)
        case {"type": "reject", "message": str(message)}:
            return Deny(message[:MAX_VERDICT_MESSAGE_CHARS])
        case {"type": "reject"}:
            return False
    raise RequestRejected('A decision is of the type "approve", "reject", or "edit" with new args for the same tool.')


def _message(scope: ToolScope, call: ToolCall, result: Result) -> ToolMessage:
    about = {"call_id": result.call_id, "state": result.state, "waiting_for": result.to_dict()["waiting_for"]}
    return ToolMessage(
        scope.text_for_model(call, result),
        tool_call_id=call.id or "",
        name=call.name,
        status="error" if has_failed(result) else "success",
        artifact=about,
    )
