"""A model for pydantic-ai agents whose requests are calls on the bus."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Unpack, cast

import anyio
from pydantic_ai import RunContext, exceptions, messages, models
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from toolbus.adapters.pydantic_ai.requests import chat_messages, reply_shape, tools_and_choice, with_artifacts
from toolbus_actors.client.caller import ProgressUpdate
from toolbus_actors.client.requests import CallOptions
from toolbus_actors.client.result import CallFailed, Result
from toolbus_actors.client.session import Session
from toolbus_actors.worker.flows.agent import TEXT, ModelCallOptions, ask_model
from toolbus_actors.worker.flows.flow import Flow
from toolbus_contracts.models.conversations import NO_SUCH_TURN

Json = dict[str, Any]

# In a response's metadata: its call, and fingerprints of the conversation that the bus holds under that call's id.
_MARK = "toolbus_turn"
_FINISH_REASONS: dict[str, messages.FinishReason] = {"stop": "stop", "length": "length", "tool-calls": "tool_call"}


# In the other order, Python 3.14 would lead pydantic-ai's `super().__init__` to that of `CallFailed`.
class ModelCallFailed(CallFailed, exceptions.ModelAPIError):
    """No model on the bus answered. To pydantic-ai it is a provider's error, and it fails a flow as `unwrap` does."""

    def __init__(self, result: Result) -> None:
        exceptions.ModelAPIError.__init__(self, result.tool, str(CallFailed(result)))
        self.result, self.error = result, result.error


def _fingerprint(value: Any) -> str:
    def data_of(image: messages.BinaryContent) -> str:
        return hashlib.sha256(image.data).hexdigest()

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=data_of).encode()).hexdigest()[:32]


class ToolbusModel(models.Model):
    """Gives an agent the bus's models, with their policy, limits, audit and fallback.

    `agent.run(prompt, model=ToolbusModel(session))` needs `text-generation` in the session's scope. Given a flow in
    place of the session, each finished request is recorded and never made again. The options choose the model, as
    those of `session.call` do.
    """

    # The bus has no such inputs. The host can give them as `provider_options`.
    unsupported_settings = frozenset(
        (
            "seed",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
            "parallel_tool_calls",
            "extra_body",
            "extra_headers",
        )
    )

    def __init__(self, caller: Session | Flow, /, **options: Unpack[ModelCallOptions]) -> None:
        if unknown := options.keys() - ModelCallOptions.__optional_keys__:
            raise TypeError(f"A ToolbusModel has no option {min(unknown)!r}.")
        super().__init__(profile=ModelProfile(supports_json_schema_output=True, supports_inline_system_prompts=True))
        self._caller = caller
        self._options = options

    @property
    def model_name(self) -> str:
        return self._options.get("model") or TEXT

    @property
    def system(self) -> str:
        return "toolbus"

    async def request(
        self,
        messages: list[messages.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: models.ModelRequestParameters,
    ) -> messages.ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return await self._respond(messages, settings or {}, parameters, None)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[messages.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: models.ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[models.StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        updates: asyncio.Queue[ProgressUpdate | None] = asyncio.Queue()
        # Not in a task group, which would wrap whatever the agent raises inside this block.
        call = asyncio.ensure_future(self._respond(messages, settings or {}, parameters, updates.put_nowait))
        call.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            first = await updates.get()
            if first is None:
                # A call that fails before its first word fails here, where pydantic-ai can still try another model.
                call.result()
            yield _Stream(parameters, self.model_name, call, first, updates)
        finally:
            call.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(call, return_exceptions=True)

    async def _respond(
        self,
        history: list[messages.ModelMessage],
        settings: ModelSettings,
        parameters: models.ModelRequestParameters,
        on_progress: Callable[[ProgressUpdate], object] | None,
    ) -> messages.ModelResponse:
        instructions = messages.InstructionPart.join(self._get_instruction_parts(history, parameters) or [])
        tools, choice = tools_and_choice(settings, parameters)
        standing = {"system": instructions, "tools": tools}
        marks = {name: _fingerprint(value) for name, value in standing.items() if value}
        chat, digest, known = _read(history)
        shape = reply_shape(settings, parameters) | ({} if choice == "auto" else {"tool_choice": choice})
        options = self._options | ModelCallOptions(on_progress=on_progress) if on_progress else self._options

        async def ask(mark: Json, start: int) -> Result:
            input = {name: value for name, value in standing.items() if marks.get(name) != mark.get(name)}
            input["messages"] = [await with_artifacts(message, self._store) for message in chat[start:]]
            input |= {"after": mark["call_id"]} if mark else {}
            return await self._call(input | shape, options)

        # A later call can replace the instructions, but not take them away.
        result = await ask(*known) if known and (instructions or "system" not in known[0]) else None
        if result is None or (result.error and result.error.message == NO_SUCH_TURN):
            result = await ask({}, 0)
        if result.error:
            raise ModelCallFailed(result)
        response = _response(result)
        digest = _fingerprint([digest, *chat_messages(response)])
        response.metadata = {_MARK: {"call_id": result.call_id, "history": digest, **marks}}
        return response

    async def _call(self, input: Json, options: ModelCallOptions) -> Result:
        if isinstance(caller := self._caller, Flow):
            return await ask_model(caller, input, options)
        result = await caller.call(TEXT, input, **cast(CallOptions, options))
        # Policy or a limit may have parked it.
        return result if result.finished else await caller.wait(result.call_id, on_progress=options.get("on_progress"))

    async def _store(self, image: messages.BinaryContent) -> str:
        async def put() -> str:
            return (await self._caller.artifacts.put(image.data, media_type=image.media_type)).id

        # A replay must name the image by the same id.
        return await (
            self._caller.step(f"image {_fingerprint(image)}", put) if isinstance(self._caller, Flow) else put()
        )


def _read(history: list[messages.ModelMessage]) -> tuple[list[Json], str, tuple[Json, int] | None]:
    """The messages, their fingerprint, and the latest response up to which the bus has just these, with its end.

    An agent may shorten or rewrite its history, and then only the part before the change can be continued.
    """
    chat: list[Json] = []
    digest, known = "", None
    for message in history:
        for each in chat_messages(message):
            chat.append(each)
            digest = _fingerprint([digest, each])
        mark = (message.metadata or {}).get(_MARK)
        if mark and mark.get("history") == digest and message is not history[-1]:
            known = (mark, len(chat))
    return chat, digest, known


def _response(result: Result) -> messages.ModelResponse:
    output = result.output
    parts: list[messages.ModelResponsePart] = [messages.TextPart(output["text"])] if output["text"] else []
    parts += [messages.ToolCallPart(call["name"], call["arguments"], call["id"]) for call in output["tool_calls"]]
    return messages.ModelResponse(
        parts,
        usage=RequestUsage(**output.get("usage", {})),
        model_name=output["model"],
        provider_name=output["provider"],
        provider_response_id=result.call_id,
        provider_details=None if output["cost"] is None else {"cost": output["cost"]},
        finish_reason=_FINISH_REASONS.get(output["finish_reason"]),
    )


@dataclass
class _Stream(models.StreamedResponse):
    _model_name: str
    _call: asyncio.Future[messages.ModelResponse]
    _first: ProgressUpdate | None
    _updates: asyncio.Queue[ProgressUpdate | None]
    _provider_name: str | None = "toolbus"
    _timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def _get_event_iterator(self) -> AsyncIterator[messages.ModelResponseStreamEvent]:
        parts, update, pieces = self._parts_manager, self._first, list[str]()
        while update is not None:
            if update.data.get("restart") and pieces:
                pieces.clear()
                yield parts.handle_part(vendor_part_id="text", part=messages.TextPart(""))
            if text := update.data["text"]:
                pieces.append(text)
                for event in parts.handle_text_delta(vendor_part_id="text", content=text):
                    yield event
            update = await self._updates.get()
        if self._call.cancelled():
            return
        response, sent = self._call.result(), "".join(pieces)
        # Progress can be lost, and a replay has none, so the output has the last word.
        if not (text := response.text or "").startswith(sent):
            yield parts.handle_part(vendor_part_id="text", part=messages.TextPart(text))
        elif text != sent:
            for event in parts.handle_text_delta(vendor_part_id="text", content=text[len(sent) :]):
                yield event
        self._usage, self._model_name = response.usage, response.model_name or self._model_name
        self._provider_name, self.provider_response_id = response.provider_name, response.provider_response_id
        self.provider_details, self.finish_reason = response.provider_details, response.finish_reason
        self.metadata = response.metadata
        for call in response.tool_calls:
            yield parts.handle_part(vendor_part_id=None, part=call)

    async def close_stream(self) -> None:
        self._call.cancel()

    @property
    def model_name(self) -> str:
        return self._model_name

    @property
    def provider_name(self) -> str | None:
        return self._provider_name

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._timestamp
