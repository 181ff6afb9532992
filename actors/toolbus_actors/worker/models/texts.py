"""The texts of a model call: the prompts that go in, and the stream, JSON and subtitles that come out."""

import asyncio
import re
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from toolbus_actors.runtime.checks import Unfinished, check_alone
from toolbus_actors.worker.context import Context, control_of
from toolbus_actors.worker.models.model import ModelError, Span
from toolbus_contracts.inputs import InputProblem, canonical, parse_json, to_json
from toolbus_contracts.models.matching import parameters_of, wants_json
from toolbus_contracts.schema.checking import Schema, json_problem
from toolbus_contracts.settings import Settings

MODE_TEXTS = {
    "caption": "Write a caption of one sentence for the image.",
    "describe": "Describe the image in detail: its subjects, its setting, and any text in it.",
    "judge": "Judge the quality of the image. Say what works and what does not, and end with a verdict.",
    "extract-style": "Describe the image's style, such as medium, colours, light and composition, not its subject.",
}
_FENCED = re.compile(r"```(?:json)?[ \t]*\n(.*)\n```", re.DOTALL)
_RESTART = {"text": "", "restart": True}
_GATHER = 0.03
# As JSON, a character takes up to six bytes.
_PIECE_CHARS = 2500


def adapter_input(capability: str, input: dict[str, Any]) -> dict[str, Any]:
    """The input with what toolbus handles itself worked in."""
    given: dict[str, Any] = {name: input[name] for name in ("prompt", "text", "system") if name in input}
    given |= parameters_of(capability, input)
    given.pop("provider_options", None)
    if given.pop("format", None):
        given.setdefault("timestamps", "segment")
    if capability == "image-to-text":
        if "system" not in given and "prompt" not in given:
            given["system"] = MODE_TEXTS[input.get("mode", "caption")]
        if "max_length" in input and not wants_json(input):
            request = f"Answer in at most {input['max_length']} characters."
            given["prompt"] = f"{given['prompt']}\n\n{request}" if "prompt" in given else request
    return given


async def checked_json(text: str, schema: dict[str, Any] | None, settings: Settings) -> str:
    """The reply as plain JSON. The schema is the caller's, so its check has a time limit."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = parse_json((fenced[1] if fenced else text).encode(errors="surrogatepass"), settings.max_depth)
        canonical(value)
    except InputProblem as error:
        raise ModelError("model-output-invalid", "The model's reply is not JSON.") from error
    data = to_json(value)
    if schema is None:
        return data.decode()
    problem = await check_alone(partial(json_problem, Schema(schema, lazy=True), data), settings.check_timeout)
    if isinstance(problem, Unfinished):
        raise ModelError("model-output-invalid", f"The check of the model's reply against the schema {problem.why}.")
    if problem:
        # The problem may quote the reply, which events must not hold.
        message = "The model's reply does not match the schema."
        raise ModelError("model-output-invalid", message) from ValueError(problem)
    return data.decode()


def subtitles(segments: Sequence[Span], form: str) -> str:
    def clock(seconds: float) -> str:
        whole, millis = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if form == 'srt' else '.'}{millis:03}"

    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, span in enumerate(segments, 1):
        # An empty line would end the cue, and WebVTT reads markup.
        text = " ".join(span.text.split())
        if form == "vtt":
            text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        cues.append(f"{number}\n{clock(span.start)} --> {clock(span.end)}\n{text}\n")
    return "\n".join(cues)


class TextStream:
    """Sends the first piece at once and gathers later ones for a moment, so that a fast model sends few messages."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._pieces: list[str] = []
        self._sent: list[str] = []
        self._resting = False
        self._closed = False
        if ctx.attempt > 1:
            self._send_whole(_RESTART)
        control_of(ctx).on_progress_lost = self._start_over

    def __call__(self, text: str) -> None:
        with self._lock:
            if self._closed or not text:
                return
            self._pieces.append(text)
            if not self._resting:
                self._resting = True
                self._loop.call_soon_threadsafe(self._send_and_rest)

    @property
    def has_text(self) -> bool:
        return bool(self._sent or self._pieces)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._send()
        control_of(self._ctx).on_progress_lost = None

    def _start_over(self) -> None:
        """Otherwise the caller would join the pieces from before and after a gap."""
        with self._lock:
            if self._sent or self._ctx.attempt > 1:
                self._send_whole(_RESTART)
                self._pieces, self._sent = self._sent + self._pieces, []
                self._send()

    def _send_and_rest(self) -> None:
        with self._lock:
            self._resting = bool(self._pieces)
            if self._resting:
                self._send()
                self._loop.call_later(_GATHER, self._send_and_rest)

    def _send_whole(self, update: dict[str, Any]) -> None:
        """Not through `ctx.progress`, which leaves out updates that come too fast."""
        control_of(self._ctx).progress.send(to_json(update))

    def _send(self) -> None:
        text, self._pieces = "".join(self._pieces).encode(errors="replace").decode(), []
        self._sent += [text] if text else []
        for start in range(0, len(text), _PIECE_CHARS):
            self._send_whole({"text": text[start : start + _PIECE_CHARS]})
