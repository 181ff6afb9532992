"""What comes straight from workers: reports, registrations, and requests for events."""

from functools import partial

from toolbus_actors.executor.api import conversations
from toolbus_actors.executor.api.credit import Credits
from toolbus_actors.executor.api.replies import Replies
from toolbus_actors.executor.events import Events
from toolbus_actors.executor.flows import Flows
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers import Workers
from toolbus_actors.runtime.actor import from_peers
from toolbus_contracts import subjects
from toolbus_contracts.calls import CallInput, Done
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.flows import FlowReport, ListFlowTools
from toolbus_contracts.inputs import deeper_than
from toolbus_contracts.lifecycle.results import refusal_result, result_of
from toolbus_contracts.models.conversations import ReadTurns
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import BadMessage, Decoder
from toolbus_contracts.work import (
    Beat,
    FetchInput,
    FetchResult,
    Goodbye,
    Hello,
    Reconciled,
    Register,
    RegisterModel,
    Report,
    Subscribe,
    TakeEvents,
    TakeInquiries,
    Welcome,
)

Work = (
    Report
    | FlowReport
    | ListFlowTools
    | Beat
    | Hello
    | Goodbye
    | Subscribe
    | TakeEvents
    | ReadTurns
    | TakeInquiries
    | Reconciled
)

_decode_work: Decoder[Work] = Decoder(Work)
_decode_register: Decoder[Register | RegisterModel] = Decoder(Register | RegisterModel)
_decode_listen: Decoder[Subscribe | TakeEvents | FetchResult | FetchInput] = Decoder(
    Subscribe | TakeEvents | FetchResult | FetchInput
)

# Past what any schema may have, and far from exhausting the stack.
_MAX_DEPTH = 200


def _check_depth(*values: object) -> None:
    """A value that could only just be decoded may fail to be encoded, or to be read back from the journal."""
    if deeper_than(list(values), _MAX_DEPTH):
        raise BadMessage(f"A schema or an envelope is nested more than {_MAX_DEPTH} levels deep.")


class WorkerRequests:
    def __init__(self, term: Term, workers: Workers, events: Events, flows: Flows, credits: Credits) -> None:
        self._credits = credits
        self._ledger, self._writer, self._settings = term.ledger, term.writer, term.settings
        self._fleet, self._registration, self._models = workers.fleet, workers.registration, workers.models
        self._subscriptions, self._replies = events.subscriptions, Replies(term)
        self._flows, self._reconciliation = flows, workers.reconciliation
        self.handlers = {
            subjects.work("*"): from_peers(term.link, self._on_work),
            subjects.register("*", "*"): from_peers(term.link, self._on_register),
            subjects.listen("*", "*"): from_peers(term.link, self._on_listen),
            f"{workers.dispatch.bounces}.>": workers.fleet.bounced,
        }

    def _on_work(self, peer: Peer, _subject: str, reply: str, data: bytes) -> None:
        message = _decode_work(data)
        if isinstance(message, Report):
            self._fleet.report(peer.name, message, partial(self._credits.arrived, reply))
            return
        if isinstance(message, FlowReport):
            _check_depth(*(ask.schema for ask in message.asks))
            self._flows.steps.report(peer.name, message)
            return
        if not reply:
            return
        match message:
            case Beat():
                self._writer.send(reply, self._fleet.beat(peer.name, message.instance))
            case Hello():
                self._fleet.hello(peer.name, message)
                self._writer.send(reply, Welcome(lease=self._settings.lease))
            case Goodbye():
                self._fleet.goodbye(peer.name, message)
                self._writer.send(reply, Done())
            case TakeInquiries():
                self._replies.later(peer, reply, partial(self._reconciliation.take, peer.name, message))
            case Reconciled():
                self._reconciliation.hear(peer.name, message, reply)
            case Subscribe():
                self._subscriptions.subscribe(peer.name, None, message)
                self._writer.send(reply, Done())
            case ReadTurns():
                self._replies.later(peer, reply, partial(conversations.read, self._ledger, peer.name, message))
            case ListFlowTools():
                self._replies.later(peer, reply, partial(self._flows.children.tools, peer.name, message.run))
            case TakeEvents():
                self._subscriptions.hear(peer.name, message)
                self._replies.later(peer, reply, partial(self._subscriptions.take, peer.name, None, message))

    def _on_register(self, peer: Peer, subject: str, reply: str, data: bytes) -> None:
        name, message = subject.rpartition(".")[2], _decode_register(data)
        if not reply:
            return
        if isinstance(message, Register):
            _check_depth(message.spec.input_schema, message.spec.output_schema)
            self._registration.register(peer.name, name, message, reply)
        else:
            _check_depth(message.spec)
            self._models.register(peer.name, name, message)
            self._writer.send(reply, Done())

    def _on_listen(self, peer: Peer, subject: str, reply: str, data: bytes) -> None:
        tool, message = subject.rpartition(".")[2], _decode_listen(data)
        if not reply:
            return
        if isinstance(message, Subscribe):
            self._subscriptions.subscribe(peer.name, tool, message)
            self._writer.send(reply, Done())
            return
        if isinstance(message, TakeEvents):
            self._subscriptions.hear(peer.name, message)
            self._replies.later(peer, reply, partial(self._subscriptions.take, peer.name, tool, message))
            return
        call = self._ledger.find(message.call_id)
        refused = None if call else self._ledger.find_refusal(message.call_id)
        result = result_of(call) if call else refusal_result(refused) if refused else None
        if result is None or tool not in (result.tool, subjects.ALL_TOOLS):
            self._replies.reject(reply, CallNotFound(f"No call has the id {message.call_id!r}."))
        elif isinstance(message, FetchResult) and call and self._ledger.has_succeeded_for_good(call):
            self._writer.send_final(reply, result)
        elif isinstance(message, FetchResult):
            self._writer.send(reply, result)
        elif call is None:
            self._replies.reject(reply, CallNotFound("That call was refused, so its input was not kept."))
        else:
            self._writer.send(reply, CallInput(input=self._ledger.input_of(call)))
