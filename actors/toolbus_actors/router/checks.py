"""The checks that a call passes before policy sees it."""

import msgspec
from msgspec.structs import replace

from toolbus_actors.router.models import KnownCapability
from toolbus_contracts.calls import CallRequest
from toolbus_contracts.core import CatalogEntry, Route, Routed
from toolbus_contracts.effort import reading
from toolbus_contracts.errors import failure
from toolbus_contracts.inputs import (
    InputProblem,
    canonical,
    check_claims,
    check_size,
    fingerprint,
    parse_input,
    parse_json,
)
from toolbus_contracts.models.specs import MAX_OPTIONS_BYTES, ModelChoice
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import Sender, ToolSpec, lane_and_business_id, version_of
from toolbus_contracts.wire import NULL, encode


class ToolVersion:
    def __init__(self, spec: ToolSpec) -> None:
        self._spec = spec
        self._schema = Schema(spec.input_schema, lazy=True)
        self._route = Route(
            version=version_of(spec),
            effect=spec.effect,
            repeatable=spec.repeatable,
            timeout=spec.timeout,
            retry=spec.retry,
            flow=spec.calls is not None,
        )

    def fit(self, arguments: dict[str, object], sender: Sender) -> tuple[Route, dict[str, object]]:
        """The route, and the input with defaults filled in. Raises InputProblem."""
        if problem := self._schema.problem(arguments):
            raise InputProblem(problem)
        filled = self._schema.with_defaults(arguments)
        lane, once = lane_and_business_id(self._spec, filled, sender)
        return replace(self._route, lane=lane, once=once), filled


class CachedTool:
    def __init__(self, entry: CatalogEntry) -> None:
        self.revision = entry.revision
        self.versions = [ToolVersion(spec) for spec in entry.versions]
        self.registered = bool(self.versions)

    def fit(self, arguments: dict[str, object], request: CallRequest) -> tuple[Route, dict[str, object]]:
        """During a rolling deploy the newest version that takes the input gets it."""
        if request.choice is not None:
            raise InputProblem("Only a call to a model capability can choose a model or pass provider options.")
        problems = []
        for version in self.versions:
            try:
                return version.fit(arguments, Sender(request.principal, request.session, request.claims))
            except InputProblem as problem:
                problems.append(problem)
        raise problems[0]


Known = CachedTool | KnownCapability


def route(
    app: str, reply: str, request: CallRequest, tool: Known | None, settings: Settings, stopped: str | None = None
) -> Routed:
    """`tool` is None when the call is out of scope, or names something that no tool can be called.

    `stopped` says why an earlier try was stopped. The call is then refused, with the fingerprint that a replay needs.
    """
    digest = found = None
    final_input = NULL
    try:
        arguments = _read(request, settings)
        as_sent = canonical(arguments)
        # Another model or other options give another result, so they count as other input.
        digest = fingerprint(as_sent + _choice_as_sent(request.choice, settings) if request.choice else as_sent)
        if request.invalid is not None:
            raise InputProblem(request.invalid)
        if stopped is not None:
            raise InputProblem(too_costly(stopped), "input-too-large")
        refusal = None
        if tool is not None and tool.registered:
            fitting, filled = tool.fit(arguments, request)
            data = as_sent if filled is arguments else canonical(filled)
            check_size(data, settings.max_input_bytes)
            found, final_input = fitting, msgspec.Raw(data)
    except InputProblem as problem:
        refusal = problem.failure
    except RecursionError:
        refusal = failure("input-too-large", "The claims or the provider options are nested too deeply.")
    if request.tool not in request.scope:
        refusal = failure("out-of-scope")
    elif tool is None or not tool.registered:
        refusal = failure("unknown-tool")
    return Routed(
        app=app,
        reply=reply,
        request=replace(
            request,
            input=final_input,
            scope=[],
            claims=request.claims if digest else {},
            choice=request.choice if digest else None,
        ),
        fingerprint=digest,
        revision=tool.revision if tool else None,
        route=found,
        refusal=refusal,
    )


def too_costly(why: str) -> str:
    return f"The check of this input {why}. Send less in one call."


def output_problem(output: bytes, settings: Settings) -> str | None:
    """Why an output that an operator gives is not JSON that the bus can keep."""
    reading(output)
    try:
        parse_json(output, settings.max_depth)
    except InputProblem as problem:
        return str(problem)
    return None


def _choice_as_sent(choice: ModelChoice, settings: Settings) -> bytes:
    if len(encode(choice.provider_options)) > MAX_OPTIONS_BYTES:
        raise InputProblem(f"The provider options are over {MAX_OPTIONS_BYTES:,} bytes.", "input-too-large")
    reading(data := encode(choice))
    return canonical(parse_json(data, settings.max_depth))


def _read(request: CallRequest, settings: Settings) -> dict[str, object]:
    if len(request.scope) > settings.max_scope:
        raise InputProblem(f"A scope holds at most {settings.max_scope} tools.", "input-too-large")
    if request.claims:
        reading(encode(request.claims))
        check_claims(request.claims)
    if request.unsendable is not None:
        raise InputProblem(request.unsendable, "input-too-large" if request.too_large else "invalid-input")
    check_size(request.input, settings.max_input_bytes)
    reading(data := bytes(request.input))
    return parse_input(data, settings.max_input_bytes, settings.max_depth)
