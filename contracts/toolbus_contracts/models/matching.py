"""Which models can honour the whole of a call. Nothing that a call asks for is ever dropped to make one fit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jsonschema_rs

from toolbus_contracts.inputs import InputProblem, to_json
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.specs import MAX_OPTIONS_BYTES, ModelChoice, ModelOffer, ModelSpec
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.schema.errors import clipped

Input = dict[str, Any]

# Values that ask for what a model does anyway.
_PLAIN = {"response_format": "text", "n": 1, "speed": 1, "timestamps": "none", "format": "text"}
_LONGEST_OPTION_NAME = 200
# Matched against an option's plain name.
_HOST_ONLY = re.compile(
    r".*(url|urls|uri|endpoint|headers?|apikey|secret|secretkey|accesskey|password|credentials?|token|proxy|client)"
    r"|(api|aws|azure|vertex).*|auth.*|extra.*|.*(models?|modelid|modelname|provider|profile|preset)|.*additional.*"
    r"|deployment.*|engine|fallbacks|route"
    r"|host|port|address|region.*|key|organi[sz]ation|project.*|.*(timeout|retries|betas)|lora.*|litellm.*|mock.*"
    # What the provider's account holds or may do, and the host's own checks.
    r"|.*(response|message|conversation|session|thread|file|store)ids?|.*(conversation|cachedcontent|container)"
    r"|.*(datasources|files?|path|dir|tools|plugins|servers|template)|search.*"
    r"|.*(websearch|filesearch|enablesearch|safety|guardrail|moderation|logitsprocessor).*"
)
# Servers fetch these, also from options whose names give no hint.
_LOCATION = re.compile(r"\s*(file:|[a-z][a-z0-9+.-]*://)", re.IGNORECASE)
_HOST_ONLY_RULE = (
    "An input cannot set the address, credentials, headers or model, nor reach tools, files or stored data."
)


def wants_json(input: Input) -> bool:
    return input.get("response_format") == "json" or "json_schema" in input


def plain_name(option: str) -> str:
    """Some servers read `baseURL`, `Base-Url` and `base_url` as one name."""
    return re.sub(r"[\W_]", "", option.casefold())


def _host_only(value: Any) -> Iterator[str]:
    """Each name or value, at any depth, that only the host may give."""
    if isinstance(value, str) and _LOCATION.match(value):
        yield "a URL"
    elif isinstance(value, dict):
        for name, child in value.items():
            if len(name) > _LONGEST_OPTION_NAME or _HOST_ONLY.fullmatch(plain_name(name)):
                yield clipped(repr(name), 80)
            yield from _host_only(child)
    elif isinstance(value, list):
        for child in value:
            yield from _host_only(child)


def check_input(input: Input, max_schema_bytes: int) -> None:
    """What a capability's schema cannot say. Raises InputProblem."""
    options = input.get("provider_options", {})
    if len(to_json(options)) > MAX_OPTIONS_BYTES:
        raise InputProblem(f"$.provider_options: over {MAX_OPTIONS_BYTES:,} bytes.", "input-too-large")
    if refused := next(_host_only(options), None):
        raise InputProblem(f"$.provider_options: {refused} is not allowed. {_HOST_ONLY_RULE}")
    if "size" in input and "aspect_ratio" in input:
        (width, height), (across, down) = map(int, input["size"].split("x")), map(int, input["aspect_ratio"].split(":"))
        if width * down != height * across:
            raise InputProblem("$.aspect_ratio: it disagrees with size. Give one of them.")
    if "json_schema" not in input:
        return
    if input.get("response_format") == "text":
        raise InputProblem('$.json_schema: it needs response_format "json".')
    if len(to_json(input["json_schema"])) > max_schema_bytes:
        raise InputProblem(f"$.json_schema: over {max_schema_bytes:,} bytes.", "input-too-large")
    try:
        Schema(input["json_schema"])
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        cause = clipped(str(error).partition("\n")[0], 300)
        raise InputProblem(f"$.json_schema: not a valid JSON Schema: {cause}") from None


def parameters_of(capability: str, input: Input) -> Input:
    """The inputs that only some models honour."""
    basic = CAPABILITIES[capability].basic
    asked = {
        name: value
        for name, value in input.items()
        if name not in basic and value != _PLAIN.get(name) and (value not in ([], {}) or name == "json_schema")
    }
    return asked | {"response_format": "json"} if wants_json(input) else asked


def _lacks(spec: ModelSpec, capability: str, input: Input) -> Iterator[tuple[str, str]]:
    """Each thing that the model cannot honour, as a code and its name."""
    for slot, ids in input.get("references", {}).items():
        if ids and not (slot in spec.slots and slot in CAPABILITIES[capability].slots):
            yield "asset-slot-not-supported", f"the slot {clipped(repr(slot), 80)}"
    for name, value in parameters_of(capability, input).items():
        if name not in spec.parameters:
            yield "parameter-not-supported", f"the parameter {name!r}"
        elif (values := spec.parameters[name]) is not None and value not in values:
            yield "parameter-not-supported", f"the parameter {name!r} with the value {clipped(repr(value), 80)}"


def require_support(specs: Iterable[ModelSpec], capability: str, input: Input) -> None:
    """Raises InputProblem unless one of the models can honour the input. It names what the nearest one lacks."""
    if lacking := min((list(_lacks(spec, capability, input)) for spec in specs), key=len):
        names = " or ".join(name for _, name in lacking[:10])
        raise InputProblem(f"No matching model honours all of this input. The nearest lacks {names}.", lacking[0][0])


def candidates(offers: Sequence[ModelOffer], capability: str, input: Input, choice: ModelChoice) -> list[ModelOffer]:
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
    require_support((offer.spec for offer in offers), capability, input)
    able = [offer for offer in offers if not any(_lacks(offer.spec, capability, input))]
    return sorted(able, key=lambda offer: offer.spec.rank)


def _labels(spec: ModelSpec) -> dict[str, Sequence[str | None]]:
    return {"model": (spec.model, spec.name), "provider": (spec.provider,), "tier": (spec.tier,), "tag": spec.tags}
