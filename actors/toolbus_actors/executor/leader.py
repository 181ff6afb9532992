"""One term of a leading executor: its parts, the subjects that feed them, and its clock."""

import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

import anyio
from anyio.abc import TaskGroup

from toolbus_actors.executor.api import artifacts
from toolbus_actors.executor.api.admission import Admission
from toolbus_actors.executor.api.commands import Action, Commands
from toolbus_actors.executor.api.overview import Overview
from toolbus_actors.executor.api.retirement import Retirement
from toolbus_actors.executor.calls.rechecks import Rechecks
from toolbus_actors.executor.calls.schedule import TICKS_PER_SECOND, Schedule
from toolbus_actors.executor.calls.waiters import Waiters
from toolbus_actors.executor.events.feed import Feed
from toolbus_actors.executor.events.subscriptions import Subscriptions
from toolbus_actors.executor.retention import Retention
from toolbus_actors.executor.store.budget import Budget
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.queries import Queries
from toolbus_actors.executor.store.writer import Writer
from toolbus_actors.executor.workers.dispatch import Dispatch
from toolbus_actors.executor.workers.fleet import Fleet
from toolbus_actors.executor.workers.models import Models
from toolbus_actors.executor.workers.registration import Registration
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.runtime.actor import from_core, from_peers, rejected
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Done, Retry
from toolbus_contracts.core import Command, Lookup, Routed, WhichNamed, WhoRuns
from toolbus_contracts.errors import CallNotFound, RequestRejected
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.state import refusal_result
from toolbus_contracts.queries import Request, RetireHandler, RetireTool
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import Decoder, Message
from toolbus_contracts.work import (
    Beat,
    FetchResult,
    Goodbye,
    Hello,
    Register,
    RegisterModel,
    Report,
    Subscribe,
    TakeEvents,
    Welcome,
)

log = logging.getLogger("toolbus.executor")

Work = Report | Beat | Hello | Goodbye | Subscribe | TakeEvents

_decode_routed: Decoder[Routed] = Decoder(Routed)
_decode_command: Decoder[Command] = Decoder(Command)
_decode_request: Decoder[Request] = Decoder(Request)
_decode_lookup: Decoder[Lookup] = Decoder(Lookup)
_decode_artifact_question: Decoder[WhoRuns | WhichNamed] = Decoder(WhoRuns | WhichNamed)
_decode_work: Decoder[Work] = Decoder(Work)
_decode_register: Decoder[Register | RegisterModel] = Decoder(Register | RegisterModel)
_decode_listen: Decoder[Subscribe | FetchResult] = Decoder(Subscribe | FetchResult)

_MAX_OPEN_QUERIES_PER_PEER = 4096
_TIMERS_PER_TICK = 2000


class Leader:
    def __init__(self, link: Link, journal: Journal, ledger: Ledger, tasks: TaskGroup, settings: Settings) -> None:
        self._link, self._journal, self._ledger, self._tasks, self._settings = link, journal, ledger, tasks, settings
        facts = ledger.facts
        self.writer = writer = Writer(link, journal, ledger)
        self._schedule = schedule = Schedule(settings)
        self._roster = roster = Roster(link, facts)
        self._budget = budget = Budget(journal, ledger, writer, settings)
        self._waiters = waiters = Waiters(writer)
        self._models = models = Models(writer, schedule, roster, settings)
        self._dispatch = dispatch = Dispatch(link, ledger, writer, schedule, roster, models, budget, settings)
        self._fleet = fleet = Fleet(ledger, writer, roster, dispatch, models, waiters, budget, settings)
        self._registration = Registration(link, facts, writer, roster, dispatch, budget, tasks, settings)
        self._admission = Admission(link, ledger, writer, schedule, roster, waiters, budget, tasks, settings)
        self._retention = Retention(journal, ledger, writer, roster, budget, settings)
        self._queries = index_queries = Queries(ledger)
        feed = Feed(index_queries)
        overview = Overview(link.id, journal, facts, schedule, roster, models, budget, index_queries)
        self._subscriptions = Subscriptions(facts, writer, roster, feed, budget, settings)
        self._commands = Commands(
            ledger, writer, self._admission, waiters, fleet, index_queries, feed, overview, settings
        )
        self._retirement = Retirement(facts, writer, roster, schedule, self._subscriptions, index_queries, budget)
        rechecks = Rechecks(link, ledger, writer, tasks, settings)
        writer.observers = [
            schedule.update,
            budget.update,
            waiters.update,
            fleet.update,
            models.update,
            rechecks.update,
        ]
        writer.before_commit, writer.on_events = dispatch.run_round, feed.ring
        self._open_queries: dict[Peer, set[str]] = {}
        self._listening_since = 0.0

    async def lead(self, journal_end: int, on_ready: Callable[[], None]) -> None:
        """Returns only by cancellation, or by raising Diverged."""
        # From before it leads, so that no follower deposes it while it reads itself into a long queue.
        async with self._link.listen(subjects.LEADER, from_core(self._on_ping)):
            await self.writer.take_lead(journal_end)
            await self._serve(journal_end, on_ready)

    async def _serve(self, journal_end: int, on_ready: Callable[[], None]) -> None:
        for call in sorted(self._ledger.calls.values(), key=lambda each: each.runnable or each.position):
            self._fleet.inherit(call)
            for observer in self.writer.observers:
                observer(call)
        self._budget.measure()
        link = self._link
        doors = {
            subjects.ACCEPT: from_core(self._on_routed),
            subjects.COMMAND: from_core(self._on_command),
            subjects.LOOKUP: from_core(self._on_lookup),
            subjects.ARTIFACT_FACTS: from_core(self._on_artifact_question),
            subjects.work("*"): from_peers(link, self._on_work),
            subjects.register("*", "*"): from_peers(link, self._on_register),
            subjects.listen("*", "*"): from_peers(link, self._on_listen),
            f"{self._dispatch.bounces}.>": self._fleet.bounced,
        }
        async with AsyncExitStack() as stack:
            for subject, handler in doors.items():
                await stack.enter_async_context(link.listen(subject, handler))
            for chore in (self._keep_time, self._keep_watch, self._retention.run):
                self._tasks.start_soon(chore)
            await link.settle()
            self._roster.open(first_term=journal_end == 0)
            for worker in {tool.worker for tool in self._ledger.facts.tools.values()}:
                link.connection.post(subjects.presence(worker), b"")
            on_ready()
            await self.writer.run()

    async def _keep_time(self) -> None:
        settings = self._settings
        self._listening_since = last_tick = time.monotonic()
        while True:
            await anyio.sleep(1 / TICKS_PER_SECOND)
            now = time.monotonic()
            # If this process was frozen or cut off, the silence was its own: workers get a new lease to be heard in.
            if now - last_tick > settings.lease / 3 or now - self.writer.confirmed_at > max(settings.lease / 3, 1):
                self._listening_since = now
            last_tick = now
            self._fleet.check_leases(self._listening_since)
            self._dispatch.check_probes()
            self._models.end_stranded()
            self._waiters.tell_slow()
            self._fire_timers(results_may_be_waiting=now - self._listening_since < settings.lease / 4)

    def _fire_timers(self, *, results_may_be_waiting: bool) -> None:
        now, fired, put_off = time.time(), 0, []
        while fired < _TIMERS_PER_TICK and (calls := self._schedule.pop_due(now)):
            fired += len(calls)
            for call in calls:
                # A call from before the gap may have ended in time, and its worker be about to say so.
                from_before = call.started and now - call.started.at > time.monotonic() - self._listening_since
                if (results_may_be_waiting and call.state == "running" and from_before) or not self.writer.add_all(
                    rules.expire(call, now, self._settings)
                ):
                    put_off.append(call)
        for call in put_off:
            self._schedule.update(call)
        if fired:
            self.writer.wake()

    async def _keep_watch(self) -> None:
        """An idle leader must still learn that it has been deposed, and how full the store is."""
        while True:
            await anyio.sleep(0.5)
            if time.monotonic() - self.writer.confirmed_at > 0.25:
                await self.writer.stored()
            else:
                await self._journal.extent()
            self._budget.measure()
            self._waiters.forget_silent()

    def _on_routed(self, _reply: str, data: bytes) -> None:
        routed = _decode_routed(data)
        tool = routed.request.tool
        # In a rolling deploy, a call must not be refused, or fixed to a version, by half of the list of live ones.
        doubtful = routed.revision and self._roster.in_flux(tool) and (routed.refusal or not self._roster.serving(tool))
        if doubtful:
            self._link.send(routed.reply, Retry())
        else:
            self._admission.admit(routed)

    def _on_ping(self, reply: str, _data: bytes) -> None:
        if reply:
            self._link.send(reply, Done())

    def _on_lookup(self, reply: str, data: bytes) -> None:
        if reply:
            self._link.send(reply, self._roster.entry(_decode_lookup(data).tool))

    def _on_artifact_question(self, reply: str, data: bytes) -> None:
        if reply:
            question = _decode_artifact_question(data)
            self._answer_later(CORE, reply, partial(artifacts.answer, self._ledger, self._queries, question))

    def _on_command(self, _reply: str, data: bytes) -> None:
        command = _decode_command(data)
        peer, request = Peer(command.role, command.name), _decode_request(bytes(command.request))
        if not peer.owns(command.reply) or self._budget.choked:
            return
        if isinstance(request, RetireTool | RetireHandler):
            self._answer_later(peer, command.reply, partial(self._retirement.retire, peer, request))
            return
        if not isinstance(request, Action):
            self._answer_later(peer, command.reply, partial(self._commands.query, peer, request))
            return
        try:
            self._commands.act(peer, request, command.reply)
        except RequestRejected as error:
            self._reject(command.reply, error)

    def _reject(self, reply: str, error: RequestRejected) -> None:
        self.writer.prove_lead()
        self.writer.send(reply, rejected(error))

    def _on_work(self, peer: Peer, _subject: str, reply: str, data: bytes) -> None:
        message = _decode_work(data)
        if isinstance(message, Report):
            self._fleet.report(peer.name, message)
            return
        if not reply:
            return
        match message:
            case Beat():
                self.writer.send(reply, self._fleet.beat(peer.name, message.instance))
            case Hello():
                self._fleet.hello(peer.name, message)
                self.writer.send(reply, Welcome(lease=self._settings.lease))
            case Goodbye():
                self._fleet.goodbye(peer.name, message)
                self.writer.send(reply, Done())
            case Subscribe():
                self._subscriptions.subscribe(peer.name, None, message)
                self.writer.send(reply, Done())
            case TakeEvents():
                self._subscriptions.hear(peer.name, message)
                self._answer_later(peer, reply, partial(self._subscriptions.take, peer.name, message))

    def _on_register(self, peer: Peer, subject: str, reply: str, data: bytes) -> None:
        name, message = subject.rpartition(".")[2], _decode_register(data)
        if not reply:
            return
        if isinstance(message, Register):
            self._registration.register(peer.name, name, message, reply)
        else:
            self._models.register(peer.name, name, message)
            self.writer.send(reply, Done())

    def _on_listen(self, peer: Peer, subject: str, reply: str, data: bytes) -> None:
        tool, message = subject.rpartition(".")[2], _decode_listen(data)
        if not reply:
            return
        if isinstance(message, Subscribe):
            self._subscriptions.subscribe(peer.name, tool, message)
            self.writer.send(reply, Done())
            return
        call = self._ledger.find(message.call_id)
        refused = None if call else self._ledger.find_refusal(message.call_id)
        result = call.result() if call else refusal_result(refused) if refused else None
        if result is None or tool not in (result.tool, subjects.ALL_TOOLS):
            self._reject(reply, CallNotFound(f"No call has the id {message.call_id!r}."))
        else:
            self.writer.send(reply, result)

    def _answer_later(self, peer: Peer, reply: str, query: Callable[[], Awaitable[Message]]) -> None:
        replies = self._open_queries.setdefault(peer, set())

        async def answer() -> None:
            try:
                self.writer.send(reply, await query())
            except RequestRejected as error:
                self._reject(reply, error)
            except sqlite3.OperationalError:
                log.exception("A query of the index failed.")
                self.writer.send(reply, Retry())
            finally:
                replies.remove(reply)

        if reply not in replies and len(replies) < _MAX_OPEN_QUERIES_PER_PEER:
            replies.add(reply)
            self._tasks.start_soon(answer)
