"""What the store does for each request."""

import re
import time
from itertools import islice
from typing import NamedTuple

from msgspec import structs

from toolbus_actors.artifacts.access import Reach, named_by_calls, reach_of
from toolbus_actors.artifacts.bucket import Bucket
from toolbus_actors.artifacts.inventory import Inventory
from toolbus_actors.artifacts.record import Record, from_ranges
from toolbus_actors.artifacts.space import reserve_space
from toolbus_actors.artifacts.uploads import Uploads
from toolbus_actors.runtime.link import Link
from toolbus_contracts.artifacts import (
    ARTIFACT_ID,
    AbortUpload,
    ArtifactEntry,
    ArtifactFound,
    ArtifactInUse,
    ArtifactPage,
    ChunkStored,
    DeleteArtifact,
    DescribeArtifact,
    FinishUpload,
    ListArtifacts,
    OpenUpload,
    PutChunk,
    ReadChunk,
    UploadOpened,
    artifact_id,
    not_found,
)
from toolbus_contracts.calls import Done
from toolbus_contracts.errors import Forbidden
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Message, in_batches

ArtifactRequest = (
    OpenUpload | PutChunk | FinishUpload | AbortUpload | DescribeArtifact | ReadChunk | ListArtifacts | DeleteArtifact
)

# A reader's right is checked again after this long, not for every chunk.
_TRUSTED_FOR = 1.0
_MAX_READERS = 256
# A worker's inbox also takes orders, and stored bytes must never arrive there as one.
_WORKER_ANSWER = re.compile(r"\.[0-9a-f]{16}\.[0-9]+")


class _Reading(NamedTuple):
    positions: list[int]
    until: float


class ArtifactRequests:
    def __init__(self, link: Link, settings: Settings, bucket: Bucket, inventory: Inventory, uploads: Uploads) -> None:
        self._link = link
        self._settings = settings
        self._bucket = bucket
        self._inventory = inventory
        self._uploads = uploads
        self._readers: dict[tuple[Peer, str | None, str | None, str], _Reading] = {}

    async def handle(self, peer: Peer, reply: str, request: ArtifactRequest, body: bytes) -> Message | None:
        """The answer, or None if NATS itself sends it."""
        if isinstance(request, PutChunk):
            await self._uploads.add_chunk(peer, request.upload, request.index, body)
            return ChunkStored(window=self._uploads.window())
        if isinstance(request, ReadChunk):
            await self._read(peer, reply, request)
            return None
        reach = await reach_of(self._link, peer, request)
        match request:
            case OpenUpload():
                return await self._open(peer, reach, request)
            case FinishUpload():
                return ArtifactFound(artifact=await self._uploads.finish(peer, reach.owner, request))
            case AbortUpload():
                return await self._abort(peer, reach, request)
            case DescribeArtifact():
                return ArtifactFound(artifact=(await self._stored(reach, request.id)).artifact)
            case ListArtifacts():
                return await self._list(reach, request)
            case DeleteArtifact():
                return await self._delete(peer, reach, request)

    async def _open(self, peer: Peer, reach: Reach, request: OpenUpload) -> UploadOpened:
        if not self._inventory.limit:
            # The bucket may have had to wait for the journal.
            await reserve_space(self._link, self._settings)
        await self._uploads.open(peer, reach.owner, request)
        return UploadOpened(store=self._link.id)

    async def _abort(self, peer: Peer, reach: Reach, request: AbortUpload) -> Done:
        self._uploads.forget(peer, request.upload)
        record = await self._bucket.record(artifact_id(*reach.owner, request.upload))
        # It may have been finished just as its sender gave up.
        if record and record.stage == "stored":
            await self._check_unnamed(peer, request, record)
        if record and record.stage != "removed":
            await self._bucket.remove(record)
        return Done()

    async def _read(self, peer: Peer, reply: str, request: ReadChunk) -> None:
        if peer.role == "worker" and not _WORKER_ANSWER.fullmatch(reply, len(peer.inbox)):
            return
        key = (peer, request.principal, request.run, request.id)
        reading = self._readers.get(key)
        if reading is None or reading.until < time.monotonic():
            record = await self._stored(await reach_of(self._link, peer, request), request.id)
            if len(self._readers) >= _MAX_READERS:
                del self._readers[next(iter(self._readers))]
            reading = self._readers[key] = _Reading(from_ranges(record.chunks), time.monotonic() + _TRUSTED_FOR)
        if request.index >= len(reading.positions):
            raise not_found()
        self._bucket.send_chunk(request.id, reading.positions[request.index], reply)

    async def _list(self, reach: Reach, request: ListArtifacts) -> ArtifactPage:
        await self._inventory.catch_up()
        before = int(request.before) if request.before else float("inf")
        matching = (
            ArtifactEntry(
                **structs.asdict(record.artifact),
                app=record.owner.app,
                principal=record.owner.principal,
                created_at=record.at,
                cursor=str(record.sequence),
            )
            for record in self._inventory.newest_first()
            if record.stage == "stored"
            and record.sequence < before
            and reach.covers(record.owner)
            and request.app in (None, record.owner.app)
        )
        found = list(islice(matching, request.limit + 1))
        page = next(in_batches(found[: request.limit]), [])
        return ArtifactPage(artifacts=page, more=len(page) < len(found))

    async def _delete(self, peer: Peer, reach: Reach, request: DeleteArtifact) -> Done:
        if request.force and peer.role != "operator":
            raise Forbidden("Only an operator may remove an artifact by force.")
        record = await self._record(reach, request.id)
        if record.stage == "stored":
            if not request.force:
                await self._check_unnamed(peer, request, record)
            await self._bucket.remove(record, request.request_id)
        elif record.request_id != request.request_id:
            raise not_found()
        return Done()

    async def _check_unnamed(self, peer: Peer, request: AbortUpload | DeleteArtifact, record: Record) -> None:
        # A call reports what it has stored only as it ends. Until then, it alone knows which files are scratch.
        own = peer.role == "worker" and (request.run or "").partition(".")[0] == record.call_id
        if await named_by_calls(self._link, [record], or_stored=not own):
            raise ArtifactInUse("A call that is still kept names this artifact, or has stored it.")

    async def _record(self, reach: Reach, id: str) -> Record:
        record = await self._bucket.record(id) if ARTIFACT_ID.fullmatch(id) else None
        if record is None or not reach.covers(record.owner):
            raise not_found()
        return record

    async def _stored(self, reach: Reach, id: str) -> Record:
        record = await self._record(reach, id)
        if record.stage != "stored":
            raise not_found()
        return record
