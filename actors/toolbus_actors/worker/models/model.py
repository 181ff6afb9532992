"""What a model adapter is made of. The adapter talks to its provider, and toolbus does the rest."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, Literal, NamedTuple, TypedDict, get_args

import msgspec

from toolbus_actors.worker.context import Context
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.specs import LONGEST_RETRY_AFTER, SPEC_VERSION, Capability, ModelSpec, Price, read_spec

# Names, or a mapping from each name to the values that it may have (None for any).
Allowed = Sequence[str] | Mapping[str, Sequence[Any] | None]
FinishReason = Literal["stop", "length", "content-filter", "tool-calls", "error", "other"]
ModelCode = Literal[
    "model-rate-limited",
    "model-unavailable",
    "model-timeout",
    "model-failed",
    "model-rejected-input",
    "model-refused",
    "model-output-invalid",
    "parameter-not-supported",
    "asset-slot-not-supported",
]


class Media(NamedTuple):
    """A file. A media type that is left out is sniffed."""

    data: bytes
    media_type: str | None = None


class Span(NamedTuple):
    """A segment or a word of a transcript, with its times in seconds."""

    text: str
    start: float
    end: float


class ModelToolCall(TypedDict):
    """A tool call that a model asks for. `arguments` is its own text. An `id` that is empty or was used is replaced."""

    id: str
    name: str
    arguments: str


class ModelError(Exception):
    """Raise this in an adapter to say how a request failed.

    Callers see `message`, so it must not hold the provider's text. Operators see the exception's cause.
    `retry_after` is in seconds, as a number or as the text of the header. Set `may_be_input` if this one request may
    have caused the failure: the model then cools down only once it fails a second principal too.
    """

    def __init__(
        self, code: ModelCode, message: str = "", *, retry_after: float | str | None = None, may_be_input: bool = False
    ) -> None:
        if code not in get_args(ModelCode):
            raise ValueError(f"{code!r} is not one of {', '.join(get_args(ModelCode))}.")
        super().__init__(f"{code}: {message}" if message else code)
        self.code: str = code
        self.message = str(message)
        self.may_be_input = may_be_input
        self.retry_after = _seconds(retry_after)


def _seconds(retry_after: float | str | None) -> float | None:
    try:
        if isinstance(retry_after, str) and ":" in retry_after:
            retry_after = parsedate_to_datetime(retry_after).timestamp() - time.time()
        seconds = float(retry_after or 0)
    except ValueError:
        return None
    return min(seconds, LONGEST_RETRY_AFTER) if seconds > 0 else None


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """One request to a provider. It is made anew for each attempt, so an adapter may change it."""

    capability: Capability
    # The call's input, without `references` and `provider_options`. It holds only what the model has declared. In a
    # conversation it has `messages` in place of `prompt`, and the `system` and `tools` that earlier turns set.
    input: dict[str, Any]
    # The files of each slot that has any, in order, each with its media type.
    references: dict[str, list[Media]]
    # The images that `messages` name, by artifact id.
    images: dict[str, Media] = field(default_factory=dict)
    # The host's options for this provider, and over them the input's.
    provider_options: dict[str, Any]
    # The names of those that came from the input, which a model or an end user may have written.
    untrusted_options: frozenset[str] = frozenset()
    # Send the next piece of text to the caller. It may be called from any thread.
    stream: Callable[[str], None]
    # For a model that reads text: what to answer, in the shape of Chat Completions, earlier turns included. A prompt is
    # one user message. A reply of this same model has its `provider_state`, if it gave one.
    messages: list[dict[str, Any]] = field(default_factory=list)
    ctx: Context


@dataclass(frozen=True, kw_only=True)
class ModelReply:
    """What an adapter returns for a request. Leave out what the provider did not report."""

    text: str | None = None
    finish_reason: FinishReason = "other"
    tool_calls: Sequence[ModelToolCall] = ()
    # A JSON value that this model needs back later, such as signed reasoning. No caller or other model gets it.
    provider_state: Any = None
    assets: Sequence[Media] = ()
    segments: Sequence[Span] | None = None
    words: Sequence[Span] | None = None
    audio_duration_ms: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None


class ModelOptions(TypedDict, total=False):
    """What a user may set on any adapter. An adapter passes these on to `Model`."""

    provider: str
    """The provider's name, by which callers choose it."""
    model: str
    """The model's name, by which callers choose it."""
    tags: Sequence[str]
    """Labels that a caller can ask for with `tags=`."""
    tier: str | None
    """A label, such as "fast", that a caller can ask for with `tier=`."""
    rank: int
    """Among the models that can take a call, the lowest rank goes first."""
    timeout: float | None
    """Seconds for one request to the provider."""
    price: Price | None
    """Its rates, from which a call's `cost` and a limit's estimate are worked out."""
    options_key: str | None
    """Which entry of a call's `provider_options` it gets."""
    parameters: Allowed
    """The optional inputs that it honours: names, or a mapping from each to its values (None for any)."""
    input_options: Allowed
    """The provider options that a call's input may set, in the same form. By default, none."""
    max_output_tokens: int | None
    """The longest reply, for a call that sets none."""


@dataclass(frozen=True)
class Model:
    """A model for `Worker.add_model`. `run` is an async or plain function that makes one request to the provider."""

    run: Callable[[ModelRequest], ModelReply | Awaitable[ModelReply]]
    provider: str = field(kw_only=True)
    model: str = field(kw_only=True)
    capabilities: Sequence[Capability] = field(kw_only=True)
    # The optional inputs that it honours: names, or a mapping from each to its values (None for any).
    parameters: Allowed = field(default=(), kw_only=True)
    # The provider options that a call's input may set, in the same form. A model or an end user may write that input.
    input_options: Allowed = field(default=(), kw_only=True)
    # The longest reply, for a call that sets none. The adapter must honour it: it is in `request.input`.
    max_output_tokens: int | None = field(default=None, kw_only=True)
    # The optional slots that it takes. `source` goes without saying.
    slots: Sequence[str] = field(default=(), kw_only=True)
    source: str = field(default="custom", kw_only=True)
    tags: Sequence[str] = field(default=(), kw_only=True)
    tier: str | None = field(default=None, kw_only=True)
    rank: int = field(default=0, kw_only=True)
    timeout: float | None = field(default=None, kw_only=True)
    price: Price | None = field(default=None, kw_only=True)
    # Which of the host's provider options are meant for it. By default, those under `provider`.
    options_key: str | None = field(default=None, kw_only=True)
    spec_version: int = field(default=SPEC_VERSION, kw_only=True)

    def spec(self) -> ModelSpec:
        """What the bus is told about this model. Raises ConfigError if that is not valid."""
        try:
            return self._spec()
        except (msgspec.ValidationError, ValueError) as error:
            raise ConfigError(f"Model {self.provider}/{self.model}: {error}.") from None

    def _spec(self) -> ModelSpec:
        lists = (self.capabilities, self.parameters, self.input_options, self.slots, self.tags)
        if any(isinstance(names, str) for names in lists):
            raise ValueError("capabilities, parameters, input_options, slots and tags are lists, not one text")
        parameters = _with_values(self.parameters)
        if self.input_options:
            parameters["provider_options"] = None
        if self.max_output_tokens and "text-generation" in self.capabilities:
            parameters.setdefault("max_output_tokens", None)
        # Subtitles are made here, from any model's segments.
        if "timestamps" in parameters and "segment" in (parameters["timestamps"] or ["segment"]):
            parameters["format"] = None
        jobs = [CAPABILITIES[name] for name in self.capabilities if name in CAPABILITIES]
        kinds = {slot: kind for job in jobs for slot, kind in job.slots.items()}
        slots = list(dict.fromkeys([*(["source"] if "source" in kinds else []), *self.slots]))
        spec = read_spec(
            {name: getattr(self, name) for name in _AS_GIVEN}
            | {
                "parameters": parameters,
                "input_options": _with_values(self.input_options),
                "price": msgspec.to_builtins(self.price, enc_hook=float),
                "slots": slots,
                "input_modalities": sorted(
                    {"text"} | {kind for job in jobs for slot, kind in job.slots.items() if slot in slots}
                ),
                "output_modalities": sorted({job.makes for job in jobs}),
            }
        )
        inputs = {name for job in jobs for name in job.spec.input_schema["properties"]}
        inputs |= {"images"} if "messages" in inputs else set()
        if unknown := (parameters.keys() - inputs) | (set(slots) - kinds.keys()):
            raise ValueError(f"{min(unknown)!r} is no parameter or slot of {' or '.join(self.capabilities)}")
        return spec


def _with_values(allowed: Allowed) -> dict[str, Sequence[Any] | None]:
    return dict(allowed) if isinstance(allowed, Mapping) else dict.fromkeys(allowed)


_AS_GIVEN = (
    "spec_version",
    "provider",
    "model",
    "source",
    "capabilities",
    "tags",
    "tier",
    "rank",
    "timeout",
    "options_key",
    "max_output_tokens",
)
