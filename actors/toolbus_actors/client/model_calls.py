"""One step of an agent: a call to `text-generation` that outlasts a short outage."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from toolbus_actors.client.requests import CallOptions
from toolbus_actors.client.result import Result
from toolbus_actors.client.session import Session

TEXT = "text-generation"
# Seconds before each further try.
_PAUSES = (1, 5)


class ModelCallOptions(TypedDict, total=False):
    """The options of `session.call` that choose a model, or say how long to wait for one."""

    model: str | None
    provider: str | None
    tier: str | None
    tags: Iterable[str] | None
    provider_options: Mapping[str, Mapping[str, Any]] | None
    timeout: float | None
    start_within: float | None


async def ask_model(session: Session, input: dict[str, Any], options: CallOptions) -> Result:
    """The call's outcome. It waits through an approval."""
    result = await session.call(TEXT, input, **options)
    return result if result.finished else await session.wait(result.call_id, on_progress=options.get("on_progress"))
