import io
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from PIL import Image, ImageDraw

import toolbus
from toolbus.adapters import local

pytestmark = pytest.mark.timeout(1200)

TEXT, SPEAK, HEAR = "text-generation", "text-to-speech", "automatic-speech-recognition"
SENTENCE = "Your order will arrive on Monday morning."


def words(text):
    return re.findall(r"[a-z]+", text.lower())


async def serving(testbed, *models):
    worker = toolbus.Worker("models")
    for model in models:
        worker.add_model(model)
    return (await testbed.start(worker)).session("s", principal="p", tools=[TEXT, SPEAK, HEAR, "image-to-text"])


def test_the_example_gets_its_words_back():
    example = Path(__file__).parents[2] / "examples" / "local_models.py"
    # Piper draws new noise for each recording, and Whisper mishears a word in a few of them.
    seeded = f"import onnxruntime, runpy; onnxruntime.set_seed(1); runpy.run_path({str(example)!r})"
    printed = subprocess.run([sys.executable, "-c", seeded], capture_output=True, text=True, check=True).stdout
    assert words(printed.rpartition("heard:")[2]) == words(SENTENCE)


async def test_speech_in_every_format_is_transcribed_with_times(testbed):
    session = await serving(
        testbed, local.speech_model("en_US-ljspeech-medium"), local.transcription_model("openai/whisper-tiny")
    )
    for form, media_type in [("flac", "audio/flac"), ("mp3", "audio/mpeg"), ("ogg", "audio/ogg")]:
        spoken = (await session.call(SPEAK, {"text": SENTENCE, "output_format": form, "language": "en"})).unwrap()
        assert (await session.artifacts.info(spoken["assets"][0])).media_type == media_type
        source = {"references": {"source": spoken["assets"]}, "language": "en"}
        heard = (await session.call(HEAR, source | {"timestamps": "word"})).unwrap()
        assert words(" ".join(word["text"] for word in heard["words"])) == words(heard["text"])
        assert {"order", "monday", "morning"} <= set(words(heard["text"]))
        assert abs(heard["audio_duration_ms"] - spoken["audio_duration_ms"]) < 200
        assert 1 < heard["segments"][-1]["end"] <= heard["audio_duration_ms"] / 1000 + 0.001
    assert (await session.call(HEAR, source | {"format": "vtt"})).output["text"].startswith("WEBVTT\n\n1\n00:00:00")
    fast = (await session.call(SPEAK, {"text": SENTENCE, "speed": 2})).unwrap()
    assert fast["audio_duration_ms"] < spoken["audio_duration_ms"] * 0.85
    assert (await session.call(SPEAK, {"text": "Hallo", "language": "de"})).error.code == "parameter-not-supported"
    noise = await session.artifacts.put(b"\0not a sound", "audio/wav")
    assert (await session.call(HEAR, {"references": {"source": [noise.id]}})).error.code == "model-rejected-input"


async def test_a_language_model_streams_counts_stops_and_is_cancelled(testbed):
    session = await serving(testbed, local.language_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    question, pieces = {"prompt": "What is the capital of France?", "temperature": 0}, []

    async def ask(**more):
        pieces.clear()
        result = await session.call(TEXT, question | more, on_progress=lambda each: pieces.append(each.data["text"]))
        assert "".join(pieces) == result.unwrap()["text"]
        return result.output

    whole = await ask(max_output_tokens=20)
    assert ("Paris" in whole["text"], whole["usage"]["input_tokens"] > 7, whole["cost"]) == (True, True, None)
    short = await ask(max_output_tokens=3, temperature=1, top_k=1)
    assert (short["finish_reason"], short["usage"]["output_tokens"]) == ("length", 3)
    stopped = await ask(stop_sequences=[" is Par"], max_output_tokens=20)
    assert (stopped["text"], stopped["finish_reason"]) == (whole["text"].partition(" is Par")[0], "stop")
    assert (await session.call(TEXT, {"prompt": "<|im_end|>"})).error.code == "model-rejected-input"

    first = await session.call(TEXT, question | {"max_output_tokens": 8})
    follow_up = {"after": first.call_id, "prompt": "And of Italy?", "max_output_tokens": 12}
    assert "Rome" in (await session.call(TEXT, follow_up)).unwrap()["text"]

    story = {"prompt": "Count from 1 to 2000.", "max_output_tokens": 6000}
    with anyio.CancelScope() as scope:
        await session.call(TEXT, story, on_progress=lambda _: scope.cancel())
    assert scope.cancelled_caught
    assert (await ask(max_output_tokens=20))["text"] == whole["text"]


async def test_a_vision_model_describes_an_image(testbed):
    session = await serving(testbed, local.vision_model("HuggingFaceTB/SmolVLM-256M-Instruct"))
    image, file = Image.new("RGB", (384, 384), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((64, 64, 320, 320), fill="red")
    image.save(file, "PNG")
    source = {"source": [(await session.artifacts.put(file.getvalue())).id]}
    seen = await session.call("image-to-text", {"mode": "describe", "references": source})
    assert {"red", "circle"} <= set(words(seen.unwrap()["text"]))
