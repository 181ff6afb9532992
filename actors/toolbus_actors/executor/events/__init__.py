"""Reading stored events, and delivering them to durable handlers."""

from toolbus_actors.executor.events.feed import Feed
from toolbus_actors.executor.events.subscriptions import Subscriptions
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster


class Events:
    def __init__(self, term: Term, roster: Roster) -> None:
        self.feed = Feed(term)
        self.subscriptions = Subscriptions(term, roster, self.feed)
        term.writer.on_events = self.feed.ring
        term.tasks.start_soon(self.feed.keep_tidy)
