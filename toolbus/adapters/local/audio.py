"""Local models that speak and listen."""

import io
import re
from pathlib import Path
from typing import Any, Unpack

import numpy
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

from toolbus.adapters.local.shared import local_model, name_of, pipeline_for, until_cancelled
from toolbus_actors.worker.models.model import Media, Model, ModelError, ModelOptions, ModelReply, ModelRequest, Span
from toolbus_contracts.errors import ConfigError

_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_FORMATS = {"wav": "audio/wav", "flac": "audio/flac", "mp3": "audio/mpeg", "ogg": "audio/ogg"}
_LONGEST_RECORDING = 3600
_LONGEST_TEXT = 20_000


def speech_model(voice: Any, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-to-speech` from a PiperVoice, its Path, or a name in rhasspy/piper-voices: `en_US-ljspeech-medium`."""
    name = voice if isinstance(voice, str) else voice.stem if isinstance(voice, Path) else "piper"
    loaded = (
        PiperVoice.load(_downloaded(voice) if isinstance(voice, str) else voice)
        if isinstance(voice, str | Path)
        else voice
    )
    config = loaded.config

    def speak(request: ModelRequest) -> ModelReply:
        given = request.input
        if len(given["text"]) > _LONGEST_TEXT:
            raise ModelError("model-rejected-input", f"The text is over {_LONGEST_TEXT:,} characters.")
        how = SynthesisConfig(
            speaker_id=config.speaker_id_map.get(given.get("voice")),
            length_scale=config.length_scale / given.get("speed", 1),
        )
        file, frames, form = io.BytesIO(), 0, given.get("output_format", "wav")
        with soundfile.SoundFile(file, "w", config.sample_rate, channels=1, format=form) as sound:
            for sentence in loaded.synthesize(given["text"], how):
                if request.ctx.cancelled:
                    break
                sound.write(sentence.audio_float_array)
                frames += len(sentence.audio_float_array)
        if not frames:
            raise ModelError("model-rejected-input", "The text holds nothing to say.")
        return ModelReply(
            assets=[Media(file.getvalue(), _FORMATS[form])], audio_duration_ms=frames * 1000 // config.sample_rate
        )

    parameters = {
        "speed": None,
        "output_format": list(_FORMATS),
        "voice": [name, *config.speaker_id_map],
        "language": [config.espeak_voice.partition("-")[0]],
    }
    return local_model(speak, "text-to-speech", name, parameters, options)


def _downloaded(name: str) -> str:
    if not (parts := _VOICE_NAME.fullmatch(name)):
        raise ConfigError(f"{name!r} is not a Piper voice such as 'en_US-ljspeech-medium'. Give a file as a Path.")
    locale, language, speaker, quality = parts.groups()
    model = f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{model}.json")
    return str(hf_hub_download("rhasspy/piper-voices", model))


def transcription_model(pipeline: Any, /, **options: Unpack[ModelOptions]) -> Model:
    """`automatic-speech-recognition` from a Whisper model: a transformers pipeline, a hub name or a folder."""
    loaded = pipeline_for("automatic-speech-recognition", pipeline)
    if loaded.model.config.model_type != "whisper":
        raise ConfigError(f"{name_of(loaded)} is not a Whisper model.")
    rate = loaded.feature_extractor.sampling_rate
    languages = [token.strip("<|>") for token in getattr(loaded.model.generation_config, "lang_to_id", None) or ()]

    def listen(request: ModelRequest) -> ModelReply:
        given, samples = request.input, _samples(request.references["source"][0], rate)
        seconds, by_word = len(samples) / rate, given.get("timestamps") == "word"
        how: dict[str, Any] = {"stopping_criteria": until_cancelled(request.ctx)}
        if languages:
            how |= {"task": "transcribe", "language": given.get("language")}
        # Whisper needs timestamps to get past its first 30 seconds.
        heard = loaded(samples, return_timestamps="word" if by_word else True, generate_kwargs=how)
        spans = [
            Span(chunk["text"].strip(), min(start or 0, seconds), seconds if end is None else min(end, seconds))
            for chunk in heard["chunks"]
            for start, end in [chunk["timestamp"]]
        ]
        return ModelReply(
            text=heard["text"].strip(),
            segments=_sentences(spans) if by_word else spans,
            words=spans if by_word else None,
            audio_duration_ms=round(seconds * 1000),
        )

    parameters = {"timestamps": None, "language": languages or ["en"]}
    return local_model(listen, "automatic-speech-recognition", name_of(loaded), parameters, options)


def _sentences(words: list[Span]) -> list[Span]:
    found: list[Span] = []
    for word in words:
        if found and not found[-1].text.endswith((".", "?", "!", "。")):
            found[-1] = Span(f"{found[-1].text} {word.text}", found[-1].start, word.end)
        else:
            found.append(word)
    return found


def _samples(media: Media, rate: int) -> Any:
    """Mono at the model's rate. Read in blocks, since a small file can hold hours of silence."""
    pieces, length = [], 0
    try:
        with soundfile.SoundFile(io.BytesIO(media.data)) as sound:
            resampler = soxr.ResampleStream(sound.samplerate, rate, 1)
            while len(block := sound.read(65_536, dtype="float32", always_2d=True)):
                length += len(block)
                if length > _LONGEST_RECORDING * sound.samplerate:
                    raise ModelError("model-rejected-input", "The recording is longer than an hour.")
                pieces.append(resampler.resample_chunk(block.mean(axis=1)))
            pieces.append(resampler.resample_chunk(numpy.zeros(0, "float32"), last=True))
    except soundfile.SoundFileError as error:
        raise ModelError("model-rejected-input", "The recording is not WAV, FLAC, Ogg or MP3.") from error
    if not length:
        raise ModelError("model-rejected-input", "The recording is empty.")
    return numpy.concatenate(pieces)
