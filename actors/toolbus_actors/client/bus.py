"""The handle that apps and operators hold."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.client.caller import Caller, OnProgress, peers_of
from toolbus_actors.client.erasure import erase
from toolbus_actors.client.event import Event
from toolbus_actors.client.feed import EventReader
from toolbus_actors.client.requests import Input, answer, signal_request
from toolbus_actors.client.result import Result
from toolbus_actors.client.session import Session, list_tools
from toolbus_actors.runtime.credentials import Credentials, load_credentials
from toolbus_actors.runtime.link import decode_done, open_link
from toolbus_actors.runtime.settings import load_settings
from toolbus_contracts.calls import Cancel, Rejected, Resolve, Resume, Retry, Until, Wait
from toolbus_contracts.erasure import Erase, Erasure
from toolbus_contracts.errors import Ran, State
from toolbus_contracts.events import EVENT_TYPES, ReadEvents
from toolbus_contracts.inputs import to_json
from toolbus_contracts.lifecycle.records import AnyCallRecord
from toolbus_contracts.limits import LimitInfo, to_per
from toolbus_contracts.models.specs import ModelInfo
from toolbus_contracts.queries import (
    Activity,
    CallPage,
    CallSummary,
    HistoryPage,
    LimitPage,
    ListCalls,
    ListModels,
    ModelPage,
    Period,
    ReadActivity,
    ReadHistory,
    ReadLimits,
    ReadStatus,
    ReadTotals,
    Redeliver,
    Redelivered,
    RetireHandler,
    RetireTool,
    Status,
    Tally,
    ToolInfo,
    TotalsPage,
)
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import Decoder

_decode_redelivered: Decoder[Redelivered] = Decoder(Redelivered | Rejected | Retry)
_decode_calls: Decoder[CallPage] = Decoder(CallPage | Rejected | Retry)
_decode_history: Decoder[HistoryPage] = Decoder(HistoryPage | Rejected | Retry)
_decode_models: Decoder[ModelPage] = Decoder(ModelPage | Rejected | Retry)
_decode_activity: Decoder[Activity] = Decoder(Activity | Rejected | Retry)
_decode_totals: Decoder[TotalsPage] = Decoder(TotalsPage | Rejected | Retry)
_decode_limits: Decoder[LimitPage] = Decoder(LimitPage | Rejected | Retry)
_decode_status: Decoder[Status] = Decoder(Status | Rejected | Retry)


class History(NamedTuple):
    """All that is stored about a call: its summary, and its records in order."""

    call: CallSummary
    records: list[AnyCallRecord]


class Bus:
    """Made by `connect` or `local`."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._feed = EventReader(caller)

    @property
    def artifacts(self) -> Artifacts:
        """To read, list and remove all of the app's artifacts, or for an operator those of every app."""
        caller = self._caller
        peer = caller.peer if caller.peer.role == "operator" else caller.app or caller.peer
        return Artifacts(caller.link, peer, caller.settings)

    def session(
        self, id: str, *, principal: str, tools: Iterable[str], claims: Mapping[str, Any] | None = None
    ) -> Session:
        """`tools` is the scope: a call to any other tool is refused."""
        return Session(self._caller, id, principal, tools, claims)

    async def wait(
        self,
        call_id: str,
        timeout: float | None = None,
        *,
        until: Until = "outcome",
        on_progress: OnProgress | None = None,
    ) -> Result:
        """Return at an outcome or a paused flow, or at the timeout with the present state. It cancels nothing."""
        return await self._caller.wait(
            Wait(call_id=call_id, until=until, progress=bool(on_progress)), timeout, on_progress
        )

    async def input(self, call_id: str) -> dict[str, Any]:
        """The input that a call's tool gets: with defaults filled in, and as an approver may have changed it."""
        return await self._caller.input(call_id)

    async def approve(
        self, call_id: str, *, by: str, input: Input = None, reason: str = "", parking: int | None = None
    ) -> Result:
        """Let a parked call run, if policy still agrees.

        Args:
            by: Who approves, for the call's history.
            input: A whole input for the tool to get instead. It is validated, and judged by policy and limits, as a new
                one would be. It may not change the call's lane or business id.
            reason: For the history, which only operators read.
            parking: The `parking` of the result that the approver was shown. A call may be parked again after an
                approval. Without this, no limit or change of input that came after the first parking is approved.

        Raises:
            AlreadyDecided: Another answer, a cancel or the expiry came first. The text says which, and who.
            RequestRejected: `input` cannot be used. The call still waits.
        """
        return await self._caller.act(answer(call_id, True, by, input, reason=reason, parking=parking))

    async def deny(self, call_id: str, *, by: str, message: str = "", reason: str = "") -> Result:
        """End a parked call. The caller and the model are told `message`; only operators see `reason`.

        Raises AlreadyDecided if another answer, a cancel or the expiry came first.
        """
        return await self._caller.act(answer(call_id, False, by, reason=reason, message=message))

    async def cancel(self, call_id: str, *, by: str | None = None, force: bool = False) -> Result:
        """Stop a call. One that is running and not repeatable is only signalled, and ends with its real outcome.

        A flow may first undo its work. With `force`, which is for operators, it ends without that.
        """
        return await self._caller.act(Cancel(call_id=call_id, by=by, force=force))

    async def resolve(
        self,
        call_id: str,
        *,
        state: Literal["succeeded", "failed"],
        by: str,
        output: Any = None,
        ran: Ran = "maybe",
        reason: str = "",
        force: bool = False,
        overrule: bool = False,
    ) -> Result:
        """Settle an `unknown` call. For operators. Raises AlreadyDecided if it has been settled meanwhile.

        `state="failed", ran="no"` says that it had no effect, which frees its business id. That can also be said of a
        call that has already failed or been cancelled. If that call was `unknown` first, it takes `overrule`, since
        whoever settled it may know more. `force` resolves a call even while its worker is running it.
        """
        encoded = msgspec.Raw(to_json(output))
        return await self._caller.act(
            Resolve(
                call_id=call_id,
                state=state,
                by=by,
                output=encoded,
                ran=ran,
                reason=reason,
                force=force,
                overrule=overrule,
            )
        )

    async def signal(self, call_id: str, name: str, value: Any = None, key: str | None = None) -> Result:
        """Give a flow the value that `flow.wait(name)` returns. A signal that comes before its wait is kept.

        The same `key` counts once, so pass a webhook's delivery id. Raises WrongState if the flow has ended, and
        RequestRejected if it waits for another type of value.

        With a `wait_id` from `waiting_for` as its `key`, it answers only that wait, and raises AlreadyDecided if the
        wait has ended in another way.
        """
        return await self._caller.act(signal_request(call_id, name, value, key))

    async def resume(self, call_id: str, *, by: str, skip: bool = False, paused_at: float | None = None) -> Result:
        """Let a paused flow try again. For operators.

        `skip=True` accepts that its code no longer asks for some recorded writes. What it asks for instead is then run.

        `paused_at` is the `at` of the `Paused` record that was read in its history. With it, this raises AlreadyDecided
        if the flow has paused again since.
        """
        request = Resume(call_id=call_id, request_id=os.urandom(12).hex(), by=by, skip=skip, paused_at=paused_at)
        return await self._caller.act(request)

    async def erase(self, *, principal: str, by: str, app: str | None = None, wait: bool = False) -> Erasure:
        """Erase a principal's calls and artifacts, and cancel those that are unfinished. This cannot be undone.

        They are out of sight at once, and leave every file within 24 hours. Their keys and business ids then give
        `result-gone`. `by` says who asked. An app erases its own principals, and an operator names the `app`.
        With `wait`, it returns when the cancelled calls have ended and the bytes are gone, which rewrites the journal.
        """
        return await erase(self._caller, Erase(principal=principal, by=by, app=app), wait=wait)

    async def cursor(self) -> str:
        """A cursor for `events` that stands after every event so far."""
        return await self._feed.cursor()

    async def events(
        self,
        *,
        after: str | None = None,
        app: str | None = None,
        principal: str | None = None,
        session: str | None = None,
        tool: str | None = None,
        call_id: str | None = None,
        types: Iterable[str] = (),
    ) -> AsyncIterator[Event]:
        """Every kept event after the cursor, or from the oldest on, and then new ones without end."""
        wanted = [types] if isinstance(types, str) else list(types)
        if unknown := set(wanted) - set(EVENT_TYPES):
            raise ValueError(f"No event has the type {min(unknown)!r}. They are: {', '.join(EVENT_TYPES)}.")
        request = ReadEvents(
            after=after or "0", app=app, principal=principal, session=session, tool=tool, call_id=call_id, types=wanted
        )
        async for event in self._feed.follow(request):
            yield Event(event, partial(self.wait, event.call_id, 0), partial(self.input, event.call_id))

    async def tools(self, names: Iterable[str] | None = None) -> list[ToolInfo]:
        """Registered tools, by name. Only operators see the size of their queues."""
        return await list_tools(self._caller, [names] if isinstance(names, str) else names)

    async def retire_tool(self, name: str) -> None:
        """Take a tool out of the catalog, if it is there. For operators.

        Raises WrongState while a live worker serves it, or one of its calls is unfinished or `unknown`.
        """
        await self._caller.ask(RetireTool(tool=name), decode_done)

    async def retire_handler(self, worker: str, name: str) -> None:
        """Forget a durable handler and its place, if there is one. Raises WrongState while it runs. For operators."""
        await self._caller.ask(RetireHandler(worker=worker, handler=name), decode_done)

    async def redeliver(self, worker: str, name: str, *, call_id: str | None = None) -> int:
        """Give a durable handler its set-aside events again, or those of one call. Returns how many. For operators."""
        request = Redeliver(worker=worker, handler=name, call_id=call_id)
        return (await self._caller.ask(request, _decode_redelivered)).events

    async def models(self) -> list[ModelInfo]:
        """Live models with their health, in order of rank."""
        return (await self._caller.ask(ListModels(), _decode_models)).models

    async def calls(
        self,
        *,
        app: str | None = None,
        principal: str | None = None,
        session: str | None = None,
        tool: str | None = None,
        state: State | None = None,
        parent: str | None = None,
        once: str | None = None,
        lane: str | None = None,
        search: str | None = None,
        since: float | None = None,
        until: float | None = None,
        order: Literal["newest", "expiry"] = "newest",
        before: str | None = None,
        limit: int = 50,
    ) -> list[CallSummary]:
        """Calls and refusals, newest first. For the next page, pass the last one's `cursor` as `before`.

        `parent` is a flow's call id, and `once` a business id. Each word of `search` must be a part of the principal,
        session, tool, key, business id or lane, in any letter case. `since` and `until` are Unix times.
        `order="expiry"` lists the parked calls, the one that expires soonest first.
        """
        found: list[CallSummary] = []
        request = ListCalls(app=app, principal=principal, session=session, tool=tool, state=state, before=before)
        request = replace(request, parent=parent, once=once, lane=lane, search=search)
        request = replace(request, since=since, until=until, order=order)
        while len(found) < limit:
            page = await self._caller.ask(replace(request, limit=min(limit - len(found), 1000)), _decode_calls)
            found += page.calls
            if not page.more:
                break
            request = replace(request, before=found[-1].cursor)
        return found

    async def history(self, call_id: str) -> History:
        """Every record of a call, with its input, output and raw errors. For operators."""
        records: list[AnyCallRecord] = []
        while True:
            page = await self._caller.ask(ReadHistory(call_id=call_id, skip=len(records)), _decode_history)
            records += page.records
            if not page.more:
                return History(page.call, records)

    async def activity(self, period: Period = "1h", *, tool: str | None = None) -> Activity:
        """Outcomes and latencies over the last 15m, 1h, 24h or 7d, in steps. For operators."""
        return await self._caller.ask(ReadActivity(period=period, tool=tool), _decode_activity)

    async def totals(self) -> dict[str, Tally]:
        """Each tool's outcomes and latencies so far. For operators."""
        found: dict[str, Tally] = {}
        while True:
            page = await self._caller.ask(ReadTotals(after=next(reversed(found), None)), _decode_totals)
            found.update(page.tools)
            if not page.more:
                return found

    async def limits(
        self, name: str | None = None, *, per: str | None = None, app: str | None = None, top: int = 10
    ) -> list[LimitInfo]:
        """The limits in force, or the named one, each with its `top` counts that are nearest to the maximum.

        With `per`, each has only the count for that value, in `app` or else the app of these credentials. An app sees
        only its own counts, and no limit without a `per`.
        """
        if per is not None:
            per, app = to_per(per), app or (self._caller.app and self._caller.app.name)
        request, found = ReadLimits(name=name, per=per, app=app, top=top), list[LimitInfo]()
        while True:
            page = await self._caller.ask(request, _decode_limits, resend_after=3)
            found += page.limits
            if not page.more:
                return found
            request = replace(request, after=found[-1].name)

    async def status(self) -> Status:
        """Workers, handlers and the store. For operators."""
        return await self._caller.ask(ReadStatus(), _decode_status)


@asynccontextmanager
async def connect(
    url: str | None = None,
    creds: Credentials | str | Path | None = None,
    *,
    settings: Settings | None = None,
    connect_within: float = 10,
) -> AsyncIterator[Bus]:
    """Connect by the arguments, else TOOLBUS_URL and TOOLBUS_CREDS, else to the `toolbus dev` of TOOLBUS_DIR.

    It keeps trying for `connect_within` seconds, since an app often starts beside its bus, then raises BusUnavailable.
    """
    credentials, settings = load_credentials("app", url, creds), settings or load_settings()
    peers = {peer for peer in peers_of(credentials) if peer}
    async with open_link(credentials, credentials.user, peers, min(connect_within, settings.unavailable_after)) as link:
        caller = Caller(link, settings)
        try:
            yield Bus(caller)
        finally:
            caller.close()
