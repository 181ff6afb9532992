"""The executor's check of what a tool returned. A worker is not trusted to have made it."""

from functools import cache

from msgspec.structs import replace

from toolbus_actors.executor.store.facts import Facts
from toolbus_contracts.inputs import InputProblem, canonical, parse_json
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.conversations import state_fits
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import MAX_LIST_BYTES
from toolbus_contracts.work import RunResult


def checked(result: RunResult, call: Call, facts: Facts, settings: Settings) -> RunResult:
    """The result itself if it may be stored, else the failure that takes its place."""
    sizes = [len(result.output), len(result.model_output) if result.projected else 0]
    if max(sizes) > call.accepted.max_output_bytes or sum(sizes) > MAX_LIST_BYTES:
        return replace(result, ended="too-large", detail=f"The output has {max(sizes):,} bytes.")
    if result.provider_state and not state_fits(result.provider_state, sum(sizes), call.accepted.max_output_bytes):
        result = replace(result, provider_state="")
    schema = _schema_of(call, facts)
    try:
        output = parse_json(bytes(result.output), settings.max_depth)
        canonical(output)
        if result.projected:
            canonical(parse_json(bytes(result.model_output), settings.max_depth))
        problem = schema.problem(output) if schema else None
    except InputProblem as error:
        problem = str(error)
    return result if problem is None else replace(result, ended="invalid-output", detail=problem)


def _schema_of(call: Call, facts: Facts) -> Schema | None:
    if call.accepted.models:
        return _capability_schema(call.accepted.tool)
    if (tool := facts.tools.get(call.accepted.tool)) is None:
        # A late result, for a call that was resolved before its tool was retired.
        return None
    return tool.versions.get((call.started or call.accepted).version, tool.newest).output


@cache
def _capability_schema(name: str) -> Schema:
    return Schema(CAPABILITIES[name].spec.output_schema or {})
