"""What the bucket says about one id, in the form that every NATS object store client reads.

The latest record of an id counts. A new one is written only on the condition that this is the one last seen:

    opened ──► uploading ──► stored ──► removed        (an upload may skip ahead)

Only `stored` is an object. The others are marked as deleted, so that no client sees half a file.
"""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from toolbus_contracts.artifacts import CHUNK_BYTES, Artifact, chunk_count
from toolbus_contracts.wire import encode

BUCKET = "toolbus-artifacts"
ALL_CHUNKS = f"$O.{BUCKET}.C.>"
ALL_RECORDS = f"$O.{BUCKET}.M.>"
_DIGEST = "SHA-256="

Stage = Literal["opened", "uploading", "stored", "removed"]


class Owner(NamedTuple):
    app: str
    principal: str


NOBODY = Owner("", "")


class Record(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    id: str
    owner: Owner
    stage: Stage
    at: float
    # While it is being uploaded, the room that is reserved for it.
    size: int = 0
    media_type: str = ""
    sha256: str = ""
    # Where its chunks are in the stream, as `to_ranges` writes them.
    chunks: str = ""
    # The call that stored it, if one did. Its worker may die before the journal learns of that.
    call_id: str = ""
    # The request that removed it.
    request_id: str = ""
    # Where the record itself is; 0 before it is written.
    sequence: int = 0

    @property
    def unfinished(self) -> bool:
        return self.stage in ("opened", "uploading")

    @property
    def artifact(self) -> Artifact:
        return Artifact(id=self.id, media_type=self.media_type, size=self.size, sha256=self.sha256)


class _Metadata(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An object's metadata may hold only text."""

    app: str
    principal: str
    stage: Stage
    at: str
    media_type: str = ""
    positions: str = ""
    call_id: str = ""
    request_id: str = ""


class _ObjectInfo(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    bucket: str
    nuid: str
    size: int
    chunks: int
    mtime: str
    digest: str
    deleted: bool
    headers: dict[str, list[str]]
    options: dict[str, int]
    metadata: _Metadata


def chunk_subject(id: str) -> str:
    return ALL_CHUNKS[:-1] + id


def record_subject(id: str) -> str:
    return ALL_RECORDS[:-1] + base64.urlsafe_b64encode(id.encode()).decode()


def to_ranges(positions: Iterable[int]) -> str:
    """[4, 5, 6, 9] is "4+3,9+1"."""
    runs: list[list[int]] = []
    for position in positions:
        if runs and sum(runs[-1]) == position:
            runs[-1][1] += 1
        else:
            runs.append([position, 1])
    return ",".join(f"{first}+{count}" for first, count in runs)


def from_ranges(ranges: str) -> list[int]:
    runs = (run.split("+") for run in ranges.split(",") if run)
    return [int(first) + step for first, count in runs for step in range(int(count))]


def encode_record(record: Record) -> bytes:
    stored = record.stage == "stored"
    return encode(
        _ObjectInfo(
            name=record.id,
            bucket=BUCKET,
            nuid=record.id,
            size=record.size,
            chunks=chunk_count(record.size) if stored else 0,
            mtime=datetime.fromtimestamp(record.at, UTC).isoformat(),
            digest=_DIGEST + base64.urlsafe_b64encode(bytes.fromhex(record.sha256)).decode() if stored else "",
            deleted=not stored,
            headers={"Content-Type": [record.media_type]} if stored else {},
            options={"max_chunk_size": CHUNK_BYTES},
            metadata=_Metadata(
                app=record.owner.app,
                principal=record.owner.principal,
                stage=record.stage,
                at=repr(record.at),
                media_type=record.media_type,
                positions=record.chunks,
                call_id=record.call_id,
                request_id=record.request_id,
            ),
        )
    )


def decode_record(subject: str, data: bytes, sequence: int) -> Record:
    """What another client wrote, such as its mark that an object is deleted, reads as removed, from no owner."""
    try:
        info = msgspec.json.decode(data, type=_ObjectInfo)
        metadata = info.metadata
        if info.deleted != (metadata.stage == "stored"):
            return Record(
                id=info.name,
                owner=Owner(metadata.app, metadata.principal),
                stage=metadata.stage,
                at=float(metadata.at),
                size=info.size,
                media_type=metadata.media_type,
                sha256=base64.urlsafe_b64decode(info.digest.removeprefix(_DIGEST)).hex(),
                chunks=metadata.positions,
                call_id=metadata.call_id,
                request_id=metadata.request_id,
                sequence=sequence,
            )
    except (msgspec.DecodeError, ValueError):
        pass
    try:
        name = base64.urlsafe_b64decode(subject.rpartition(".")[2]).decode()
    except ValueError:
        name = subject
    return Record(id=name, owner=NOBODY, stage="removed", at=0, sequence=sequence)
