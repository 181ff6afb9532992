"""What comes from the other core actors: checked calls, the requests of apps and operators, and lookups."""

from functools import partial

from toolbus_actors.executor.api import approvers, artifacts, conversations
from toolbus_actors.executor.api.admission import Admission
from toolbus_actors.executor.api.commands import Action, Commands
from toolbus_actors.executor.api.credit import Credits
from toolbus_actors.executor.api.overview import Overview
from toolbus_actors.executor.api.replies import Replies
from toolbus_actors.executor.api.retirement import Retirement
from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.erasure import Erasing
from toolbus_actors.executor.events import Events
from toolbus_actors.executor.flows import Flows
from toolbus_actors.executor.limits.usage import LimitUsage
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers import Workers
from toolbus_actors.runtime.actor import from_core
from toolbus_contracts import subjects
from toolbus_contracts.calls import Retry
from toolbus_contracts.core import Command, Lookup, Routed, WhichNamed, WhoRuns
from toolbus_contracts.erasure import Erase, ScrubNow
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.models.conversations import LookupTurn
from toolbus_contracts.queries import ReadLimits, Redeliver, Request, RetireHandler, RetireTool
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import Decoder

_decode_routed: Decoder[Routed] = Decoder(Routed)
_decode_command: Decoder[Command] = Decoder(Command)
_decode_request: Decoder[Request] = Decoder(Request)
_decode_lookup: Decoder[Lookup | LookupTurn] = Decoder(Lookup | LookupTurn)
_decode_artifact_question: Decoder[WhoRuns | WhichNamed] = Decoder(WhoRuns | WhichNamed)


class CoreRequests:
    def __init__(
        self,
        term: Term,
        calls: Calls,
        workers: Workers,
        events: Events,
        erasure: Erasing,
        flows: Flows,
        credits: Credits,
    ) -> None:
        self._credits = credits
        self._term, self._roster, self._replies = term, workers.roster, Replies(term)
        self._admission = Admission(term, calls, workers.roster, flows.children)
        self._commands = Commands(term, calls, workers, self._admission)
        self._overview = Overview(term, calls, workers, events.feed)
        self._usage = LimitUsage(term, calls.limits)
        self._retirement = Retirement(term, calls.schedule, workers.roster, events.subscriptions)
        self._subscriptions = events.subscriptions
        self._erasure = erasure
        self.handlers = {
            subjects.ACCEPT: from_core(self._on_routed),
            subjects.COMMAND: from_core(self._on_command),
            subjects.LOOKUP: from_core(self._on_lookup),
            subjects.ARTIFACT_FACTS: from_core(self._on_artifact_question),
        }

    def _on_routed(self, _reply: str, data: bytes) -> None:
        routed = _decode_routed(data)
        self._credits.arrived(routed.reply)
        tool = routed.request.tool
        # In a rolling deploy, a call must not be refused, or fixed to a version, by half of the list of live ones.
        doubtful = routed.revision and self._roster.in_flux(tool) and (routed.refusal or not self._roster.serving(tool))
        if doubtful:
            self._term.link.send(routed.reply, Retry())
        else:
            self._admission.admit(routed)

    def _on_command(self, _reply: str, data: bytes) -> None:
        command = _decode_command(data)
        peer, request = Peer(command.role, command.name), _decode_request(bytes(command.request))
        if not peer.owns(command.reply) or self._term.budget.choked:
            return
        try:
            request = approvers.confined(request) if peer.only_approves else request
        except RequestRejected as error:
            self._replies.reject(command.reply, error)
            return
        if isinstance(request, RetireTool | RetireHandler):
            self._replies.later(peer, command.reply, partial(self._retirement.retire, peer, request))
        elif isinstance(request, Erase | ScrubNow):
            self._replies.later(peer, command.reply, partial(self._erasure.answer, peer, request))
        elif isinstance(request, Redeliver):
            self._replies.later(peer, command.reply, partial(self._subscriptions.redeliver, peer, request))
        elif isinstance(request, ReadLimits):
            self._replies.later(peer, command.reply, partial(self._usage.read, peer, request))
        elif not isinstance(request, Action):
            self._replies.later(peer, command.reply, partial(self._overview.answer, peer, request))
        else:
            try:
                self._commands.act(peer, request, command.reply)
            except RequestRejected as error:
                self._replies.reject(command.reply, error)

    def _on_lookup(self, reply: str, data: bytes) -> None:
        if not reply:
            return
        if isinstance(lookup := _decode_lookup(data), Lookup):
            self._term.link.send(reply, self._roster.entry(lookup.tool))
        else:
            self._replies.later(CORE, reply, partial(conversations.look_up, self._term.ledger, lookup))

    def _on_artifact_question(self, reply: str, data: bytes) -> None:
        if reply:
            question = _decode_artifact_question(data)
            self._replies.later(CORE, reply, partial(artifacts.answer, self._term.ledger, self._term.queries, question))
