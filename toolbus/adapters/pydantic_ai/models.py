"""Text and vision on any model of pydantic-ai."""

from typing import Any, Unpack, cast

from pydantic_ai import ToolDefinition, exceptions, messages, models
from pydantic_ai.direct import model_request_stream
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings

from toolbus.adapters.model_requests import free_options, http_failure, system_text
from toolbus.adapters.provider import offered_schema
from toolbus.adapters.pydantic_ai.endings import broke_off, unwrapped
from toolbus.adapters.pydantic_ai.history import history_of, state_of
from toolbus_actors.worker.models.model import (
    FinishReason,
    Model,
    ModelError,
    ModelOptions,
    ModelReply,
    ModelRequest,
    ModelToolCall,
)
from toolbus_contracts.models.specs import Capability

_SAMPLING = ("temperature", "top_p", "top_k")
_SETTINGS = {"max_output_tokens": "max_tokens", "stop_sequences": "stop_sequences"} | {name: name for name in _SAMPLING}
# With any of these in a model's profile, pydantic-ai may leave the sampling settings out without a word.
_DROPS_SAMPLING = (
    "anthropic_disallows_sampling_settings",
    "google_ignores_sampling_params",
    "openai_supports_reasoning",
)
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "content_filter": "content-filter",
    "tool_call": "tool-calls",
    "error": "error",
}


def language_model(model: models.Model | str, /, **options: Unpack[ModelOptions]) -> Model:
    """`text-generation`. It declares only the parameters that pydantic-ai sends to this kind of model."""
    found = models.infer_model(model)
    ignored = _ignored_settings(found)
    parameters = ["system", *(name for name, setting in _SETTINGS.items() if setting not in ignored)]
    parameters += ["messages", "images"]
    if found.profile.get("supports_tools", True):
        parameters += ["tools", *([] if "tool_choice" in ignored else ["tool_choice"])]
    return _model(found, "text-generation", parameters, options)


def vision_model(model: models.Model | str, /, **options: Unpack[ModelOptions]) -> Model:
    """`image-to-text`."""
    return _model(models.infer_model(model), "image-to-text", [], options)


def _ignored_settings(model: models.Model) -> set[str]:
    model = unwrapped(model)
    profile: dict[str, Any] = dict(model.profile)
    drops = any(profile.get(flag) for flag in _DROPS_SAMPLING)
    return {*model.unsupported_settings, *(_SAMPLING if drops else ())}


def _is_setting(name: str, model: models.Model) -> bool:
    return name in ModelSettings.__annotations__ or name.startswith((f"{model.system}_", "openai_"))


def _model(model: models.Model, capability: Capability, parameters: list[str], options: ModelOptions) -> Model:
    ignored = _ignored_settings(model)
    # The SDK's own retries would be requests that the bus cannot count.
    fixed = {} if "max_retries" in ignored else {"max_retries": 0}

    async def run(request: ModelRequest) -> ModelReply:
        settings = fixed | {
            setting: request.input[name] for name, setting in _SETTINGS.items() if name in request.input
        }
        if choice := request.input.get("tool_choice"):
            settings["tool_choice"] = choice if isinstance(choice, str) else [choice["function"]["name"]]
        # pydantic-ai passes over a name that is none of its settings without a word.
        unknown = [name for name in request.untrusted_options if not _is_setting(name, model)]
        options = free_options(request, [*settings, *ignored, *unknown])
        try:
            return await _ask(model, request, settings | options)
        except exceptions.ContentFilterError as error:
            raise ModelError("model-refused") from error
        except exceptions.ModelAPIError as error:
            raise _failure(error) from error
        except exceptions.UserError as error:
            # The library's way to say that this model cannot do what the request asks.
            raise ModelError(
                "parameter-not-supported", "The model does not take one of this call's parameters."
            ) from error
        except (TypeError, KeyError, AttributeError) as error:
            if not request.untrusted_options:
                raise
            # Settings are not type-checked. One caller's bad value must not cool the model down for all.
            raise ModelError("model-rejected-input") from error

    chosen: dict[str, Any] = {
        "provider": model.system,
        "model": model.model_name,
        "options_key": model.system,
        "source": "pydantic-ai",
        "parameters": [*parameters, "response_format", "json_schema", "provider_options"],
        **options,
    }
    return Model(run, capabilities=[capability], **chosen)


def _failure(error: exceptions.ModelAPIError) -> ModelError:
    if isinstance(error, exceptions.ModelFeatureUnsupportedError | exceptions.ModelSchemaTooComplexError):
        return http_failure(400, None, "unsupported")
    if isinstance(error, exceptions.ModelRateLimitError):
        return ModelError("model-rate-limited", retry_after=error.retry_after)
    if isinstance(error, exceptions.ModelTimeoutError | exceptions.ModelRequestTimeout):
        return ModelError("model-timeout")
    # Some providers answer 400 when an account has run dry or its key is wrong.
    no_access = (exceptions.ModelQuotaExceededError, exceptions.ModelAuthenticationError, exceptions.ModelNotFoundError)
    if isinstance(error, (*no_access, exceptions.ModelConnectionError, exceptions.ModelUnavailableError)):
        return ModelError("model-unavailable", retry_after=error.retry_after)
    if isinstance(error, exceptions.ModelHTTPError):
        return http_failure(error.status_code, error.retry_after, error.body)
    return http_failure(400 if isinstance(error, exceptions.ModelRequestRejectedError) else 500, None, error.body)


def _tool(function: dict[str, Any]) -> ToolDefinition:
    schema = function.get("parameters", {"type": "object"})
    return ToolDefinition(
        name=function["name"],
        description=function.get("description"),
        parameters_json_schema=schema if function.get("strict") else offered_schema(schema),
        strict=function.get("strict"),
    )


async def _ask(model: models.Model, request: ModelRequest, settings: dict[str, Any]) -> ModelReply:
    given = request.input
    tools = [_tool(tool["function"]) for tool in given.get("tools", ())]
    shape = models.ModelRequestParameters(function_tools=tools)
    if given.get("json_schema", {}).get("type") == "object" and model.profile.get("supports_json_schema_output"):
        reply = OutputObjectDefinition(given["json_schema"], name="reply")
        shape = models.ModelRequestParameters(function_tools=tools, output_mode="native", output_object=reply)
    async with model_request_stream(
        model,
        history_of(request.messages, request.images, system_text(given)),
        model_settings=cast(ModelSettings, settings),
        model_request_parameters=shape,
    ) as stream:
        async for event in stream:
            if isinstance(event, messages.PartStartEvent) and isinstance(event.part, messages.TextPart):
                request.stream(event.part.content)
            elif isinstance(event, messages.PartDeltaEvent) and isinstance(event.delta, messages.TextPartDelta):
                request.stream(event.delta.content_delta)
        response = stream.get()
    details, usage = response.provider_details or {}, response.usage
    if broke_off(model, response):
        raise ModelError("model-unavailable") from EOFError("The stream ended before the reply did.")
    counted = not usage.unmeasured_requests and usage.input_tokens > 0
    return ModelReply(
        text="".join(part.content for part in response.parts if isinstance(part, messages.TextPart)),
        tool_calls=[
            ModelToolCall(
                id=call.tool_call_id,
                name=call.tool_name,
                arguments=call.args_as_json_str() if isinstance(call.args, dict) else call.args or "",
            )
            for call in response.tool_calls
        ],
        provider_state=state_of(response),
        finish_reason=_FINISH_REASONS.get(response.finish_reason, "other"),
        input_tokens=usage.input_tokens if counted else None,
        output_tokens=usage.output_tokens if counted else None,
        # `usage.cost` may be an estimate from pydantic-ai's own price list, which the host has not chosen.
        cost=details.get("cost"),
    )
