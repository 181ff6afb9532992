"""Artifacts for code that runs in a thread."""

import asyncio
import builtins
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from toolbus_actors.client.artifacts.source import Data
from toolbus_actors.client.artifacts.transfer import OnBytes
from toolbus_contracts.artifacts import Artifact, ArtifactEntry

if TYPE_CHECKING:
    from toolbus_actors.client.artifacts.store import Artifacts

T = TypeVar("T")


class BlockingArtifacts:
    """Each method waits for the one of the same name in `Artifacts`."""

    def __init__(self, artifacts: "Artifacts", loop: asyncio.AbstractEventLoop) -> None:
        self._artifacts = artifacts
        self._loop = loop

    def put(self, data: Data, media_type: str | None = None, *, on_progress: OnBytes | None = None) -> Artifact:
        return self._wait(lambda: self._artifacts.put(data, media_type, on_progress=on_progress))

    def import_url(self, url: str, media_type: str | None = None) -> Artifact:
        return self._wait(lambda: self._artifacts.import_url(url, media_type))

    def info(self, artifact: Artifact | str) -> Artifact:
        return self._wait(lambda: self._artifacts.info(artifact))

    def get(self, artifact: Artifact | str) -> bytes:
        return self._wait(lambda: self._artifacts.get(artifact))

    def stream(self, artifact: Artifact | str) -> Iterator[bytes]:
        # Left unfinished, it is closed by the loop, as any async generator is.
        chunks = self._artifacts.stream(artifact)
        while chunk := self._wait(lambda: anext(chunks, b"")):
            yield chunk

    def download(self, artifact: Artifact | str, to: Path, *, on_progress: OnBytes | None = None) -> None:
        self._wait(lambda: self._artifacts.download(artifact, to, on_progress=on_progress))

    def list(
        self, *, app: str | None = None, principal: str | None = None, before: str | None = None, limit: int = 100
    ) -> builtins.list[ArtifactEntry]:
        return self._wait(lambda: self._artifacts.list(app=app, principal=principal, before=before, limit=limit))

    def delete(self, artifact: Artifact | str, *, force: bool = False) -> None:
        self._wait(lambda: self._artifacts.delete(artifact, force=force))

    def _wait(self, start: Callable[[], Awaitable[T]]) -> T:
        if asyncio._get_running_loop() is self._loop:
            raise RuntimeError("`artifacts.blocking` would stop the event loop. In async code, use `await artifacts…`.")

        async def run() -> T:
            return await start()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()
