"""What a tool knows about the call that it is running, and the worker's own side of that."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator
from functools import cached_property
from typing import Any, Protocol, TypeVar

from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.worker.progress import ProgressSender
from toolbus_contracts.inputs import to_json
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import Decoder, Message
from toolbus_contracts.work import MAX_PROGRESS_BYTES, Job

# Called with `run=` and `on_put=`.
OpenArtifacts = Callable[..., Artifacts]

T = TypeVar("T")


class AskExecutor(Protocol):
    """Send a message on the worker's own subject, until an answer comes or `patience` seconds have passed."""

    def __call__(self, message: Message, decode: Decoder[T], patience: float, /) -> Awaitable[T]: ...


class RunControl:
    """The part of a run's context that only toolbus's own code uses. `control_of(ctx)` gives it."""

    def __init__(
        self,
        job: Job,
        progress: ProgressSender,
        open_artifacts: OpenArtifacts,
        ask: AskExecutor,
        settings: Settings,
        state: Any,
    ) -> None:
        self.job = job
        self.progress = progress
        self.open_artifacts = open_artifacts
        self.ask = ask
        self.settings = settings
        self.state = state
        self.deadline = time.time() + job.timeout
        # The ids of the files that this run has stored. Each gets an `artifact.created` event.
        self.produced: list[str] = []
        # A model sets this, to start its stream over.
        self.on_progress_lost: Callable[[], None] | None = None
        # A model sets this, to have it stored with its reply.
        self.provider_state = ""
        self._ends_at = time.monotonic() + job.timeout
        self._stopped = False

    @property
    def cancelled(self) -> bool:
        return self._stopped or time.monotonic() >= self._ends_at

    def stop(self) -> None:
        """Set `ctx.cancelled`."""
        self._stopped = True


class Sent:
    """Lets async tools write `await ctx.progress(...)` if they like. That gives other tasks a turn."""

    def __await__(self) -> Generator[Any, None, None]:
        return asyncio.sleep(0).__await__()


class Context:
    """The call that a tool is running. Give the tool a parameter of this type to get it. Any thread may use it."""

    def __init__(self, control: RunControl) -> None:
        self._control, job = control, control.job
        self.call_id = job.call_id
        """Unique, and the same on every attempt. Pass it to other services as their idempotency key."""
        self.key = job.key
        """The caller's idempotency key for this call."""
        self.app = job.app
        """The app that made the call."""
        self.principal = job.principal
        """The user for whom the call is made. Take the user from here, never from the input, which a model wrote."""
        self.claims = job.claims
        """What the app says about that user, such as a tenant or roles."""
        self.session = job.session
        """The id of the caller's session."""
        self.parent = job.parent
        """The id of the flow that made the call, or None."""
        self.attempt = job.attempt
        """1, unless the call is being run again."""
        self.deadline = control.deadline
        """When this attempt times out, as `time.time()` counts."""
        self.state = control.state
        """What the worker's `lifespan` yielded, or None."""

    @cached_property
    def artifacts(self) -> Artifacts:
        """The artifacts of the call's app and principal."""
        control = self._control
        return control.open_artifacts(run=control.job.run, on_put=lambda stored: control.produced.append(stored.id))

    @property
    def cancelled(self) -> bool:
        """The call was cancelled, is past its deadline, or this worker has lost touch with the bus."""
        return self._control.cancelled

    def progress(self, data: Any) -> Sent:
        """Send a JSON value of up to 16 KiB to the caller and to subscribers of `call.progress`.

        It never waits. Of hundreds of updates a second some are left out, but never the last.
        """
        encoded = to_json(data)
        if len(encoded) > MAX_PROGRESS_BYTES:
            raise ValueError(f"Progress has {len(encoded):,} bytes; the limit is {MAX_PROGRESS_BYTES:,}.")
        self._control.progress.offer(encoded)
        return Sent()


def control_of(ctx: Context) -> RunControl:
    return ctx._control
