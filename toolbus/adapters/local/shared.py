"""What the local models share: loading a pipeline, taking turns, and stopping when nobody waits any more."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import torch
import transformers

from toolbus_actors.worker.context import Context
from toolbus_actors.worker.models.model import Model, ModelOptions, ModelReply, ModelRequest
from toolbus_contracts.models.specs import Capability

# A CPU is slow, and the wait for a turn counts too.
_TIMEOUT = 300


def pipeline_for(task: str, given: Any) -> Any:
    return (
        transformers.pipeline(task, str(given), device="cpu", dtype=torch.float32)
        if isinstance(given, str | Path)
        else given
    )


def name_of(pipeline: Any) -> str:
    """A hub name as it is, and of a folder only the last part."""
    name: str = pipeline.model.name_or_path
    return Path(name).name if Path(name).is_dir() else name


def until_cancelled(ctx: Context) -> Any:
    def stop(tokens: Any, _scores: Any, **_: Any) -> Any:
        return torch.full((len(tokens),), ctx.cancelled)

    return transformers.StoppingCriteriaList([stop])


def local_model(
    work: Callable[[ModelRequest], ModelReply],
    capability: Capability,
    name: str,
    parameters: Any,
    options: ModelOptions,
) -> Model:
    """One request at a time: tokenizers are not safe to share, and one request already uses every core."""
    turn, busy = anyio.Lock(), threading.Lock()

    def alone(request: ModelRequest) -> ModelReply:
        # The thread of a cancelled request gives up its turn at once, but needs a moment to stop.
        with busy:
            return work(request)

    async def run(request: ModelRequest) -> ModelReply:
        async with turn:
            reply = await anyio.to_thread.run_sync(alone, request, abandon_on_cancel=True)
        # What was stopped half-way is no reply.
        if request.ctx.cancelled:
            raise TimeoutError
        return reply

    chosen: dict[str, Any] = {"provider": "local", "model": name, "source": "local", "timeout": _TIMEOUT}
    chosen |= {"parameters": parameters, **options}
    return Model(run, capabilities=[capability], **chosen)
