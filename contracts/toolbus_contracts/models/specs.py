"""What the bus knows about a model, and what a call may ask of one."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from toolbus_contracts.errors import ConfigError, ModelSpecUnsupported
from toolbus_contracts.wire import AnswerPart, Part, Seconds

SPEC_VERSION = 1
# Provider requests for one call, reruns included.
MAX_REQUESTS = 4
MAX_OPTIONS_BYTES = 16 * 1024
LONGEST_RETRY_AFTER = 3600.0

Capability = Literal[
    "text-generation", "image-to-text", "text-to-image", "text-to-speech", "automatic-speech-recognition"
]
Modality = Literal["text", "image", "audio"]
Label = Annotated[str, Meta(min_length=1, max_length=200)]
Labels = Annotated[list[Label], Meta(max_length=32)]

# After these another model is tried, and this one cools down.
OUTAGES = ("model-rate-limited", "model-unavailable", "model-timeout", "model-failed")
# After these another model is tried too, but this one stays healthy: it only cannot do what this call asks.
MISFITS = ("parameter-not-supported", "asset-slot-not-supported")
# How else a model's run can fail. The call ends there, since the fault is in the call or the reply.
FINAL_FAILURES = (
    "model-rejected-input",
    "model-refused",
    "model-output-invalid",
    "asset-id-invalid",
    "artifact-not-found",
    "invalid-input",
    "input-too-large",
)


class _BadPrice(ConfigError, ValueError):
    """Also a ValueError, so that msgspec reports one in a spec as a fault of that spec."""


class Price(Part, frozen=True, kw_only=True):
    """A model's price list, in the host's currency. It gives each call's `cost`, and the estimate that limits use.

    A cost is computed only if every priced quantity is known.
    """

    per_million_input_tokens: float | None = None
    per_million_output_tokens: float | None = None
    per_million_characters: float | None = None
    per_asset: float | None = None
    per_audio_minute: float | None = None

    def __post_init__(self) -> None:
        if any(rate is not None and not 0 <= rate < math.inf for rate in msgspec.structs.astuple(self)):
            raise _BadPrice("A price must be a number of at least 0.")
        if (self.per_million_input_tokens is None) != (self.per_million_output_tokens is None):
            raise _BadPrice("Give the price of both input and output tokens, or of neither. A price may be 0.")


class ModelSpec(Part, frozen=True, kw_only=True):
    """What the bus knows of a model.

    `parameters` holds each optional input that it honours, with its values or None for any.
    """

    spec_version: int
    provider: Label
    model: Label
    # The adapter that serves it.
    source: Label
    capabilities: Annotated[list[Capability], Meta(min_length=1, max_length=5)]
    input_modalities: list[Modality]
    output_modalities: list[Modality]
    slots: Labels = []
    parameters: Annotated[dict[Label, list[str | int] | None], Meta(max_length=32)] = {}
    # The provider options that a call's input may set, in the same form as `parameters`.
    input_options: Annotated[dict[Label, list[str | bool | int | float] | None], Meta(max_length=32)] = {}
    # Which of the host's provider options are meant for it. By default, those under `provider`.
    options_key: Label | None = None
    price: Price | None = None
    # The longest reply, for a call that sets none.
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    tags: Labels = []
    tier: Label | None = None
    # Lower goes first.
    rank: int = 0
    # For each request to the provider.
    timeout: Seconds | None = None

    @property
    def name(self) -> str:
        """As "provider/model"."""
        return f"{self.provider}/{self.model}"


def read_spec(sent: dict[str, Any]) -> ModelSpec:
    """Raises ModelSpecUnsupported, or msgspec's ValidationError."""
    if (version := sent.get("spec_version")) != SPEC_VERSION:
        raise ModelSpecUnsupported(
            f"{ModelSpecUnsupported.code}: the model's spec version is {str(version)[:40]}, and this toolbus knows "
            f"{SPEC_VERSION}. Upgrade toolbus or the model's adapter."
        )
    return msgspec.convert(sent, ModelSpec)


class ModelOffer(Part, frozen=True, kw_only=True):
    """A model as one worker serves it. Two workers may hold other keys for it, so each has its own health."""

    worker: str
    spec: ModelSpec

    @property
    def id(self) -> str:
        return offer_id(self.worker, self.spec.name)


def offer_id(worker: str, name: str) -> str:
    return f"{worker} {name}"


class ModelChoice(Part, frozen=True, kw_only=True):
    """What the host adds to a call to a capability. `model` pins one, as `model` or `provider/model`."""

    model: Annotated[str, Meta(min_length=1, max_length=401)] | None = None
    provider: Label | None = None
    tier: Label | None = None
    tags: Labels = []
    # By the key under which an adapter takes its options, such as "openai".
    provider_options: dict[Label, dict[str, Any]] = {}


class ModelName(AnswerPart, frozen=True, kw_only=True):
    """Which model of which provider."""

    provider: str
    model: str

    @property
    def name(self) -> str:
        """As "provider/model"."""
        return f"{self.provider}/{self.model}"


class ModelAttempt(ModelName, frozen=True, kw_only=True):
    """One request to a provider. `code` says how it failed; it is None if it succeeded or is under way."""

    code: str | None = None


class ModelInfo(AnswerPart, frozen=True, kw_only=True):
    """A live model. `cooling_for` is the seconds until a model that failed is preferred again."""

    envelope: ModelSpec
    worker: str
    copies: int
    running: int
    healthy: bool
    cooling_for: float
