"""`session.artifacts`, `ctx.artifacts` and `bus.artifacts`."""

import builtins
import hashlib
import io
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread
from msgspec.structs import replace

from toolbus_actors.client.artifacts.source import Data, checked_media_type, open_source
from toolbus_actors.client.artifacts.transfer import Door, OnBytes, download, upload
from toolbus_actors.client.twins import SyncArtifacts
from toolbus_actors.runtime.blocking import Bound, submit_to
from toolbus_actors.runtime.link import Link, decode_done
from toolbus_contracts.artifacts import (
    ARTIFACT_ID,
    Artifact,
    ArtifactDamaged,
    ArtifactEntry,
    ArtifactPage,
    DeleteArtifact,
    ListArtifacts,
    not_found,
)
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.errors import Forbidden
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder

_decode_page: Decoder[ArtifactPage] = Decoder(ArtifactPage | Rejected | Retry)


def _id_of(artifact: Artifact | str) -> str:
    id = artifact.id if isinstance(artifact, Artifact) else artifact
    if not ARTIFACT_ID.fullmatch(id):
        raise not_found()
    return id


class Artifacts:
    """The artifacts of one principal, of one run's owner, or, with neither, all that the peer may see."""

    def __init__(
        self,
        link: Link,
        peer: Peer,
        settings: Settings,
        *,
        principal: str | None = None,
        run: str | None = None,
        on_put: Callable[[Artifact], None] | None = None,
    ) -> None:
        self._door = Door(link, peer, settings.unavailable_after, principal, run)
        self._settings = settings
        self._on_put = on_put

    @property
    def blocking(self) -> SyncArtifacts:
        """The same methods without `await`, for plain tools and other threads."""
        return SyncArtifacts(partial(Bound, self, partial(submit_to, self._door.link.loop)))

    async def put(self, data: Data, media_type: str | None = None, *, on_progress: OnBytes | None = None) -> Artifact:
        """Store bytes, a Path, a binary file, or an iterable of bytes. Without `media_type`, the first bytes decide."""
        stated = None if media_type is None else checked_media_type(media_type)
        async with open_source(data) as source:
            artifact = await upload(self._door, source, stated, on_progress)
        if self._on_put:
            self._on_put(artifact)
        return artifact

    async def import_url(self, url: str, media_type: str | None = None) -> Artifact:
        """Store what an http, https or `data:` URL holds. Private addresses are refused. For apps only."""
        # httpx takes long to import, and most programs never need it.
        from toolbus_actors.client.artifacts.importing import fetching

        if self._door.peer.role == "worker":
            raise Forbidden("Only an app may import from a URL.")
        async with fetching(url, self._settings) as fetched:
            return await self.put(fetched.body, media_type or fetched.media_type)

    async def info(self, artifact: Artifact | str) -> Artifact:
        """What the store knows of an id. Raises ArtifactNotFound if it is missing or someone else's."""
        return await self._door.describe(_id_of(artifact))

    async def stream(self, artifact: Artifact | str) -> AsyncGenerator[bytes, None]:
        """The bytes, in pieces. If the digest is wrong, ArtifactDamaged comes in place of the last piece."""
        stored = await self.info(artifact)
        if isinstance(artifact, Artifact) and (artifact.size, artifact.sha256) != (stored.size, stored.sha256):
            raise ArtifactDamaged(f"{stored.id} does not have the size and SHA-256 that were stated with it.")
        digest, left = hashlib.sha256(), stored.size
        async with aclosing(download(self._door, stored)) as chunks:
            async for chunk in chunks:
                digest.update(chunk)
                left -= len(chunk)
                if not left and digest.hexdigest() != stored.sha256:
                    raise ArtifactDamaged(f"The stored bytes of {stored.id} do not match its SHA-256.")
                yield chunk

    async def get(self, artifact: Artifact | str) -> bytes:
        """All the bytes, in memory. For a large artifact, use `stream` or `download`."""
        whole = io.BytesIO()
        async with aclosing(self.stream(artifact)) as chunks:
            async for chunk in chunks:
                whole.write(chunk)
        return whole.getvalue()

    async def download(self, artifact: Artifact | str, to: Path, *, on_progress: OnBytes | None = None) -> None:
        """Write the bytes to a file, which appears, or is replaced, only once they are whole and checked."""
        if not isinstance(to, os.PathLike):
            raise TypeError("Give the file as a pathlib.Path. A str is never taken as a path.")
        target = Path(os.path.realpath(to))
        if target.exists() and not target.is_file():
            raise FileExistsError(f"{to} exists and is not a regular file.")
        partial = target.with_name(f".toolbus-{os.urandom(8).hex()}.part")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    partial.chmod(target.stat().st_mode & 0o777)
                async with aclosing(self.stream(artifact)) as chunks:
                    async for chunk in chunks:
                        await anyio.to_thread.run_sync(file.write, chunk)
                        if on_progress:
                            on_progress(file.tell())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    async def list(
        self, *, app: str | None = None, principal: str | None = None, before: str | None = None, limit: int = 100
    ) -> builtins.list[ArtifactEntry]:
        """Newest first. For the next page, pass the last one's `cursor` as `before`."""
        door = self._door
        if principal and door.principal and principal != door.principal:
            return []
        found: builtins.list[ArtifactEntry] = []
        request = ListArtifacts(principal=door.principal or principal, run=door.run, app=app, before=before)
        while len(found) < limit:
            page = await door.ask(replace(request, limit=min(limit - len(found), 1000)), _decode_page)
            found += page.artifacts
            if not page.more:
                break
            request = replace(request, before=found[-1].cursor)
        return found

    async def delete(self, artifact: Artifact | str, *, force: bool = False) -> None:
        """Raises ArtifactInUse while a kept call names it. `force` is for operators."""
        door = self._door
        request = DeleteArtifact(
            principal=door.principal, run=door.run, id=_id_of(artifact), force=force, request_id=os.urandom(8).hex()
        )
        await door.ask(request, decode_done)
