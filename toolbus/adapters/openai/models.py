"""Models of OpenAI, and of servers that speak its API, such as vLLM, Ollama and llama.cpp."""

import base64
import mimetypes
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

import openai
from openai import AsyncOpenAI

from toolbus.adapters.model_requests import free_options, http_failure, retry_after, system_text
from toolbus_actors.worker.models.model import (
    FinishReason,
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
_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "content_filter": "content-filter",
    "tool_calls": "tool-calls",
    # Gateways send it when the provider behind them fails in mid-stream.
    "error": "error",
}
_REFUSALS = ("content_filter", "content_policy_violation", "moderation_blocked")
_SIZES = {"1:1": "1024x1024", "3:2": "1536x1024", "2:3": "1024x1536", "7:4": "1792x1024", "4:7": "1024x1792"}
_AUDIO_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
# The API tells formats apart by a file's name, and Python's table lacks these or has other names for them.
_EXTENSIONS = {
    "wav": ".wav",
    "mpeg": ".mp3",
    "ogg": ".ogg",
    "flac": ".flac",
    "webm": ".webm",
    "mp4": ".mp4",
    "webp": ".webp",
}


def language_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-generation` through Chat Completions. For a server that takes `top_k`, add it with `parameters=`."""
    parameters = ["system", "max_output_tokens", "temperature", "top_p", "stop_sequences", *_JSON_MODE]
    return _model(client, name, "text-generation", _chat, dict.fromkeys(parameters), options)


def vision_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`image-to-text` through Chat Completions."""
    return _model(client, name, "image-to-text", _chat, dict.fromkeys(_JSON_MODE), options)


def image_model(client: AsyncOpenAI, name: str, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-to-image`. Images in the slot `reference` make it an image edit."""
    if name == "dall-e-3":
        parameters: Json = {"size": None, "aspect_ratio": ["1:1", "7:4", "4:7"]}
        return _model(client, name, "text-to-image", _draw, parameters, options)
    ratios = ["1:1"] if name == "dall-e-2" else ["1:1", "3:2", "2:3"]
    parameters = {"size": None, "n": None, "aspect_ratio": ratios}
    return _model(client, name, "text-to-image", _draw, parameters, options, slots=["reference"])


def speech_model(client: AsyncOpenAI, name: str, /, *, voice: str = "alloy", **options: Unpack[ModelOptions]) -> Model:
    """`text-to-speech`. `voice` is for calls that name none."""

    async def speak(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
        given, form = request.input, request.input.get("output_format", "mp3")
        body = {"model": name, "input": given["text"], "voice": given.get("voice", voice), "response_format": form}
        body |= _picked(given, "instructions", "speed")
        extra = free_options(request, [*body, "stream_format"]) | _picked(given, "language")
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
        return http_failure(error.status_code, retry_after(error.response.headers))
    return ModelError("model-timeout" if isinstance(error, openai.APITimeoutError) else "model-unavailable")


def _picked(given: Json, *names: str) -> Json:
    return {name: given[name] for name in names if name in given}


def _file(media: Media, number: int = 0) -> tuple[str, bytes, str]:
    media_type = (media.media_type or "").partition(";")[0]
    known = _EXTENSIONS.get(media_type.partition("/")[2].removeprefix("x-"))
    return f"file{number}{known or mimetypes.guess_extension(media_type) or ''}", media.data, media_type


def _chat_body(client: AsyncOpenAI, name: str, request: ModelRequest) -> Json:
    given = request.input
    content: list[Json] = [
        {
            "type": "image_url",
            "image_url": {"url": f"data:{_file(image)[2]};base64,{base64.b64encode(image.data).decode()}"},
        }
        for image in request.references.get("source", ())
    ]
    text = [{"type": "text", "text": given["prompt"]}] if "prompt" in given else []
    messages = [{"role": "system", "content": system}] if (system := system_text(given)) else []
    body: Json = {
        "model": name,
        "messages": [*messages, {"role": "user", "content": content + text if content else given["prompt"]}],
        "stream_options": {"include_usage": True},
        **_picked(given, "temperature", "top_p"),
    }
    if "max_output_tokens" in given:
        # OpenAI's newer models refuse the old name, and some other servers ignore the new one.
        official = client.base_url.host.endswith((".openai.com", ".azure.com"))
        body["max_completion_tokens" if official else "max_tokens"] = given["max_output_tokens"]
    if "stop_sequences" in given:
        body["stop"] = given["stop_sequences"]
    if "json_schema" not in given:
        return body | ({"response_format": {"type": "json_object"}} if "response_format" in given else {})
    # The API takes only an object at the root. Any other schema is in the system text, and toolbus checks the reply.
    if given["json_schema"].get("type") == "object":
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": given["json_schema"]},
        }
    return body


async def _chat(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
    body = _chat_body(client, name, request)
    sampling = _picked(request.input, "top_k")
    extra = free_options(request, [*body, *sampling, "stream", "n", "tools", "functions"]) | sampling
    pieces, reason, usage = [], None, None
    async with await client.chat.completions.create(**body, stream=True, extra_body=extra) as stream:
        async for chunk in stream:
            usage = chunk.usage or usage
            for choice in chunk.choices or ():
                if choice.delta and choice.delta.refusal:
                    raise ModelError("model-refused")
                if choice.delta and choice.delta.content:
                    pieces.append(choice.delta.content)
                    request.stream(choice.delta.content)
                reason = choice.finish_reason or reason
    if reason is None:
        raise ModelError("model-unavailable") from EOFError("The stream ended before the reply did.")
    return ModelReply(
        text="".join(pieces),
        finish_reason=_FINISH_REASONS.get(reason, "other"),
        input_tokens=getattr(usage, "prompt_tokens", None),
        output_tokens=getattr(usage, "completion_tokens", None),
        # Gateways such as OpenRouter add it.
        cost=cost if isinstance(cost := getattr(usage, "cost", None), int | float) else None,
    )


async def _draw(client: AsyncOpenAI, name: str, request: ModelRequest) -> ModelReply:
    given = request.input
    body = {"model": name, **_picked(given, "prompt", "size", "n")}
    if "aspect_ratio" in given and "size" not in given:
        body["size"] = _SIZES[given["aspect_ratio"]]
    # Others answer with a URL unless told. These always give the bytes, and refuse to be told.
    if not name.startswith(("gpt-image", "chatgpt-image")):
        body["response_format"] = "b64_json"
    taken = [*body, "n", "response_format", "stream", "image", "images", "mask"]
    extra = free_options(request, taken) | _picked(given, "seed")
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
    body = {"model": name, "file": _file(request.references["source"][0]), **_picked(given, "language", "prompt")}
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
