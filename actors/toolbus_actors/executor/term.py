"""What every part of a leading executor works with. A term lasts from taking the lead to losing it."""

from collections.abc import Hashable

from anyio.abc import TaskGroup

from toolbus_actors.executor.quarantine import Quarantine
from toolbus_actors.executor.store.budget import Budget
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.queries import Queries
from toolbus_actors.executor.store.writer import Writer
from toolbus_actors.runtime.checks import Checks
from toolbus_actors.runtime.link import Link
from toolbus_contracts.settings import Settings


class Term:
    def __init__(
        self, link: Link, journal: Journal, ledger: Ledger, tasks: TaskGroup, settings: Settings, quarantine: Quarantine
    ) -> None:
        self.link = link
        self.journal = journal
        self.ledger = ledger
        # Its tasks end with the term.
        self.tasks = tasks
        self.settings = settings
        self.quarantine = quarantine
        self.writer = Writer(link, journal, ledger)
        self.budget = Budget(journal, ledger, self.writer, settings)
        self.checks = Checks(tasks, settings.check_timeout, self.writer.abort)
        self.queries = Queries(ledger)

    def fail_on(self, name: Hashable, error: Exception) -> None:
        """Half of a change may have been made, so the term ends. The next one starts from what the journal holds."""
        self.quarantine.blame(name, error)
        self.writer.abort(error)
