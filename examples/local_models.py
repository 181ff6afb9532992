"""One real model speaks a sentence, and another writes it down again. It needs the extra "local", and no key."""

import asyncio

import toolbus
from toolbus.adapters import local

worker = toolbus.Worker("models")
worker.add_model(local.speech_model("en_US-ljspeech-medium"))
worker.add_model(local.transcription_model("openai/whisper-tiny"))


async def main() -> None:
    async with toolbus.local(worker) as bus:
        session = bus.session("chat-1", principal="user-7", tools=["text-to-speech", "automatic-speech-recognition"])
        spoken = (await session.call("text-to-speech", {"text": "Your order will arrive on Monday morning."})).unwrap()
        print(f"{spoken['model']} spoke for {spoken['audio_duration_ms']} ms: {spoken['assets'][0]}")

        heard = await session.call("automatic-speech-recognition", {"references": {"source": spoken["assets"]}})
        print(f"{heard.unwrap()['model']} heard: {heard.output['text']}")


asyncio.run(main())
