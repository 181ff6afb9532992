"""What a tool knows about the call that it is running."""

import time
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Any

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_contracts.artifacts import Artifact
from toolbus_contracts.inputs import to_json
from toolbus_contracts.settings import Settings
from toolbus_contracts.work import MAX_PROGRESS_BYTES, Job

# Called with `run=` and `on_put=`.
OpenArtifacts = Callable[..., Artifacts]


class _Sent:
    """Lets async tools write `await ctx.progress(...)` if they like."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Context:
    """Give a tool a parameter of this type to get it. It may be used from any thread."""

    def __init__(
        self, job: Job, on_progress: Callable[[bytes], None], open_artifacts: OpenArtifacts, settings: Settings
    ) -> None:
        self.call_id = job.call_id
        self.key = job.key
        self.app = job.app
        self.principal = job.principal
        self.claims = job.claims
        self.session = job.session
        # 1 for the first run. Only a repeatable tool ever sees more.
        self.attempt = job.attempt
        # As `time.time()` counts.
        self.deadline = time.time() + job.timeout
        self._ends_at = time.monotonic() + job.timeout
        self._stopped = False
        self._on_progress = on_progress
        self._open_artifacts = open_artifacts
        self._run = job.run
        self.settings = settings
        # For a model: the host's options, by provider key.
        self.provider_options = job.provider_options
        # The ids of the files that this run has stored. Each gets an `artifact.created` event.
        self.produced: list[str] = []
        # For a model: starts its stream over.
        self.on_progress_lost: Callable[[], None] | None = None

    @cached_property
    def artifacts(self) -> Artifacts:
        """The artifacts of the call's app and principal."""
        return self._open_artifacts(run=self._run, on_put=self._note_put)

    def _note_put(self, artifact: Artifact) -> None:
        self.produced.append(artifact.id)

    @property
    def cancelled(self) -> bool:
        """The call was cancelled, is past its deadline, or this worker has lost touch with the bus."""
        return self._stopped or time.monotonic() >= self._ends_at

    def stop(self) -> None:
        """Set `cancelled`."""
        self._stopped = True

    def progress(self, data: Any) -> _Sent:
        """Send a JSON value of up to 16 KiB to the caller and to subscribers of `call.progress`."""
        encoded = to_json(data)
        if len(encoded) > MAX_PROGRESS_BYTES:
            raise ValueError(f"Progress has {len(encoded):,} bytes; the limit is {MAX_PROGRESS_BYTES:,}.")
        self._on_progress(encoded)
        return _Sent()
