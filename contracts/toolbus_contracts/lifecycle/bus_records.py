"""What is stored about the bus itself, such as its tools and its pruning, and the commit that holds all records.

Changing anything here changes the stored format: raise FORMAT in records.py and keep reading the older one.
"""

import msgspec

from toolbus_contracts.errors import Failure
from toolbus_contracts.lifecycle.records import AnyCallRecord, Record
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import NULL, Part


class Elected(Record, frozen=True, kw_only=True):
    """An executor took the lead."""

    executor: str


class Registered(Record, frozen=True, kw_only=True):
    """`spec` is now the newest version of its tool, and `worker` serves it."""

    worker: str
    spec: ToolSpec


class Subscribed(Record, frozen=True, kw_only=True):
    """What a durable handler wants. It has dealt with every event up to `cursor`."""

    worker: str
    handler: str
    types: list[str]
    # None stands for the worker's own tools.
    tool: str | None
    cursor: int
    # For each type that was added later, the cursor from which it counts.
    since: dict[str, int] = {}


class ToolRetired(Record, frozen=True, kw_only=True):
    """An operator took the tool out of the catalog, with all its versions. Its calls and their keys stay."""

    tool: str
    via: str


class HandlerRetired(Record, frozen=True, kw_only=True):
    """An operator removed the handler, and with it its cursor."""

    worker: str
    handler: str
    via: str


class Withdrawn(Record, frozen=True, kw_only=True):
    """A request was refused or abandoned while copies of it may still be under way. None of them is accepted."""

    app: str
    request_id: str
    call_id: str
    error: Failure


class Pruned(Record, frozen=True, kw_only=True):
    """The journal is cut before `position`. Calls that it no longer holds whole are gone, as are those `dropped`."""

    position: int
    dropped: list[int] = []
    # Only in format 1, where calls that had finished before this time were gone.
    before: float = 0


class Carried(Record, frozen=True, kw_only=True):
    """A call's records with their positions, written again so that the journal's oldest part can go.

    A large call comes in pieces. All but the last have `more`, and all but the first name its position in `began`.
    """

    records: list[tuple[int, AnyCallRecord]]
    # The bus's age when the call was done, or 0. Format 1 did not store it.
    done: float | None = None
    began: int = 0
    more: bool = False


class Memo(msgspec.Struct, frozen=True, kw_only=True, array_like=True):
    """A value that outlives calls, `until` the bus has that age. It outlives erasure too, so it holds no names."""

    key: bytes
    until: float
    value: msgspec.Raw = NULL


class Remembered(Record, frozen=True, kw_only=True):
    """Each memo replaces an earlier one with its key."""

    memos: list[Memo]


class Erased(Record, frozen=True, kw_only=True):
    """The calls at these positions are gone. So are these aliases, each given as its call's position and its own."""

    calls: list[int]
    aliases: list[tuple[int, int]] = []
    by: str
    via: str


class Scrub(Record, frozen=True, kw_only=True):
    """What was erased up to position `due` must leave the files, and what was up to `done` has left the journal.

    `since` is the time of the oldest erasure that is still waiting.
    """

    due: int
    done: int
    since: float


class PolicyServed(Record, frozen=True, kw_only=True):
    """`toolbus serve` has run with a policy. From here on, an authorizer that has none allows nothing."""


class Padding(Record, frozen=True, kw_only=True):
    """Random bytes that fill up a file of nats-server, so that it can be deleted whole."""

    data: bytes


AnyRecord = (
    AnyCallRecord
    | Elected
    | Registered
    | Subscribed
    | ToolRetired
    | HandlerRetired
    | Withdrawn
    | Pruned
    | Carried
    | Remembered
    | Erased
    | Scrub
    | PolicyServed
    | Padding
)


class Commit(Part, frozen=True, kw_only=True):
    """Records that are stored together or not at all. The first is at `position`, and the others follow it."""

    position: int
    records: list[msgspec.Raw]
    # The seconds for which the bus has had a leader. Format 1 did not store it.
    age: float | None = None
