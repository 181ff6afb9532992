"""Erasing all that the bus holds about one principal."""

from toolbus_contracts.events import Cursor
from toolbus_contracts.wire import Answer, Message, Text

# How many calls an answer names in each of its lists.
MAX_NAMED = 10_000


class Erase(Message, frozen=True, kw_only=True):
    """Erase a principal's calls and artifacts. An app erases its own principals, and an operator names the app."""

    principal: Text
    by: Text
    app: Text | None = None


class Erasure(Answer, frozen=True, kw_only=True, omit_defaults=False):
    """How many calls and artifacts were erased, and the ids of the calls that are still there.

    Those in `unfinished` have been cancelled, and go when they end. Those in `unknown` go when they are resolved.
    """

    calls: int
    artifacts: int
    unfinished: list[str]
    unknown: list[str]


class ScrubNow(Message, frozen=True, kw_only=True):
    """Have what was erased leave every file now. To go on waiting, ask again with the answer's `through`."""

    through: Cursor | None = None


class Scrubbing(Answer, frozen=True, kw_only=True):
    """It comes when the work is `done`, or after two seconds."""

    through: Cursor
    done: bool


class EraseArtifacts(Message, frozen=True, kw_only=True):
    """The executor has the artifact store erase a principal's artifacts: those in `ids`, and those that `calls` stored.

    Without `ids`, those that no call stored go, and the answer names the calls that stored the others, from `after` on.
    """

    app: str
    principal: str
    ids: list[str] | None = None
    calls: list[str] = []
    # Those of `calls` whose uploads may go on, as the call will be erased with its files when it ends.
    unfinished: list[str] = []
    after: str = ""


class ScrubArtifacts(Message, frozen=True, kw_only=True):
    """The executor has the artifact store get erased artifacts out of a cluster's Raft logs."""


class ArtifactsErased(Answer, frozen=True, kw_only=True):
    """With `more`, ask again. `calls` is one page, in order."""

    count: int
    more: bool = False
    calls: list[str] = []


class Scrubbed(Answer, frozen=True, kw_only=True):
    """An executor's index holds no trace of what was erased up to this position."""

    position: int
