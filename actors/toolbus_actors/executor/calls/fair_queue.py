"""A fair queue: apps take turns, and within an app its principals do, or the groups that `fair_by` makes."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Literal

from toolbus_actors.executor.store.ledger import LedgerCall

# Behind its group's other calls; ahead of them; or ahead of everyone, to give back a turn that it could not use.
Joining = Literal["last", "first", "next"]


class FairQueue:
    """Each group's calls keep their order. Every operation but iterating takes constant time."""

    __slots__ = ("_apps",)

    def __init__(self) -> None:
        # At each level, the first has the next turn. None of them is ever empty.
        self._apps: OrderedDict[str, OrderedDict[str, OrderedDict[LedgerCall, None]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._apps)

    def __iter__(self) -> Iterator[LedgerCall]:
        """The call whose turn it is comes first. The order of the others means nothing."""
        for groups in self._apps.values():
            for calls in groups.values():
                yield from calls

    def first(self) -> LedgerCall:
        """The call whose turn it is."""
        groups = next(iter(self._apps.values()))
        return next(iter(next(iter(groups.values()))))

    def add(self, call: LedgerCall, joining: Joining = "last") -> None:
        app, group = call.accepted.app, call.accepted.group or call.accepted.principal
        groups = self._apps.get(app)
        if groups is None:
            groups = self._apps[app] = OrderedDict()
        calls = groups.get(group)
        if calls is None:
            calls = groups[group] = OrderedDict()
        calls[call] = None
        if joining != "last":
            calls.move_to_end(call, last=False)
        if joining == "next":
            groups.move_to_end(group, last=False)
            self._apps.move_to_end(app, last=False)

    def remove(self, call: LedgerCall, *, had_turn: bool = False) -> None:
        """After a turn, the call's group and its app go to the back."""
        app, group = call.accepted.app, call.accepted.group or call.accepted.principal
        groups = self._apps[app]
        calls = groups[group]
        del calls[call]
        if not calls:
            del groups[group]
        elif had_turn:
            groups.move_to_end(group)
        if not groups:
            del self._apps[app]
        elif had_turn:
            self._apps.move_to_end(app)
