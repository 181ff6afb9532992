"""Models of OpenAI, and of servers that speak its API, such as vLLM, Ollama and llama.cpp."""

import base64
import mimetypes
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

import openai
from openai import AsyncOpenAI

from toolbus.adapters.model_requests import free_options, http_failure, picked, retry_after
from toolbus.adapters.openai.chat import chat
from toolbus_actors.client.artifacts.source import sniff
from toolbus_actors.worker.models.model import (
    Media,
    Model,
    ModelError,
    ModelOptions,
    ModelReply,
    ModelRequest,
    Span,
)
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.models.specs import Capability

Json = dict[str, Any]
Send = Callable[[AsyncOpenAI, str, ModelRequest], Awaitable[ModelReply]]

_JSON_MODE = ["response_format", "json_schema"]
_REFUSALS = ("content_filter", "content_policy_violation", "moderation_blocked")
_SIZES = {"1:1": "1024x1024", "3:2": "1536x1024", "2:3": "1024x1536", "16:9": "1536x864", "9:16": "864x1536"}
_AUDIO_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
# The API tells formats apart by a file's name. Python's table lacks most of the labels that recorders and browsers use.
_LABELS_BY_EXTENSION = {
    "mp3": "mpeg mp3 mpeg3 mpeg-3 mpg mpga mpa",
    "m4a": "m4a m4b mp4a-latm",
    "mp4": "mp4 m4v quicktime 3gpp",
    "wav": "wav wave vnd.wave pn-wav",
    "ogg": "ogg oga opus vorbis",
    "flac": "flac",
    "webm": "webm weba matroska",
    "webp": "webp",
    "jpg": "jpeg jpg",
    "png": "png",
}
_EXTENSIONS = {label: extension for extension, labels in _LABELS_BY_EXTENSION.items() for label in labels.split()}


def language_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-generation` through Chat Completions. For a server that takes `top_k`, add it with `parameters=`."""
    parameters = ["system", "max_output_tokens", "temperature", "top_p", "stop_sequences", *_JSON_MODE]
    parameters += ["messages", "images", "tools", "tool_choice"]
    return _model(client, name, "text-generation", chat, dict.fromkeys(parameters), options)


def vision_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`image-to-text` through Chat Completions."""
    return _model(client, name, "image-to-text", chat, dict.fromkeys(_JSON_MODE), options)


def image_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-to-image`. Images in the slot `reference` make it an image edit."""
    parameters = {"size": None, "n": None, "aspect_ratio": list(_SIZES)}
    return _model(client, name, "text-to-image", _draw, parameters, options, slots=["reference"])


def speech_model(client: AsyncOpenAI, name: str, /, *, voice: str = "alloy", **options: Unpack[ModelOptions]) -> Model:
    """`text-to-speech`. `voice` is for calls that name none."""

    async def speak(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
        given, form = request.input, request.input.get("output_format", "mp3")
        body = {"model": name, "input": given["text"], "voice": given.get("voice", voice), "response_format": form}
        body |= picked(given, "instructions", "speed")
        extra = free_options(request, [*body, "stream_format"]) | picked(given, "language")
        answer = await client.audio.speech.create(**body, extra_body=extra)
        return ModelReply(assets=[Media(answer.content, _AUDIO_TYPES.get(form))])

    parameters: Json = {"voice": None, "speed": None, "output_format": list(_AUDIO_TYPES)}
    # The tts-1 models accept instructions and ignore them.
    parameters |= {} if name.startswith("tts-1") else {"instructions": None}
    return _model(client, name, "text-to-speech", speak, parameters, options)


def transcription_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`automatic-speech-recognition`. OpenAI's GPT transcription models give no timestamps."""
    parameters = ["language", "prompt", *([] if name.startswith("gpt-") else ["timestamps"])]
    return _model(client, name, "automatic-speech-recognition", _transcribe, dict.fromkeys(parameters), options)


def _model(
    client: AsyncOpenAI,
    name: str,
    capability: Capability,
    send: Send,
    parameters: Json,
    options: ModelOptions,
    **more: Any,
) -> Model:
    if not isinstance(client, AsyncOpenAI):
        raise ConfigError("Give an openai.AsyncOpenAI client: a request of the blocking one cannot be cancelled.")
    # The SDK's own retries would be requests that the bus cannot count. The bus also keeps the time.
    once = client.with_options(max_retries=0)

    async def run(request: ModelRequest) -> ModelReply:
        try:
            return await send(once, name, request)
        except openai.APIError as error:
            raise _failure(error) from error

    chosen: Json = {"provider": "openai", "model": name, "options_key": "openai", "source": "openai"}
    chosen |= {"parameters": parameters | {"provider_options": None}, **more, **options}
    return Model(run, capabilities=[capability], **chosen)


def _failure(error: openai.APIError) -> ModelError:
    if error.code in _REFUSALS:
        return ModelError("model-refused")
    if isinstance(error, openai.APIStatusError):
        return http_failure(error.status_code, retry_after(error.response.headers), error.body)
    if isinstance(error, openai.APIConnectionError):
        return ModelError("model-timeout" if isinstance(error, openai.APITimeoutError) else "model-unavailable")
    # It came inside the stream, where llama.cpp and gateways give the status as the code.
    return http_failure(int(code) if (code := str(error.code)).isdecimal() else 500, None, error.body)


def _file(media: Media, number: int = 0) -> tuple[str, bytes, str]:
    """Named by what its bytes show, or else by its label."""
    label = (media.media_type or "").partition(";")[0].strip().lower()
    for media_type in (sniff(media.data), label):
        if extension := _EXTENSIONS.get(media_type.partition("/")[2].removeprefix("x-")):
            return f"file{number}.{extension}", media.data, media_type
    return f"file{number}{mimetypes.guess_extension(label) or ''}", media.data, label


async def _draw(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
    given = request.input
    body = {"model": name, **picked(given, "prompt", "size", "n")}
    if "aspect_ratio" in given and "size" not in given:
        body["size"] = _SIZES[given["aspect_ratio"]]
    # Others answer with a URL unless told. These always give the bytes, and refuse to be told.
    if not name.startswith(("gpt-image", "chatgpt-image")):
        body["response_format"] = "b64_json"
    taken = [*body, "n", "response_format", "stream", "image", "images", "mask"]
    extra = free_options(request, taken) | picked(given, "seed")
    if files := [_file(image, number) for number, image in enumerate(request.references.get("reference", ()))]:
        answer = await client.images.edit(**body, image=files if len(files) > 1 else files[0], extra_body=extra)
    else:
        answer = await client.images.generate(**body, extra_body=extra)
    return ModelReply(
        assets=[Media(base64.b64decode(image.b64_json or "")) for image in answer.data or ()],
        input_tokens=getattr(answer.usage, "input_tokens", None),
        output_tokens=getattr(answer.usage, "output_tokens", None),
    )


async def _transcribe(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
    given = request.input
    body = {"model": name, "file": _file(request.references["source"][0]), **picked(given, "language", "prompt")}
    if "language" in body and name.startswith("gpt-transcribe"):
        body["languages"] = [body.pop("language")]
    body["response_format"] = "verbose_json" if "timestamps" in given else "json"
    if "timestamps" in given:
        body["timestamp_granularities"] = ["segment", "word"] if given["timestamps"] == "word" else ["segment"]
    answer = await client.audio.transcriptions.create(**body, extra_body=free_options(request, [*body, "stream"]))
    usage, segments, words = (getattr(answer, field, None) for field in ("usage", "segments", "words"))
    # `usage.seconds` is what is billed, and is rounded up.
    seconds = getattr(answer, "duration", None) or getattr(usage, "seconds", None)
    return ModelReply(
        text=answer.text,
        segments=None if segments is None else [Span(each.text.strip(), each.start, each.end) for each in segments],
        words=None if words is None else [Span(each.word.strip(), each.start, each.end) for each in words],
        audio_duration_ms=None if seconds is None else round(float(seconds) * 1000),
        input_tokens=getattr(usage, "input_tokens", None),
        output_tokens=getattr(usage, "output_tokens", None),
    )
