"""The live copies of workers: what they serve, what they are given, and what they report."""

from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.dispatch import Dispatch
from toolbus_actors.executor.workers.fleet import Fleet
from toolbus_actors.executor.workers.models import Models
from toolbus_actors.executor.workers.reconciliation import Reconciliation
from toolbus_actors.executor.workers.registration import Registration
from toolbus_actors.executor.workers.roster import Roster


class Workers:
    def __init__(self, term: Term, calls: Calls) -> None:
        self.roster = Roster(term.link, term.ledger.facts)
        self.models = Models(term, calls.schedule, self.roster)
        self.dispatch = Dispatch(term, calls.schedule, self.roster, self.models)
        self.fleet = Fleet(term, calls, self.roster, self.models)
        self.reconciliation = Reconciliation(term, self.fleet, self.roster)
        self.registration = Registration(term, self.roster)
        term.writer.observers += [self.fleet.update, self.models.update]
