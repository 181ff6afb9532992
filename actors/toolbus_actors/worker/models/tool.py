"""A model as a worker runs it: from a call's input to a request, and from the reply to the capability's output."""

import asyncio
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from toolbus_actors.worker.context import Context
from toolbus_actors.worker.models.assets import Assets, call_either
from toolbus_actors.worker.models.model import Model, ModelError, ModelReply, ModelRequest
from toolbus_actors.worker.models.texts import TextStream, adapter_input, checked_json, subtitles
from toolbus_actors.worker.tools.definition import Tool
from toolbus_contracts.models.capabilities import CAPABILITIES, FINISH_REASONS, MAX_IMAGES
from toolbus_contracts.models.estimates import Quantities, cost_of
from toolbus_contracts.models.matching import require_support, wants_json
from toolbus_contracts.models.specs import Capability, ModelSpec, Price

Json = dict[str, Any]


@dataclass(frozen=True)
class ModelTool(Tool):
    envelope: ModelSpec


def tool_key(tool: str, model: str | None) -> str:
    """The name under which a worker keeps a tool, or one capability of a model."""
    return f"{tool} {model}" if model else tool


def model_tool(model: Model, envelope: ModelSpec, capability: Capability, assets: Assets) -> ModelTool:
    served = _Served(model, envelope, capability, assets)
    return ModelTool(
        CAPABILITIES[capability].spec, True, None, lambda data, ctx: partial(served.call, data, ctx), envelope
    )


@dataclass
class _Served:
    model: Model
    envelope: ModelSpec
    capability: Capability
    assets: Assets
    # The end of the provider's Retry-After. The executor keeps to it too, but a new executor has not heard of it.
    barred_until: float = 0

    async def call(self, data: bytes, ctx: Context) -> Json:
        input = msgspec.json.decode(data)
        # The router may have judged by another copy's envelope, during a deploy.
        require_support([self.envelope], self.capability, input)
        if (wait := self.barred_until - time.monotonic()) > 0:
            raise ModelError("model-rate-limited", retry_after=wait)
        references = await self.assets.load(self.capability, input.get("references", {}), ctx)
        stream = TextStream(ctx)
        # From a copy of its own, so that what an adapter changes cannot loosen the check of its reply.
        own = msgspec.json.decode(data)
        hosts = ctx.provider_options.get(self.model.options_key or self.model.provider, {})
        given = adapter_input(self.capability, own)
        if self.envelope.max_output_tokens and self.capability in ("text-generation", "image-to-text"):
            given.setdefault("max_output_tokens", self.envelope.max_output_tokens)
        request = ModelRequest(
            capability=self.capability,
            input=given,
            references=references,
            provider_options=hosts | own.get("provider_options", {}),
            untrusted_options=frozenset(own.get("provider_options", ())),
            stream=stream,
            ctx=ctx,
        )
        began = time.monotonic()
        try:
            reply = await self._ask(request)
        finally:
            stream.close()
        output: Json = {
            "modality": CAPABILITIES[self.capability].makes,
            "provider": self.envelope.provider,
            "model": self.envelope.model,
            "latency_ms": round((time.monotonic() - began) * 1000),
            "cost": _cost(self.envelope.price, input, reply),
        }
        if reply.finish_reason == "content-filter":
            raise ModelError("model-refused")
        if output["modality"] == "text":
            output |= self._text_output(input, reply, ctx.settings.max_depth)
        else:
            output["assets"] = await self._stored(input, reply, ctx)
        if reply.audio_duration_ms is not None and "speech" in self.capability:
            output["audio_duration_ms"] = round(reply.audio_duration_ms)
        return output

    async def _ask(self, request: ModelRequest) -> ModelReply:
        if "provider_options" not in self.envelope.parameters and request.provider_options:
            raise ModelError("parameter-not-supported", "The model does not take the parameter 'provider_options'.")
        try:
            async with asyncio.timeout(self.envelope.timeout or request.ctx.settings.default_timeout):
                reply = await call_either(self.model.run, request)
        except ModelError as error:
            self.barred_until = max(self.barred_until, time.monotonic() + (error.retry_after or 0))
            raise
        except Exception as error:
            # A plain function runs on in its thread, and learns this way that nobody is listening.
            request.ctx.stop()
            raise ModelError("model-timeout" if isinstance(error, TimeoutError) else "model-failed") from error
        if not isinstance(reply, ModelReply):
            raise ModelError("model-failed") from TypeError(f"The adapter returned {type(reply).__name__}.")
        return reply

    def _text_output(self, input: Json, reply: ModelReply, max_depth: int) -> Json:
        if not isinstance(reply.text, str) or reply.finish_reason == "error":
            raise ModelError("model-failed") from ValueError("The reply has no text, or ended with an error.")
        # Silence is a transcript, and text-generation has `finish_reason` to say why there is no text.
        if self.capability == "image-to-text" and not reply.text.strip():
            raise ModelError("model-failed") from ValueError(f"The reply is empty ({reply.finish_reason}).")
        output: Json = {"text": reply.text}
        if wants_json(input):
            if reply.finish_reason == "length":
                raise ModelError("model-output-invalid", "The model's reply was cut off before its JSON ended.")
            output["text"] = checked_json(reply.text, input.get("json_schema"), max_depth)
        if self.capability == "text-generation":
            output["finish_reason"] = reply.finish_reason if reply.finish_reason in FINISH_REASONS else "other"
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
            ctx.produced[:] = ids = await self.assets.store(reply.assets, ctx)
        except BaseException:
            # Events tell of all of a reply's files, or of none.
            ctx.produced.clear()
            raise
        return ids


def _transcript(input: Json, reply: ModelReply) -> Json:
    spans = {"segments": reply.segments, "words": reply.words}
    needed = {"segment": ["segments"], "word": ["words"]}.get(input.get("timestamps", ""), [])
    subtitled = input.get("format", "text") != "text"
    if (reply.text or "").strip() and not all(spans[name] for name in needed + ["segments"] * subtitled):
        raise ModelError("model-output-invalid", "The model gave no timestamps.")
    output: Json = {name: [span._asdict() for span in found] for name, found in spans.items() if found is not None}
    return output | {"text": subtitles(reply.segments or (), input["format"])} if subtitled else output


def _cost(price: Price | None, input: Json, reply: ModelReply) -> float | None:
    if reply.cost is not None and 0 <= reply.cost < math.inf:
        return reply.cost
    characters = len(input["text"]) if "text" in input else None
    assets = len(reply.assets) or None
    used = Quantities(reply.input_tokens, reply.output_tokens, characters, assets, reply.audio_duration_ms)
    return cost_of(price, used) if price else None
