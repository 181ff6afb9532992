"""Tools, results and questions as MCP wants them."""

import json
from typing import Any

import mcp_types as types

from toolbus_actors.client.result import Result
from toolbus_contracts.inputs import to_json
from toolbus_contracts.schema.checking import object_rooted
from toolbus_contracts.tools import ToolSpec

KEY = "toolbus/key"
CALL = "toolbus/call"

_OF_A_WAIT = ("kind", "name", "prompt", "call_id", "approver")
_MAX_WAITS = 16


def tool_of(spec: ToolSpec) -> types.Tool:
    """A tool as `tools/list` gives it."""
    return types.Tool(
        name=spec.name,
        description=spec.description,
        input_schema=spec.input_schema,
        output_schema=_output_schema(spec),
        annotations=types.ToolAnnotations(
            read_only_hint=spec.effect == "read",
            destructive_hint=spec.effect == "destructive",
            idempotent_hint=spec.repeatable,
        ),
    )


def _is_object(schema: dict[str, Any]) -> bool:
    return object_rooted(schema).get("type") == "object"


def _output_schema(spec: ToolSpec) -> dict[str, Any] | None:
    if spec.output_schema is None or spec.projected:
        return None
    if _is_object(spec.output_schema):
        return object_rooted(spec.output_schema)
    moved = to_json(spec.output_schema)
    if "$id" not in spec.output_schema:
        moved = moved.replace(b'"$ref":"#/', b'"$ref":"#/properties/result/')
        moved = moved.replace(b'"$ref":"#"', b'"$ref":"#/properties/result"')
    return {"type": "object", "properties": {"result": json.loads(moved)}, "required": ["result"]}


def result_of(result: Result, spec: ToolSpec | None, text: str) -> types.CallToolResult:
    """Structured content is always an object, so any other output goes under `result`."""
    value = result.for_model()
    schema = spec.output_schema if spec and not spec.projected else None
    as_it_is = isinstance(value, dict) and (schema is None or _is_object(schema))
    about = {"call_id": result.call_id, "key": result.key, "state": result.state, "replayed": result.replayed}
    return types.CallToolResult(
        content=[types.TextContent(text=text)],
        structured_content=(value if as_it_is else {"result": value}) if result.ok else None,
        is_error=not result.ok,
        _meta={CALL: about | ({"code": result.error.code} if result.error else {})},
    )


def standing_of(result: Result) -> str:
    """What a model is told of a call that has no outcome yet."""
    told = result.for_model() | {"call_id": result.call_id}
    if result.waiting_for:
        told["waiting_for"] = [
            {name: value for name in _OF_A_WAIT if (value := getattr(each, name))}
            for each in result.waiting_for[:_MAX_WAITS]
        ]
    return to_json(told).decode()


def question_of(tool: str, arguments: dict[str, Any], why: str) -> types.ElicitRequestFormParams:
    """Asks the user to approve a call. `why` is the message of the policy rule that asks, if it has one."""
    shown = json.dumps(arguments, ensure_ascii=False, indent=2)
    # Characters that hide or reorder text could make one input look like another.
    shown = "".join(char if char.isprintable() or char == "\n" else json.dumps(char)[1:-1] for char in shown)
    return types.ElicitRequestFormParams(
        message=f"{why} Run {tool} with this input?\n{shown}".lstrip(),
        requested_schema={
            "type": "object",
            "properties": {"approve": {"type": "boolean", "title": "Approve"}},
            "required": ["approve"],
        },
    )


def answer_in(reply: object) -> bool | None:
    """None if the user gave no answer. Only an explicit yes approves."""
    if not isinstance(reply, types.ElicitResult) or reply.action == "cancel":
        return None
    return reply.action == "accept" and (reply.content or {}).get("approve") is True
