"""Flows: recording their steps, telling their workers, and moving them on when a child ends or a signal comes."""

from toolbus_actors.executor.calls import Calls
from toolbus_actors.executor.flows.children import Children
from toolbus_actors.executor.flows.news import News
from toolbus_actors.executor.flows.progression import Progression
from toolbus_actors.executor.flows.second_tries import SecondTries
from toolbus_actors.executor.flows.steps import Steps
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster


class Flows:
    def __init__(self, term: Term, calls: Calls, roster: Roster) -> None:
        self._news = News(term, roster)
        self.progression = Progression(term, calls.waiters)
        self.children = Children(term, roster, self.progression)
        self.steps = Steps(term, roster, self._news)
        self.second_tries = SecondTries(term, roster)
        term.writer.observers += [self.progression.update, self.second_tries.update]
        term.writer.on_log_record = self._news.add
        calls.waiters.on_progress = self._news.add_progress

    def before_commit(self) -> None:
        """So a parent is woken in the commit that ends its child."""
        self.progression.advance()
        self._news.send()
