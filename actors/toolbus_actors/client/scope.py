"""The tool scope: what a model may call in one turn, and how its calls become calls on the bus."""

import hashlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack
from urllib.parse import quote

import anyio
import msgspec

from toolbus_actors.client.arguments import ArgumentChecks, Arguments
from toolbus_actors.client.requests import CallOptions, Input, checked_text
from toolbus_actors.client.result import CallFailed, Result
from toolbus_actors.client.scope_types import Approve as Approve
from toolbus_actors.client.scope_types import OfCall
from toolbus_actors.client.scope_types import ScopeOptions as ScopeOptions
from toolbus_actors.client.scope_types import ToolCall as ToolCall
from toolbus_actors.client.scope_types import ToolRoute as ToolRoute
from toolbus_actors.client.scope_types import UserAnswer as UserAnswer
from toolbus_actors.client.session import Session
from toolbus_actors.runtime.checks import Unfinished
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.calls import Provenance
from toolbus_contracts.errors import AlreadyDecided, BusUnavailable, Forbidden, ToolbusError
from toolbus_contracts.inputs import InputProblem, parse_json, to_json, whole_json_text
from toolbus_contracts.policy import Deny
from toolbus_contracts.settings import KIB
from toolbus_contracts.tools import ToolSpec

log = logging.getLogger("toolbus.scope")

T = TypeVar("T")

_MAX_TEXT = 512
_MAX_DEPTH = 100
# How long a cancelled task stays to tell a bus that does not answer.
_CANCEL_PATIENCE = 10
_LOOK_AGAIN_AFTER = 1.0

# Whether the caller asks the end user about a call that stands so.
Asks = Callable[[Result], object]


def default_key(turn: str, step: int | str, position: int, call_id: str | None) -> str:
    """Stored calls are found by it, so it must never change. The JavaScript scope makes the same one."""
    parts = (turn, str(step), str(position), call_id or "")
    key = "/".join(quote(part, safe="!*'()", errors="replace") for part in parts)
    return key if len(key) <= _MAX_TEXT else hashlib.sha256(key.encode()).hexdigest()


class ToolScope:
    """The session's tools for one turn. `turn` names the turn, and must be the same after a restart."""

    def __init__(self, session: Session, *, turn: str, **options: Unpack[ScopeOptions]) -> None:
        if unknown := options.keys() - ScopeOptions.__optional_keys__:
            raise TypeError(f"A tool scope has no option {min(unknown)!r}.")
        if options.get("errors", "return") not in ("return", "raise"):
            raise ValueError('errors must be "return" or "raise".')
        self.turn = checked_text("A turn", turn)
        self.routes = _routes(options.get("tools", session.tools))
        self.session = session.narrowed(route.tool for route in self.routes.values())
        self._options = options
        self._definitions: dict[str, ToolSpec] = {}
        self._checks = ArgumentChecks(session.settings.check_timeout)
        self._missing: list[str] = []
        # Calls that are sent at the same moment can overtake each other, so one is accepted before the next is sent.
        self._order = anyio.Lock(fast_acquire=True)
        self._asking = anyio.Lock()
        self._running: set[anyio.CancelScope] = set()
        self._cancelled = False

    async def definitions(self) -> list[ToolSpec]:
        """The tools under the names that the model sees. One that no worker has ever registered is left out."""
        if len(self._definitions) < len(self.routes):
            specs = {spec.name: spec for spec in await self.session.definitions()}
            self._definitions = {
                name: msgspec.structs.replace(spec, name=name, description=route.description or spec.description)
                for name, route in self.routes.items()
                if (spec := specs.get(route.tool))
            }
            if (missing := [name for name in self.session.tools if name not in specs]) and missing != self._missing:
                log.warning("No worker has registered %s, so the model is not offered it.", ", ".join(missing))
            self._missing = missing
        return list(self._definitions.values())

    async def run(self, calls: Iterable[ToolCall], *, step: int | str, leave: Container[str] = ()) -> list[Result]:
        """Run the calls of one model response together, and give one result for each, in their order.

        `step` tells the turn's responses apart. The same response under the same step is a replay.
        Calls to the names in `leave` are passed over. Cancelling this leaves its calls, as it does in `Session.call`.
        """
        # The user's functions come first, so that one that raises does not leave half a response run.
        prepared = [
            (call, await self._prepare(call, step, position))
            for position, call in enumerate(calls)
            if call.name not in leave
        ]
        results: dict[int, Result] = {}

        async def run_one(index: int) -> None:
            call, options = prepared[index]
            results[index] = await self._run(call, options, partial(self._send, last=index == len(prepared) - 1))

        async with task_group() as group:
            for index in range(len(prepared)):
                group.start_soon(run_one, index)
        return [self._checked(results[index]) for index in range(len(prepared))]

    async def call(self, call: ToolCall, *, step: int | str, position: int, asks: Asks | None = None) -> Result:
        """Run one call, for a framework that starts a task for each. They are accepted in the order of starting.

        `asks(result)` is true where the framework itself asks the end user. `wait_for_approval` then waits no longer.
        """
        async with self._order:
            options = await self._prepare(call, step, position)
        return self._checked(await self._run(call, options, self._send, asks))

    async def submit(self, call: ToolCall, *, step: int | str, position: int, invalid: str | None = None) -> Result:
        """Return once the call is accepted or refused. Nothing cancels it after that."""
        return await self._send(call, await self._prepare(call, step, position, invalid))

    async def look_up(self, call: ToolCall, *, step: int | str, position: int, invalid: str | None = None) -> Result:
        """What `submit` made of this call. If it made nothing, the call is recorded as cancelled, and never runs."""
        return await self._find(call, await self._prepare(call, step, position, invalid))

    async def park(self, call: ToolCall, *, step: int | str, position: int) -> bool:
        """Make the call only if it then waits for the end user's approval, and say whether it does. Nothing starts."""
        session, tool = self._target(call)
        async with self._order:
            return await session.park(tool, call.input, **await self._prepare(call, step, position))

    async def decide(self, call_id: str, approved: UserAnswer) -> None:
        """Carry the end user's answer to a call, such as a flow's, if it still waits for one."""
        if call_id in parked_for_the_user(found := await self.session.wait(call_id, 0)):
            await self._decide(found, approved)

    async def resume(self, call: ToolCall, *, step: int | str, position: int, approved: UserAnswer) -> Result:
        """Carry the end user's answer to a call that was parked. One that never was is cancelled, not run.

        `call` is what the model asked for. To change its input, pass `approved=Approve(input)`; if that input cannot be
        used, this raises RequestRejected and the call stays parked.
        """
        async with self._order:
            options = await self._prepare(call, step, position)
        result = await self._run(call, options, partial(self._answer, approved=approved))
        return self._checked(result) if approved else result

    def cancel(self) -> None:
        """Stop the turn. `run` starts nothing more, and still gives every call its true result."""
        self._cancelled = True
        for running in self._running:
            running.cancel()

    def for_model(self, call: ToolCall, result: Result) -> Any:
        """The JSON value that answers `call` in a transcript."""
        route = self.routes.get(call.name)
        return (
            result.with_edit(route.for_model(result)) if result.ok and route and route.for_model else result.for_model()
        )

    def text_for_model(self, call: ToolCall, result: Result) -> str:
        """`for_model` as text, for providers whose tool results must be strings."""
        value = self.for_model(call, result)
        return value if isinstance(value, str) and value.strip() else to_json(value).decode()

    async def _prepare(self, call: ToolCall, step: int | str, position: int, invalid: str | None = None) -> CallOptions:
        own, route = self._options, self.routes.get(call.name)
        key, asks = call.key, False
        if "needs_approval" in own or ("key" in own and key is None):
            if isinstance(given := await self._arguments_of(call), Unfinished):
                # A faster machine might find it valid, and run it without its business id or its approval.
                invalid = f"The check of the input {given.why}."
            else:
                key = await _consult(own["key"], given, None) if "key" in own and key is None else key
                asks = await _consult(own["needs_approval"], given, True) if "needs_approval" in own else False
        return CallOptions(
            key=default_key(self.turn, step, position, call.id) if key is None else checked_text("A key", key),
            invalid=invalid,
            needs_approval=bool(asks or (route and route.needs_approval)),
            component=route.component if route else None,
            provenance=Provenance(provider=_fit(call.provider), model=_fit(call.model), tool_call_id=_fit(call.id)),
            timeout=own.get("timeout"),
            start_within=own.get("start_within"),
            max_output_bytes=own.get("max_output_bytes", 32 * KIB),
            on_progress=partial(own["on_progress"], call) if "on_progress" in own else None,
        )

    async def _arguments_of(self, call: ToolCall) -> Arguments | Unfinished | None:
        """None if the call names no tool of the scope, or its input is no object."""
        if call.name in self.routes and call.name not in self._definitions:
            await self.definitions()
        spec, input = self._definitions.get(call.name), parsed_input(call.input)
        return None if spec is None or input is None else await self._checks.with_defaults(spec, input)

    async def _run(
        self,
        call: ToolCall,
        options: CallOptions,
        start: Callable[[ToolCall, CallOptions], Awaitable[Result]],
        asks: Asks | None = None,
    ) -> Result:
        if not self._cancelled:
            with anyio.CancelScope() as running:
                self._running.add(running)
                try:
                    return await self._follow(call, await start(call, options), options, asks)
                finally:
                    self._running.discard(running)
        return await self._withdraw(call, options)

    def _target(self, call: ToolCall) -> tuple[Session, str]:
        # A name that was not offered is refused, even if the session has a tool of that name.
        route = self.routes.get(call.name)
        return (self.session, route.tool) if route else (self.session.narrowed([]), call.name)

    async def _send(self, call: ToolCall, options: CallOptions, *, last: bool = False) -> Result:
        session, tool = self._target(call)
        async with self._order:
            if not last:
                return await session.submit(tool, call.input, **options)
        # Nothing can overtake the last call, so one exchange serves for all of it.
        return await session.call(tool, call.input, **options)

    async def _answer(self, call: ToolCall, options: CallOptions, *, approved: UserAnswer) -> Result:
        async with self._order:
            found = await self._find(call, options)
            if found.state != "awaiting-approval":
                return found
            if found.approver == "principal":
                # The approval sets it going, so stopping the turn cancels it.
                return replace(await self._decide(found, approved), replayed=_made_elsewhere(found))
            return found if approved or _made_elsewhere(found) else await self.session.cancel(found.call_id)

    async def _follow(self, call: ToolCall, first: Result, options: CallOptions, asks: Asks | None) -> Result:
        result = first
        wait = partial(self.session.wait, first.call_id, on_progress=options["on_progress"])
        waits = self._options.get("wait_for_approval")
        asked: set[str] = set()

        def to_ask(now: Result) -> list[str]:
            return [id for id in parked_for_the_user(now) if id not in asked] if "approve" in self._options else []

        try:
            while not result.finished:
                if result.state in ("queued", "running", "waiting"):
                    result = await wait(until="parked")
                if parked := to_ask(result):
                    asked.update(parked)
                    result = await self._ask(call, result, parked)
                elif result.finished or result.state == "paused" or not waits or (asks and asks(result)):
                    break
                elif asks or "approve" in self._options:
                    result = await self._wait_or_notice(result, wait, lambda now: to_ask(now) or (asks and asks(now)))
                else:
                    result = await wait()
        except (anyio.get_cancelled_exc_class(), Exception) as error:
            # An error in a callback takes the caller away too. After an outage, the same key finds the call again.
            if not first.replayed and not isinstance(error, BusUnavailable):
                with anyio.move_on_after(_CANCEL_PATIENCE, shield=True), suppress(ToolbusError):
                    await (self.session.cancel if self._cancelled else self.session.leave)(first.call_id)
            raise
        return replace(result, replayed=first.replayed)

    async def _wait_or_notice(self, parked: Result, wait: Callable[[], Awaitable[Result]], wanted: Asks) -> Result:
        """The bus tells no waiter when a flow goes on from one wait to the next, which may be for the end user."""

        async def look() -> None:
            while not wanted(await self.session.wait(parked.call_id, 0)):
                await anyio.sleep(_LOOK_AGAIN_AFTER)
            group.cancel_scope.cancel()

        async with task_group() as group:
            group.start_soon(look)
            await wait()
            group.cancel_scope.cancel()
        return await self.session.wait(parked.call_id, 0)

    async def _ask(self, call: ToolCall, result: Result, parked: list[str]) -> Result:
        """Ask the end user about the call, or about those parked calls of its flow. Returns where it then stands."""
        approve = self._options["approve"]
        if result.call_id in parked:
            async with self._asking:
                given = await self._arguments_of(call)
                approved = None if isinstance(given, Unfinished) else await _consult(approve, given, None)
            return result if approved is None else await self._decide(result, approved)
        for each in (each for each in result.waiting_for if each.call_id in parked):
            spec, arguments = await self.session.definition_of(each.name), await self.session.input(each.call_id)
            async with self._asking:
                answer = approve(spec, arguments) if spec else None
                approved = await answer if inspect.isawaitable(answer) else answer
            if approved is not None:
                await self._decide(await self.session.wait(each.call_id, 0), approved)
        return result

    async def _decide(self, parked: Result, approved: UserAnswer) -> Result:
        """Give the end user's answer, and return where the call then stands. An earlier decision wins."""
        try:
            if approved:
                input = approved.input if isinstance(approved, Approve) else None
                return await self.session.approve(parked.call_id, input=input)
            return await self.session.deny(
                parked.call_id, message=approved.message if isinstance(approved, Deny) else ""
            )
        except (AlreadyDecided, Forbidden):
            # After the earlier one, the call may wait for an operator.
            return await self.session.wait(parked.call_id, 0)

    async def _find(self, call: ToolCall, options: CallOptions) -> Result:
        session, tool = self._target(call)
        return await session.look_up(tool, call.input, **options)

    async def _withdraw(self, call: ToolCall, options: CallOptions) -> Result:
        first = await self._find(call, options)
        if first.finished or _made_elsewhere(first):
            return first
        await self.session.cancel(first.call_id)
        return replace(await self.session.wait(first.call_id, until="parked"), replayed=first.replayed)

    def _checked(self, result: Result) -> Result:
        if self._options.get("errors") == "raise" and result.error and result.finished and not self._cancelled:
            raise CallFailed(result)
        return result


async def _consult(function: OfCall[T], given: Arguments | None, otherwise: T) -> T:
    """Ask one of the user's functions. It need not cope with a call that the bus is going to refuse."""
    if given is None:
        return otherwise
    try:
        answer = function(given.spec, given.copy())
        return await answer if inspect.isawaitable(answer) else answer
    except Exception:
        if await given.may_be_valid():
            raise
        return otherwise


def waits_for_the_user(result: Result) -> bool:
    """The call itself is parked, and the end user may approve it."""
    return result.state == "awaiting-approval" and result.approver == "principal"


def parked_for_the_user(result: Result) -> list[str]:
    """The ids of the calls that the end user may approve: this one, or those that this flow waits for."""
    if waits_for_the_user(result):
        return [result.call_id]
    return [each.call_id for each in result.waiting_for if each.kind == "approval" and each.approver == "principal"]


def _made_elsewhere(result: Result) -> bool:
    """It was met through a business id. A scope always sends a provenance, which only the call's maker is shown."""
    return result.replayed and result.provenance is None


def _routes(tools: Iterable[str] | Mapping[str, str | ToolRoute]) -> dict[str, ToolRoute]:
    if isinstance(tools, str):
        raise TypeError("tools must be a list of names, not one text.")
    named = tools if isinstance(tools, Mapping) else {name: name for name in tools}
    return {name: ToolRoute(route) if isinstance(route, str) else route for name, route in named.items()}


def parsed_input(input: Input) -> dict[str, Any] | None:
    try:
        data = whole_json_text(input) if isinstance(input, str | bytes) else input
        value = parse_json((data.strip() or b"{}") if isinstance(data, bytes) else to_json(data or {}), _MAX_DEPTH)
    except InputProblem:
        return None
    return value if isinstance(value, dict) else None


def _fit(text: str | None) -> str | None:
    return text[:_MAX_TEXT].encode(errors="replace").decode() if text else None
