"""Which models can honour the whole of a call. Nothing that a call asks for is ever dropped to make one fit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jsonschema_rs

from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.conversations import Extent, is_conversation
from toolbus_contracts.models.specs import MAX_OPTIONS_BYTES, ModelChoice, ModelOffer, ModelSpec
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.schema.errors import clipped

Input = dict[str, Any]

# Values that ask for what a model does anyway.
_PLAIN = {"response_format": "text", "n": 1, "speed": 1, "timestamps": "none", "format": "text", "tool_choice": "auto"}
# Servers fetch these, also from options whose names give no hint.
_LOCATION = re.compile(r"\s*(file:|[a-z][a-z0-9+.-]*://)", re.IGNORECASE)


def wants_json(input: Input) -> bool:
    return input.get("response_format") == "json" or "json_schema" in input


def _holds_url(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_url, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _LOCATION.match(value) is not None


def check_input(capability: str, input: Input, max_schema_bytes: int) -> None:
    """What a capability's schema cannot say. Raises InputProblem."""
    options = input.get("provider_options", {})
    if len(to_json(options)) > MAX_OPTIONS_BYTES:
        raise InputProblem(f"$.provider_options: over {MAX_OPTIONS_BYTES:,} bytes.", "input-too-large")
    if _holds_url(options):
        raise InputProblem("$.provider_options: a URL is not allowed, since the provider might fetch it.")
    if "size" in input and "aspect_ratio" in input:
        (width, height), (across, down) = map(int, input["size"].split("x")), map(int, input["aspect_ratio"].split(":"))
        if width * down != height * across:
            raise InputProblem("$.aspect_ratio: it disagrees with size. Give one of them.")
    if capability == "text-generation":
        _check_conversation(input, max_schema_bytes)
    if "json_schema" in input:
        if input.get("response_format") == "text":
            raise InputProblem('$.json_schema: it needs response_format "json".')
        _check_schema("$.json_schema", input["json_schema"], max_schema_bytes)


def _check_conversation(input: Input, max_schema_bytes: int) -> None:
    if ("prompt" in input) == ("messages" in input):
        raise InputProblem("$: give either 'prompt' or 'messages'.")
    for index, message in enumerate(input.get("messages", ())):
        role, content = message["role"], message.get("content")
        if (role == "tool") != ("tool_call_id" in message):
            raise InputProblem(f"$.messages[{index}]: each 'tool' message has a tool_call_id, and no other does.")
        if role != "assistant" and (message.get("tool_calls") or content is None):
            raise InputProblem(f"$.messages[{index}]: a {role!r} message has content, and no tool_calls.")
        if role != "user" and isinstance(content, list) and any(part["type"] != "text" for part in content):
            raise InputProblem(f"$.messages[{index}]: only a 'user' message can hold an image.")
    names = set()
    for index, function in enumerate(tool["function"] for tool in input.get("tools", ())):
        if function["name"] in names:
            raise InputProblem(f"$.tools[{index}]: an earlier tool is named {function['name']!r} too.")
        names.add(function["name"])
        _check_schema(f"$.tools[{index}].function.parameters", function.get("parameters", {}), max_schema_bytes)


def _check_schema(place: str, schema: Input, max_bytes: int) -> None:
    if len(to_json(schema)) > max_bytes:
        raise InputProblem(f"{place}: over {max_bytes:,} bytes.", "input-too-large")
    try:
        Schema(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = clipped(str(error).partition("\n")[0], 300)
        raise InputProblem(f"{place}: not a valid JSON Schema: {cause}") from None


def parameters_of(capability: str, input: Input) -> Input:
    """The inputs that only some models honour."""
    basic = CAPABILITIES[capability].basic
    asked = {
        name: value
        for name, value in input.items()
        if name not in basic and value != _PLAIN.get(name) and (value not in ([], {}) or name == "json_schema")
    }
    return asked | {"response_format": "json"} if wants_json(input) else asked


def _lacks(spec: ModelSpec, capability: str, input: Input, extent: Extent) -> Iterator[tuple[str, str]]:
    """Each thing that the model cannot honour, as a code and its name."""
    for slot, ids in input.get("references", {}).items():
        if ids and not (slot in spec.slots and slot in CAPABILITIES[capability].slots):
            yield "asset-slot-not-supported", f"the slot {clipped(repr(slot), 80)}"
    asked = parameters_of(capability, input)
    if capability == "text-generation":
        # Earlier turns ask for these too.
        implied = {"messages": is_conversation(input), "tools": extent.tools, "images": extent.images}
        asked |= {name: True for name, needed in implied.items() if needed}
    for name, value in asked.items():
        if name == "provider_options":
            yield from _unlisted_options(spec, value)
        elif name not in spec.parameters:
            yield "parameter-not-supported", f"the parameter {name!r}"
        elif (values := spec.parameters[name]) is not None and value not in values:
            yield "parameter-not-supported", f"the parameter {name!r} with the value {clipped(repr(value), 80)}"


def _unlisted_options(spec: ModelSpec, options: Input) -> Iterator[tuple[str, str]]:
    """A model or an end user may have written the input, and no list of forbidden names can know every server."""
    for name, value in options.items():
        shown = f"the option {clipped(repr(name), 80)}"
        if name not in spec.input_options:
            yield "parameter-not-supported", f"{shown} in its input_options"
        elif (values := spec.input_options[name]) is not None and value not in values:
            yield "parameter-not-supported", f"{shown} with the value {clipped(repr(value), 80)}"


def require_support(specs: Iterable[ModelSpec], capability: str, input: Input, extent: Extent) -> None:
    """Raises InputProblem unless one of the models can honour the input. It names what the nearest one lacks."""
    if lacking := min((list(_lacks(spec, capability, input, extent)) for spec in specs), key=len):
        names = " or ".join(name for _, name in lacking[:10])
        raise InputProblem(f"No matching model honours all of this input. The nearest lacks {names}.", lacking[0][0])


def candidates(
    offers: Sequence[ModelOffer], capability: str, input: Input, extent: Extent, choice: ModelChoice
) -> list[ModelOffer]:
    """The models that may get the call, best rank first. Raises InputProblem if there is none."""
    asked = f"No live model serves {capability}"
    wishes: list[tuple[str, str | None]] = [("model", choice.model), ("provider", choice.provider)]
    wishes += [("tier", choice.tier), *(("tag", tag) for tag in choice.tags)]
    joint = "with"
    for kind, wish in wishes:
        if wish is not None and offers:
            offers = [offer for offer in offers if wish in _labels(offer.spec)[kind]]
            asked, joint = f"{asked} {joint} the {kind} {wish!r}", "and"
    if not offers:
        raise InputProblem(f"{asked}.", "no-model")
    require_support((offer.spec for offer in offers), capability, input, extent)
    able = [offer for offer in offers if not any(_lacks(offer.spec, capability, input, extent))]
    return sorted(able, key=lambda offer: offer.spec.rank)


def _labels(spec: ModelSpec) -> dict[str, Sequence[str | None]]:
    return {"model": (spec.model, spec.name), "provider": (spec.provider,), "tier": (spec.tier,), "tag": spec.tags}
