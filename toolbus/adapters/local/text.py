"""Local models that write text."""

import io
from typing import Any, Unpack

import transformers
from PIL import Image, ImageOps

from toolbus.adapters.local.shared import local_model, name_of, pipeline_for, until_cancelled
from toolbus.adapters.model_requests import system_text
from toolbus_actors.worker.models.model import Media, Model, ModelError, ModelOptions, ModelReply, ModelRequest
from toolbus_contracts.errors import ConfigError

_JSON_MODE = ["response_format", "json_schema"]
_SAMPLING = ("temperature", "top_p", "top_k")
_DEFAULT_TOKENS = 512
_BOUNDED = ModelOptions(max_output_tokens=_DEFAULT_TOKENS)
# Pillow knows formats that it hands to other programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def language_model(pipeline: Any, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-generation` from a chat model: a transformers pipeline, a hub name or a folder."""
    loaded = pipeline_for("text-generation", pipeline)
    if not loaded.tokenizer.chat_template:
        raise ConfigError(f"{name_of(loaded)} has no chat template. Use a model that is tuned for instructions.")

    def write(request: ModelRequest) -> ModelReply:
        chat = [{"role": "system", "content": system}] if (system := system_text(request.input)) else []
        for message in request.messages:
            content, role = message["content"], message["role"]
            text = content if isinstance(content, str) else "".join(part["text"] for part in content)
            chat.append({"role": "system" if role == "developer" else role, "content": text})
        return _generate(loaded.model, loaded.tokenizer, loaded.tokenizer, chat, request)

    parameters = ["system", "messages", "max_output_tokens", "stop_sequences", *_SAMPLING, *_JSON_MODE]
    return local_model(write, "text-generation", name_of(loaded), parameters, _BOUNDED | options)


def vision_model(pipeline: Any, /, **options: Unpack[ModelOptions]) -> Model:
    """`image-to-text` from an `image-text-to-text` pipeline, a hub name or a folder."""
    loaded = pipeline_for("image-text-to-text", pipeline)

    def look(request: ModelRequest) -> ModelReply:
        content: list[dict[str, Any]] = [
            {"type": "image", "image": _image(each)} for each in request.references["source"]
        ]
        # Small vision models are not trained on system turns, so that text goes before the question.
        text = "\n\n".join(filter(None, (system_text(request.input), request.input.get("prompt"))))
        chat = [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]
        return _generate(loaded.model, loaded.processor, loaded.processor.tokenizer, chat, request)

    return local_model(look, "image-to-text", name_of(loaded), _JSON_MODE, _BOUNDED | options)


def _image(media: Media) -> Any:
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(media.data), formats=_IMAGE_FORMATS)).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ModelError("model-rejected-input", "An image cannot be read, or is too large.") from error


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    """Holds back what may be the start of a stop sequence, so that the stream and the text agree."""

    def __init__(self, tokenizer: Any, request: ModelRequest) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._request = request
        self._stops = request.input.get("stop_sequences", ())
        self._sent = 0
        self.text = ""
        self.stopped = False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self.stopped:
            self.text = (self.text + text).lstrip()
            if ends := [at for stop in self._stops if (at := self.text.find(stop)) >= 0]:
                self.text, self.stopped = self.text[: min(ends)], True
        safe = len(self.text) - (0 if stream_end or self.stopped else max(map(len, self._stops), default=0))
        if safe > self._sent:
            self._request.stream(self.text[self._sent : safe])
            self._sent = safe


def _generate(model: Any, template: Any, tokenizer: Any, chat: list[Any], request: ModelRequest) -> ModelReply:
    # The tokenizer would take these for its own markers, and the text could then open a turn of its own.
    texts = [
        part.get("text", "")
        for turn in chat
        for part in (turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}])
    ]
    if any(token in text for token in tokenizer.all_special_tokens for text in texts):
        raise ModelError("model-rejected-input", "The text holds one of the model's control tokens.")
    given = request.input
    inputs = template.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    used = inputs["input_ids"].shape[1]
    room = getattr(model.config.get_text_config(), "max_position_embeddings", 2**31) - used
    if room <= 0:
        raise ModelError("model-rejected-input", "The input is longer than the model's context.")
    most = min(given.get("max_output_tokens", _DEFAULT_TOKENS), room)
    sampling = {} if given.get("temperature") == 0 else {name: given[name] for name in _SAMPLING if name in given}
    if "temperature" in sampling:
        sampling["temperature"] = float(sampling["temperature"])
    streamer = _Streamer(tokenizer, request)
    stopping = until_cancelled(request.ctx)
    stopping.append(lambda tokens, *_, **__: tokens.new_full((len(tokens),), streamer.stopped).bool())
    made = model.generate(
        **inputs,
        **sampling,
        do_sample=bool(sampling),
        max_new_tokens=most,
        streamer=streamer,
        stopping_criteria=stopping,
    )[0, used:]
    ended = streamer.stopped or len(made) < most or int(made[-1]) in tokenizer.all_special_ids
    return ModelReply(
        text=streamer.text, finish_reason="stop" if ended else "length", input_tokens=used, output_tokens=len(made)
    )
