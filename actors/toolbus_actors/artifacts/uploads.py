"""Uploads in progress. The bucket holds all that matters about one, so another copy can take it up at any point."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import anyio
from msgspec.structs import replace

from toolbus_actors.artifacts.bucket import Bucket
from toolbus_actors.artifacts.inventory import Inventory
from toolbus_actors.artifacts.record import Owner, Record, to_ranges
from toolbus_actors.runtime.jetstream import TryAgain
from toolbus_contracts.artifacts import (
    CHUNK_BYTES,
    Artifact,
    ArtifactQuotaExceeded,
    FinishUpload,
    OpenUpload,
    UploadExpired,
    artifact_id,
    chunk_count,
    too_large,
)
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import Peer

# An upload's record is renewed after this share of the timeout, to show that it is alive.
RENEW_SHARE = 0.25
# An upload of unknown size reserves twice what it has sent, but at most this much more.
_MAX_AHEAD = 32 * 1024 * 1024
# How many chunks all senders together should have on their way to one copy.
_SHARED_WINDOW = 32
_ACTIVE_FOR = 2.0


class _Upload:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.lock = anyio.Lock(fast_acquire=True)
        self.positions: list[int] = []
        self.size = 0
        self.digest = hashlib.sha256()
        # Whether the bucket may hold chunks that this copy has not seen.
        self.behind = True
        self.used_at = time.monotonic()

    @property
    def end(self) -> int:
        return self.positions[-1] if self.positions else 0

    def add(self, size: int, position: int) -> None:
        self.positions.append(position)
        self.size += size


class Uploads:
    def __init__(self, bucket: Bucket, inventory: Inventory, settings: Settings) -> None:
        self._bucket = bucket
        self._inventory = inventory
        self._settings = settings
        # The one used last is last.
        self._open: OrderedDict[tuple[Peer, str], _Upload] = OrderedDict()
        # Not anyio's shared threads, which code that waits for an upload may have used up.
        self._hashers = ThreadPoolExecutor(4, "toolbus-hash")

    def window(self) -> int:
        """How many chunks each sender may have on their way."""
        since, active = time.monotonic() - _ACTIVE_FOR, 0
        for upload in reversed(self._open.values()):
            if upload.used_at < since or active == _SHARED_WINDOW:
                break
            active += 1
        return _SHARED_WINDOW // max(active, 1)

    def forget(self, peer: Peer, token: str) -> None:
        self._open.pop((peer, token), None)

    def forget_silent(self) -> None:
        since = time.monotonic() - self._settings.upload_timeout
        while self._open and next(iter(self._open.values())).used_at < since:
            self._open.popitem(last=False)

    async def open(self, peer: Peer, owner: Owner, request: OpenUpload) -> None:
        if request.size > self._settings.max_artifact_bytes:
            raise too_large(self._settings.max_artifact_bytes)
        id, key = artifact_id(*owner, request.upload), (peer, request.upload)
        record = await self._bucket.record(id)
        if record is None and not request.again:
            # Only a worker's run has been checked.
            call_id = request.run.partition(".")[0] if request.run and peer.role == "worker" else ""
            upload = _Upload(Record(id=id, owner=owner, stage="opened", at=0, call_id=call_id))
            upload.behind = False
        elif record is None or record.stage == "removed":
            raise UploadExpired("The upload has been removed: it was silent for too long, or its principal was erased.")
        elif (known := self._open.get(key)) and known.record.id == id:
            known.record, known.behind = max(record, known.record, key=lambda seen: seen.sequence), True
            self._use(*key)
            return
        else:
            upload = _Upload(record)
        if upload.record.unfinished:
            await self._reserve_or_end(upload, max(request.size, upload.record.size))
        self._open[key] = upload
        self._use(*key)

    async def add_chunk(self, peer: Peer, token: str, index: int, data: bytes) -> None:
        if not 0 < len(data) <= CHUNK_BYTES:
            raise RequestRejected(f"A chunk has 1 to {CHUNK_BYTES:,} bytes.")
        upload = self._use(peer, token)
        async with upload.lock:
            if upload.record.stage == "stored":
                return
            await self._catch_up(upload)
            if index < len(upload.positions):
                return
            if index > len(upload.positions):
                raise TryAgain
            if upload.size % CHUNK_BYTES:
                raise RequestRejected("Only the last chunk may be short.")
            await self._make_room(upload, len(data))
            # If no answer comes, the chunk may be there all the same.
            upload.behind = True
            digest = upload.digest.copy()
            # While NATS flushes the chunk. It is a copy, so a write that fails need not wait for it.
            hashed = asyncio.get_running_loop().run_in_executor(self._hashers, digest.update, data)
            position = await self._bucket.append_chunk(upload.record.id, data, upload.end)
            await hashed
            upload.digest = digest
            upload.add(len(data), position)
            upload.behind = False

    async def finish(self, peer: Peer, owner: Owner, request: FinishUpload) -> Artifact:
        upload = self._use(peer, request.upload)
        async with upload.lock:
            if upload.record.owner != owner:
                raise RequestRejected("The upload was opened for another principal.")
            if upload.record.unfinished:
                upload.behind |= len(upload.positions) < chunk_count(request.size)
                await self._catch_up(upload)
                if (upload.size, upload.digest.hexdigest()) != (request.size, request.sha256):
                    await self._bucket.remove(upload.record)
                    raise RequestRejected("What was uploaded does not have the stated size and SHA-256.")
                upload.record = await self._bucket.rewrite(
                    upload.record,
                    stage="stored",
                    size=upload.size,
                    media_type=request.media_type,
                    sha256=request.sha256,
                    chunks=to_ranges(upload.positions),
                )
        self.forget(peer, request.upload)
        return upload.record.artifact

    def _use(self, peer: Peer, token: str) -> _Upload:
        if (upload := self._open.get((peer, token))) is None:
            raise TryAgain
        self._open.move_to_end((peer, token))
        upload.used_at = time.monotonic()
        return upload

    async def _catch_up(self, upload: _Upload) -> None:
        while upload.behind and (chunk := await self._bucket.chunk_after(upload.record.id, upload.end)):
            upload.digest.update(chunk.data)
            upload.add(len(chunk.data), chunk.sequence)
        upload.behind = False

    async def _make_room(self, upload: _Upload, more: int) -> None:
        record, needed, settings = upload.record, upload.size + more, self._settings
        if needed > settings.max_artifact_bytes:
            await self._bucket.remove(record)
            raise too_large(settings.max_artifact_bytes)
        if needed > record.size:
            ample = needed + (min(needed, _MAX_AHEAD) if more == CHUNK_BYTES else 0)
            try:
                await self._reserve(upload, ample)
            except ArtifactQuotaExceeded:
                await self._reserve_or_end(upload, needed)
        elif time.time() - record.at > settings.upload_timeout * RENEW_SHARE:
            upload.record = await self._bucket.rewrite(record, stage="uploading")

    async def _reserve_or_end(self, upload: _Upload, size: int) -> None:
        try:
            await self._reserve(upload, size)
        except ArtifactQuotaExceeded:
            if upload.record.sequence:
                await self._bucket.remove(upload.record)
            raise

    async def _reserve(self, upload: _Upload, size: int) -> None:
        """Write first and check after, so that copies that reserve at the same time see each other."""
        inventory, record = self._inventory, upload.record
        if size != record.size or not record.sequence:
            wanted = replace(record, size=size, sequence=0)
            if inventory.refusal(wanted):
                await inventory.catch_up()
                if refusal := inventory.refusal(wanted):
                    raise refusal
            stage = "uploading" if record.sequence else "opened"
            record = await self._bucket.rewrite(record, stage=stage, size=size)
        await inventory.catch_up()
        upload.record = record
        if refusal := inventory.refusal(record):
            raise refusal
