"""The object store bucket. Every write is conditional, so that any copy of the store may take over from another.

A purge or a rollup leaves a message's bytes in nats-server's files, out of reach of a later erasure. So messages are
removed one by one, which overwrites them, and an id's earlier records stay until it is removed.
"""

import logging
import math
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolbus_actors.artifacts.record import (
    ALL_RECORDS,
    BUCKET,
    Owner,
    Record,
    chunk_subject,
    decode_record,
    encode_record,
    from_ranges,
    record_subject,
)
from toolbus_actors.runtime.jetstream import (
    AFTER_IN_STREAM,
    AFTER_IN_SUBJECT,
    RAFT_LOG_BYTES,
    JetStream,
    JetStreamRefused,
    Stored,
    TryAgain,
)
from toolbus_actors.runtime.link import Link
from toolbus_contracts.artifacts import CHUNK_BYTES, ArtifactQuotaExceeded
from toolbus_contracts.wire import encode

log = logging.getLogger("toolbus.artifacts")

STREAM = f"OBJ_{BUCKET}"
_PATIENCE = 3.0
# A removal takes many requests, and so does reading the inventory. Neither should start over for one that is lost.
_LONG_PATIENCE = 10.0


class _Overtaken(TryAgain):
    """Another write came first."""


class BucketState(NamedTuple):
    created: str
    last: int
    limit: int


def store_full() -> ArtifactQuotaExceeded:
    return ArtifactQuotaExceeded("The artifact store is full.")


class Bucket:
    """Each method raises TryAgain if JetStream did not answer, or another write came first."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._jetstream = JetStream(link, _PATIENCE)
        # The sequence of the latest chunk, if nothing came between it and its upload's chunk before.
        self._unbroken_to: int | None = None

    async def extent(self) -> BucketState | None:
        """None if there is no bucket."""
        if (info := await self._jetstream.info(STREAM)) is None:
            return None
        return BucketState(info["created"], info["state"]["last_seq"], info["config"]["max_bytes"])

    async def record(self, id: str) -> Record | None:
        found = await self._jetstream.get(STREAM, last_by_subj=record_subject(id))
        return decode_record(*found) if found else None

    async def record_after(self, sequence: int) -> Record | None:
        read = partial(self._jetstream.get, STREAM, seq=sequence + 1, next_by_subj=ALL_RECORDS)
        found = await self._jetstream.persistently(read, _LONG_PATIENCE)
        return decode_record(*found) if found else None

    async def chunk_after(self, id: str, sequence: int) -> Stored | None:
        return await self._jetstream.get(STREAM, seq=sequence + 1, next_by_subj=chunk_subject(id))

    def send_chunk(self, id: str, sequence: int, reply: str) -> None:
        """NATS sends the bytes straight to `reply`, or an empty message if it does not have them."""
        request = encode({"seq": sequence, "next_by_subj": chunk_subject(id)})
        self._link.connection.post(f"$JS.API.DIRECT.GET.{STREAM}", request, reply)

    async def append_chunk(self, id: str, data: bytes, after: int) -> int:
        subject, sequence = chunk_subject(id), 0
        # To check a subject, NATS loads its last block and keeps it for seconds, so a fast upload fills its memory.
        # The check of the whole stream loads nothing, but passes only while nobody else writes.
        if after == self._unbroken_to:
            with suppress(_Overtaken):
                sequence = await self._write(subject, data, {AFTER_IN_STREAM: str(after)})
        sequence = sequence or await self._write(subject, data, {AFTER_IN_SUBJECT: str(after)})
        self._unbroken_to = sequence if sequence == after + 1 else None
        return sequence

    async def rewrite(self, record: Record, **changes: Any) -> Record:
        """Store a change to a record, unless somebody else has changed it since."""
        changed = replace(record, at=time.time(), **changes)
        headers = {AFTER_IN_SUBJECT: str(record.sequence)}
        sequence = await self._write(record_subject(record.id), encode_record(changed), headers)
        return replace(changed, sequence=sequence)

    async def remove(self, record: Record, request_id: str = "", *, owner: Owner | None = None) -> None:
        """With `owner`, the record of the removal names that one."""
        gone = {"stage": "removed", "size": 0, "media_type": "", "sha256": "", "chunks": "", "request_id": request_id}
        changes = gone | {"owner": owner or record.owner, "call_id": ""}
        # A record from the inventory does not say where its chunks are.
        whole = record if record.chunks or record.stage != "stored" else await self.record(record.id) or record
        try:
            removed = await self.rewrite(record, **changes)
        except (ArtifactQuotaExceeded, _Overtaken):
            # A full stream refuses this record too, so the chunks must go first. An upload loses its record before
            # them, so that it cannot finish without them. A record that is missing means that this was cut short.
            if record.unfinished:
                await self.purge_record(record)
            if (found := await self.record(record.id)) and found.sequence != record.sequence:
                raise TryAgain from None
            await self.purge_chunks(whole)
            removed = await self.rewrite(found or replace(record, sequence=0), **changes)
        await self.purge_chunks(whole)
        await self.purge_record(removed, only_earlier=True)

    async def purge_chunks(self, record: Record) -> None:
        for sequence in from_ranges(record.chunks):
            await self._overwrite(sequence)
        await self._overwrite_all(chunk_subject(record.id), math.inf)

    async def purge_record(self, record: Record, *, only_earlier: bool = False) -> None:
        """Oldest first, so that no earlier one is ever the latest again."""
        await self._overwrite_all(record_subject(record.id), record.sequence - only_earlier)

    async def flush_raft_logs(self) -> None:
        """Overwriting a message does not reach its copy in a cluster's logs. Writing much more pushes that out."""
        info = await self._jetstream.info(STREAM)
        if info is None or info["config"]["num_replicas"] == 1:
            return
        # In pieces that fit the room which even a full store leaves free.
        subject, limit = chunk_subject("padding"), info["config"]["max_bytes"]
        size = min(CHUNK_BYTES, limit // 64) if limit > 0 else CHUNK_BYTES
        for _ in range(math.ceil(RAFT_LOG_BYTES / size)):
            await self._write(subject, os.urandom(size), {})
            await self._jetstream.purge(STREAM, filter=subject)

    async def _overwrite_all(self, subject: str, last: float) -> None:
        first = partial(self._jetstream.get, STREAM, seq=1, next_by_subj=subject)
        while (found := await self._jetstream.persistently(first, _LONG_PATIENCE)) and found.sequence <= last:
            await self._overwrite(found.sequence)

    async def _overwrite(self, sequence: int) -> None:
        async def overwrite() -> None:
            try:
                await self._jetstream.api(f"STREAM.MSG.DELETE.{STREAM}", {"seq": sequence})
            except JetStreamRefused:
                # Another copy may have been first.
                if await self._jetstream.get(STREAM, seq=sequence):
                    raise

        await self._jetstream.persistently(overwrite, _LONG_PATIENCE)

    async def _write(self, subject: str, data: bytes, headers: dict[str, str]) -> int:
        try:
            return await self._jetstream.publish(subject, data, headers)
        except JetStreamRefused as error:
            if error.full:
                raise store_full() from None
            if error.overtaken:
                raise _Overtaken from None
            log.warning("NATS refuses to store an artifact: %s.", error.cause)
            raise
