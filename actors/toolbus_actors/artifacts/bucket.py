"""The object store bucket. Every write is conditional, so that any copy of the store may take over from another."""

import base64
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from toolbus_actors.artifacts.record import (
    ALL_RECORDS,
    BUCKET,
    Record,
    chunk_subject,
    decode_record,
    encode_record,
    record_subject,
)
from toolbus_actors.runtime.link import Link
from toolbus_contracts.artifacts import ArtifactQuotaExceeded
from toolbus_contracts.wire import encode

STREAM = f"OBJ_{BUCKET}"
NO_STREAM = 10059
_NO_MESSAGE = 10037
_WRONG_SEQUENCE = (10071, 10164)
_AFTER_IN_STREAM, _AFTER_IN_SUBJECT = "Nats-Expected-Last-Sequence", "Nats-Expected-Last-Subject-Sequence"
_FULL_SIGNS = ("maximum bytes", "insufficient resources", "resource limits")
_PATIENCE = 3.0


class TryAgain(Exception):
    """JetStream did not answer, or another write came first. A write that raises this may have been stored."""


class _Overtaken(TryAgain):
    """Another write came first."""


class Extent(NamedTuple):
    created: str
    last: int
    limit: int


class Stored(NamedTuple):
    subject: str
    data: bytes
    sequence: int


def store_full() -> ArtifactQuotaExceeded:
    return ArtifactQuotaExceeded("The artifact store is full.")


def error_code(answer: dict[str, Any]) -> int | None:
    return answer["error"].get("err_code", 0) if "error" in answer else None


class Bucket:
    def __init__(self, link: Link) -> None:
        self._link = link
        # The sequence of the latest chunk, if nothing came between it and its upload's chunk before.
        self._unbroken_to: int | None = None

    async def extent(self) -> Extent | None:
        """None if there is no bucket."""
        answer = await self.api(f"STREAM.INFO.{STREAM}")
        if error_code(answer) == NO_STREAM:
            return None
        # A replica may answer while the stream has no leader, and it may be behind.
        if "state" not in answer or not answer.get("cluster", {"leader": True}).get("leader"):
            raise TryAgain
        return Extent(answer["created"], answer["state"]["last_seq"], answer["config"]["max_bytes"])

    async def record(self, id: str) -> Record | None:
        found = await self._get({"last_by_subj": record_subject(id)})
        return decode_record(*found) if found else None

    async def record_after(self, sequence: int) -> Record | None:
        found = await self._get({"seq": sequence + 1, "next_by_subj": ALL_RECORDS})
        return decode_record(*found) if found else None

    async def chunk_after(self, id: str, sequence: int) -> Stored | None:
        return await self._get({"seq": sequence + 1, "next_by_subj": chunk_subject(id)})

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
                sequence = await self._write(subject, data, {_AFTER_IN_STREAM: str(after)})
        sequence = sequence or await self._write(subject, data, {_AFTER_IN_SUBJECT: str(after)})
        self._unbroken_to = sequence if sequence == after + 1 else None
        return sequence

    async def rewrite(self, record: Record, **changes: Any) -> Record:
        """Store a change to a record, unless somebody else has changed it since."""
        changed = replace(record, at=time.time(), **changes)
        headers = {"Nats-Rollup": "sub", _AFTER_IN_SUBJECT: str(record.sequence)}
        sequence = await self._write(record_subject(record.id), encode_record(changed), headers)
        return replace(changed, sequence=sequence)

    async def remove(self, record: Record, request_id: str = "") -> None:
        gone = {"stage": "removed", "size": 0, "media_type": "", "sha256": "", "chunks": "", "request_id": request_id}
        try:
            await self.rewrite(record, **gone)
        except (ArtifactQuotaExceeded, _Overtaken):
            # A full stream refuses this record too, so the chunks must go first. An upload loses its record before
            # them, so that it cannot finish without them. A record that is missing means that this was cut short.
            if record.unfinished:
                await self.purge_record(record)
            if (found := await self.record(record.id)) and found.sequence != record.sequence:
                raise TryAgain from None
            await self.purge_chunks(record.id)
            await self.rewrite(found or replace(record, sequence=0), **gone)
        await self.purge_chunks(record.id)

    async def purge_chunks(self, id: str) -> None:
        await self._purge({"filter": chunk_subject(id)})

    async def purge_record(self, record: Record) -> None:
        await self._purge({"filter": record_subject(record.id), "seq": record.sequence + 1})

    async def api(self, operation: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return await self._request(f"$JS.API.{operation}", encode(body) if body else b"")

    async def _purge(self, which: dict[str, Any]) -> None:
        if "error" in await self.api(f"STREAM.PURGE.{STREAM}", which):
            raise TryAgain

    async def _get(self, which: dict[str, Any]) -> Stored | None:
        # Not a direct get: only the stream's leader can say that a message is absent.
        answer = await self.api(f"STREAM.MSG.GET.{STREAM}", which)
        if message := answer.get("message"):
            return Stored(message["subject"], base64.b64decode(message.get("data", "")), message["seq"])
        if error_code(answer) in (_NO_MESSAGE, NO_STREAM):
            return None
        raise TryAgain

    async def _write(self, subject: str, data: bytes, headers: dict[str, str]) -> int:
        answer = await self._request(subject, data, headers)
        if "error" not in answer:
            return int(answer["seq"])
        cause = answer["error"].get("description", "")
        if any(sign in cause for sign in _FULL_SIGNS):
            raise store_full()
        raise _Overtaken if error_code(answer) in _WRONG_SEQUENCE else TryAgain(cause)

    async def _request(self, subject: str, data: bytes, headers: Mapping[str, str] | None = None) -> dict[str, Any]:
        with self._link.exchange() as exchange:
            exchange.send(subject, data, headers)
            answer = await exchange.receive(_PATIENCE)
        if not answer:
            raise TryAgain
        return msgspec.json.decode(answer, type=dict[str, Any])
