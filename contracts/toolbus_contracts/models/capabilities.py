"""The five model capabilities. Each is called like a `read` tool, with these schemas."""

from typing import Any, NamedTuple

from toolbus_contracts.models.specs import Modality
from toolbus_contracts.tools import ToolSpec

Json = dict[str, Any]

FINISH_REASONS = ("stop", "length", "content-filter", "tool-calls", "error", "other")
VISION_MODES = ("caption", "describe", "judge", "extract-style")
MAX_REFERENCES = 16
MAX_IMAGES = 10
MAX_TOOLS = 512


class Job(NamedTuple):
    """`slots` gives the kind of media in each slot. Every model takes the inputs in `basic`, and declares the rest."""

    spec: ToolSpec
    makes: Modality
    slots: dict[str, Modality]
    basic: frozenset[str]


def _text(description: str, **rules: Any) -> Json:
    return {"type": "string", "minLength": 1, "description": description, **rules}


def _number(description: str, kind: str = "number", **rules: Any) -> Json:
    return {"type": kind, "description": description, **rules}


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_ID = {"type": "string", "minLength": 1, "maxLength": 128}
_COUNT = {"type": "integer", "minimum": 0}
_SECONDS = {"type": "number", "minimum": 0}
_ASSETS = {"type": "array", "items": _ID, "minItems": 1, "description": "Artifact ids, in the order produced."}
_SPANS = {
    "type": "array",
    "items": _object({"text": {"type": "string"}, "start": _SECONDS, "end": _SECONDS}, "text", "start", "end"),
    "description": "Times are in seconds.",
}
_SYSTEM = _text("Instructions for the model.")
_LANGUAGE = _text("A language code, such as en.", maxLength=35)
_JSON_MODE = {
    "response_format": {"enum": ["text", "json"], "description": "With json, the text is one JSON value."},
    "json_schema": {"type": "object", "description": "A JSON Schema that the reply must match. It implies json."},
}


def _tagged(kind: str, inner: Json) -> Json:
    """As Chat Completions writes a part or a tool: its type, and its value under the same name."""
    return _object({"type": {"const": kind}, kind: inner}, "type", kind)


_STRING = {"type": "string"}
_TOOL_NAME = {"type": "string", "pattern": "^[A-Za-z0-9_-]{1,64}$"}
_TOOL_CALL_ID = {"type": "string", "minLength": 1, "maxLength": 256}
_IMAGE = _object({"url": _ID | {"description": "An artifact id."}, "detail": {"enum": ["auto", "low", "high"]}}, "url")
_CALLED = _object({"name": _STRING, "arguments": _STRING}, "name", "arguments")
_MESSAGE = _object(
    {
        "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
        "content": {
            "type": ["string", "array", "null"],
            "items": {"anyOf": [_tagged("text", _STRING), _tagged("image_url", _IMAGE)]},
        },
        "name": _TOOL_NAME,
        "tool_calls": {
            "type": ["array", "null"],
            "items": _object(
                {"id": _TOOL_CALL_ID, "type": {"const": "function"}, "function": _CALLED}, "id", "function"
            ),
        },
        "tool_call_id": _TOOL_CALL_ID,
        # So that a message of OpenAI's SDK can be passed as it is dumped.
        **{name: {"enum": [None, []]} for name in ("refusal", "annotations", "audio", "function_call")},
    },
    "role",
)
_FUNCTION = _object(
    {
        "name": _TOOL_NAME,
        "description": _STRING,
        "parameters": {"type": "object"},
        "strict": {"type": ["boolean", "null"]},
    },
    "name",
)
_CONVERSATION = {
    "messages": {"type": "array", "items": _MESSAGE, "minItems": 1, "description": "In place of prompt."},
    "tools": {"type": "array", "items": _tagged("function", _FUNCTION), "maxItems": MAX_TOOLS},
    "tool_choice": {
        "anyOf": [{"enum": ["auto", "none", "required"]}, _tagged("function", _object({"name": _TOOL_NAME}, "name"))]
    },
    "after": _text("The id of the call that this one continues.", maxLength=128),
}
_TOOL_CALLS = {
    "type": "array",
    "items": _object({"id": _TOOL_CALL_ID, "name": _STRING, "arguments": _STRING}, "id", "name", "arguments"),
    "description": "The tools that the model wants called. `arguments` is its own text, and may not be valid JSON.",
}


def _slot(description: str, least: int = 0, most: int = MAX_REFERENCES) -> Json:
    return {"type": "array", "items": _ID, "minItems": least, "maxItems": most, "description": description}


def _job(
    name: str,
    description: str,
    makes: Modality,
    *,
    inputs: Json,
    required: tuple[str, ...],
    slots: dict[str, tuple[Modality, Json]],
    outputs: Json,
    always: tuple[str, ...],
    basic: tuple[str, ...] = (),
) -> Job:
    references = {
        "type": "object",
        "description": "Input media: for each slot, a list of artifact ids.",
        "properties": {slot: schema for slot, (_, schema) in slots.items()},
        "required": [slot for slot, (_, schema) in slots.items() if schema["minItems"]],
        # So that an unknown slot gets its own code, and is not taken for a malformed input.
        "additionalProperties": _slot("No model takes any other slot."),
    }
    options = {
        "type": "object",
        "description": "Those options for the provider that the model's host allows.",
    }
    common = {
        "modality": {"const": makes},
        "provider": {"type": "string"},
        "model": {"type": "string"},
        "latency_ms": _COUNT,
        "cost": {"type": ["number", "null"], "minimum": 0, "description": "Null unless it is known."},
    }
    spec = ToolSpec(
        name=name,
        description=description,
        effect="read",
        input_schema=_object(inputs | {"references": references, "provider_options": options}, *required),
        output_schema=_object(common | outputs, *common, *always),
    )
    kinds = {slot: kind for slot, (kind, _) in slots.items()}
    return Job(spec, makes, kinds, frozenset((*required, *basic, "references")))


_JOBS = (
    _job(
        "text-generation",
        "Write text with a language model.",
        "text",
        inputs={
            "prompt": _text("What to ask. Give this or messages."),
            **_CONVERSATION,
            "system": _SYSTEM,
            "max_output_tokens": _number("The longest reply.", "integer", minimum=1, maximum=2**31 - 1),
            "temperature": _number("Higher is more varied.", minimum=0, maximum=2),
            "top_p": _number("Sample from this share of the probability.", exclusiveMinimum=0, maximum=1),
            "top_k": _number("Sample from this many tokens.", "integer", minimum=1, maximum=2**31 - 1),
            "stop_sequences": {"type": "array", "items": _text("Ends the reply."), "maxItems": 16},
            **_JSON_MODE,
        },
        required=(),
        basic=("prompt", "after"),
        slots={},
        outputs={
            "text": {"type": "string"},
            "tool_calls": _TOOL_CALLS,
            "usage": _object({"input_tokens": _COUNT, "output_tokens": _COUNT}, "input_tokens", "output_tokens"),
            "finish_reason": {"enum": list(FINISH_REASONS)},
        },
        always=("text", "finish_reason"),
    ),
    _job(
        "image-to-text",
        "Look at one or more images and answer in text.",
        "text",
        inputs={
            "mode": {"enum": list(VISION_MODES), "description": "What to do if there is no system text or prompt."},
            "system": _SYSTEM,
            "prompt": _text("What to ask about the images."),
            "max_length": _number("Ask for at most this many characters.", "integer", minimum=1, maximum=2**31 - 1),
            **_JSON_MODE,
        },
        required=("references",),
        basic=("mode", "system", "prompt", "max_length"),
        slots={"source": ("image", _slot("The images, in order.", least=1))},
        outputs={"text": {"type": "string"}, "finish_reason": {"enum": list(FINISH_REASONS)}},
        always=("text",),
    ),
    _job(
        "text-to-image",
        "Draw images from a description.",
        "image",
        inputs={
            "prompt": _text("What to draw."),
            "size": _text("Width and height, such as 1024x1024.", pattern="^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"),
            "aspect_ratio": _text("Such as 16:9.", pattern="^[1-9][0-9]{0,3}:[1-9][0-9]{0,3}$"),
            "n": _number("How many images.", "integer", minimum=1, maximum=MAX_IMAGES),
            "seed": _number("For repeatable results.", "integer", minimum=0, maximum=2**63 - 1),
        },
        required=("prompt",),
        slots={
            "reference": ("image", _slot("Images to work from.")),
            "control": ("image", _slot("Images that guide the layout.")),
        },
        outputs={"assets": _ASSETS},
        always=("assets",),
    ),
    _job(
        "text-to-speech",
        "Speak a text.",
        "audio",
        inputs={
            "text": _text("What to say."),
            "voice": _text("The name of a voice.", maxLength=200),
            "output_format": _text("Such as wav or mp3.", maxLength=35),
            "instructions": _text("How to say it."),
            "speed": _number("1 is normal.", minimum=0.25, maximum=4),
            "language": _LANGUAGE,
        },
        required=("text",),
        slots={"voice_clone": ("audio", _slot("Recordings of the voice to use."))},
        outputs={"assets": _ASSETS, "audio_duration_ms": _COUNT},
        always=("assets",),
    ),
    _job(
        "automatic-speech-recognition",
        "Write down what is said in a recording.",
        "text",
        inputs={
            "language": _LANGUAGE,
            "prompt": _text("Context, such as the spelling of names."),
            "timestamps": {"enum": ["none", "segment", "word"], "description": "Which times to give."},
            "format": {"enum": ["text", "srt", "vtt"], "description": "Plain text, or subtitles."},
        },
        required=("references",),
        slots={"source": ("audio", _slot("The recording.", least=1, most=1))},
        outputs={"text": {"type": "string"}, "segments": _SPANS, "words": _SPANS, "audio_duration_ms": _COUNT},
        always=("text",),
    ),
)

CAPABILITIES: dict[str, Job] = {job.spec.name: job for job in _JOBS}
