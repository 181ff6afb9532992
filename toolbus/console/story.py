"""A call's records, as the pages tell them."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from toolbus_actors.client.bus import History
from toolbus_contracts.artifacts import ARTIFACT_ID
from toolbus_contracts.lifecycle import records
from toolbus_contracts.lifecycle.records import CallRecord

R = TypeVar("R", bound=CallRecord)

_MAX_PROGRESS_STEPS = 20


class Step(NamedTuple):
    """`kind` is the name of the record's type."""

    kind: str
    record: CallRecord
    after: float
    attempt: int


class Story:
    def __init__(self, history: History) -> None:
        self.call = history.call
        self._records = history.records
        self.first = self._all(records.Opening)[0]
        self.accepted = self._last(records.Accepted)
        edit = next((each.edit for each in reversed(self._all(records.Decided)) if each.edit), None)
        # An approval of a changed input has to name that input.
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
        self._skipped = self._all(records.Progressed)[:-_MAX_PROGRESS_STEPS]
        self.progress_left_out = len(self._skipped)

    def _all(self, kind: type[R]) -> list[R]:
        return [each for each in self._records if isinstance(each, kind)]

    def _last(self, kind: type[R]) -> R | None:
        return next(reversed(self._all(kind)), None)

    @property
    def input_fits_a_list(self) -> bool:
        """A longer one is shown on the call's own page, and can be approved only there."""
        return self.accepted is not None and len(self.accepted.input) <= 2000

    def steps(self) -> Iterator[Step]:
        attempt, skipped = 0, set(map(id, self._skipped))
        for record in self._records:
            if isinstance(record, records.Started):
                attempt += 1
            if id(record) not in skipped:
                yield Step(type(record).__name__, record, record.at - self.first.at, attempt)
            if isinstance(record, records.Released) and record.why == "unstarted":
                attempt -= 1


def is_null(value: msgspec.Raw) -> bool:
    return bytes(value) == b"null"
