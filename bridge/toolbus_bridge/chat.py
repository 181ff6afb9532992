"""One chat as its end user may see it and act on it. Everything is read from the bus; nothing is kept here."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import anyio
from msgspec.structs import replace

from toolbus_actors.client.bus import Bus
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import default_key
from toolbus_bridge.catalog import Catalog, Entry, model_name
from toolbus_bridge.errors import CODES, BridgeError, Incident, Incidents
from toolbus_bridge.limits import Limits
from toolbus_bridge.messages import Address, Call
from toolbus_bridge.stand_ins import StandIn
from toolbus_bridge.tokens import Grant, Tokens
from toolbus_contracts import keys
from toolbus_contracts.errors import AlreadyDecided, CallNotFound, Failure, Forbidden, RequestRejected, failure
from toolbus_contracts.events import EVENTS_PER_RECORD
from toolbus_contracts.inputs import to_json
from toolbus_contracts.queries import CallSummary

APPLIED = {"status": "applied"}
CONFLICT = Failure(code="adapter-failed", message=CODES["adapter-failed"].message, retryable=False, ran="no")

_STATES = (
    "awaiting-approval",
    "queued",
    "running",
    "waiting",
    "paused",
    "succeeded",
    "failed",
    "denied",
    "cancelled",
    "unknown",
)
_EVENTS = [f"call.{state}" for state in (*_STATES, "refused")]
# These refuse a second request for a call, and say nothing about how the first one went.
_ABOUT_A_REPLAY = ("key-conflict", "replay-denied")
_RECENT_CALLS = 1000
_READS_PER_ADDRESS = 32
# For a call that a stopped turn had already sent, in this copy or another.
_STRAGGLER_WAIT = 0.5
_SPOILED = "The tool ran, but its output could not be used. Do not call it again for this."


@dataclass(frozen=True, slots=True)
class Services:
    """What a running bridge gives to each chat."""

    bus: Bus
    catalog: Catalog
    tokens: Tokens
    limits: Limits
    incidents: Incidents


def failed(call: Call, error: Failure) -> Call:
    told = {"code": error.code, "message": error.message, "retryable": error.retryable, "ran": error.ran}
    return replace(call, state="failed", error=error, output=None, for_model={"status": "failed", "error": told})


def _described(result: Result, entry: Entry | None, *, shown: bool) -> Call:
    return Call(
        id=result.call_id,
        name=model_name(entry.address) if entry else result.tool,
        order=keys.position_of(result.call_id) or 0,
        state=result.state,
        for_model=APPLIED if entry and result.ok else result.for_model(),
        address=entry.address if entry and shown else None,
        runs=entry.runs if entry else "worker",
        error=result.error and replace(result.error, artifact=None),
        replayed=result.replayed,
    )


class Chat:
    """Made by `Bridge.chat`, or for a request from its token. It never has more than the principal's rights."""

    def __init__(self, services: Services, grant: Grant) -> None:
        self.id = grant.chat
        self.principal = grant.principal
        self.claims = grant.claims
        self.grant = grant
        self.services = services
        self._session = services.bus.session(self.id, principal=self.principal, tools=[], claims=grant.claims)

    async def get(self, call_id: str) -> Call:
        """Where a call of this chat stands. Raises BridgeError."""
        if stand_in := StandIn.read(call_id, self.seal):
            return await self._view_through(stand_in, await self._read(stand_in.call_id))
        return await self.view(await self._own(call_id))

    async def settled(self, call: Call, timeout: float | None = None) -> Call:
        """Wait until a call has an outcome or is parked for approval. This cancels nothing."""
        if call.state not in ("queued", "running"):
            return call
        stand_in = StandIn.read(call.id, self.seal)
        result = await self._session.wait(stand_in.call_id if stand_in else call.id, timeout, until="parked")
        now = await (self._view_through(stand_in, result) if stand_in else self.view(result))
        return replace(now, replayed=call.replayed)

    async def met(self, call_id: str, name: str) -> Call:
        """The call that a business id led to, when the model asked for the tool `name`."""
        result, catalog = await self._read(call_id), self.services.catalog
        same_address = catalog.entry_of(result.component, result.tool) is catalog.entry_named(name)
        if not result.finished and result.session == self.id and result.provenance and same_address:
            # The page follows it already, and may have to approve it.
            return await self.view(result)
        now = int(await self.services.bus.cursor()) // EVENTS_PER_RECORD
        return await self._view_through(StandIn(call_id, now, name), result)

    async def input(self, call: Call) -> dict[str, Any] | None:
        """What a call was accepted with. None for a refusal."""
        stand_in = StandIn.read(call.id, self.seal)
        try:
            accepted: dict[str, Any] = await self._session.input(stand_in.call_id if stand_in else call.id)
        except RequestRejected:
            return None
        return accepted

    async def decide(self, call_id: str, *, approve: bool) -> Call:
        """Answer as the end user. The same answer again changes nothing; the opposite one is `adapter-failed`."""
        await self._own(call_id)
        try:
            return await self.view(await (self._session.approve if approve else self._session.deny)(call_id))
        except Forbidden:
            raise BridgeError("forbidden", "Only an operator may answer for this call.") from None
        except CallNotFound:
            raise BridgeError("call-not-found") from None
        except (AlreadyDecided, RequestRejected):
            # The bus's own words name whoever decided.
            raise BridgeError("adapter-failed", "This call is not waiting for that answer.") from None

    async def cancel(self, call_id: str) -> Call:
        await self._own(call_id)
        return await self.view(await self._session.cancel(call_id))

    async def stop(self, turn: str) -> list[Call]:
        """Cancel a turn's unfinished calls, as far as that is safe. Stop its model first."""
        stopped: dict[str, Call] = {}
        for pause in (0, _STRAGGLER_WAIT):
            await anyio.sleep(pause)
            # Newest first: cancelling an older call would let the next in its lane start.
            for call in await self.of_turn(turn):
                if call.state in _STATES[:3] and call.call_id not in stopped and await self.find(call.call_id):
                    stopped[call.call_id] = await self.cancel(call.call_id)
        return list(stopped.values())

    async def of_turn(self, turn: str) -> list[CallSummary]:
        """Those of the recent calls that have a turn's default keys."""
        prefix = default_key(turn, "", 0, None).removesuffix("/0/")
        return [call for call in await self.recent() if call.key.startswith(prefix)]

    async def recent(self) -> list[CallSummary]:
        """The chat's latest calls of the catalog's tools, newest first."""
        found = await self.services.bus.calls(principal=self.principal, session=self.id, limit=_RECENT_CALLS)
        tools = self.services.catalog.bus_tools
        return [call for call in found if call.tool in tools and call.code not in _ABOUT_A_REPLAY]

    async def current(self) -> list[Call]:
        """What a page that has just loaded needs: unfinished calls, and each address's latest call and success."""
        unshown: dict[str, set[Address]] = defaultdict(set)
        for entry in self.services.catalog.entries.values():
            unshown[entry.bus_tool].add(entry.address)
        reads = {tool: _READS_PER_ADDRESS * len(addresses) for tool, addresses in unshown.items()}
        seen: set[Address] = set()
        calls = []
        for summary in await self.recent():
            if summary.state not in _STATES[:3]:
                if not unshown[summary.tool] or not reads[summary.tool]:
                    continue
                reads[summary.tool] -= 1
            if (call := await self.find(summary.call_id)) is None:
                continue
            first_success = call.state == "succeeded" and call.address in unshown[summary.tool]
            if not call.finished or first_success or (call.address and call.address not in seen):
                calls.append(call)
            if call.address:
                seen.add(call.address)
                if first_success:
                    unshown[summary.tool].remove(call.address)
        return calls[::-1]

    async def changes(self, after: str) -> AsyncIterator[tuple[str, Call | None]]:
        """For each event after a cursor, without end: its cursor, and its call as it stands by now if that is news."""
        bus, tools = self.services.bus, self.services.catalog.bus_tools
        last: Call | None = None
        async for event in bus.events(after=after, principal=self.principal, session=self.id, types=_EVENTS):
            shown = event.tool in tools and event.code not in _ABOUT_A_REPLAY
            call = await self.find(event.call_id) if shown else None
            # Each start is told once, also if it looks like the last one: it is a new offer to the tabs.
            is_news = event.type == "call.running" if call and call.state == "running" else call != last
            yield event.cursor, call if is_news else None
            last = call or last

    async def find(self, call_id: str) -> Call | None:
        try:
            return await self.get(call_id)
        except BridgeError:
            return None

    def seal(self, data: bytes) -> str:
        return self.services.tokens.seal(self.grant, data)

    async def report(self, code: str, cause: BaseException, call_id: str | None = None) -> None:
        await self.services.incidents.report(Incident(code, cause, self.principal, self.id, call_id))

    async def view(self, result: Result) -> Call:
        """One of this chat's own calls."""
        entry = self.services.catalog.entry_of(result.component, result.tool)
        call = _described(result, entry, shown=not (result.error and result.error.code in _ABOUT_A_REPLAY))
        if result.error and result.error.code == "key-conflict":
            return failed(call, CONFLICT)
        if result.approver:
            return replace(call, approver=result.approver, input=await self.input(call))
        return await self._with_output(call, entry, result.output) if entry and result.ok else call

    async def _view_through(self, stand_in: StandIn, result: Result) -> Call:
        catalog = self.services.catalog
        entry = catalog.entry_named(stand_in.name)
        if result.tool != (
            entry.bus_tool if entry else stand_in.name if stand_in.name in catalog.default_tools else ""
        ):
            raise BridgeError("call-not-found")
        # The bus shows a provenance only to the call's own principal. Another's data stays off this page, and so does a
        # parked call, which this page can neither approve nor follow.
        shown = result.provenance is not None and result.state != "awaiting-approval"
        call = replace(_described(result, entry, shown=shown), id=stand_in.id(self.seal), order=stand_in.order)
        return await self._with_output(call, entry, result.output) if entry and result.ok else call

    async def _with_output(self, call: Call, entry: Entry, output: Any) -> Call:
        try:
            if entry.output_check and (problem := entry.output_check.problem(output)):
                raise ValueError(f"The output breaks the catalog's schema: {problem}")
            for_model = APPLIED if entry.projection is None else entry.projection(output)
            if (size := len(to_json(for_model))) > self.services.limits.model_output_bytes:
                raise ValueError(f"The projection has {size:,} bytes, which is over Limits.model_output_bytes.")
        except Exception as error:
            await self.report("invalid-output", error, call.id)
            return failed(call, failure("invalid-output", _SPOILED))
        return replace(call, output=output if call.address else None, for_model=for_model)

    async def _read(self, call_id: str) -> Result:
        if keys.position_of(call_id) is None:
            raise BridgeError("call-not-found")
        try:
            return await self._session.wait(call_id, 0)
        except CallNotFound:
            raise BridgeError("call-not-found") from None

    async def _own(self, call_id: str) -> Result:
        """The app's other calls, also those under this chat's id, are not the page's business."""
        result = await self._read(call_id)
        catalog = self.services.catalog
        is_default = result.component is None and result.tool in catalog.default_tools
        if result.session != self.id or not (is_default or catalog.entry_of(result.component, result.tool)):
            raise BridgeError("call-not-found")
        return result
