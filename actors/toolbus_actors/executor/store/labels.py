"""What executors and operators tell each other about the journal itself, in its stream's metadata."""

import time
from collections.abc import Mapping
from typing import NamedTuple

_GENERATION, _LOST, _RECOVERY = "toolbus.generation", "toolbus.lost", "toolbus.recovery"


class Lost(NamedTuple):
    """The end of an index that is ahead of the journal."""

    position: int
    sequence: int
    digest: bytes


class Labels(NamedTuple):
    # It rises whenever an operator accepts a journal that has gone back, by a restore or a recovery.
    generation: int = 0
    # While this is set, no executor leads.
    lost: Lost | None = None
    # "asked" by an operator, and then "begun" by the executor that has that index.
    recovery: str = ""

    @classmethod
    def of(cls, metadata: Mapping[str, str] | None) -> "Labels":
        metadata, lost = metadata or {}, None
        if _LOST in metadata:
            position, sequence, digest = metadata[_LOST].split()
            lost = Lost(int(position), int(sequence), bytes.fromhex(digest))
        return cls(int(metadata.get(_GENERATION, 0)), lost, metadata.get(_RECOVERY, ""))

    def put_in(self, metadata: Mapping[str, str] | None) -> dict[str, str]:
        lost = self.lost and f"{self.lost.position} {self.lost.sequence} {self.lost.digest.hex()}"
        own = {_GENERATION: str(self.generation), _LOST: lost, _RECOVERY: self.recovery}
        return {name: value for name, value in (dict(metadata or {}) | own).items() if value}


def next_generation(*earlier: int) -> Labels:
    """It follows the clock, since a restore does not know what the executors' indexes have seen."""
    return Labels(max(time.time_ns(), *(each + 1 for each in earlier)))
