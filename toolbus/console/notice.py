"""What a page says about the operator's last action."""

from collections.abc import Sequence
from typing import NamedTuple

from toolbus_contracts.queries import CallSummary


class Link(NamedTuple):
    """A path in the console, and the words that lead to it."""

    text: str
    path: str


class Notice(NamedTuple):
    """`done` says that the bus recorded the action. In a list, the notice replaces the card at `rank`."""

    text: str
    done: bool
    call: CallSummary | None = None
    links: Sequence[Link] = ()
    rank: float | None = None
