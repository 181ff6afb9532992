"""What commits change, on its way from the ledger to the index."""

from dataclasses import dataclass, field

from toolbus_actors.executor.store.activity import CountedOutcome
from toolbus_actors.executor.store.entries import Entry
from toolbus_actors.executor.store.tables import DeliveryRow, FactRow, Mark, MemoRow, Standing


@dataclass(slots=True)
class Changes:
    """A leader's entries run ahead of the journal, so this holds how they stood when the commit was made."""

    # Each changed entry, its columns as of this commit, and how many of its records the commit covers.
    calls: dict[Entry, tuple[Standing, int]] = field(default_factory=dict)
    endings: list[CountedOutcome] = field(default_factory=list)
    deliveries: list[DeliveryRow] = field(default_factory=list)
    facts: list[FactRow] = field(default_factory=list)
    memos: list[MemoRow] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    # The positions of calls and aliases that are gone, and the stretches of the journal that have been cut off.
    dropped: list[int] = field(default_factory=list)
    cuts: list[tuple[int, int]] = field(default_factory=list)
    # Of the last commit.
    position: int = 0
    age: float = 0

    def extend(self, later: "Changes") -> None:
        self.calls.update(later.calls)
        self.endings += later.endings
        self.deliveries += later.deliveries
        self.facts += later.facts
        self.memos += later.memos
        self.marks += later.marks
        self.dropped += later.dropped
        self.cuts += later.cuts
        self.position, self.age = later.position or self.position, max(self.age, later.age)
