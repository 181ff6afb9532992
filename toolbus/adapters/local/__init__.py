"""Real models on this machine's CPU, with no key: transformers for text, vision and transcription, Piper for speech."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

_PACKAGES = "transformers torch pillow num2words soundfile soxr piper-tts"
for _module in ("transformers", "torch", "PIL", "soundfile", "soxr", "piper"):
    require(_module, extra="local", package=_PACKAGES)

from toolbus.adapters.local.audio import speech_model, transcription_model
from toolbus.adapters.local.text import language_model, vision_model

__all__ = ["language_model", "speech_model", "transcription_model", "vision_model"]
