"""Tools, results and questions as MCP wants them."""

import json
from typing import Any

import mcp_types as types

from toolbus_actors.client.result import Result
from toolbus_contracts.inputs import to_json
from toolbus_contracts.schema.checking import Schema, object_rooted
from toolbus_contracts.tools import ToolSpec

KEY = "toolbus/key"
CALL = "toolbus/call"

_OF_A_WAIT = ("kind", "name", "prompt", "call_id", "approver")
_MAX_WAITS = 16
_NO_OUTPUT = {"status": "succeeded", "message": "This call has succeeded, but left no output. Do not call it again."}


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
    schema = spec.output_schema if spec and not spec.projected else None
    structured = _structured(result, schema) if result.ok else None
    if result.ok and structured is None:
        text = to_json(result.with_edit(_NO_OUTPUT)).decode()
    about = {"call_id": result.call_id, "key": result.key, "state": result.state, "replayed": result.replayed}
    return types.CallToolResult(
        content=[types.TextContent(text=text)],
        structured_content=structured,
        # Clients raise for any other result that lacks what the output schema promises.
        is_error=structured is None,
        _meta={CALL: about | ({"code": result.error.code} if result.error else {})},
    )


def _structured(result: Result, schema: dict[str, Any] | None) -> dict[str, Any] | None:
    """None if there is no output that fits the schema, since an operator has resolved the call without one."""
    told = result.for_model()
    if schema is None:
        return told if isinstance(told, dict) else {"result": told}
    if result.output is None and Schema(schema, lazy=True).problem(None):
        return None
    if isinstance(result.output, dict) and _is_object(schema):
        return result.output
    # Only here does the schema surely have room for the news of a changed input. The text always has it.
    edit = {} if result.edited_input is None else {name: told[name] for name in ("note", "edited_input")}
    return {"result": result.output} | edit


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
