"""What the adapters for providers' own SDKs share."""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Unpack

from toolbus_actors.client.requests import Input
from toolbus_actors.client.result import Result
from toolbus_actors.client.scope import ScopeOptions, ToolCall, ToolScope
from toolbus_actors.client.session import Session
from toolbus_contracts.inputs import to_json
from toolbus_contracts.models.conversations import CUT_OFF as CUT_OFF

# Holds what a model wrote, where a framework takes only an object.
UNPARSED = "<not a JSON object>"
# Providers refuse a whole request if one tool has any of these at its schema's root.
NOT_AT_THE_ROOT = ("allOf", "anyOf", "oneOf", "not", "enum", "const")
# OpenAI refuses a request with a pattern that Python cannot read: a Unicode class, or a group named as in JavaScript.
_UNREADABLE = re.compile(r"\\[pP]\{|\(\?<[A-Za-z_]")
# What providers say of a response that did not end by itself.
_CUT_SHORT = ("length", "max_tokens", "content_filter", "refusal", "context_window", "incomplete", "error", "failed")
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


class Answer(NamedTuple):
    id: str
    text: str
    failed: bool


class ProviderTools:
    """The session's tools for one turn. The options are those of `toolbus.ToolScope`."""

    def __init__(self, session: Session, *, turn: str, **options: Unpack[ScopeOptions]) -> None:
        self.scope = ToolScope(session, turn=turn, **options)
        # The results behind the messages that `run` last gave.
        self.results: list[Result] = []

    async def _answer(self, calls: list[ToolCall], step: int | str, leave: Container[str]) -> list[Answer]:
        ours = [call for call in calls if call.name not in leave]
        results = self.results = await self.scope.run(calls, step=step, leave=leave)
        return [
            Answer(call.id or "", self.scope.text_for_model(call, result), has_failed(result))
            for call, result in zip(ours, results, strict=True)
        ]


def has_failed(result: Result) -> bool:
    """A paused flow has an error too, but a model that is told of a failure may try again."""
    return result.finished and result.error is not None


def is_cut_short(reason: object) -> bool:
    """Whether a response that ended for this reason may lack its end. Frameworks may join several reasons into one."""
    return any(each in str(reason).lower() for each in _CUT_SHORT)


def input_of(tool_args: dict[str, Any]) -> Input:
    """What the model wrote: an object, or the text that is none."""
    input: Input = tool_args.get(UNPARSED, tool_args)
    return input


def as_data(value: Any) -> Any:
    """An SDK's object, or one that was saved as JSON, as plain dicts and lists."""
    if hasattr(value, "model_dump"):
        # Compatible servers send values that the SDK's types do not expect.
        return value.model_dump(warnings=False)
    if isinstance(value, Mapping):
        return {name: as_data(item) for name, item in value.items()}
    return [as_data(item) for item in value] if isinstance(value, list) else value


def offered_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema in a form that providers take. The bus still checks each call against the whole of it."""
    offered: dict[str, Any] = _portable({name: rule for name, rule in schema.items() if name not in NOT_AT_THE_ROOT})
    offered.setdefault("properties", {})
    if moved := {name: schema[name] for name in NOT_AT_THE_ROOT if name in schema}:
        return with_note(offered, f"The input must also match: {to_json(moved).decode()}")
    return offered


def _portable(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return [_portable(inner) for inner in schema] if isinstance(schema, list) else schema
    made = schema | {keyword: _portable(schema[keyword]) for keyword in _SCHEMAS if keyword in schema}
    for keyword in schema.keys() & _SCHEMAS_BY_NAME:
        made[keyword] = {name: _portable(inner) for name, inner in schema[keyword].items()}
    # OpenAI wants an object as the `items` of every array, also outside strict mode.
    if "array" in made.get("type", ()) and not isinstance(items := made.get("items"), dict):
        if isinstance(items, list):
            made["prefixItems"] = items
        elif items is False:
            made.setdefault("maxItems", len(made.get("prefixItems", ())))
        made["items"] = {}
    if _UNREADABLE.search(pattern := made.get("pattern", "")):
        del made["pattern"]
        return with_note(made, f"It must match the pattern {pattern}")
    return made


def with_note(schema: dict[str, Any], note: str) -> dict[str, Any]:
    return schema | {"description": f"{schema.get('description', '')} {note}".strip()}
