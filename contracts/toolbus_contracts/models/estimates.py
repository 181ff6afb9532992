"""What a model call costs: its price list, and the most that a call can use, known before it runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolbus_contracts.models.conversations import Extent
from toolbus_contracts.models.specs import ModelSpec, Price
from toolbus_contracts.wire import AnswerPart

# What a chat template adds: role markers, a default system text, and a preamble that explains tools.
_TEMPLATE_TOKENS = 256
_TOOL_PREAMBLE_TOKENS = 1024
# Providers scale an image down before they count it, and this leaves room for those that count most.
_IMAGE_TOKENS = 50_000


class Quantities(NamedTuple):
    """What a request uses. None is unknown."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    characters: int | None = None
    assets: int | None = None
    audio_ms: int | None = None


class Estimate(AnswerPart, frozen=True, kw_only=True):
    """Upper bounds for one request, by the dearest model that may get the call. None is unknown, and never means 0."""

    tokens: int | None = None
    cost: float | None = None
    # For operators: what to set so that both are known.
    why_unknown: str = ""


def cost_of(price: Price, used: Quantities) -> float | None:
    """None unless every quantity that costs something is known."""
    rates = (
        (price.per_million_input_tokens, 1e6),
        (price.per_million_output_tokens, 1e6),
        (price.per_million_characters, 1e6),
        (price.per_asset, 1),
        (price.per_audio_minute, 60_000),
    )
    costs = [
        0.0 if rate == 0 else None if amount is None else rate * amount / unit
        for (rate, unit), amount in zip(rates, used, strict=True)
        if rate is not None
    ]
    known = [cost for cost in costs if cost is not None]
    return math.fsum(known) if costs and len(known) == len(costs) else None


def estimate(specs: Sequence[ModelSpec], capability: str, input: dict[str, Any], extent: Extent) -> Estimate:
    """`extent` is all that the model will read, earlier turns included."""
    tokens: list[int | None] = []
    costs: list[float | None] = []
    why_unknown = ""
    for spec in specs:
        most = _most_used(spec, capability, input, extent)
        read, written = most.input_tokens, most.output_tokens
        tokens.append(None if read is None or written is None else read + written)
        costs.append(cost_of(spec.price, most) if spec.price else None)
        if tokens[-1] is None or costs[-1] is None:
            why_unknown = why_unknown or _why_unknown(spec, most)
    return Estimate(
        tokens=None if None in tokens else max(filter(None, tokens)),
        cost=None if None in costs else max(cost or 0.0 for cost in costs),
        why_unknown=why_unknown,
    )


def _most_used(spec: ModelSpec, capability: str, input: dict[str, Any], extent: Extent) -> Quantities:
    # A token stands for at least one byte, whatever the tokenizer and the language.
    read = extent.size + _TEMPLATE_TOKENS + extent.tools * _TOOL_PREAMBLE_TOKENS + extent.images * _IMAGE_TOKENS
    if "json_schema" in input:
        # Adapters send the schema twice: as text, and as the reply's format.
        read += len(repr(input["json_schema"]).encode())
    match capability:
        case "text-generation" | "image-to-text":
            return Quantities(read, input.get("max_output_tokens", spec.max_output_tokens))
        case "text-to-image":
            return Quantities(read, assets=input.get("n", 1))
        case "text-to-speech":
            return Quantities(read, characters=len(input["text"]), assets=1)
    return Quantities()


def _why_unknown(spec: ModelSpec, most: Quantities) -> str:
    if spec.price is None:
        return f"The model {spec.name} has no price. Give it price=toolbus.Price(...)."
    if most.input_tokens is not None and most.output_tokens is None and most.assets is None:
        return f"Nothing bounds the reply. Set max_output_tokens in the input, or on the model {spec.name}."
    return f"What {spec.name} uses is known only once it has run. Limit its calls by number instead."
