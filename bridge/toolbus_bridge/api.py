"""The routes that touch a chat. One table serves them and describes them in the OpenAPI file."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import msgspec
from starlette.requests import Request

from toolbus_actors.client.scope import ToolCall
from toolbus_actors.runtime.tasks import task_group
from toolbus_bridge.chat import Chat
from toolbus_bridge.endpoint import ChatEndpoint
from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import (
    Answer,
    Approval,
    Call,
    ChatRequest,
    Claim,
    Declined,
    Denial,
    Ending,
    Heartbeat,
    Job,
    Left,
    Manifest,
    NewCall,
    Orders,
    Received,
    Reply,
    Returned,
    Stop,
    Stopped,
    ToolList,
    TurnList,
)
from toolbus_bridge.streams import Emit, EventStream
from toolbus_bridge.tabs import FromTab, Tabs
from toolbus_bridge.turn import Turn
from toolbus_contracts.events import Cursor
from toolbus_contracts.inputs import canonical

_HOLDER_PATIENCE = 2.0
_LONGEST_WAIT = 25


@dataclass(frozen=True)
class Visit:
    """One request with a valid token."""

    request: Request
    chat: Chat
    tabs: Tabs
    endpoint: ChatEndpoint | None

    @property
    def turns(self) -> ChatEndpoint:
        if self.endpoint is None:
            raise BridgeError("not-found", "This bridge has no chat endpoint.")
        return self.endpoint

    async def answered(self, call: Call) -> Call:
        """Let a turn that waits for this call go on."""
        if self.endpoint:
            await self.endpoint.wake(self.chat)
        return call

    @property
    def call_id(self) -> str:
        return str(self.request.path_params["call_id"])

    def from_tab(self, call_id: str, claim: str, *, take: bool = False, ending: Ending | None = None) -> FromTab:
        chat = self.chat
        return FromTab(call_id=call_id, principal=chat.principal, chat=chat.id, claim=claim, take=take, ending=ending)


async def list_tools(visit: Visit, manifest: Manifest) -> ToolList:
    """Check a manifest, and get the tools that it gives a model."""
    return ToolList(tools=(await Turn.open(visit.chat, "none", manifest)).tools)


async def make_call(visit: Visit, new: NewCall) -> Call:
    """Make a call, for a model that runs elsewhere.

    It needs a token with `may_call`. The answer comes at an outcome or a wait for approval, or after 25 seconds.
    A call that failed is an answer too. The same request again is a replay.
    """
    if not visit.chat.grant.may_call:
        raise BridgeError("forbidden", "Only a token minted with may_call can make calls.")
    turn = await Turn.open(visit.chat, new.turn, new.manifest)
    call = await turn.submit(ToolCall(new.name, new.input, new.tool_call_id), step=new.step, position=new.position)
    return await visit.chat.settled(call, _LONGEST_WAIT)


async def get_call(visit: Visit) -> Call:
    """Read where a call stands."""
    return await visit.chat.get(visit.call_id)


async def approve_call(visit: Visit, approval: Approval) -> Call:
    """Approve a parked call as the end user, where policy lets the end user approve.

    For an id from a flow's `waiting_for`, the answer is that flow.
    """
    return await visit.answered(await visit.chat.decide(visit.call_id, approve=True, input=approval.input))


async def deny_call(visit: Visit, denial: Denial) -> Call:
    """Deny a parked call as the end user."""
    return await visit.answered(await visit.chat.decide(visit.call_id, approve=False, message=denial.message))


async def reply_to_question(visit: Visit, reply: Reply) -> Call:
    """Answer a flow's question, by its id in the flow's `waiting_for`. Only the first answer counts."""
    return await visit.chat.reply(visit.call_id, reply.value)


async def cancel_call(visit: Visit) -> Call:
    """Cancel a call, as far as that is safe."""
    return await visit.answered(await visit.chat.cancel(visit.call_id))


async def stop_turn(visit: Visit, stop: Stop) -> Stopped:
    """End a turn, and cancel its unfinished calls as far as that is safe."""
    if visit.endpoint:
        await visit.endpoint.stop(visit.chat, stop.turn)
    return Stopped(calls=await visit.chat.stop(stop.turn))


async def claim_call(visit: Visit, claim: Claim) -> Job:
    """Take a running call that runs in the browser. Only one tab gets it."""
    call = await visit.chat.get(visit.call_id)
    if call.state == "running" and call.runs == "browser":
        held = await visit.tabs.tell_holder(visit.from_tab(call.id, claim.claim, take=True), _HOLDER_PATIENCE)
        if held and held.job:
            return held.job
    raise BridgeError("not-offered")


async def keep_claims(visit: Visit, heartbeat: Heartbeat) -> Orders:
    """Keep a tab's claims.

    The answer is held back for up to a second. A tab sends the next heartbeat as soon as it has the answer, so it
    needs no timer, which browsers slow down in hidden tabs.
    """
    pause = min(1, visit.chat.services.limits.tab_lease / 4)
    stop: list[str] = []

    async def keep(call_id: str, claim: str) -> None:
        held = await visit.tabs.tell_holder(visit.from_tab(call_id, claim), pause)
        if held and (held.cancelled or not held.yours):
            stop.append(call_id)

    async with task_group() as tasks:
        for call_id, claim in heartbeat.claims.items():
            tasks.start_soon(keep, call_id, claim)
        await anyio.sleep(pause)
    return Orders(stop=stop)


async def answer_call(visit: Visit, answer: Answer) -> Call:
    """Say how a claimed call ended. The same answer again changes nothing; another one is `adapter-failed`."""
    chat = visit.chat
    call = await chat.get(visit.call_id)
    if call.runs != "browser":
        raise BridgeError("not-offered")
    held = None
    # Past its deadline a call is `unknown`, and the tab's answer still settles it.
    if call.state in ("running", "unknown"):
        held = await visit.tabs.tell_holder(
            visit.from_tab(call.id, answer.claim, ending=answer.ending), _HOLDER_PATIENCE
        )
        if held and not held.yours:
            raise BridgeError("claim-lost")
        call = await chat.get(call.id)
    if isinstance(answer.ending, Left):
        return call
    if held:
        with anyio.move_on_after(_LONGEST_WAIT):
            while (call := await chat.settled(call)).state == "unknown":
                await anyio.sleep(0.1)
                call = await chat.get(call.id)
    if call.state != "succeeded" and not (call.error and call.error.ran == "yes"):
        raise BridgeError("claim-lost")
    if not _agrees(answer.ending, call):
        raise BridgeError("adapter-failed")
    return call


def _agrees(ending: Ending, call: Call) -> bool:
    if call.error is None:
        return isinstance(ending, Returned) and canonical(ending.output) == canonical(call.output)
    if isinstance(ending, Declined):
        return (ending.code, ending.message) == (call.error.code, call.error.message)
    # An output that was turned down is not stored, so there is none to compare.
    return call.error.code in (
        ("invalid-output", "output-too-large") if isinstance(ending, Returned) else ("tool-failed",)
    )


async def stream_events(visit: Visit) -> EventStream:
    """Follow the chat's calls.

    Each `call` event holds a Call as it stands when it is sent. Without `Last-Event-ID` the stream starts with the
    unfinished calls and the latest of each address. A `ready` event follows. The server ends the stream after some
    seconds; open it again with the last event id.

    With the parameter `turns`, it also follows the chat's turns: `runs` lists their runs, oldest first, `turn` holds a
    TurnState, and `words` adds to a draft. The parameter is empty, or has the newest run that the page knows and then
    those that are not final, with commas between.
    """
    chat, after = visit.chat, visit.request.headers.get("last-event-id", "")
    try:
        msgspec.convert(after or None, Cursor | None)
    except msgspec.ValidationError:
        raise BridgeError("bad-request", "Last-Event-ID is not the id of an event.") from None
    known = visit.request.query_params.get("turns")
    turns = None if known is None else visit.turns.feed(chat, known.split(","))
    # Also for a stream that resumes, since `ready` tells the page that the bus is there.
    now = await chat.services.bus.cursor()
    cursor = after or now
    current = [] if after else await chat.current()

    async def follow(emit: Emit) -> None:
        async for position, call in chat.changes(cursor, turns.hear) if turns else chat.changes(cursor):
            if call:
                await emit(call, event="call", id=position)

    async def produce(emit: Emit) -> None:
        for call in current:
            await emit(call, event="call")
        await emit({}, event="ready", id=cursor)
        async with task_group() as tasks:
            tasks.start_soon(follow, emit)
            if turns:
                tasks.start_soon(turns.run, emit)
            with anyio.move_on_after(min(chat.services.limits.stream_lifetime, chat.grant.expires_at - time.time())):
                await chat.services.closing.wait()
            tasks.cancel_scope.cancel()

    return EventStream(produce)


async def chat_turn(visit: Visit, request: ChatRequest) -> EventStream:
    """Start a turn for the AI SDK's `useChat`, or follow one that has been started. The answer is a UI message stream.

    The turn runs to its end, whether or not the stream is read.
    """
    return await visit.turns.post(visit.chat, request)


async def resume_turn(visit: Visit) -> EventStream | None:
    """Stream the latest turn's reply from its start, for `useChat({ resume: true })`.

    The token names the chat, whatever `id` says. A chat with no turn answers 204.
    """
    return await visit.turns.resume(visit.chat)


async def rest_of_turn(visit: Visit, received: Received) -> EventStream:
    """Get the rest of a UI message stream that broke off."""
    return await visit.turns.rest(visit.chat, received)


async def list_turns(visit: Visit) -> TurnList:
    """Read the chat's latest turns."""
    return TurnList(turns=await visit.turns.turns(visit.chat))


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    body: type | None
    answer: type
    # Besides those that any of these routes can give.
    refusals: tuple[str, ...] = ()


_OF_A_MANIFEST = ("invalid-manifest", "tool-unavailable")
_OF_A_TURN = ("not-found", "forbidden", "call-not-found")
_OF_A_DECISION = ("call-not-found", "forbidden", "adapter-failed")

OPERATIONS = (
    Operation("POST", "/v1/chat", chat_turn, ChatRequest, EventStream, (*_OF_A_MANIFEST, *_OF_A_TURN)),
    Operation("GET", "/v1/chat/{id}/stream", resume_turn, None, EventStream, ("not-found",)),
    Operation("POST", "/v1/chat/rest", rest_of_turn, Received, EventStream, ("not-found", "call-not-found")),
    Operation("GET", "/v1/turns", list_turns, None, TurnList, ("not-found",)),
    Operation("POST", "/v1/stop", stop_turn, Stop, Stopped),
    Operation("GET", "/v1/events", stream_events, None, EventStream, ("bad-request",)),
    Operation("POST", "/v1/tools", list_tools, Manifest, ToolList, _OF_A_MANIFEST),
    Operation("POST", "/v1/calls", make_call, NewCall, Call, (*_OF_A_MANIFEST, "forbidden")),
    Operation("GET", "/v1/calls/{call_id}", get_call, None, Call, ("call-not-found",)),
    Operation("POST", "/v1/calls/{call_id}/approve", approve_call, Approval, Call, (*_OF_A_DECISION, "invalid-input")),
    Operation("POST", "/v1/calls/{call_id}/deny", deny_call, Denial, Call, _OF_A_DECISION),
    Operation("POST", "/v1/calls/{call_id}/reply", reply_to_question, Reply, Call, (*_OF_A_DECISION, "invalid-input")),
    Operation("POST", "/v1/calls/{call_id}/cancel", cancel_call, None, Call, ("call-not-found",)),
    Operation("POST", "/v1/calls/{call_id}/claim", claim_call, Claim, Job, ("call-not-found", "not-offered")),
    Operation(
        "POST",
        "/v1/calls/{call_id}/answer",
        answer_call,
        Answer,
        Call,
        ("call-not-found", "not-offered", "claim-lost", "adapter-failed"),
    ),
    Operation("POST", "/v1/heartbeat", keep_claims, Heartbeat, Orders),
)
