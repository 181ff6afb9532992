"""What the adapters for hosted models share."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from toolbus_actors.worker.models.model import ModelError, ModelRequest
from toolbus_contracts.inputs import to_json

# The names under which servers take the length of a reply. llama.cpp prefers `n_predict` to `max_tokens`.
_LENGTH_OPTIONS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)
# Providers share no code for "this model cannot do that", so their words have to tell.
_CANNOT = re.compile(
    r"unsupported|not support|n't support|unknown.parameter|unrecognized.request|invalid.function.parameters"
    r"|schema|grammar|jinja|template|tool.choice",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"content.filter|content.policy|moderation", re.IGNORECASE)


def http_failure(status: int, retry_after: float | str | None, said: object = "") -> ModelError:
    """What a provider's error means. `said` is its body, which is read but never passed on to callers."""
    words = str(said)[:4000]
    if status in (400, 403) and _REFUSED.search(words):
        return ModelError("model-refused")
    if status == 429 and "request too large" in words.lower():
        return ModelError("parameter-not-supported", "The request is larger than the model's rate limit allows.")
    if status == 429:
        return ModelError("model-rate-limited", retry_after=retry_after)
    if status in (408, 504):
        return ModelError("model-timeout")
    if status in (400, 422, 500, 501) and _CANNOT.search(words):
        return ModelError(
            "parameter-not-supported", "The provider does not take one of this call's parameters or schemas."
        )
    if status in (400, 413, 415, 422) and "model_not_found" not in words:
        return ModelError("model-rejected-input")
    # A bad key or a model that is gone is no fault of the call's, and another model may well work.
    return ModelError("model-unavailable", retry_after=retry_after, may_be_input=status == 500)


def picked(given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def retry_after(headers: Mapping[str, str]) -> float | str | None:
    try:
        return float(headers["retry-after-ms"]) / 1000
    except (KeyError, ValueError):
        return headers.get("retry-after")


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


def plain_name(option: str) -> str:
    """Some servers read `maxTokens`, `Max-Tokens` and `max_tokens` as one name."""
    return re.sub(r"[\W_]", "", option.casefold())


def free_options(request: ModelRequest, taken: Collection[str]) -> dict[str, Any]:
    """The provider options, none of which may replace what the adapter sends itself."""
    names = {plain_name(name) for name in (*taken, *(_LENGTH_OPTIONS if "max_output_tokens" in request.input else ()))}
    if clashes := [name for name in request.provider_options if plain_name(name) in names]:
        raise ModelError(
            "parameter-not-supported", f"The provider option {min(clashes)!r} cannot be set for this call."
        )
    return request.provider_options
