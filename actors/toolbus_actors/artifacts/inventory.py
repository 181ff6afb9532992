"""Every record in the bucket, in memory, for lists, quotas and expiry. Only a cache: reads do not depend on it."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, takewhile

import anyio
from msgspec.structs import replace

from toolbus_actors.artifacts.bucket import Bucket, store_full
from toolbus_actors.artifacts.record import NOBODY, Owner, Record
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.artifacts import ArtifactQuotaExceeded
from toolbus_contracts.settings import KIB, Settings

# How long the record of a removal stays, for the other copies to see.
REMOVALS_KEPT = 600.0
# However small an artifact is, it counts as this much. So the limits on bytes bound the number too, and this cache.
LEAST_WEIGHT = 16 * KIB
_RECORD_BYTES = 4 * KIB
# Left free for the records of removals, and for uploads that are about to be refused.
_FREE_SHARE = 32
_READERS = 16
_LONG_STRETCH = 8192


class QuotaUsage:
    """What is taken of each principal's quota, each app's and the store's."""

    def __init__(self) -> None:
        self.principals: Counter[Owner] = Counter()
        self.apps: Counter[str] = Counter()
        self.store = 0

    def add(self, record: Record, sign: int = 1) -> None:
        self.store += sign * (_RECORD_BYTES + record.size // 1000)
        if record.stage != "removed":
            weight = sign * max(record.size, LEAST_WEIGHT)
            self.store += weight
            self.apps[record.owner.app] += weight
            self.principals[record.owner] += weight
            if not self.principals[record.owner]:
                del self.principals[record.owner]


class Inventory:
    def __init__(self, bucket: Bucket, settings: Settings) -> None:
        self._bucket = bucket
        self._settings = settings
        # In the order in which they were written.
        self._records: dict[str, Record] = {}
        self._usage = QuotaUsage()
        self._lock = anyio.Lock()
        self._created = ""
        self._position = 0
        self._read_at = 0.0
        self._fresh_from = 0.0
        self.limit = 0

    def newest_first(self) -> Iterator[Record]:
        return reversed(self._records.values())

    def forget(self, record: Record) -> None:
        if (known := self._records.get(record.id)) and known.sequence <= record.sequence:
            self._usage.add(self._records.pop(record.id), -1)

    def refusal(self, record: Record) -> ArtifactQuotaExceeded | None:
        """Why there is no room for this record, written or not. Of uploads that open at once, the first ones win."""
        change = QuotaUsage()
        change.add(record)
        if known := self._records.get(record.id):
            change.add(known, -1)
        if record.sequence:
            for later in takewhile(lambda other: other.sequence > record.sequence, self.newest_first()):
                if later.stage == "opened":
                    change.add(later, -1)
        usage, owner, settings = self._usage, record.owner, self._settings
        if usage.principals[owner] + change.principals[owner] > (quota := settings.artifact_principal_bytes):
            return ArtifactQuotaExceeded(f"One principal's artifacts may add up to {quota:,} bytes.")
        if usage.apps[owner.app] + change.apps[owner.app] > (quota := settings.artifact_app_bytes):
            return ArtifactQuotaExceeded(f"One app's artifacts may add up to {quota:,} bytes.")
        if 0 <= self.limit - self.limit // _FREE_SHARE < usage.store + change.store:
            return store_full()
        return None

    async def catch_up(self) -> None:
        """Learn of everything that was written before this call."""
        asked = time.monotonic()
        async with self._lock:
            if self._fresh_from > asked:
                return
            began = time.monotonic()
            created, last, self.limit = await self._bucket.extent() or ("", 0, 0)
            # The wall clock, because it goes on while a machine sleeps.
            missed_removals = time.time() - self._read_at > REMOVALS_KEPT / 2
            if missed_removals or created != self._created or last < self._position:
                self._records, self._usage, self._created, self._position = {}, QuotaUsage(), created, 0
                self._read_at = time.time()
            while last - self._position > _READERS:
                await self._read_in_parallel(min(last, self._position + _LONG_STRETCH))

            await self._read_to_the_end(last)
            self._fresh_from, self._read_at = began, time.time()

    async def _read_to_the_end(self, last: int) -> None:
        # Past `last` too: a record from before it may just have been replaced by one after it.
        while record := await self._bucket.record_after(self._position):
            self._apply(record)
        self._position = max(self._position, last)

    async def _read_in_parallel(self, last: int) -> None:
        found: list[Record] = []

        async def read(position: int, end: int) -> None:
            while (record := await self._bucket.record_after(position)) and record.sequence <= end:
                found.append(record)
                position = record.sequence

        bounds = [self._position + (last - self._position) * part // _READERS for part in range(_READERS + 1)]
        async with task_group() as readers:
            for start, end in pairwise(bounds):
                readers.start_soon(read, start, end)
        for record in sorted(found, key=lambda record: record.sequence):
            self._apply(record)
        self._position = last

    def _apply(self, record: Record) -> None:
        self.forget(record)
        if record.owner != NOBODY:
            self._records[record.id] = replace(record, chunks="")
            self._usage.add(record)
        self._position = record.sequence
