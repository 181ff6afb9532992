"""The executor's check of what a tool returned. A worker is not trusted to have made it."""

from collections.abc import Callable
from functools import cache, partial

from msgspec.structs import replace

from toolbus_actors.executor.store.facts import Facts
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.checks import Requester, Unfinished
from toolbus_contracts.effort import reading
from toolbus_contracts.inputs import InputProblem, parse_json
from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.conversations import state_fits
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.wire import MAX_LIST_BYTES, NULL
from toolbus_contracts.work import RunResult


def check_output(term: Term, result: RunResult, call: Call, then: Callable[[RunResult], None]) -> None:
    """Call `then` with the result itself if it may be stored, else with the failure that takes its place.

    That may be later, or never if too many checks wait. A worker sends a result until it is acknowledged.
    """
    accepted = call.accepted
    values = [bytes(result.output), bytes(result.model_output)] if result.projected else [bytes(result.output)]
    sizes = [len(value) for value in values]
    if max(sizes) > accepted.max_output_bytes or sum(sizes) > MAX_LIST_BYTES:
        then(_without_output(result, "too-large", f"The output has {max(sizes):,} bytes."))
        return
    if result.provider_state and not state_fits(result.provider_state, sum(sizes), accepted.max_output_bytes):
        result = replace(result, provider_state="")

    def on_checked(problem: str | Unfinished | None) -> None:
        if isinstance(problem, Unfinished):
            problem = f"The check of the output {problem.why}."
        then(result if problem is None else _without_output(result, "invalid-output", problem))

    term.checks.make(
        Requester(accepted.app, accepted.principal),
        lambda: (result.run, *map(hash, values)),
        partial(_problem, values, _schema_of(call, term.ledger.facts), term.settings.max_depth),
        on_checked,
    )


def _without_output(result: RunResult, ended: str, detail: str) -> RunResult:
    """So that the failure does not wait for the room that the output would have taken."""
    return replace(result, ended=ended, detail=detail, output=NULL, model_output=NULL)


def _problem(values: list[bytes], schema: Schema | None, max_depth: int) -> str | None:
    """All must be strict JSON. The schema is for the first."""
    try:
        for data in reversed(values):
            reading(data)
            value = parse_json(data, max_depth)
    except InputProblem as error:
        return str(error)
    return schema.problem(value) if schema else None


def _schema_of(call: Call, facts: Facts) -> Schema | None:
    if call.accepted.models:
        return _capability_schema(call.accepted.tool)
    if (tool := facts.tools.get(call.accepted.tool)) is None:
        # A late result, for a call that was resolved before its tool was retired.
        return None
    return tool.versions.get((call.started or call.accepted).version, tool.newest).output


@cache
def _capability_schema(name: str) -> Schema:
    return Schema(CAPABILITIES[name].spec.output_schema or {}, lazy=True)
