"""Unfinished calls: their queues, lanes and timers, and the callers who wait for them."""

from toolbus_actors.executor.calls.rechecks import Rechecks
from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.calls.waiters import Waiters
from toolbus_actors.executor.term import Term


class Calls:
    def __init__(self, term: Term) -> None:
        self.schedule = Schedule(term.settings)
        self.waiters = Waiters(term.writer)
        term.writer.observers += [self.schedule.update, term.budget.update, self.waiters.update, Rechecks(term).update]
