"""Telling a response that the model finished from one that was cut short. pydantic-ai hands on both alike."""

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import AbstractModel, Model
from pydantic_ai.models.wrapper import WrapperModel

from toolbus.adapters.provider import is_cut_short

# Their protocols end every reply with a reason. By name, as their SDKs may not be installed.
_SAY_WHY = ("OpenAIChatModel", "OpenAIResponsesModel", "AnthropicModel")


def unwrapped(model: Model) -> Model:
    return unwrapped(model.wrapped) if isinstance(model, WrapperModel) else model


def broke_off(model: AbstractModel, response: ModelResponse) -> bool:
    """The stream ended before the reply did. pydantic-ai then reports "stop", or no reason."""
    reason = (response.provider_details or {}).get("finish_reason")
    # Gateways send "error" when the provider behind them fails in mid-stream.
    return (
        response.finish_reason in ("stop", None)
        and reason in (None, "in_progress", "error")
        and isinstance(model, Model)
        and any(kind.__name__ in _SAY_WHY for kind in type(unwrapped(model)).__mro__)
    )


def is_cut_off(model: AbstractModel, response: ModelResponse, tool_call_id: str | None) -> bool:
    """Whether this call may lack a part of its input, although it looks whole."""
    if not response.tool_calls or (last := response.tool_calls[-1]).tool_call_id != tool_call_id:
        return False
    # Half a text is not JSON. But no text passes for no arguments, and a provider may make an object of half an input.
    if isinstance(last.args, str) and last.args.strip():
        return False
    if is_cut_short(response.finish_reason):
        return True
    # A stream gives text. A history that was rebuilt by hand has objects, and no reason either.
    return not isinstance(last.args, dict) and broke_off(model, response)
