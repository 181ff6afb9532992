import time
from email.utils import formatdate

import pytest
from openai import OpenAI

import toolbus
from toolbus.adapters import openai
from toolbus.adapters.model_requests import http_failure, retry_after

DRAW, SPEAK, HEAR = "text-to-image", "text-to-speech", "automatic-speech-recognition"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)


async def test_images_are_generated_or_edited_and_stored(serve, provider):
    session = await serve(
        openai.image_model(provider.client, "gpt-image-2.6-flare"), openai.image_model(provider.client, "flux", rank=1)
    )
    ids = (await session.call(DRAW, {"prompt": "a cat", "n": 2, "aspect_ratio": "3:2"})).unwrap()["assets"]
    assert [await session.artifacts.get(each) for each in ids] == [PNG + b"\0", PNG + b"\1"]
    assert (await session.call(DRAW, {"prompt": "a hat", "references": {"reference": ids}})).ok
    assert (await session.call(DRAW, {"prompt": "wide", "aspect_ratio": "16:9"}, model="flux")).ok
    files = [("file0.png", PNG + b"\0"), ("file1.png", PNG + b"\1")]
    assert provider.requests == [
        ("images/generations", {"model": "gpt-image-2.6-flare", "prompt": "a cat", "n": 2, "size": "1536x1024"}),
        ("images/edits", {"model": "gpt-image-2.6-flare", "prompt": "a hat", "image[]": files}),
        (
            "images/generations",
            {"model": "flux", "prompt": "wide", "size": "1536x864", "response_format": "b64_json"},
        ),
    ]
    assert (await session.call(DRAW, {"prompt": "p", "seed": 1})).error.code == "parameter-not-supported"
    provider.script = {
        "gpt-image-2.6-flare": {"status": 400, "code": "moderation_blocked"},
        "flux": {"data": [{"url": f"{provider.client.base_url}cat.png"}]},
    }
    assert (await session.call(DRAW, {"prompt": "p"})).error.code == "model-refused"
    assert (await session.call(DRAW, {"prompt": "p"}, model="flux")).error.code == "model-failed"


async def test_speech_goes_to_a_model_that_honours_its_instructions(serve, provider):
    session = await serve(
        openai.speech_model(provider.client, "tts-1", price=toolbus.Price(per_million_characters=15)),
        openai.speech_model(provider.client, "gpt-4o-mini-tts", voice="coral", rank=1),
    )
    plain = (await session.call(SPEAK, {"text": "x" * 1000, "speed": 1.5, "output_format": "wav"})).unwrap()
    assert (plain["cost"], (await session.artifacts.info(plain["assets"][0])).media_type) == (0.015, "audio/wav")
    assert await session.artifacts.get(plain["assets"][0]) == b"sound as wav"
    assert (await session.call(SPEAK, {"text": "hi", "instructions": "Softly"})).ok
    first, second = (body for _, body in provider.requests)
    assert (first["model"], first["voice"], first["speed"]) == ("tts-1", "alloy", 1.5)
    assert (second["model"], second["voice"], second["instructions"]) == ("gpt-4o-mini-tts", "coral", "Softly")


async def test_transcription_options_are_mapped(serve, provider):
    session = await serve(
        openai.transcription_model(provider.client, "gpt-4o-transcribe"),
        openai.transcription_model(provider.client, "whisper-1", rank=1),
    )
    source = {"references": {"source": [(await session.artifacts.put(b"\0sound", "audio/mpeg")).id]}}
    plain = (await session.call(HEAR, source | {"language": "en", "prompt": "Names"})).unwrap()
    assert (plain["text"], "segments" in plain, "audio_duration_ms" in plain) == ("Hi there", False, False)
    assert provider.requests[0][1] == {
        "model": "gpt-4o-transcribe",
        "file": ("file0.mp3", b"\0sound"),
        "language": "en",
        "prompt": "Names",
        "response_format": "json",
    }
    timed = (await session.call(HEAR, source | {"timestamps": "word"})).unwrap()
    assert (timed["model"], timed["audio_duration_ms"]) == ("whisper-1", 1250)
    assert timed["words"][1] == {"text": "there", "start": 0.5, "end": 1.2}
    subtitles = (await session.call(HEAR, source | {"format": "srt"})).unwrap()["text"]
    assert subtitles == "1\n00:00:00,000 --> 00:00:01,200\nHi there\n"


async def test_a_recording_is_sent_under_a_name_that_the_provider_takes(serve, provider):
    session = await serve(openai.transcription_model(provider.client, "gpt-transcribe"))
    untagged_24_khz = b"\xff\xf3\x84\xc4" + bytes(200)
    for data, label, name in [
        (b"\0sound", "audio/x-m4a", "file0.m4a"),
        (b"\0sound", "audio/mp3", "file0.mp3"),
        (b"\0sound", "audio/wave", "file0.wav"),
        (b"\0sound", "audio/webm;codecs=opus", "file0.webm"),
        (untagged_24_khz, None, "file0.mp3"),
        (untagged_24_khz, "application/octet-stream", "file0.mp3"),
        (b"RIFF\x24\0\0\0WAVEfmt " + bytes(40), "audio/mpeg", "file0.wav"),
    ]:
        source = {"source": [(await session.artifacts.put(data, label)).id]}
        assert (await session.call(HEAR, {"references": source, "language": "en"})).ok
        assert provider.requests[-1][1]["file"] == (name, data)
    assert (provider.requests[-1][1]["languages[]"], "language" in provider.requests[-1][1]) == (["en"], False)


def test_a_blocking_client_is_refused():
    with pytest.raises(toolbus.ConfigError, match="AsyncOpenAI"):
        openai.language_model(OpenAI(api_key="x"), "chat")


def test_retry_after_may_be_seconds_or_a_date():
    def seconds(header):
        return http_failure(
            429, retry_after({"retry-after": header} if isinstance(header, str) else header)
        ).retry_after

    headers = ("3", {"retry-after-ms": "250"}, {}, "a:b", "nan", "-1", "1e99")
    assert list(map(seconds, headers)) == [3, 0.25, None, None, None, None, 3600]
    assert 50 < seconds(formatdate(time.time() + 60, usegmt=True)) <= 60
