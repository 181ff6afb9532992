"""What the adapters for hosted models share."""

import time
from collections.abc import Collection, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from toolbus_actors.worker.model import ModelError, ModelRequest
from toolbus_contracts.inputs import to_json


def http_failure(status: int, retry_after: float | None) -> ModelError:
    if status == 429:
        return ModelError("model-rate-limited", retry_after=retry_after)
    if status in (408, 504):
        return ModelError("model-timeout")
    if status in (400, 413, 415, 422):
        return ModelError("model-rejected-input")
    # A bad key or a model that is gone is no fault of the call's, and another model may well work.
    return ModelError("model-unavailable", retry_after=retry_after)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The header holds seconds or a date."""
    text = headers.get("retry-after", "")
    try:
        if millis := headers.get("retry-after-ms"):
            return float(millis) / 1000
        return parsedate_to_datetime(text).timestamp() - time.time() if ":" in text else float(text)
    except ValueError:
        return None


def system_text(input: Mapping[str, Any]) -> str:
    """With JSON mode spelled out: not every server enforces it, and OpenAI's demands the word."""
    parts = [input["system"]] if "system" in input else []
    if "response_format" in input:
        schema = (
            f" It must match this JSON Schema: {to_json(input['json_schema']).decode()}"
            if "json_schema" in input
            else ""
        )
        parts.append(f"Answer with one JSON value and nothing else.{schema}")
    return "\n\n".join(parts)


def free_options(request: ModelRequest, taken: Collection[str]) -> dict[str, Any]:
    """The provider options, none of which may replace what the adapter sends itself."""
    if clashes := request.provider_options.keys() & taken:
        raise ModelError(
            "parameter-not-supported", f"The provider option {min(clashes)!r} cannot be set for this call."
        )
    return request.provider_options
