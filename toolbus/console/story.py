"""A call's records, as the pages tell them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from toolbus_actors.client.bus import Bus, History
from toolbus_contracts.artifacts import ARTIFACT_ID
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.lifecycle import records
from toolbus_contracts.lifecycle.records import CallRecord

R = TypeVar("R", bound=CallRecord)

_MAX_PROGRESS_STEPS = 20
_MAX_STEPS = 200
# The tree of a flow's steps tells these better.
_IN_THE_TREE = (records.StepBegun, records.StepEnded, records.StepDropped, records.Suspended, records.Woken)


class Step(NamedTuple):
    """`kind` is the name of the record's type."""

    kind: str
    record: CallRecord
    attempt: int


class Story:
    """One call. `accepted` has the input that the tool gets, and `original` the one that the caller sent."""

    def __init__(self, history: History) -> None:
        self.call = history.call
        self._records = history.records
        self.first = self._all(records.Opening)[0]
        self.accepted = self._last(records.Accepted)
        edit = next((each.edit for each in reversed(self._all(records.Decided)) if each.edit), None)
        self.edited_input = bytes(edit.input).decode() if edit else None
        self.original = self.accepted
        if edit and self.accepted:
            self.accepted = replace(self.accepted, input=edit.input)
        self.outcome = self._last(records.Finished)
        self.started = self._last(records.Started)
        self.refusal = self._last(records.Refused)
        named = ARTIFACT_ID.findall(bytes(self.accepted.input).decode()) if self.accepted else []
        # What the run stored, and then what its input names.
        self.artifacts = list(dict.fromkeys([*(each.artifact for each in self._all(records.Produced)), *named]))
        # What holds now: policy may have asked for a higher approver after the first one answered.
        self.ruling = self._last(records.Rechecked) or self.first
        self.is_flow = bool(self.accepted and self.accepted.flow)
        self.decisions = self._all(records.Decided)
        # The names of the limits that it would pass if it is parked, and else of those that it takes from.
        self.limits: tuple[str, ...] = ()
        if isinstance(self.ruling, records.Accepted | records.Rechecked):
            self.limits = self.ruling.parked_by or tuple(each.limit for each in self.ruling.shares)
        # Lists are in the order of this number: the nearest to expiry first, or else the newest.
        self.rank = self.call.expires_at or -self.call.created_at

    def _all(self, kind: type[R]) -> list[R]:
        return [each for each in self._records if isinstance(each, kind)]

    def _last(self, kind: type[R]) -> R | None:
        return next(reversed(self._all(kind)), None)

    @property
    def input_fits_a_list(self) -> bool:
        """A longer one is shown on the call's own page, and can be approved only there."""
        return self.accepted is not None and len(self.accepted.input) <= 2000

    @property
    def set_aside(self) -> list[tuple[str, str]]:
        """The worker and name of each handler that has given up on one of this call's events."""
        latest = {(each.worker, each.handler, each.event_id): each for each in self._all(records.Delivery)}
        return sorted({key[:2] for key, each in latest.items() if isinstance(each, records.SetAside)})

    def timeline(self) -> tuple[list[Step], int]:
        """The first record and the latest ones, and how many are left out."""
        steps = list(self._steps())
        progress = [each for each in steps if isinstance(each.record, records.Progressed)]
        skipped = set(map(id, progress[:-_MAX_PROGRESS_STEPS]))
        shown = steps[:1] + [each for each in steps[1:] if id(each) not in skipped][-_MAX_STEPS:]
        return shown, len(steps) - len(shown)

    def _steps(self) -> Iterator[Step]:
        attempt = 0
        for record in self._records:
            if isinstance(record, records.Started):
                attempt += 1
            if not isinstance(record, _IN_THE_TREE):
                yield Step(type(record).__name__, record, attempt)
            if isinstance(record, records.Released) and record.why == "unstarted":
                attempt -= 1


async def read_stories(bus: Bus, call_ids: Iterable[str]) -> list[Story]:
    """Of those calls that have not been pruned or erased since they were listed."""
    stories = []
    for call_id in call_ids:
        with suppress(CallNotFound):
            stories.append(Story(await bus.history(call_id)))
    return stories


def is_null(value: msgspec.Raw) -> bool:
    """Whether stored JSON is `null`, which stands for no value."""
    return bytes(value) == b"null"
