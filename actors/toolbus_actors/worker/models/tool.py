"""A model as a worker runs it: from a call's input to a request, and from the reply to the capability's output."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec

from toolbus_actors.worker.context import Context, control_of
from toolbus_actors.worker.models.assets import Assets, call_either
from toolbus_actors.worker.models.conversation import continued, tool_calls_of
from toolbus_actors.worker.models.model import Model, ModelError, ModelReply, ModelRequest
from toolbus_actors.worker.models.texts import TextStream, adapter_input, checked_json, subtitles
from toolbus_actors.worker.models.turns import TurnCache
from toolbus_actors.worker.tools.definition import Tool
from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.models.capabilities import CAPABILITIES, FINISH_REASONS, MAX_IMAGES
from toolbus_contracts.models.conversations import extent_of, image_parts, is_conversation, state_fits
from toolbus_contracts.models.estimates import Quantities, cost_of
from toolbus_contracts.models.matching import require_support, wants_json
from toolbus_contracts.models.specs import Capability, ModelSpec, Price
from toolbus_contracts.settings import Settings

log = logging.getLogger("toolbus.worker")

Json = dict[str, Any]

# A server's own code works through these, and may fail on one caller's while it serves all others.
_INTRICATE = frozenset(("json_schema", "tools", "messages", "after", "references", "provider_options"))


@dataclass(frozen=True)
class ModelTool(Tool):
    model_spec: ModelSpec


def tool_key(tool: str, model: str | None) -> str:
    """The name under which a worker keeps a tool, or one capability of a model."""
    return f"{tool} {model}" if model else tool


def model_tool(model: Model, model_spec: ModelSpec, capability: Capability, assets: Assets) -> ModelTool:
    served = _Served(model, model_spec, capability, assets)
    return ModelTool(
        CAPABILITIES[capability].spec, True, None, lambda data, ctx: partial(served.call, data, ctx), model_spec
    )


@dataclass
class _Served:
    model: Model
    model_spec: ModelSpec
    capability: Capability
    assets: Assets
    # The end of the provider's Retry-After. The executor keeps to it too, but a new executor has not heard of it.
    barred_until: float = 0
    turns: TurnCache = field(default_factory=TurnCache)

    async def call(self, data: bytes, ctx: Context) -> Json:
        input, control = msgspec.json.decode(data), control_of(ctx)
        # The router may have judged by another copy's spec, during a deploy.
        require_support([self.model_spec], self.capability, input, extent_of(input))
        if (wait := self.barred_until - time.monotonic()) > 0:
            raise ModelError("model-rate-limited", retry_after=wait)
        stream = TextStream(ctx)
        try:
            # From a copy of its own, so that what an adapter changes cannot loosen the check of its reply.
            request = await self._request(msgspec.json.decode(data), stream, ctx)
            began = time.monotonic()
            reply = await self._ask(request)
        except ModelError as error:
            # A model that was still writing is alive, and only this reply was too long for its timeout.
            too_long = error.code == "model-timeout" and stream.has_text
            error.may_be_input = too_long or (error.may_be_input and not _INTRICATE.isdisjoint(input))
            raise
        finally:
            stream.close()
        output: Json = {
            "modality": CAPABILITIES[self.capability].makes,
            "provider": self.model_spec.provider,
            "model": self.model_spec.model,
            "latency_ms": round((time.monotonic() - began) * 1000),
            "cost": _cost(self.model_spec.price, input, reply),
        }
        if reply.finish_reason == "content-filter":
            raise ModelError("model-refused")
        if output["modality"] == "text":
            output |= await self._text_output(input, reply, control.settings)
            if self.capability == "text-generation":
                if reply.tool_calls or "tools" in input or is_conversation(input):
                    output["tool_calls"] = tool_calls_of(reply, request.messages, ctx.call_id)
                _keep_state(reply, output, ctx)
        else:
            output["assets"] = await self._stored(input, reply, ctx)
        if reply.audio_duration_ms is not None and "speech" in self.capability:
            output["audio_duration_ms"] = reply.audio_duration_ms
        return output

    async def _request(self, input: Json, stream: TextStream, ctx: Context) -> ModelRequest:
        control, images = control_of(ctx), {}
        references = await self.assets.load(self.capability, input.get("references", {}), ctx)
        if is_conversation(input):
            input = continued(await self.turns.up_to(input.get("after"), control), input)
            images = await self.assets.load_images([image["url"] for image in image_parts(input["messages"])], ctx)
        given = adapter_input(self.capability, input)
        if "system" in given and self.capability == "text-generation" and "system" not in self.model_spec.parameters:
            raise ModelError("parameter-not-supported", "The model does not take the parameter 'system'.")
        if self.model_spec.max_output_tokens and self.capability in ("text-generation", "image-to-text"):
            given.setdefault("max_output_tokens", self.model_spec.max_output_tokens)
        messages = given.get("messages", [])
        if self.capability == "image-to-text":
            ids = input["references"]["source"]
            images = dict(zip(ids, references["source"], strict=True))
            parts: list[Json] = [{"type": "image_url", "image_url": {"url": id}} for id in ids]
            parts += [{"type": "text", "text": given["prompt"]}] if "prompt" in given else []
            messages = [{"role": "user", "content": parts}]
        elif self.capability == "text-generation" and not messages:
            messages = [{"role": "user", "content": given["prompt"]}]
        hosts = control.job.provider_options.get(self.model.options_key or self.model.provider, {})
        return ModelRequest(
            capability=self.capability,
            input=given,
            references=references,
            messages=messages,
            images=images,
            provider_options=hosts | input.get("provider_options", {}),
            untrusted_options=frozenset(input.get("provider_options", ())),
            stream=stream,
            ctx=ctx,
        )

    async def _ask(self, request: ModelRequest) -> ModelReply:
        if "provider_options" not in self.model_spec.parameters and request.provider_options:
            raise ModelError("parameter-not-supported", "The model does not take the parameter 'provider_options'.")
        try:
            async with asyncio.timeout(self.model_spec.timeout or control_of(request.ctx).settings.default_timeout):
                reply = await call_either(self.model.run, request)
        except ModelError as error:
            self.barred_until = max(self.barred_until, time.monotonic() + (error.retry_after or 0))
            raise
        except Exception as error:
            # A plain function runs on in its thread, and learns this way that nobody is listening.
            control_of(request.ctx).stop()
            if isinstance(error, TimeoutError):
                raise ModelError("model-timeout") from error
            raise ModelError("model-failed", may_be_input=True) from error
        if not isinstance(reply, ModelReply):
            raise ModelError("model-failed") from TypeError(f"The adapter returned {type(reply).__name__}.")
        return _tidied(reply)

    async def _text_output(self, input: Json, reply: ModelReply, settings: Settings) -> Json:
        if reply.finish_reason == "error":
            raise ModelError("model-unavailable", may_be_input=True) from ValueError("The reply ended with an error.")
        if not isinstance(reply.text, str):
            raise ModelError("model-failed", may_be_input=True) from ValueError("The reply has no text.")
        # Silence is a transcript, and text-generation has `finish_reason` to say why there is no text.
        if self.capability == "image-to-text" and not reply.text.strip():
            raise ModelError("model-failed", may_be_input=True) from ValueError(
                f"The reply is empty ({reply.finish_reason})."
            )
        output: Json = {"text": reply.text}
        if wants_json(input) and not reply.tool_calls:
            if reply.finish_reason == "length":
                raise ModelError("model-output-invalid", "The model's reply was cut off before its JSON ended.")
            output["text"] = await checked_json(reply.text, input.get("json_schema"), settings)
        if self.capability != "automatic-speech-recognition":
            output["finish_reason"] = reply.finish_reason if reply.finish_reason in FINISH_REASONS else "other"
        if self.capability == "text-generation":
            if reply.input_tokens is not None and reply.output_tokens is not None:
                output["usage"] = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        elif self.capability == "automatic-speech-recognition":
            output |= _transcript(input, reply)
        return output

    async def _stored(self, input: Json, reply: ModelReply, ctx: Context) -> list[str]:
        if not reply.assets or not all(media.data for media in reply.assets):
            raise ModelError("model-failed") from ValueError("The reply has no file, or an empty one.")
        if not input.get("n", 1) <= len(reply.assets) <= MAX_IMAGES:
            raise ModelError("model-output-invalid", f"The model made {len(reply.assets)} files.")
        try:
            control_of(ctx).produced[:] = ids = await self.assets.store(reply.assets, ctx)
        except BaseException:
            # Events tell of all of a reply's files, or of none.
            control_of(ctx).produced.clear()
            raise
        return ids


def _tidied(reply: ModelReply) -> ModelReply:
    """A figure that a provider got wrong is left out, rather than the reply that was paid for."""

    def number(value: Any) -> Any:
        return (
            value if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf else None
        )

    def count(value: Any) -> int | None:
        return None if number(value) is None else round(value)

    calls_tools = bool(reply.tool_calls)
    return replace(
        reply,
        text="" if reply.text is None and calls_tools else reply.text,
        # Several servers say "stop" after a tool call.
        finish_reason="tool-calls" if calls_tools and reply.finish_reason in ("stop", "other") else reply.finish_reason,
        input_tokens=count(reply.input_tokens),
        output_tokens=count(reply.output_tokens),
        audio_duration_ms=count(reply.audio_duration_ms),
        cost=number(reply.cost),
    )


def _keep_state(reply: ModelReply, output: Json, ctx: Context) -> None:
    if reply.provider_state is None:
        return
    control = control_of(ctx)
    try:
        state = to_json(reply.provider_state).decode()
        if state_fits(state, len(to_json(output)), control.job.max_output_bytes):
            control.provider_state = state
            return
    except InputProblem:
        pass
    log.warning("The provider state of call %s is too large or not JSON, so later turns go without it.", ctx.call_id)


def _transcript(input: Json, reply: ModelReply) -> Json:
    spans = {"segments": reply.segments, "words": reply.words}
    needed = {"segment": ["segments"], "word": ["words"]}.get(input.get("timestamps", ""), [])
    subtitled = input.get("format", "text") != "text"
    if (reply.text or "").strip() and not all(spans[name] for name in needed + ["segments"] * subtitled):
        raise ModelError("model-output-invalid", "The model gave no timestamps.")
    output: Json = {name: [span._asdict() for span in found] for name, found in spans.items() if found is not None}
    return output | {"text": subtitles(reply.segments or (), input["format"])} if subtitled else output


def _cost(price: Price | None, input: Json, reply: ModelReply) -> float | None:
    if reply.cost is not None:
        return reply.cost
    characters = len(input["text"]) if "text" in input else None
    assets = len(reply.assets) or None
    used = Quantities(reply.input_tokens, reply.output_tokens, characters, assets, reply.audio_duration_ms)
    return cost_of(price, used) if price else None
