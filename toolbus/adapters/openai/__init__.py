"""toolbus for the OpenAI SDK, and for servers that speak its protocols."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

require("openai", extra="openai")

from toolbus.adapters.openai.models import image_model, language_model, speech_model, transcription_model, vision_model
from toolbus.adapters.openai.streams import collect_completion, collect_response
from toolbus.adapters.openai.tools import ChatTools, ResponsesTools

__all__ = [
    "ChatTools",
    "ResponsesTools",
    "collect_completion",
    "collect_response",
    "image_model",
    "language_model",
    "speech_model",
    "transcription_model",
    "vision_model",
]
