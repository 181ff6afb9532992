"""Unfinished calls: their queues, lanes and timers, and the callers who wait for them."""

from toolbus_actors.executor.calls.holdings import Holdings
from toolbus_actors.executor.calls.pauses import Pauses
from toolbus_actors.executor.calls.rechecks import Rechecks
from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.calls.waiters import Waiters
from toolbus_actors.executor.limits import Limits
from toolbus_actors.executor.term import Term


class Calls:
    def __init__(self, term: Term) -> None:
        self.schedule = Schedule(term.settings)
        self.waiters = Waiters(term.writer)
        self.pauses = Pauses(term.writer)
        self.holdings = Holdings(term)
        self.limits = Limits(term, self.schedule.waiting.reopen)
        self.schedule.waiting.full_count = self.limits.full_count
        self.schedule.passed_windows = self.limits.passed_windows
        term.writer.observers += [self.limits.update, self.holdings.update]
        term.writer.last_in_commit = self.limits.save
        term.writer.observers += [
            self.schedule.update,
            term.budget.update,
            self.waiters.update,
            self.pauses.update,
            Rechecks(term, self.limits).update,
        ]
